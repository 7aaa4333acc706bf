"""A row is as trusted as the check that covered it."""

import shutil

import numpy as np
import pytest

from mtk_assets import CheckFailed, read_table
from mtk_assets.pipeline import verifier
from mtk_assets.tables import withdrawal
from tests.support.rounding import Rounding, write_values, wrong_above
from tests.support.tokenizers import counts, fail, ids_by_source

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
        patch.setattr(withdrawal, "_remove_unpublished", lambda *_: fail(SystemExit))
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
