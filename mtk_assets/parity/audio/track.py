"""Follow the lag through a stream. It steps down where audio was dropped, and up where it was repeated."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from mtk_assets.parity.audio.align import MAX_LAG

BLOCK = 480
QUIET = 1e-4  # of the mean energy: 40 dB under it
MATCH = 0.9
RUN = 4  # blocks that must match at one lag, since a pitch period can match for a few
SAME = 0.9999  # a score that only the very same samples reach, so one block is enough


class Run(NamedTuple):
    lag: int
    stop: int  # the sample of the exact decode up to which it holds


def lag_track(exact: np.ndarray, wav: np.ndarray) -> list[Run]:
    """The lags at which `wav` holds the exact decode, in order. Neighbours differ."""
    blocks = exact[: len(exact) // BLOCK * BLOCK].reshape(-1, BLOCK)
    if not len(blocks):
        return []
    energies = _row_dots(blocks, blocks)
    loud = np.flatnonzero(energies > QUIET * energies.mean())
    scores, lags = _best_matches(blocks, energies, loud, wav, surplus=len(wav) - len(exact))
    runs: list[Run] = []
    for lag, group in groupby(loud[scores[loud] >= MATCH], key=lambda block: int(lags[block])):
        members = np.fromiter(group, int)
        if len(members) >= RUN or scores[members].max() >= SAME:
            if runs and runs[-1].lag == lag:
                runs.pop()
            # Hum can go on matching past the step, but not as well as the rest of the run did.
            errors = 1 - scores[members]
            last = members[errors <= 10 * np.median(errors) + 1e-3][-1]
            runs.append(Run(lag, (int(last) + 1) * BLOCK))
    return runs


def _best_matches(
    blocks: np.ndarray, energies: np.ndarray, loud: np.ndarray, wav: np.ndarray, surplus: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each block's best score, and its lag. A lag that one block finds is tried on all, so few need a search."""
    reach = MAX_LAG + abs(surplus)
    scores, lags, tried = np.zeros(len(blocks)), np.zeros(len(blocks), int), set()

    def try_on_all(lag: int) -> None:
        tried.add(lag)
        first, stop = max(-(lag // BLOCK), 0), min((len(wav) - lag) // BLOCK, len(blocks))
        if first < stop:
            moved = wav[first * BLOCK + lag : stop * BLOCK + lag].reshape(-1, BLOCK)
            new = _score(_row_dots(blocks[first:stop], moved), energies[first:stop] * _row_dots(moved, moved))
            # Audio that is played twice matches at two lags, and stays with the one found first.
            better = first + np.flatnonzero(new > scores[first:stop] + 1e-6)
            scores[better], lags[better] = new[better - first], lag

    try_on_all(0)
    resume = misses = latest = 0
    for block in loud:
        if block < resume or scores[block] >= SAME:
            continue
        # Most steps are small. Wide searches come third and are spaced out, or they would take quadratic time.
        around, width = (latest, MAX_LAG) if misses < 2 else (0, reach)
        lag = _search(blocks[block], wav, int(block) * BLOCK + around, width)
        if lag is not None and (lag := lag + around) not in tried:
            try_on_all(lag)
            latest = lag
        misses = 0 if scores[block] >= SAME else misses + 1
        resume = block + min(misses, 1 + reach // MAX_LAG)
    return scores, lags


def _search(block: np.ndarray, wav: np.ndarray, start: int, reach: int) -> int | None:
    """How far from `start` a block's best match within `reach` lies, if it has one."""
    first = max(start - reach, 0)
    window = wav[first : max(start + reach + BLOCK, 0)]
    if len(window) < BLOCK:
        return None
    size = 1 << (len(window) - 1).bit_length()
    dots = np.fft.irfft(np.fft.rfft(block, size).conj() * np.fft.rfft(window, size))[: len(window) - BLOCK + 1]
    sums = np.cumsum(np.append(0, window**2))
    scores = _score(dots, (block @ block) * (sums[BLOCK:] - sums[:-BLOCK]))
    # Of two copies, the earlier.
    return first + int(np.argmax(scores >= scores.max() - 1e-6)) - start if scores.max() >= MATCH else None


def _score(dots: np.ndarray, energy_products: np.ndarray) -> np.ndarray:
    return dots / np.sqrt(np.maximum(energy_products, 1e-20))


def _row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)
