import errno
import os
import shutil
from pathlib import Path

import pytest

from mtk_assets import read_table
from mtk_assets.core.store import Store
from mtk_assets.sources.partitions import Share
from mtk_assets.tables import heartbeat
from mtk_assets.tables.layout import new_name
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import fill_share
from tests.support.clips import cut_off, write_wav
from tests.support.tokenizers import before_reading, content, counts, fail, producer_of

ALL = ("gc", "out", "--keep", 1, "--days", 0)


@pytest.fixture
def speech(loudness):
    return loudness


def files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def shards():
    return list(Path("out/cache").glob("*/*.parquet"))


@pytest.fixture
def history(update):
    """Four versions, each with a shard of its own. The last has lost a.wav."""
    update()
    Path("in/bad.wav").write_text("not sound")
    for number in range(3):
        if number == 2:
            os.rename("in/a.wav", "a.wav")
        write_wav(f"in/{number}.wav", seed=10 + number)
        update()


def test_old_versions_go_and_small_shards_become_one(history, update, mtk):
    rows, agreement = content("out"), Table("out").manifest().agreement

    assert mtk(*ALL).code == 0

    assert (Table("out").versions(), len(os.listdir("out/versions")), len(shards())) == ([4], 1, 1)
    assert content("out") == rows
    run = update()
    assert (run.counts, run.manifest.version, run.manifest.agreement) == (counts(reused=5, rejected=1), 4, agreement)
    assert content("out") == rows
    assert mtk("status", "--verify", "out").code == 0
    os.rename("a.wav", "in/a.wav")
    assert update().counts["encoded"] == 1


def test_a_dry_run_says_the_same_and_changes_nothing(history, mtk):
    before = files()

    planned = mtk(*ALL, "--dry-run").out

    assert files() == before
    assert mtk(*ALL).out == planned.replace("would ", "")
    assert mtk(*ALL).out == "Nothing to remove or merge.\n"


@pytest.mark.parametrize(("flags", "versions"), [(["--keep", 2, "--days", 0], [3, 4]), (["--keep", 1], [1, 2, 3, 4])])
def test_kept_and_recent_versions_stay_whole_with_their_cached_rows(flags, versions, history, update, mtk):
    mtk("gc", "out", *flags)

    assert Table("out").versions() == versions
    assert "a.wav" in read_table("out", versions[0]).source.tolist()
    os.rename("a.wav", "in/a.wav")
    assert update().counts["encoded"] == 0


def test_an_old_recipe_goes_with_its_last_version(update, speech, mtk):
    update()
    update(speech(digits=2))

    mtk(*ALL)

    assert len(shards()) == 1
    assert update().counts == counts(encoded=3)


def test_rows_that_wait_for_their_commit_stay(update, speech, mtk):
    update()
    write_wav("in/d.wav", seed=7)
    fill_share(Table("out"), "in", producer_of(speech()), Share(0, 1))
    write_wav("other/a.wav", seed=8)
    update(root="other")  # a later commit, which is not theirs

    mtk(*ALL)

    assert update(only_commit=True).counts == counts(reused=4)
    assert not list(Path("out").glob("cache/*/awaiting-*"))


def test_a_running_job_loses_nothing(history, update, speech, mtk):
    os.rename("a.wav", "in/a.wav")  # its rows are cached, and in no version that would be kept
    write_wav("in/d.wav", seed=7)
    said = []

    run = update(before_reading(speech(), "d.wav", lambda: said.append(mtk(*ALL).err)))

    assert "a job is at work" in said[0]
    assert run.counts["encoded"] == 1


def test_what_a_killed_job_left_goes_once_its_heartbeat_is_old(update, mtk):
    folder = update().manifest.folder
    clean = files()
    shutil.copytree(f"out/{folder}", "out/versions/000001-0000abcd")
    for name in (f"{new_name()}.parquet", f".{32 * 'a'}.tmp"):
        shards()[0].with_name(name).touch()
    Store("out").write(f"{heartbeat.FOLDER}/{new_name()}", b"1000.0")

    mtk(*ALL)

    assert files() == clean


def test_a_slow_writer_cannot_commit_a_version_whose_manifest_gc_has_removed(update, speech, mtk, monkeypatch):
    monkeypatch.setattr(heartbeat, "DEAD_SECONDS", 0)
    update()
    write_wav("in/d.wav", seed=7)

    def others_go_by():
        for number in range(2):
            write_wav(f"in/{number}.wav", seed=10 + number)
            update(locks_devices=False)
        mtk(*ALL)

    update(before_reading(speech(), "d.wav", others_go_by))

    assert min(Table("out").versions()) == 3
    assert len(read_table("out")) == 6


def test_a_folder_that_is_no_table_is_refused_and_left_alone(mtk):
    for name in ("versions/mine.txt", "cache/x/mine.parquet"):
        Store("out").write(name, b"mine")
    before = files()

    found = mtk(*ALL)

    assert (found.code, files()) == (2, before)
    assert "is no table or dataset" in found.err


def test_a_full_disk_can_be_freed(history, mtk, monkeypatch):
    monkeypatch.setattr("mtk_assets.core.store._write_through", lambda *_: fail(OSError(errno.ENOSPC, "No space left")))

    mtk(*ALL)

    assert Table("out").versions() == [4]


def test_a_kept_version_with_a_damaged_list_keeps_its_rows(history, update, mtk):
    cut_off(*Path("out", Table("out").manifest(3).folder, "sources.parquet").iterdir())

    assert mtk("gc", "out", "--keep", 2, "--days", 0).code == 0

    os.rename("a.wav", "in/a.wav")
    assert update().counts["encoded"] == 0
