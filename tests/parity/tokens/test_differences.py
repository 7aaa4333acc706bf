import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.parity.tokens.comparison import IdRow, compare_rows
from tests.support.rounding import draw_ids

IDS = draw_ids(600)
short_runs = st.lists(st.integers(0, 3), min_size=1, max_size=40)


def compare(a, b, row_ids=200):
    rows = (
        [IdRow(i, i * 0.5, row) for i, row in enumerate(np.split(ids, range(row_ids, len(ids), row_ids)))]
        for ids in (a, b)
    )
    return compare_rows("item", *rows)


@given(short_runs, short_runs)
def test_counts_and_the_first_difference(a, b):
    found = compare(np.array(a), np.array(b), row_ids=7)
    assert (found is None) == (a == b)
    if found:
        at = found.first.position
        assert (found.equal, found.ids) == (sum(map(int.__eq__, a, b)), max(len(a), len(b)))
        assert a[:at] == b[:at]
        assert found.first.a == [*a, None][at] != [*b, None][at] == found.first.b
        assert found.first.row == at // 7


@given(place=st.integers(0, 300), shift=st.integers(-250, 250).filter(bool))
def test_ids_put_in_or_left_out_are_a_shift(place, shift):
    b = np.concatenate([IDS[:place], np.full(max(shift, 0), 1000), IDS[place + max(-shift, 0) :]])
    found = compare(IDS, b)
    assert (found.shift, found.equal_when_shifted, found.length_b) == (shift, 1, 600 + shift)
    assert abs(found.first.position - place) <= 1


@given(shift=st.sampled_from([-200, -64, -1, 1, 5, 200]))
def test_a_shift_is_found_at_equal_length_and_in_lossy_ids(shift):
    b = np.roll(IDS, shift)
    b[5::12] += 1
    assert compare(IDS, b).shift == shift


def test_scattered_or_unrelated_ids_are_no_shift():
    silence = np.full(600, 7)
    assert compare(silence, np.append([8] * 10, silence[10:])).shift is None
    assert compare(IDS, draw_ids(600, seed=1)).shift is None
    assert compare(IDS, IDS[:450]).shift is None
