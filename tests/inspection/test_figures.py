from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from mtk_assets import read_table
from mtk_assets.inspection.figures import Figures
from mtk_assets.tables.overview import Cause, rejects_by_cause
from tests.support.corpora import put, tokenize


def figures_of(table, samples=3):
    return Figures(table, table.manifest(), samples, sample_seconds=10)


def test_the_figures_are_those_of_all_parts_and_the_samples_do_not_depend_on_the_parts(monkeypatch):
    monkeypatch.setattr("mtk_assets.tables.build.FILE_IDS", 1)
    seconds = [2, 2.96, 3.04, 4, 60, 70]
    for number, length in enumerate(seconds):
        for folder in ("grown", "whole"):
            put(f"{folder}/{number}.wav", speech=round(length * 25))
        table = tokenize("grown", ["mimi"])["mimi"]

    figures = figures_of(table)

    assert len(list(table.parts(table.manifest()))) > 2
    assert figures.seconds == pytest.approx(sum(seconds))
    assert [bin for bin in figures.lengths if bin.sources] == [(2, 3, 2), (3, 5, 2), (60, 120, 2)]
    frames = np.concatenate(read_table("grown-mimi").ids).reshape(-1, 4)
    for use, ids in zip(figures.codebooks, frames.T, strict=True):
        shares = np.array(list(Counter(ids).values())) / len(ids)
        assert use == pytest.approx((len(shares), np.prod(shares**-shares), shares.max()))
    assert figures.chosen == figures_of(tokenize("whole", ["mimi"])["mimi"]).chosen
    assert len(figures.chosen) == 3
    longest = figures_of(table, samples=6).chosen[-1]
    assert (longest.seconds, longest.ids, len(longest.rows)) == (70, 3500, 1)


def test_a_length_on_the_edge_of_a_bin_is_in_that_bin():
    put("in/clip.mp4", chunks=75)

    assert figures_of(tokenize("in", ["video"])["video"]).lengths == [(20, 30, 1)]


def test_causes_that_differ_only_in_their_numbers_are_one():
    causes = ["has 7 frames.", *(f"has a damaged h264 frame at {n}.25 s." for n in range(4)), "has 7 frames."]

    found = rejects_by_cause(pa.table({"source": list("abcdef"), "cause": causes}))

    assert found == [Cause("has a damaged h264 frame at N s.", 4, list("bcd")), Cause("has 7 frames.", 2, list("af"))]
