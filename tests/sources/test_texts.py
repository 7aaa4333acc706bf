import csv
import io
import json
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtk_assets.errors import InputError
from mtk_assets.sources.texts import Texts

EXPECTED = {"a.wav": "well, he said; no", "sub/é.wav": 'two\nlines and "quotes"', "c.wav": "NA"}


def as_csv(rows, header=("file_name", "text"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


CLEAN = as_csv(EXPECTED.items())
JSONL = "".join(json.dumps({"file_name": name, "text": text}) + "\n" for name, text in EXPECTED.items())
SAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": as_csv(EXPECTED.items(), delimiter=";"),
    "tabs.csv": as_csv(EXPECTED.items(), delimiter="\t"),
    "pipes.csv": as_csv(EXPECTED.items(), delimiter="|"),
    "all quoted.csv": as_csv(EXPECTED.items(), delimiter=";", quoting=csv.QUOTE_ALL),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows.csv": "\n" + CLEAN.replace("c.wav", ",\n\n  \nc.wav") + ",,\n",
    "capitals.csv": as_csv(EXPECTED.items(), header=(" File Name", "TRANSCRIPTION ")),
    "title.csv": 'sep=;\nMy "corpus\n\n' + as_csv(EXPECTED.items(), delimiter=";"),
    "other columns.csv": as_csv([(1, t, n, "") for n, t in EXPECTED.items()], ("", "caption", "file_name", "")),
    "backslashes.csv": CLEAN.replace("sub/", ".\\sub\\"),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "twice.csv": CLEAN + CLEAN,
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'),
}


def text_of(folder, column=None):
    (folder / "a.wav").touch()
    return Texts(column).find(str(folder), ["a.wav"])["a.wav"]


def write(folder, name, text):
    (folder / f"metadata.{name.rpartition('.')[2]}").write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize("name", SAVED)
def test_metadata_gives_the_same_text_however_it_was_saved(tmp_path, name):
    write(tmp_path, name, SAVED[name])
    texts = Texts()

    assert texts.find(str(tmp_path), list(EXPECTED)) == EXPECTED
    assert texts.unused() == []


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.sampled_from('ab é,;|\t"\n\\\u2028'), max_size=12), st.sampled_from(",;\t|"))
def test_any_text_that_a_csv_writer_saves_comes_back(tmp_path, text, separator):
    write(tmp_path, "csv", as_csv([("a.wav", text)], delimiter=separator))

    assert text_of(tmp_path) == text.strip()


def test_a_sidecar_wins_and_then_the_nearest_metadata(tmp_path):
    (tmp_path / "sub").mkdir()
    write(tmp_path, "csv", as_csv([(f"sub/{name}.wav", "far") for name in ("a.v1", "b", "c", "gone")]))
    write(tmp_path / "sub", "csv", as_csv([("a.v1.wav", "near"), ("b.wav", "near")]))
    (tmp_path / "sub/a.v1.txt").write_bytes(b"\xef\xbb\xbfside\r\ncar\r\n")
    (tmp_path / "sub/b.txt").write_text("\n")  # an empty one hides nothing
    (tmp_path / "sub/take.2.txt").write_text("frames")
    texts = Texts()

    found = texts.find(str(tmp_path), [f"sub/{name}" for name in ("a.v1.wav", "b.wav", "c.wav", "take.2", "d.wav")])

    assert list(found.values()) == ["side\ncar", "near", "far", "frames", None]
    assert texts.unused() == [str(tmp_path / "sub/gone.wav")]


@pytest.mark.parametrize("content", ["", "file_name,text\n", "file_name,text\na.wav,\n"])
def test_metadata_with_no_text_gets_a_warning(tmp_path, caplog, content):
    write(tmp_path, "csv", content)

    assert text_of(tmp_path) == ""
    assert "metadata.csv holds no text" in caplog.text


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: file.write_bytes(b"x" * 100_001), "over the limit"),
        (lambda file: file.write_text("é", encoding="utf-16"), "is not UTF-8"),
        (lambda file: file.symlink_to("not fetched"), "link to nothing"),
    ],
)
def test_a_sidecar_that_cannot_be_read_is_not_taken_for_none(tmp_path, make, cause):
    make(tmp_path / "a.txt")

    with pytest.raises(InputError, match=cause):
        text_of(tmp_path)


def test_the_column_can_be_named(tmp_path):
    write(tmp_path, "csv", "file_name,text,Raw Words\na.wav,one,1\n")

    assert text_of(tmp_path, "raw words") == "1"


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("csv", "a.wav|hello\n", "no header row with a file_name"),
        ("csv", "file_name,label\na.wav,cat\n", "Choose one of file_name, label with --text-column"),
        ("csv", "file_name,text,caption\na.wav,x,y\n", "several columns"),
        ("csv", "file_name,text,Text\na.wav,x,y\n", "two columns named text"),
        ("csv", "file_name,text,\nb.wav,x\na.wav,well, no\n", "line 3 has more cells"),
        ("csv", 'file_name,text\na.wav,"open\nb.wav,x\n', "line 2 is not valid CSV"),
        ("csv", "file_name,text\na.wav,x\na.wav,y\n", "line 3 gives a.wav a second"),
        ("csv", "file_name,text\n,x\n", "line 2 has no file_name"),
        ("csv", "file_name,text\na.wav,é\n".encode("cp1252"), "is not UTF-8"),
        ("jsonl", '{"file_name": "a.wav", "text": "x"}\n{"file', "line 2 is not JSON"),
        ("jsonl", "[1]", "line 1 is not a JSON object"),
        ("jsonl", '{"file_name": "a.wav", "text": ["x"]}', "is not text"),
        ("jsonl", '{"file_name": "a.wav", "text": "\\ud800"}', "is not text"),
        pytest.param("jsonl", json.dumps({"file_name": "a.wav", "text": "x" * 100_001}), "over the limit", id="long"),
    ],
)
def test_unclear_metadata_is_refused_by_name_and_line(tmp_path, kind, content, cause):
    write(tmp_path, kind, content)

    with pytest.raises(InputError, match=rf"metadata\.{kind}: .*{cause}"):
        text_of(tmp_path)
