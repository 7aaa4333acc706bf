"""The fixtures of all tests."""

import os
import shutil
import tempfile
from functools import partial
from typing import NamedTuple

import pytest

from mtk_assets.cli import main


@pytest.fixture(scope="session", autouse=True)
def _no_outside_world(tmp_path_factory):
    """No settings of the developer's, and a cache of the tests' own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MTK_", "DAGSTER_"))]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv(
            "TMPDIR", str(tmp_path_factory.mktemp("tmp"))
        )  # so that no test waits for a real run's device lock
        patch.setattr(tempfile, "tempdir", None)
        patch.setenv("DAGSTER_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def mtk(capsys):
    """Run the `mtk` command in this process."""

    def run(*args):
        capsys.readouterr()
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def cosmos_checkpoint(tmp_path_factory):
    from tests.support.checkpoints import write_cosmos

    return write_cosmos(tmp_path_factory.mktemp("cosmos"))


@pytest.fixture(scope="session")
def whispervq_checkpoint(tmp_path_factory):
    from tests.support.checkpoints import write_whispervq

    return write_whispervq(tmp_path_factory.mktemp("whispervq"))


@pytest.fixture(scope="session")
def mimi_checkpoint(tmp_path_factory):
    from mtk_assets.models.mimi.stand_in import build_stand_in

    build_stand_in(folder := tmp_path_factory.mktemp("mimi"))
    return folder


@pytest.fixture(scope="session")
def qwen3_checkpoint(tmp_path_factory):
    import numpy as np

    from mtk_assets.models.qwen3.stand_in import write_checkpoint

    write_checkpoint(folder := tmp_path_factory.mktemp("qwen3"), np.random.default_rng(0))
    return folder


@pytest.fixture
def speech(whispervq_checkpoint):
    """Make a speech model. Each option is a key of [speech] or [gpu]."""
    from tests.support.tokenizers import speech_model

    return partial(speech_model, checkpoint=whispervq_checkpoint)


@pytest.fixture
def update(speech):
    """Tokenize the folder `in`, which starts with three recordings of mixed length, into `out`."""
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import update_table
    from tests.support.clips import write_wav
    from tests.support.tokenizers import producer_of

    for number, name in enumerate("abc"):
        write_wav(f"in/{name}.wav", seconds=0.31 + 0.4 * number, seed=number)

    def run(model=None, out="out", root="in", locks_devices=True, **options):
        return update_table(Table(out), root, producer_of(model or speech(), locks_devices), **options)

    return run


@pytest.fixture(scope="session")
def codec_checkpoint(tmp_path_factory):
    from tests.support.codec import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def captures(tmp_path):
    """Copy some of the golden streams to a folder. 0 and 1 are clean."""

    from tests.support.codec import CODEC_GOLDENS

    def copy(*numbers):
        folder = tmp_path / "captures"
        folder.mkdir(exist_ok=True)
        for number in numbers:
            for file in (CODEC_GOLDENS / "captures").glob(f"*_{number}.*"):
                shutil.copy(file, folder)
        return folder

    return copy
