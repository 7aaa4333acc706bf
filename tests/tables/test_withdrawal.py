"""A row is as trusted as the check that covered it."""

import errno
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from mtk_assets import CheckFailed, MtkError, read_table
from mtk_assets.core.store import Store
from mtk_assets.pipeline import verifier
from mtk_assets.sources.partitions import Share
from mtk_assets.tables import withdrawal
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import fill_share
from tests.support.rounding import Rounding, write_values, wrong_above
from tests.support.tokenizers import before_reading, counts, fail, ids_by_source, producer_of

LATE = {f"late{number}.wav": [*range(49), 900 + number] for number in range(4)}


@pytest.fixture(autouse=True)
def _sources_of_which_the_last_show_a_fault(monkeypatch):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)
    for name, values in LATE.items():
        write_values(f"in/{name}", values)


def interrupted_after_its_early_check(tokenize):
    def fault(batch):
        return fail(KeyboardInterrupt) if batch[0].max() == 902 else wrong_above(500)(batch)

    with pytest.raises(KeyboardInterrupt):
        tokenize(Rounding(fault=fault))


def failed(tokenize):
    with pytest.raises(CheckFailed, match="does not match the reference"):
        tokenize(Rounding(fault=wrong_above(500)))


def is_right():
    return all(ids == np.fromfile(f"in/{name}").tolist() for name, ids in ids_by_source(read_table("out")).items())


@pytest.mark.parametrize("path", ["reference", "fast"])
def test_a_failed_check_withdraws_the_rows_of_an_interrupted_run(path, tokenize):
    interrupted_after_its_early_check(tokenize)
    failed(tokenize)

    assert tokenize(Rounding(path=path)).counts == counts(encoded=7)
    assert is_right()


def test_the_reference_path_takes_no_row_from_a_faulty_run_that_came_after_the_failure(tokenize):
    failed(tokenize)
    interrupted_after_its_early_check(tokenize)

    assert tokenize(Rounding(path="reference")).manifest.evidence == "made by the reference path"
    assert is_right()


def test_a_withdrawal_that_was_killed_is_finished_by_the_next_run(tokenize, monkeypatch):
    interrupted_after_its_early_check(tokenize)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "remove", lambda *_: fail(SystemExit))
        with pytest.raises(SystemExit):
            tokenize(Rounding(fault=wrong_above(500)))

    tokenize()

    assert is_right()


def test_published_rows_stay_though_gc_has_merged_them_with_wrong_ones(tokenize, mtk):
    write_values("first/z.wav", range(50, 100))
    tokenize(root="first")
    shutil.copy("first/z.wav", "in")
    interrupted_after_its_early_check(tokenize)
    assert "as one" in mtk("gc", "out").out
    failed(tokenize)

    assert tokenize().counts == counts(encoded=7, reused=1)
    assert is_right()


def test_a_source_that_was_published_is_not_trusted_from_another_shard(tokenize):
    tokenize()
    shutil.rmtree("out/cache")
    interrupted_after_its_early_check(tokenize)
    failed(tokenize)

    assert tokenize().counts == counts(encoded=4, reused=3)
    assert is_right()


def test_a_clip_much_longer_than_those_checked_is_checked_before_its_rows_are_kept(tokenize):
    write_values("in/late1.wav", range(100))

    with pytest.raises(CheckFailed, match=r"^late1\.wav"):
        tokenize(Rounding(fault=lambda batch: [data + (len(data) > 50) for data in batch]))


def with_an_unseen_fault():
    """Wrong in late0.wav alone, which is neither among the first items nor the last."""
    return Rounding(fault=lambda batch: [data + (data.max() == 900) for data in batch])


def test_a_run_that_was_at_work_during_a_failure_publishes_nothing(tokenize):
    with pytest.raises(CheckFailed, match="another run of the same recipe failed its check"):
        tokenize(before_reading(with_an_unseen_fault(), "late2.wav", lambda: failed(tokenize)))

    assert not Table("out").versions()
    assert tokenize().counts == counts(encoded=7)
    assert is_right()


@pytest.mark.parametrize("gc", [False, True])
def test_the_rows_of_a_job_that_was_at_work_during_a_failure_are_not_reused(gc, tokenize, mtk):
    write_values("first/z.wav", range(50, 100))
    tokenize(root="first")
    model = before_reading(with_an_unseen_fault(), "late2.wav", lambda: failed(tokenize))
    fill_share(Table("out"), "in", producer_of(model, locks_devices=False), share=Share(0, 1))
    if gc:
        assert "as one" in mtk("gc", "out").out

    assert tokenize().counts == counts(encoded=7)
    assert is_right()


def test_a_reference_run_gives_up_the_rows_that_it_had_reused_when_another_run_fails(tokenize):
    interrupted_after_its_early_check(tokenize)
    others = [lambda: failed(tokenize)]

    tokenize(before_reading(Rounding(path="reference"), "late3.wav", lambda: others and others.pop()()))

    assert is_right()


def test_a_run_with_nothing_to_do_does_not_end_the_doubt(tokenize):
    write_values("first/z.wav", range(50, 100))
    tokenize(root="first")
    failed(tokenize)
    interrupted_after_its_early_check(tokenize)
    assert tokenize(root="first").manifest.version == 1

    assert tokenize(Rounding(path="reference")).counts == counts(encoded=7)
    assert is_right()


def test_a_listing_that_fails_lets_no_withdrawn_row_through(tokenize, monkeypatch):
    interrupted_after_its_early_check(tokenize)
    failed(tokenize)
    (folder,), scandir = Path("out/cache").glob("?" * 16), os.scandir
    errors = [OSError(errno.EIO, "Input/output error")]
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "scandir", lambda path: fail(errors.pop()) if errors and folder.name in str(path) else scandir(path)
        )
        with pytest.raises(OSError, match="Input/output error"):
            tokenize()

    assert tokenize().counts == counts(encoded=7)
    assert is_right()


def test_after_a_failure_new_jobs_share_their_rows_and_old_rows_are_compared_once(tokenize, monkeypatch):
    write_values("first/z.wav", range(50, 100))
    tokenize(root="first")
    failed(tokenize)
    fill_share(Table("out"), "in", producer_of(Rounding(), locks_devices=False), share=Share(0, 1))
    shutil.copy("first/z.wav", "in")
    monkeypatch.setattr(withdrawal, "_published_rows", lambda *_: fail(AssertionError))

    assert tokenize(only_commit=True).counts == counts(reused=8)


def test_a_damaged_record_of_a_failure_is_not_taken_for_none(tokenize):
    failed(tokenize)
    interrupted_after_its_early_check(tokenize)
    next(Path("out").glob("cache/*/failed-check")).write_bytes(b"")

    assert tokenize().counts == counts(encoded=7)


def test_a_machine_whose_clock_is_behind_still_withdraws_the_rows_of_others(tokenize, monkeypatch):
    fill_share(Table("out"), "in", producer_of(with_an_unseen_fault(), locks_devices=False), share=Share(0, 1))
    write_values("other/a.wav", [900])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda now=time.time_ns: now() - 600 * 10**9)
        with pytest.raises(CheckFailed):
            tokenize(Rounding(fault=wrong_above(500)), root="other")

    with pytest.raises(MtkError, match="have no rows by this recipe yet"):
        tokenize(only_commit=True)
