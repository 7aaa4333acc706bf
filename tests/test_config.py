import os
from pathlib import Path

import pytest

from mtk_assets.config import load_config
from mtk_assets.core.store import Store
from mtk_assets.demo import DEMO, MARKER, config_or_demo, require_no_real_data
from mtk_assets.errors import InputError
from mtk_assets.tables.table import Table

CLEAN = '[gpu]\nbatch_size = 4\n\n[video]\nsources = "clips"\nconvention = "aspect"\n'


def test_flags_win_over_variables_and_those_over_the_file(monkeypatch):
    Path("mtk.toml").write_text('[gpu]\nbatch_size = 4\ndevice = "cuda:1"\nprecision = "bf16"\n')
    monkeypatch.setenv("MTK_GPU_BATCH_SIZE", "5")
    monkeypatch.setenv("MTK_GPU_DEVICE", "cuda:2")

    gpu = load_config(gpu={"device": "cpu", "batch_size": None}).gpu

    assert (gpu.device, gpu.batch_size, gpu.precision) == ("cpu", 5, "bf16")


def test_paths_start_from_the_file_unless_they_were_typed(tmp_path, monkeypatch):
    (tmp_path / "project/weights/mine").mkdir(parents=True)
    (tmp_path / "project/mtk.toml").write_text('[video]\nsources = "clips"\ncheckpoint = "weights/mine"\n')
    monkeypatch.setenv("MTK_CONFIG", "project/mtk.toml")

    config = load_config(speech={"sources": "talks"})

    assert config.video.sources == str(tmp_path / "project/clips")
    assert config.video.checkpoint == str(tmp_path / "project/weights/mine")
    assert config.storage.root == str(tmp_path / "project/mtk-data")
    assert config.speech.sources == str(tmp_path / "talks")
    assert config.speech.checkpoint == "zai-org/GLM-TTS"


