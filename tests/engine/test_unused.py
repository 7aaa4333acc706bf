"""Which of the group's files `mtk gc` may delete."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mtk_assets.core.retention import Retention
from mtk_assets.engine.backends.cpu import CpuBackend
from mtk_assets.engine.layout import unused_engines
from tests.support.engine_builders import mixing_rows, write_model

LATER = Retention(keep=1, since=time.time() + 86400)


@pytest.fixture
def size(mtk, clip):
    """Profile the model of this seed. Gives the files that its two engines added."""

    def run(seed, code=0, last=None):
        before = set(Path("out").absolute().glob("*/model-*"))
        model = write_model("model.onnx", seed=seed, last=last)
        result = mtk("engine", "profile", model, clip, "--out", "out", "--max-streams", 2, "--target-fps", 0.001)
        assert result.code == code, result.err
        return set(Path("out").absolute().glob("*/model-*")) - before

    return run


def age(folder):
    for path in Path(folder).rglob("*"):
        os.utime(path, (1000, 1000), follow_symlinks=False)


def test_an_old_models_engines_are_unused_and_the_new_models_need_no_rebuild(size):
    old = size(0)
    assert unused_engines("out", LATER) == []
    size(1)

    unused = unused_engines("out", LATER)

    assert (set(unused), len(unused)) == (old, 4)
    for path in unused:
        path.unlink()
    assert size(1) == set()


def test_a_build_that_is_running_is_safe_at_any_age(size, monkeypatch):
    build, seen = CpuBackend.build, []
    monkeypatch.setattr(CpuBackend, "build", lambda *args: (seen.append(unused_engines("out", LATER)), build(*args)))

    size(0)

    assert seen == [[], []]


def test_use_counts_and_not_age(size):
    size(0)
    second = size(1)
    size(2)
    age("out")
    size(0)
    size(2)

    assert set(unused_engines("out", Retention(1, 2000))) == second
    assert unused_engines("out", Retention(1, 500)) == []


def test_the_last_good_engine_and_a_users_own_stay_even_in_a_moved_folder(size):
    (mine,) = (path for path in size(0) if path.name.endswith("-b1-2.onnx"))
    mine.write_text("the user's")
    size(1, code=1, last=mixing_rows())
    shutil.move("out", "moved")

    assert unused_engines("moved", LATER) == []


def test_a_killed_builds_remains_go_but_not_a_running_ones():
    killed, running = (Path("out/dynamic_engine", name).absolute() for name in (".draft-killed", ".draft-running"))
    killed.mkdir(parents=True)
    running.mkdir()
    log = killed.with_name("model-0-b1-32.engine.log")
    for file in (log, running / "model.engine"):
        file.touch()
    age("out")
    (running / "model.engine").write_text("growing")

    assert unused_engines("out", Retention(1, 2000)) == [log, killed]


@pytest.mark.parametrize("root", ["absent", "s3://bucket/mtk"])
def test_a_root_with_no_engines(root):
    assert unused_engines(root, LATER) == []


def test_it_imports_nothing_heavy():
    script = "import sys, mtk_assets.engine.layout; print({'onnx', 'av', 'torch', 'dagster'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_gc_removes_what_is_unused(size, mtk, monkeypatch):
    monkeypatch.setenv("MTK_STORAGE_ROOT", "out")
    old, new = size(0), size(1)

    assert mtk("gc", "--days", 0, "--keep", 2).code == 0
    assert all(path.exists() for path in old | new)
    assert mtk("gc", "--days", 0, "--keep", 1).code == 0

    assert {path for path in old | new if path.exists()} == new
