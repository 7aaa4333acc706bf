from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.engine.backends.deepstream import KeyFile, Template, YamlFile
from mtk_assets.errors import InputError

TEMPLATE = """\
# batch-size=1 is the default
[property]
  batch-size = 1
max-batch-size=32
sgie-batch-size=2
onnx-file=model.onnx
engine-create-func-name=Build
mean-file=data/mean.ppm
batch-size=4

[class-attrs-all]
batch-size=7
"""


def written(content, name="template.txt", parser=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Template(Path(name), parser, None).write(Path(), "config", Path("/R&D/a|b\\c.engine"), 16)


@pytest.mark.parametrize(
    "saved", [TEMPLATE, TEMPLATE.replace("\n", "\r\n"), f"\ufeff{TEMPLATE}", TEMPLATE.rstrip(), TEMPLATE + "\n\n"]
)
def test_only_the_right_keys_change_and_absent_ones_are_added(saved, tmp_path):
    assert written(saved).read_text().splitlines() == [
        "# batch-size=1 is the default",
        "[property]",
        "batch-size=16",
        r"model-engine-file=/R&D/a|b\\c.engine",
        f"mean-file={tmp_path}/data/mean.ppm",
        "max-batch-size=32",
        "sgie-batch-size=2",
        "",
        "[class-attrs-all]",
        "batch-size=7",
    ]


@pytest.mark.parametrize("saved", ["car\nbüs\n", "car\r\nbüs\r\n", "\ufeffcar\nbüs\n"])
def test_nvinfer_gets_the_same_labels_however_they_were_saved(saved):
    Path("labels.txt").write_bytes(saved.encode())

    config = KeyFile(written("[property]\nlabelfile-path=labels.txt\n").read_text())

    assert Path(config.properties["labelfile-path"]).read_bytes() == "car\nbüs\n".encode()
    assert Path("labels.txt").read_bytes() == saved.encode()


def test_a_comment_in_another_encoding_is_kept():
    assert b"# caf\xe9\n" in written(b"# caf\xe9\n" + TEMPLATE.encode()).read_bytes()


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_yaml_stays_yaml_and_keeps_its_values_spelling(tmp_path, start, line_end):
    parser = tmp_path / "a: #b.so"
    parser.touch()
    template = "property:\n  batch-size: 1\n  onnx-file: m.onnx\n  offsets: 1;2;3\n  id: 010\nother:\n  batch-size: 7\n"

    config = written(start + template.replace("\n", line_end), "template.YML", parser)

    assert config.name == "config.yml"
    assert yaml.load(config.read_text(), yaml.BaseLoader) == {
        "property": {
            "batch-size": "16",
            "model-engine-file": "/R&D/a|b\\c.engine",
            "custom-lib-path": str(parser),
            "offsets": "1;2;3",
            "id": "010",
        },
        "other": {"batch-size": "7"},
    }


@given(st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" \\s#=")))
def test_any_path_survives_both_formats(name):
    change = {"model-engine-file": f"/{name}.engine"}

    assert KeyFile(KeyFile("[property]").changed(change)).properties == change
    assert YamlFile(YamlFile("property: {}", ".yml").changed(change), ".yml").properties == change


def test_skipped_batches_are_reported():
    Path("template.txt").write_text("[property]\ninterval = 2 # every third\n")

    assert "one batch in 3" in Template(Path("template.txt"), None, None).notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.txt", "[property]\n; a comment\n", "line 2"),
        ("t.txt", "[application]\na=1\n", r"no \[property\] group"),
        ("t.txt", TEMPLATE.encode("utf-16"), "UTF-8"),
        ("t.txt", "[property]\nprocess-mode=2\n", "would infer nothing"),
        ("t.txt", "[property]\ninput-tensor-from-meta=true\n", "would infer nothing"),
        pytest.param("t.txt", "[property]\n" + "#" * 2**18, "over 256 KiB", id="huge"),
        pytest.param("t.txt", "[property]\na" + " " * 250_000 + "b", "line 2", id="one long line"),
        pytest.param("t.yml", "property:\n " + "- " * 2000, "recursion", id="deep"),
        ("t.txt", "[property]\ncustom-lib-path=gone.so\n", "gone.so: no such file"),
        ("t.yml", "property:\n\ta: 1\n", "line 2"),
        ("t.yml", "", "no property: mapping"),
    ],
)
def test_a_template_that_cannot_work_is_refused(name, content, cause):
    with pytest.raises(InputError, match=cause):
        written(content, name)
