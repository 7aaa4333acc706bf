import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.parity.tokens.causes import find_causes
from tests.support.rounding import draw_ids

IDS = draw_ids(600)


def causes(b, a=IDS):
    return [(found.cause, found.size) for found in find_causes(a, np.asarray(b), row_ids=200)]


@pytest.mark.parametrize(
    ("b", "expected"),
    [
        (IDS + 151_936, [("offset", 151_936)]),
        (IDS - 1, [("offset", -1)]),
        (IDS + 2048 * (np.arange(600) % 8), [("offset", 2048)]),
        ([*IDS, *[-1] * 150], [("padding", 150)]),
        ([5000, *IDS, 5001], [("padding", 2)]),
        ([*IDS, 5001], [("padding", 1)]),
        (IDS[:-1], [("truncated", 1)]),
        ([*IDS, *IDS[:9]], [("extra_tail", 9)]),
        (np.roll(IDS, 1), [("shift", 1)]),
        (np.delete(IDS, slice(300, 303)), [("shift", -3)]),
        (IDS.reshape(75, 8).T.ravel(), [("swapped_axes", None)]),
        (IDS.reshape(3, 2, 10, 10).swapaxes(2, 3).ravel(), [("swapped_axes", None)]),
        (IDS.reshape(3, 2, 10, 10).transpose(0, 2, 3, 1).ravel(), [("swapped_axes", None)]),
        ([*(IDS + 7), 0, 0, 0], [("offset", 7), ("padding", 3)]),
        (np.roll(IDS, -2) + 7, [("offset", 7), ("shift", -2)]),
        (IDS.reshape(75, 8).T.ravel() + 7, [("offset", 7), ("swapped_axes", None)]),
        (IDS + 7 + (np.arange(600) % 50 == 0), [("offset", 7), ("unexplained", 12)]),
        (np.delete(IDS + (np.arange(600) == 20), 300), [("shift", -1), ("unexplained", 1)]),
        ([*IDS[:-40], *[0] * 40], [("padding", 40)]),
        (np.delete(IDS, [200, 400]), [("shift", -1), ("shift", -1)]),
        (np.insert(np.delete(IDS, 100), 300, [1, 2, 3]), [("shift", -1), ("shift", 3)]),
        ((IDS.reshape(75, 8) + 2048 * np.arange(8)).T.ravel(), [("offset", 2048), ("swapped_axes", None)]),
    ],
)
def test_each_cause_is_named_and_undone(b, expected):
    assert causes(b) == expected


def test_silence_is_not_taken_for_padding_or_an_offset():
    ends_silent, mostly_silent = np.append(IDS, [77] * 10), np.append(IDS[:20], [77] * 200)
    assert causes(ends_silent[:-5], ends_silent) == [("truncated", 5)]
    assert causes(ends_silent[::-1][5:], ends_silent[::-1]) == [("shift", -5)]
    assert causes(np.append(IDS, [78] * 10), ends_silent) == [("unexplained", 10)]
    assert [cause for cause, _ in causes(0 * mostly_silent, mostly_silent)] == ["unexplained"]
    assert causes([0] * 60, np.array([5, 9] * 30)) == [("unexplained", 60)]


@given(seed=st.integers(1, 999), length=st.integers(8, 700), share=st.floats(0.01, 1))
def test_ids_that_merely_differ_get_no_cause(seed, length, share):
    rng = np.random.default_rng(seed)
    a = IDS[:length]
    b = np.where(rng.random(len(a)) < share, draw_ids(len(a), seed), a)
    assert causes(b, a) == ([("unexplained", (a != b).sum())] if (a != b).any() else [])


@given(*[st.lists(st.integers(0, 3), min_size=1, max_size=40).map(np.array)] * 2)
def test_any_two_runs_have_a_cause_exactly_if_they_differ(a, b):
    assert bool(causes(b, a)) == (a.tolist() != b.tolist())
