import shutil
from pathlib import Path

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtk_assets import InputError
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.parity.tokens.comparison import open_ids
from mtk_assets.parity.tokens.sweep import START, SweepReport, rows_after, sweep_table
from tests.support.rounding import Rounding, draw_ids, make_table, write_values

SOURCES = {"long.wav": draw_ids(500, 1), "short.wav": draw_ids(130, 2), "copy.wav": draw_ids(130, 2)}


def sweep(earlier=None, model=None, **settings):
    return sweep_table(open_ids("table"), model or Rounding(), ParitySettings(**settings), earlier)


def with_fractions(fraction, count, start=0):
    """Values of which some lie `fraction` above their id."""
    values = draw_ids(1000).clip(max=900).astype(float)
    values[start : start + count] += fraction
    return {"one.wav": values}


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        yield connection


@settings(max_examples=15)
@given(counts=st.dictionaries(st.sampled_from("abcde"), st.integers(1, 6), min_size=1), size=st.integers(1, 9))
def test_sweeps_take_every_row_before_any_again(connection, counts, size):
    connection.execute("CREATE OR REPLACE TABLE contents (digest TEXT, size INT)")
    connection.executemany("INSERT INTO contents VALUES (?, ?)", list(counts.items()))
    cursor, taken = START, []
    rows = {(number, digest) for digest, count in counts.items() for number in range(count)}
    while len(taken) < 2 * len(rows):
        taken += rows_after(connection, cursor, size)
        cursor = taken[-1]
    assert set(taken[: len(rows)]) == set(taken[len(rows) : 2 * len(rows)]) == rows


def test_coverage_grows_until_every_row_was_seen():
    make_table("table", SOURCES)
    sweeps = [sweep(sample_rows=2)]
    for _ in range(4):
        sweeps.append(sweep(sweeps[-1], sample_rows=2))
    assert [one.coverage for one in sweeps] == pytest.approx([2 / 7, 4 / 7, 6 / 7, 1, 1])
    assert len({(row.source, row.row) for one in sweeps for row in one.sample}) == 7
    assert len({row.source for row in sweeps[0].sample}) == 2
    assert all((one.fault, one.equal_share, one.drift) == (None, 1, None) for one in sweeps)


def test_coverage_counts_only_rows_that_were_checked_and_are_still_held():
    make_table("table", SOURCES)
    first = sweep(sample_rows=6)
    make_table("table", {f"new{number}.wav": draw_ids(100, 10 + number) for number in range(3)})

    wrapped = sweep(first, sample_rows=2)

    seen = {(row.source, row.row) for row in first.sample + wrapped.sample}
    assert wrapped.coverage == len(seen) / 10 < 1
    shutil.rmtree("table/cache")
    make_table("table", {}, Rounding(offset=1))
    assert sweep(wrapped).coverage == 0


def test_a_table_of_another_recipe_is_not_swept():
    make_table("table", SOURCES, Rounding(version=0))

    with pytest.raises(InputError, match="made with another code_version"):
        sweep()


def test_near_ties_pass_unless_there_are_too_many():
    make_table("table", with_fractions(0.4999, 3), Rounding(offset=2e-4))
    found = sweep()
    assert (found.fault, found.total("near_ties"), found.total("faults")) == (None, 3, 0)
    assert "Too many" in sweep(min_equal_share=0.999).fault
    make_table("table", with_fractions(0.4999, 30), Rounding(offset=2e-4))
    assert "Too many" in sweep().fault


def test_a_fault_is_reached_and_then_keeps_failing():
    make_table("table", with_fractions(0.4, 1, start=512), Rounding(offset=0.2))
    first = sweep(sample_rows=4)
    second = sweep(first, sample_rows=4)
    assert first.fault is None
    assert "one.wav, row 5" in second.fault
    assert "position 12" in second.fault
    assert (second.total("faults"), second.sample[1].distance) == (1, pytest.approx(0.1))
    assert sweep(second, sample_rows=4).fault == second.fault


def test_a_lossy_table_is_judged_by_its_own_gate():
    make_table("table", with_fractions(0.4, 50), Rounding(offset=0.2, precision="bf16"))
    found = sweep(model=Rounding(precision="bf16"))
    assert (found.fault, found.total("unequal"), found.total("near_ties")) == (None, 50, 0)


def test_ids_outside_the_codebook_are_faults():
    make_table("table", SOURCES, Rounding(offset=1000))
    found = sweep()
    assert found.total("faults") == found.total("ids") == 630


def test_a_sweep_that_compared_nothing_shows_nothing_as_equal():
    make_table("table", SOURCES)
    shutil.rmtree("table-sources")
    found = sweep()
    assert "no row" in found.fault
    assert found.equal_share is None
    assert "3 sources could not be checked (3 missing since tokenizing)" in found.summary


def test_sources_that_could_not_be_checked_are_counted_and_no_longer_covered():
    make_table("table", {f"{number}.wav": draw_ids(50, number) for number in range(3)})
    first = sweep()
    write_values("table-sources/0.wav", draw_ids(50, 9))
    Path("table-sources/1.wav").unlink()

    found = sweep(first)

    assert (first.coverage, first.left_out, found.fault, found.coverage) == (1, "", None, 1 / 3)
    assert SweepReport(passed=True, stand_in=False, sweeps={"speech": found}).summary == (
        "Equal to the reference: 50 of 50 sampled ids. speech: 2 sources could not be checked (1 changed, 1 missing "
        "since tokenizing), such as 0.wav. Restore the media, or materialize the table to bring it up to date."
    )


def test_media_that_has_changed_or_gone_is_skipped_and_other_rows_take_its_place(caplog):
    make_table("table", {f"{number}.wav": draw_ids(50, number) for number in range(5)})
    write_values("table-sources/0.wav", draw_ids(50, 9))
    write_values("table-sources/new.wav", draw_ids(50, 10))
    Path("table-sources/1.wav").unlink()

    found = sweep(sample_rows=5)

    assert (found.fault, sorted(row.source for row in found.sample)) == (None, ["2.wav", "3.wav", "4.wav"])
    assert "0.wav: has changed" in caplog.text
    assert len(sweep(found, sample_rows=3).sample) == 3


def test_a_long_source_that_is_gone_does_not_hold_the_sweep_up():
    make_table("table", {"long.wav": draw_ids(30_000), "short.wav": draw_ids(50)})
    first = sweep(sample_rows=2)
    Path("table-sources/long.wav").unlink()

    found = sweep(first, sample_rows=2)

    assert (found.fault, [row.source for row in found.sample]) == (None, ["short.wav"])


def test_drift_is_from_the_last_other_recipe_on_unchanged_sources():
    make_table("table", with_fractions(0.4, 50) | SOURCES, Rounding(offset=0.2, version=0))
    make_table("table", {})
    make_table("table", {"long.wav": draw_ids(300, 9)})
    found = sweep()
    assert (found.fault, found.drift.a, found.drift.b) == (None, "table@1", "table@3")
    assert (found.drift.ids, found.drift.equal, found.drift.recipe_changes) == (1260, 1210, {"code_version": (0, 1)})

    shutil.rmtree(min(Path("table/versions").iterdir()))
    assert sweep().drift is None
