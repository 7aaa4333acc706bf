"""Line a test signal up with its reference: at one lag, at a lag that changes, or on another clock.

Signals are finite float64 arrays that are not empty. At lag d, ref[t] pairs with test[t + d], so a positive lag means
that test is late. With a `stretch`, test[t] is the reference at t / stretch.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_LAG = 4000
EPSILON = 1e-12
ROUNDING = 2 / 32768  # no error this small is a fault, however quiet the stream
FFT_SIZE = 1 << 15  # many transforms that fit in the cache are faster than one long one

# The cost of a block at a lag is its unexplained share in dB: the least, the same samples, a sure match, and none.
FLOOR, SAME, SURE, UNMATCHED = -50.0, -40.0, -20.0, -4.0
SWITCH = 40.0  # the cost of a change of lag
WINDOW = 200  # blocks on either side of a search, on which its lag is tried
FAR = 1000  # blocks that a wide search reaches, beyond the difference in length

USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
MOST_STRETCH = 24  # 8 kHz against 192 kHz
PASSBAND = 0.6  # of the lower Nyquist frequency. Above it, good resamplers differ.
ZERO_CROSSINGS, PHASES = 16, 2048
ANCHORS = 16


class Figures(NamedTuple):
    snr_db: float | None = None  # None if ref is silent
    corr: float | None = None  # None if either is constant
    lag: int | None = None


def aligned_snr(ref: np.ndarray, test: np.ndarray, known_lag: int = 0) -> Figures:
    """The SNR and correlation at the best lag, or at a known lag that is too large for the search to find."""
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
    """Pearson's correlation, or None if either signal is constant."""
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


class Run(NamedTuple):
    """test[start:stop] holds ref[start - lag : stop - lag]."""

    lag: int
    start: int
    stop: int
    exact: bool = False  # whether they are exactly the same samples


class Track(NamedTuple):
    runs: list[Run]  # in the test's order. Neighbours differ in lag.
    cost: float  # the lower, the better the test is explained
    same: float  # the share of the test's non-silent blocks that hold exactly the reference's samples
    matched: float  # and the share that match at all


def lag_track(ref: np.ndarray, test: np.ndarray, block: int) -> Track:
    """Follow the lag through a stream: which stretch of the reference does each stretch of the test hold?

    Each block of the test gets a cost at each lag that a search suggests: the share of it that the reference leaves
    unexplained, in dB, whatever its level. The track is the cheapest path through those costs, where a change of lag
    has a price. The same samples cost -50, and a similar pitch period about -10, so the true lag soon wins.
    """
    costs = _Costs(ref, test, block)
    costs.search()
    path, total = _cheapest_path(costs.options)
    found = [
        (lag, first, np.array([costs.options[at].get(lag, 0.0) for at in range(first, stop)]))
        for lag, first, stop in path
        if lag is not None
    ]
    found = [(lag, first, own) for lag, first, own in found if own.any()]
    best = min((np.median(own[own < 0]) for *_, own in found), default=0)
    runs: list[Run] = []
    same = matched = 0
    for lag, first, own in found:
        typical = np.median(own[own < 0])
        # A vowel can resemble another for a while. It is then a brief match, and worse than the stream's true ones.
        brief = (own - UNMATCHED).sum() > (-4 if typical < best + 6 else -12) * SWITCH
        if brief and typical > SURE and lag not in (0, len(test) - len(ref)):
            continue
        held = first + np.flatnonzero(own <= typical / 2)
        start = runs.pop().start if runs and runs[-1].lag == lag else int(held[0]) * block
        runs.append(Run(lag, start, (int(held[-1]) + 1) * block, bool(typical < SAME)))
        same, matched = same + int((own < SAME).sum()), matched + int((own < UNMATCHED).sum())
    audible = max(int(costs.audible.sum()), 1)
    return Track(runs, total / max(len(costs.options), 1), same / audible, matched / audible)


