import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.parity.audio.align import aligned_snr, best_lag


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, count)


def lag_by_definition(ref, test):
    n = min(len(ref), len(test))
    ref, test, scores = ref[:n], test[:n], {}
    for lag in sorted(range(-(n // 2), n // 2 + 1), key=abs):
        a, b = ref[max(-lag, 0) : n - max(lag, 0)], test[max(lag, 0) : n - max(-lag, 0)]
        enough = a @ a > 0.01 * (ref @ ref) and b @ b > 0.01 * (test @ test)
        scores[lag] = a @ b / np.sqrt((a @ a) * (b @ b)) if enough else 0
    best = max(scores.values())
    return next(lag for lag, score in scores.items() if score >= best - 1e-9)


@given(lengths=st.tuples(st.integers(1, 300), st.integers(1, 300)), seed=st.integers(0, 999), fade=st.floats(0, 0.2))
def test_the_lag_is_the_one_that_the_definition_gives(lengths, seed, fade):
    ref, test = (noise(n, seed + i) * np.exp(-fade * np.arange(n)) for i, n in enumerate(lengths))
    assert best_lag(ref, test) == lag_by_definition(ref, test)


@given(count=st.integers(8000, 90_000), lag=st.integers(-4000, 4000))
def test_a_late_signal_has_a_positive_lag(count, lag):
    signal = noise(count + 8000)
    figures = aligned_snr(signal[4000:][:count], signal[4000 - lag :][:count])
    assert figures.lag == lag
    assert figures.snr_db > 120
    assert figures.corr == pytest.approx(1)


def test_a_periodic_signal_takes_the_smallest_lag():
    signal = np.tile(noise(100), 300)
    assert best_lag(signal, np.roll(signal, 97)) == -3


def test_silence_has_no_made_up_figures():
    signal, silence = noise(5000), np.zeros(5000)
    assert aligned_snr(signal, silence) == (pytest.approx(0), None, 0)
    assert aligned_snr(silence, signal) == aligned_snr(silence, silence) == (None, None, 0)