def test_a_file_saved_on_windows_gives_the_same_settings():
    Path("mtk.toml").write_text(CLEAN)
    clean = load_config()
    Path("mtk.toml").write_bytes(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"))

    assert load_config() == clean
    assert clean.gpu.batch_size == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[video]\nsorces = 'x'", "video.sorces is not a setting. Did you mean video.sources?"),
        (b"[vidoe]\nsources = 'x'", "Did you mean video.sources?"),
        (b"device = 'cpu'", "outside any [section]. Did you mean gpu.device?"),
        (b"[gpu]\nprecision = 'int8'", "gpu.precision cannot be 'int8'"),
        (b"[gpu]\nbatch_size = 0", "gpu.batch_size cannot be 0"),
        (b"[video]\nsources = ''", "video.sources cannot be ''"),
        (b"[video]\nmax_rejected_share = nan", "max_rejected_share cannot be nan"),
        (b"[gpu\n", "is not valid TOML"),
        ("[gpu] # é".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message):
    Path("mtk.toml").write_bytes(text)

    with pytest.raises(InputError, match=r"mtk\.toml: ") as raised:
        load_config()

    assert message in str(raised.value)


def test_a_misspelt_variable_suggests_the_right_one(monkeypatch):
    monkeypatch.setenv("MTK_GPU_DEVISE", "cpu")

    with pytest.raises(InputError, match=r"MTK_GPU_DEVISE: is not a setting\. Did you mean MTK_GPU_DEVICE"):
        load_config()


def test_the_variables_of_kubernetes_and_of_other_programs_are_no_error(monkeypatch, caplog):
    for name in ("SERVICE_HOST", "PORT", "GPU_SERVICE_PORT_HTTP", "HUB_PORT_80_TCP_ADDR", "TEAM"):
        monkeypatch.setenv(f"MTK_{name}", "x")

    load_config()

    assert [message.split()[0] for message in caplog.messages] == ["MTK_TEAM"]


@pytest.mark.parametrize("names", [["VIDEO_SOURCES", "STORAGE_ROOT"], ["VIDEO_SOURCES"], ["STORAGE_ROOT"]])
def test_variables_that_name_the_users_own_data_turn_the_demo_off(names, monkeypatch):
    monkeypatch.setenv("MTK_GPU_DEVICE", "cpu")
    assert config_or_demo().video.checkpoint == "stand-in"
    for name in names:
        monkeypatch.setenv(f"MTK_{name}", "mine")

    assert "stand-in" not in config_or_demo().model_dump_json()


def test_the_demo_is_moved_only_to_an_empty_folder_or_one_that_it_has_used(monkeypatch):
    def demo_in(root):
        monkeypatch.setenv("MTK_STORAGE_ROOT", root)
        require_no_real_data(load_config(DEMO))

    demo_in("new")
    for root in ("new", "mine"):
        Store(root).write("bs_opt/profile.json", b"{}")

    demo_in("new")
    with pytest.raises(InputError, match="points the demo at your own data"):
        demo_in("mine")
    assert os.listdir("mine") == ["bs_opt"]


@pytest.mark.parametrize("was_the_demos", [False, True])
def test_the_demo_is_not_moved_onto_a_real_table(was_the_demos, update, mtk, monkeypatch):
    if was_the_demos:
        Store("mine").write(MARKER, b"")
    update(out="mine/whispervq_tokens")
    monkeypatch.setenv("MTK_STORAGE_ROOT", "mine")

    found = mtk("demo")

    assert (found.code, Table("mine/whispervq_tokens").versions()) == (2, [1])
    assert "MTK_STORAGE_ROOT: points the demo at your own data" in found.err


CORPORA = """
speech = {sources = "all", deps = ["raw"], checkpoint = "team/a", revision = "v1", max_seconds = 9, channel = 1}
training = {out = "sets/all", val_share = 0.5}
corpus.talks.speech = {sources = "talks", channel = "mix"}
corpus.books.speech = {sources = "books", checkpoint = "team/b"}
corpus.films.video = {sources = "films"}
"""


def test_a_corpus_inherits_all_but_sources_and_output(tmp_path, monkeypatch):
    Path("mtk.toml").write_text(CORPORA)
    monkeypatch.setenv("MTK_SPEECH_CHANNEL", "2")
    monkeypatch.setenv("MTK_SPEECH_SOURCES", "other")
    monkeypatch.chdir(tmp_path.parent)

    top, talks, books, films = load_config(tmp_path / "mtk.toml").corpora.values()

    assert (talks.speech.sources, talks.storage.root) == (f"{tmp_path}/talks", f"{tmp_path}/mtk-data/talks")
    assert (talks.speech.max_seconds, talks.training.val_share) == (9, 0.5)
    assert (talks.speech.deps, talks.training.out, films.speech.sources) == ([], None, None)
    assert [corpus.speech.channel for corpus in (top, talks, books)] == [2, "mix", 2]
    assert (talks.speech.revision, books.speech.revision) == ("v1", None)  # a pin belongs to its checkpoint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[corpus.common-voice.speech]\nsources = 'a'", "Write [corpus.common_voice.speech], and under it sources ="),
        ("[corpus.'my talks'.mimi]\nsources = 'a'", "Write [corpus.my_talks.mimi]"),
        ("[corpus.a.video]\ncheckpoint = 'a/b'", "corpus a has no sources. Write [corpus.a.video]"),
        ("[corpus.'café'.speech]\nsources = 'a'", "cannot be called 'café': Dagster takes letters, digits and _."),
        ("[corpus.mimi_tokens.mimi]\nsources = 'a'", "mimi_tokens, which is an asset's folder"),
        ("[video]\nsources = ['a', 'b']", "For several, make each a corpus. Write [corpus.NAME.video], and under it"),
        ("[corpus.a.mimi]\nsources = ['a']", "corpus.a.mimi.sources cannot be ['a']: it is one folder"),
        ("[corpus.speech]\nsources = 'a'", "Write [corpus.NAME.speech]"),
        ("[corpus.a]\nsources = 'a'", "Write [corpus.a.speech]"),
        ("[corpus]\nsources = 'a'", "Write [corpus.NAME.speech]"),
        ("[[corpus]]\nname = 'a'", "Write [corpus.NAME.speech]"),
        ("[[corpus.a.speech]]\nsources = 'a'", "Write [corpus.a.speech]"),
        ("[corpus.a.gpu]\ndevice = 'cpu'", "corpus.a.gpu is not one of a corpus's sections: video, speech"),
        ("[corpus.a.speech]\nsorces = 'a'", "Did you mean corpus.a.speech.sources?"),
        ("[corpus.a.training]\nweight = 1", "corpus a has no sources. Write [corpus.a.speech]"),
        ("corpus.a = {mimi.sources = 'a', training.weight = -1}", "corpus.a.training.weight cannot be -1"),
        ("corpus.a.mimi.sources = 'a'\ncorpus.A.mimi.sources = 'b'", "corpora a and A would share a folder"),
        ("[speech]\ndeps = ['raw//a']", "speech.deps cannot be ['raw//a']"),
        (
            "corpus.a = {mimi.sources = 'a', training.out = 'x'}\n"
            "corpus.b = {mimi.sources = 'b', training.out = 'y/../x'}",
            'Give each its own, as in [corpus.b.training] out = "datasets/b"',
        ),
        (
            "mimi.sources = 'a'\ncorpus.b = {mimi.sources = 'b', training.out = 'mtk-data/energon_dataset'}",
            "the top-level sections and corpus b both write to",
        ),
    ],
)
def test_a_mistake_in_a_corpus_is_shown_the_right_form(text, message):
    Path("mtk.toml").write_text(text)

    with pytest.raises(InputError, match=r"mtk\.toml: ") as raised:
        load_config()

    assert message in str(raised.value)