def find(piece: np.ndarray, signal: np.ndarray, around: int, reach: int) -> tuple[int, float]:
    """Where in `signal`, within `reach` of `around`, `piece` fits best, and the size of their correlation."""
    first, count = max(around - reach, 0), len(piece)
    window = signal[first : max(around + reach + count, 0)]
    if len(window) < count:
        return around, 0.0
    piece, size = piece - piece.mean(), 1 << (4 * count).bit_length()  # short transforms stay in the cache
    parts = sliding_window_view(np.pad(window, (0, size - count)), size)[:: size - count + 1]
    dots = np.fft.irfft(np.fft.rfft(piece, size).conj() * np.fft.rfft(parts))[:, : size - count + 1]
    dots = dots.ravel()[: len(window) - count + 1]
    sums, squares = (np.cumsum(np.append(0, values)) for values in (window, window**2))
    energies = squares[count:] - squares[:-count] - (sums[count:] - sums[:-count]) ** 2 / count
    scores = np.abs(dots) / np.sqrt((piece @ piece + 1e-20) * np.maximum(energies, 1e-9))
    places = first + np.flatnonzero(scores >= scores.max() - 1e-6)  # a steady tone fits at every period
    return int(places[np.abs(places - around).argmin()]), float(scores.max())


def in_blocks(signal: np.ndarray, size: int) -> np.ndarray:
    """The signal as (blocks, size), without what is left over."""
    return signal[: len(signal) // size * size].reshape(-1, size)


def row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


class _Costs:
    def __init__(self, ref: np.ndarray, test: np.ndarray, block: int) -> None:
        self.ref, self.test, self.block = ref, test, block
        self.blocks = in_blocks(test, block)
        self.sums = self.blocks.sum(1)
        self.energies = row_dots(self.blocks, self.blocks) - self.sums**2 / block
        self.audible = self.energies > block * (ROUNDING / 2) ** 2
        self.loud = self.energies > 0.01 * self.energies.sum() / max(len(self.blocks), 1)
        self.options: list[dict[int, float]] = [{} for _ in self.blocks]  # for each block, its cost by lag
        self.best = np.zeros(len(self.blocks))
        self.tried: dict[int, int] = {}  # by lag: the block up to which it has been tried

    def search(self) -> None:
        """Searches are spaced out where they keep failing, the wide ones most, or they would take quadratic time."""
        size = self.block
        far = FAR * size + abs(len(self.test) - len(self.ref))
        for lag in (0, len(self.test) - len(self.ref)):  # those at which the two start, and end, together
            self._try(lag, 0, len(self.blocks))
        latest = misses = wide_misses = resume = resume_wide = 0
        for at in map(int, np.flatnonzero(self.audible)):
            if self.best[at] < SAME:
                misses = wide_misses = resume_wide = 0
                continue
            if at < resume:
                continue
            piece = self.test[at * size : (at + 2) * size]
            place, score = find(piece, self.ref, at * size - latest, MAX_LAG)
            if misses and at >= resume_wide and (score < 0.999 if wide_misses < 2 else score < 0.95 and self.loud[at]):
                place, score = max((place, score), find(piece, self.ref, at * size, far), key=lambda pair: pair[1])
                wide_misses += 1
                resume_wide = at + min(2**wide_misses, far // size // 16)
            if score > 0.7:
                self._try(lag := at * size - place, at - WINDOW, at + WINDOW)
                latest = lag if score > 0.99 or self.options[min(at + 4, len(self.blocks) - 1)].get(lag) else latest
            misses += 1
            resume = at + min(misses, 8)

    def _try(self, lag: int, first: int, stop: int) -> None:
        size = self.block
        first = max(first, self.tried.get(lag, 0), -(-lag // size))
        stop = min(stop, len(self.blocks), (len(self.ref) + lag) // size)
        if first >= stop:
            return
        self.tried[lag], part = stop, slice(first, stop)
        moved = self.ref[first * size - lag : stop * size - lag].reshape(-1, size)
        sums = moved.sum(1)
        dots = row_dots(self.blocks[part], moved) - sums * self.sums[part] / size
        explained = dots**2 / np.maximum((row_dots(moved, moved) - sums**2 / size) * self.energies[part], 1e-24)
        costs = 10 * np.log10(np.maximum(1 - explained, 10 ** (FLOOR / 10)))
        # Hum in a pause resembles itself at many lags, so a quiet block counts only if it matches well.
        costs[~self.audible[part] | (costs > np.where(self.loud[part], UNMATCHED / 2, SURE))] = 0
        self.best[part] = np.minimum(self.best[part], costs)
        for at in np.flatnonzero(costs).tolist():
            self.options[first + at][lag] = float(costs[at])


def _cheapest_path(options: list[dict[int, float]]) -> tuple[list[tuple[int | None, int, int]], float]:
    """Viterbi's algorithm. Gives (lag, first block, stop) for each stretch, with None where nothing matches."""
    # For each lag: the cost so far, and the path as nested (lag, first block, the path before).
    paths: dict[int | None, tuple[float, tuple]] = {lag: (0.0, (lag, 0, ())) for lag in (0, None)}
    for at, costs in enumerate(options):
        if not costs:  # a pause says nothing about the lag
            continue
        least, before = min(paths.values(), key=lambda path: path[0])
        # Of paths that tie, as on a steady tone, the one that switches last is kept.
        paths = {lag: path for lag, path in paths.items() if path[0] < least + SWITCH - 1e-6}
        for lag in (None, *costs):
            paths.setdefault(lag, (least + SWITCH, (lag, at, before)))
        paths = {
            lag: (total + (UNMATCHED if lag is None else costs.get(lag, 0.0)), path)
            for lag, (total, path) in paths.items()
        }
    total, path = min(paths.values(), key=lambda path: path[0])
    stretches, stop = [], len(options)
    while path:
        lag, first, path = path
        stretches.append((lag, first, stop))
        stop = first
    return stretches[::-1], total


def read_at(signal: np.ndarray, first: float, step: float, count: int, band: float = 1.0) -> np.ndarray:
    """Interpolate the signal at first, first + step, ..., low-passed at `band`, which is a share of Nyquist."""
    table = _kernels(round(band, 3))
    reach, values = table.shape[1] // 2, np.empty(count)
    at_once = max((1 << 17) // reach, 1)
    for done in range(0, count, at_once):
        places = first + step * np.arange(done, min(done + at_once, count))
        whole, phase = np.divmod(np.rint(places * PHASES).astype(np.int64), PHASES)
        low, high = whole[0] - reach + 1, whole[-1] + reach + 1
        part, inside = np.zeros(high - low), signal[max(low, 0) : max(high, 0)]
        part[max(-low, 0) :][: len(inside)] = inside
        windows = sliding_window_view(part, 2 * reach)[whole - whole[0]]
        values[done : done + at_once] = row_dots(windows, table[phase])
    return values


def low_pass(signal: np.ndarray, band: float) -> np.ndarray:
    kernel = _kernels(round(band, 3))[0]
    return np.convolve(signal, kernel[::-1])[len(kernel) // 2 :][: len(signal)]


def stretched(ref: np.ndarray, stretch: float, lag: float = 0.0) -> np.ndarray:
    """The reference on the test's clock, `lag` of the test's samples late."""
    return read_at(ref, -lag / stretch, 1 / stretch, max(round(len(ref) * stretch), 1), min(stretch, 1))


def fine_lag(ref: np.ndarray, test: np.ndarray, stretch: float, lag: float, start: int, stop: int) -> float:
    """Improve a lag that is right to a sample for test[start:stop], by Gauss-Newton steps."""
    piece = test[start:stop]
    for _ in range(3):
        early, late = (
            read_at(ref, (start - lag - nudge) / stretch, 1 / stretch, len(piece), min(stretch, 1))
            for nudge in (-0.05, 0.05)
        )
        terms = np.stack([(early + late) / 2, (late - early) / 0.1, np.ones(len(piece))], axis=1)
        (gain, moved, _), *_ = np.linalg.lstsq(terms, piece)
        lag += float(np.clip(moved / gain, -1, 1)) if gain else 0
    return lag


def fit_speed(ref: np.ndarray, test: np.ndarray, guesses: list[float], block: int) -> tuple[float, float] | None:
    """The stretch near one of `guesses` on which most of the audio agrees, and the fraction of a sample of its lag."""
    guesses = [guess for guess in guesses if 1 / MOST_STRETCH <= guess <= MOST_STRETCH]
    if len(guesses) > 1:
        scores = {guess: sum(score for *_, score in _anchors(ref, test, guess, block, 5)) for guess in guesses}
        guesses = sorted(scores, key=scores.__getitem__)[::-1][:2]
    for stretch in guesses:
        found = [(at, place) for at, place, score in _anchors(ref, test, stretch, block, ANCHORS) if score > 0.6]
        if len(found) < 4:
            continue
        sources, places = np.array(found, float).T
        for slack in (1.5, 0.2):  # whole samples first, and then fractions
            slopes = np.diff(places) / np.diff(sources)
            # Where audio was dropped or put in, neighbours disagree with the rest.
            agree = np.abs(slopes - np.median(slopes)) * np.diff(sources) < slack * max(stretch, 1)
            if agree.sum() < max(len(agree) / 3, 3):
                break
            stretch = float(np.diff(places)[agree].sum() / np.diff(sources)[agree].sum())
            if not 1 / MOST_STRETCH <= stretch <= MOST_STRETCH:
                break
            if slack < 1:
                return stretch, float((places - sources * stretch)[agree.argmax()] + 0.5) % 1 - 0.5
            for i, (source, place) in enumerate(zip(sources, places.astype(int), strict=True)):
                span = max(place - block, 0), place + block
                places[i] = source * stretch + fine_lag(ref, test, stretch, place - source * stretch, *span)
    return None


def usual_stretches(rate: int) -> list[float]:
    """Samples at a usual rate under this one's header, and the reverse."""
    return sorted({ratio for other in USUAL_RATES for ratio in (other / rate, rate / other)})


def _anchors(ref: np.ndarray, test: np.ndarray, stretch: float, block: int, count: int) -> list[tuple[int, int, float]]:
    """The loudest moment in each of `count` parts of the reference, its place in the test, and how well it fits."""
    levels = in_blocks(ref[: int(len(test) / stretch)], block).var(axis=1)
    half = math.ceil(1.5 * block * stretch)
    reach = int(min(60 * block * max(stretch, 1) + abs(len(test) - stretch * len(ref)), 1000 * block))
    reach += len(test) // 500  # a clock may be 2000 ppm off
    found = []
    for part in np.array_split(np.arange(1, len(levels) - 1), count):
        if len(part):
            at = int(part[levels[part].argmax()]) * block + block // 2
            piece = read_at(ref, at - half / stretch, 1 / stretch, 2 * half, min(stretch, 1))
            place, score = find(piece, test, round(at * stretch) - half, reach)
            found.append((at, place + half, score))
    return found


@lru_cache(maxsize=8)
def _kernels(band: float) -> np.ndarray:
    """A sinc under a Blackman window for each fraction of a sample, (phases, taps)."""
    reach = math.ceil(ZERO_CROSSINGS / band)
    times = np.arange(1 - reach, reach + 1) - np.arange(PHASES)[:, None] / PHASES
    angles = np.pi * times / reach
    return band * np.sinc(band * times) * (0.42 + 0.5 * np.cos(angles) + 0.08 * np.cos(2 * angles))
