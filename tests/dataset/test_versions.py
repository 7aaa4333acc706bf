import gc
import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mtk_assets.core.retention import Retention
from mtk_assets.dataset import AVLMDataModule
from mtk_assets.dataset.export import build, export
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.versions import INFO, all_versions, pins, unused_versions
from mtk_assets.errors import InputError
from mtk_assets.tables.table import Table
from tests.support.corpora import put, refs, tokenize

LINK = Path("out")


def export_with(*names):
    shutil.rmtree("media", ignore_errors=True)
    for name in names:
        put(f"media/{name}.wav", speech=5)
    return export(refs(tokenize("media", ["speech"])), LINK, TrainingSettings(val_share=0)).folder


def unused(keep=0, older_than=math.inf):
    return [folder.absolute() for folder in unused_versions(LINK, Retention(keep, older_than))]


def made_from():
    return sorted((pin.location, pin.version) for pin in pins(all_versions(LINK)))


def test_versions_go_by_when_they_were_last_current():
    assert (unused(), made_from()) == ([], [])
    first, second, third = (export_with(*names) for names in ("a", "ab", "abc"))
    for time, folder in enumerate((first, second, third), 1):
        os.utime(folder, (time, time))
    os.mkdir("out.versions/my notes")
    assert (unused(), unused(keep=2), unused(keep=3), unused(older_than=1.5)) == ([second, first], [first], [], [first])

    assert export_with("a") == first

    assert (unused(), unused(keep=2)) == ([third, second], [second])
    assert unused(older_than=1000) == [second]  # the third was built long ago, but current until now
    assert made_from() == [(os.path.realpath("media-speech"), version) for version in (1, 2, 3)]


def test_a_version_is_in_use_while_a_module_or_its_loader_lives():
    old = export_with("a")
    module = AVLMDataModule(LINK, num_workers=0)
    state = pickle.loads(pickle.dumps(module)).state_dict()  # a trainer that spawns its ranks pickles it
    export_with("a", "b")
    assert unused() == []

    loader = module.train_dataloader()
    del module
    gc.collect()
    assert unused() == []
    del loader
    gc.collect()
    assert unused() == [old]

    resumed = AVLMDataModule(LINK, num_workers=0)
    with pytest.warns(UserWarning, match="Resuming on the version"):
        resumed.load_state_dict(state)
    assert unused() == []


def test_a_version_is_in_use_while_an_export_returns_to_it(monkeypatch):
    old, _ = export_with("a"), export_with("a", "b")
    seen = [unused()]
    monkeypatch.setattr(build, "make_current", lambda *_: seen.append(unused()))

    export_with("a")

    assert seen == [[old], []]


def test_a_half_removed_version_needs_no_table_and_a_damaged_one_is_an_error():
    old, new = export_with("a"), export_with("a", "b")
    (old / INFO).unlink()
    assert (unused(), [version for _, version in made_from()]) == ([old], [2])

    (new / INFO).write_text("{")
    with pytest.raises(InputError, match=r"mtk\.json: is damaged"):
        made_from()


def test_it_imports_nothing_heavy():
    script = "import sys, mtk_assets.dataset.versions; sys.exit(bool({'torch', 'numpy', 'pyarrow'} & set(sys.modules)))"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_gc_keeps_the_table_version_of_each_export_that_it_keeps(mtk):
    old, new = export_with("a"), export_with("a", "b")
    for name in "cd":
        put(f"media/{name}.wav", speech=5)
        tokenize("media", ["speech"])
    command = ["gc", "media-speech", LINK, "--keep", 1, "--days", 0]

    planned = mtk(*command, "--dry-run").out

    assert old.exists()
    assert mtk(*command).out == planned.replace("would ", "")
    assert (all_versions(LINK.absolute()), Table("media-speech").versions()) == ([new], [2, 4])


@pytest.mark.parametrize("has_digest", [True, False])
def test_a_moved_table_and_dataset_keep_their_pin(mtk, has_digest):
    os.mkdir("old")
    put("old/media/a.wav", speech=5)
    export(refs(tokenize("old/media", ["speech"])), "old/out", TrainingSettings(val_share=0))
    if not has_digest:  # as the first release wrote it
        info = json.loads(Path("old/out", INFO).read_text())
        del info["tables"]["speech"]["digest"]
        Path("old/out", INFO).write_text(json.dumps(info))
    for name in "bc":
        put(f"old/media/{name}.wav", speech=5)
        tokenize("old/media", ["speech"])
    os.rename("old", "new")

    assert mtk("gc", "new/media-speech", "new/out", "--keep", 1, "--days", 0).code == 0
    assert Table("new/media-speech").versions() == [1, 3]


def test_gc_leaves_a_users_file_in_a_version_that_it_removes(mtk):
    old = export_with("a")
    (old / "README.md").write_text("mine")
    export_with("a", "b")
    command = ["gc", LINK, "--keep", 1, "--days", 0]

    assert "except 1 file that mtk does not list, such as README.md" in mtk(*command).out

    assert [path.name for path in old.iterdir()] == ["README.md"]
    assert "Nothing to remove" in mtk(*command).out
    assert (export_with("a") / "README.md").read_text() == "mine"
