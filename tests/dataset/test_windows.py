from fractions import Fraction

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from mtk_assets.dataset.export.windows import cut, frames_per_chunk
from mtk_assets.dataset.loading.batches import first_fit

clock = st.builds(Fraction, st.integers(0, 10**8), st.sampled_from([1000, 15360, 44100, 90000]))


@given(clock, st.integers(-30, 30), st.sampled_from([0, Fraction(1, 90000), Fraction(-1, 90000)]), st.integers(1, 30))
@example(Fraction(0), 0, 0, 30)
def test_floats_place_each_id_where_exact_fractions_do(video_start, lag, nudge, chunks):
    chunk_starts = [video_start + Fraction(8 * n, 30) for n in range(chunks)]
    speech_start = video_start + Fraction(lag, 75) + nudge
    owners = [max(sum(t <= speech_start + Fraction(j, 25) for t in chunk_starts) - 1, 0) for j in range(200)]

    found = frames_per_chunk(np.array(chunk_starts, float), float(speech_start) + 0.04 * np.arange(200))

    assert found == [owners.count(n) for n in range(chunks)]


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=60), min_size=1, max_size=8), st.integers(8, 12), st.integers(0, 90)
)
def test_windows_hold_everything_in_order_and_none_is_too_long(after, chunk_ids, spare):
    limit, widths, order = chunk_ids + 2 + spare, np.array([1, 8, 3]), []
    for steps in cut(chunk_ids, [np.array(frames, int) for frames in after], widths, limit):
        tokens = sum(chunk * (chunk_ids + 2) + widths[frames].sum() + 2 * len(set(frames)) for chunk, frames in steps)
        assert 0 < tokens <= limit
        order += [item for chunk, frames in steps for item in ["chunk"] * chunk + frames.tolist()]

    assert order == [item for frames in after for item in ("chunk", *frames)]


def test_a_window_is_filled_to_the_last_token():
    def counts(limit):
        after = [np.zeros(count, int) for count in (7, 7, 6)]
        return [[len(frames) for _, frames in steps] for steps in cut(200, after, np.array([1]), limit)]

    assert (counts(422), counts(421)) == ([[7, 7], [6]], [[7], [7, 6]])


@given(st.lists(st.integers(1, 50), max_size=40))
def test_packing_places_each_sample_once_and_leaves_no_two_bins_that_could_be_one(lengths):
    bins = first_fit(lengths, 50)
    loads = sorted(sum(lengths[index] for index in indices) for indices in bins)

    assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
    assert all(load <= 50 for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > 50
