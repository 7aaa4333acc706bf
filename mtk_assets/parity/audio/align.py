"""How alike two signals are, and at what lag. Signals are finite float64 arrays that are not empty.

At lag d, ref[t] pairs with test[t + d], so a positive lag means that test is late.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_LAG = 4000
EPSILON = 1e-12
FFT_SIZE = 1 << 15  # many transforms that fit in the cache are faster than one long one


class Figures(NamedTuple):
    snr_db: float | None = None  # None if ref is silent
    corr: float | None = None  # None if either is constant
    lag: int | None = None


def aligned_snr(ref: np.ndarray, test: np.ndarray, known_lag: int = 0) -> Figures:
    """At the best lag, or at a known one that lies beyond the reach of the search."""
    if abs(known_lag) > _reach(min(len(ref), len(test))):
        lag = known_lag
        ref, test = overlap(ref[max(-lag, 0) :], test[max(lag, 0) :], 0)
    else:
        lag = best_lag(ref, test)
        ref, test = overlap(ref, test, lag)
    return Figures(snr_db(ref, test), correlation(ref, test), lag)


def best_lag(ref: np.ndarray, test: np.ndarray) -> int:
    """The lag with the highest normalised correlation. Of lags that tie, the one nearest to 0."""
    ref, test = overlap(ref, test, 0)
    reach = _reach(len(ref))
    ref_energy, test_energy = _energies(ref, reach), _energies(test, reach)[::-1]
    # A sliver of a signal can match by chance.
    usable = (ref_energy > 0.01 * ref_energy[reach]) & (test_energy > 0.01 * test_energy[reach])
    scores = np.zeros(2 * reach + 1)
    scores[usable] = _dot_products(ref, test, reach)[usable] / np.sqrt(ref_energy[usable] * test_energy[usable])
    lags = np.flatnonzero(scores >= scores.max() - 1e-9) - reach
    return int(lags[np.abs(lags).argmin()])


def overlap(ref: np.ndarray, test: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples that pair up at a lag, once both signals are cut to the shorter."""
    count = min(len(ref), len(test)) - abs(lag)
    return ref[max(-lag, 0) :][:count], test[max(lag, 0) :][:count]


def snr_db(ref: np.ndarray, test: np.ndarray) -> float | None:
    energy, error = energy_of(ref), ref - test
    return float(10 * np.log10(energy / (energy_of(error) + EPSILON))) if energy else None


def correlation(ref: np.ndarray, test: np.ndarray) -> float | None:
    """Pearson's."""
    if not (np.ptp(ref) and np.ptp(test)):
        return None
    ref, test = ref - ref.mean(), test - test.mean()
    return float(np.clip(ref @ test / np.sqrt(energy_of(ref) * energy_of(test)), -1, 1))


def energy_of(signal: np.ndarray) -> float:
    return float(signal @ signal)


def _reach(length: int) -> int:
    return min(MAX_LAG, length // 2)


def _energies(signal: np.ndarray, reach: int) -> np.ndarray:
    """The energy of ref's side of the overlap, for each lag from -reach to reach."""
    head, tail = np.cumsum(signal[:reach] ** 2), np.cumsum(signal[::-1][:reach] ** 2)
    return energy_of(signal) - np.concatenate([head[::-1], [0], tail])


def _dot_products(ref: np.ndarray, test: np.ndarray, reach: int) -> np.ndarray:
    """The pairs' dot product for each lag from -reach to reach, summed over blocks of ref."""
    block = FFT_SIZE - 2 * reach
    windows = sliding_window_view(np.pad(test, (reach, FFT_SIZE)), FFT_SIZE)
    spectrum = np.zeros(FFT_SIZE // 2 + 1, complex)
    for start in range(0, len(ref), block):
        spectrum += np.fft.rfft(ref[start : start + block], FFT_SIZE).conj() * np.fft.rfft(windows[start])
    return np.fft.irfft(spectrum)[: 2 * reach + 1]
