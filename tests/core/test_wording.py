import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.core.wording import counted, duration, percent, short_figure


def test_only_one_is_singular():
    assert [counted(count, "id", ",") for count in (0, 1, 2, 1001)] == ["0 ids", "1 id", "2 ids", "1,001 ids"]


def test_a_duration_takes_the_largest_unit_that_it_fills():
    shown = [duration(seconds) for seconds in (0, 59, 90, 3600, 4_500_000)]

    assert shown == ["0.0 s", "59.0 s", "1.5 minutes", "1.0 hours", "1,250.0 hours"]


@given(st.floats(0, 1), st.integers(0, 3))
def test_only_none_and_all_read_as_none_and_all(share, digits):
    words = percent(share, digits)
    number = float(words.split()[-1].removesuffix("%"))

    assert (number == 0, number == 100) == (share == 0, share == 1)
    assert abs(number - 100 * share) <= 1.01 * 10**-digits


@pytest.mark.parametrize(
    ("value", "shown"),
    [(1 / 3, "0.3333"), (1234.5678, "1234.57"), (1 - 1e-6 / 3, "0.9999996667"), (-0.0, "0.0"), (float("inf"), "inf")],
)
def test_a_short_figure_never_hides_a_miss(value, shown):
    assert str(short_figure(value)) == shown
