"""Explain the error that is left once the test lies over the reference, by undoing one cause after another.

Some causes touch the whole stream: gain, offset, clipping and noise. The others have a place: zeroed audio, other
audio, a level that changes, clicks, and error at seams.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mtk_assets.parity.audio.align import ROUNDING, aligned_snr, correlation, energy_of, in_blocks, low_pass, row_dots
from mtk_assets.parity.audio.faults import Diagnosis, Judge, Span

FILTER_TAPS = np.arange(-8, 9)

MOST_CHUNK = 1000  # frames


class Residual:
    """The error that is still unexplained.

    A cause is undone by applying it to `expected`, or by taking the samples that it ruined out of `compared`.
    """

    def __init__(
        self, judge: Judge, expected: np.ndarray, actual: np.ndarray, present: np.ndarray, band: float | None
    ) -> None:
        """After a change of speed only the `band` counts, as a share of Nyquist."""
        self.judge, self.band = judge, band
        spare = (0, -len(expected) % judge.block)
        self.expected, self.actual = np.pad(expected, spare), np.pad(actual, spare)
        self.compared = np.pad(present, spare)
        self.gain, self.offset = 1.0, 0.0  # of the whole stream, once they are undone
        self.noise = np.zeros(len(self.compared) // judge.block)  # its power in each block

    def in_band(self, signal: np.ndarray) -> np.ndarray:
        return low_pass(signal * self.compared, self.band) * self.compared if self.band else signal * self.compared

    def error(self) -> np.ndarray:
        return self.in_band(self.actual - self.expected)

    def powers(self, signal: np.ndarray) -> np.ndarray:
        """The mean square of each block."""
        blocks = in_blocks(signal, self.judge.block)
        return row_dots(blocks, blocks) / self.judge.block

    @property
    def power(self) -> float:
        return energy_of(self.expected) / len(self.expected)

    def wrong(self, error: np.ndarray) -> np.ndarray:
        """The blocks with more error than rounding and noise explain."""
        clean = max(self.power * 10 ** (-self.judge.clean_db / 10), ROUNDING**2 / 2)
        return self.powers(error) > clean + 8 * self.noise

    def matters(self, error: np.ndarray) -> bool:
        """Whether this error alone comes within 6 dB of failing, so that two such could fail together."""
        return np.abs(error).max() > ROUNDING and not self.judge.close(self.expected, self.expected + 2 * error)

    def least_energy(self) -> float:
        """The smallest energy at which an error in one place is reported."""
        return self.power * self.judge.hop * 10 ** (-self.judge.min_frame_snr_db / 10) / 4

    def exclude(self, start: int, size: int) -> None:
        """Take these samples out of the comparison."""
        self.compared[max(start, 0) : start + size] = False


def spans_of(marked: np.ndarray, unit: int = 1, bridge: int = 0, least: int = 1) -> list[Span]:
    """The runs of at least `least` true values, joined over gaps of up to `bridge`. Each value is `unit` samples."""
    starts, stops = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).T
    apart = np.flatnonzero(starts[1:] - stops[:-1] > bridge)
    starts, stops = np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[-1:])
    long = stops - starts >= least
    return list(zip((starts[long] * unit).tolist(), ((stops - starts)[long] * unit).tolist(), strict=True))


def undo_levels(residual: Residual) -> list[Diagnosis]:
    """Fit actual = clip(gain * expected + offset)."""
    ref, test, judge = residual.expected, residual.actual, residual.judge
    if not residual.compared.any():
        return []
    low, high = np.quantile(test[residual.compared], [0.001, 0.999])
    off_peaks = residual.band is not None or (test > low) & (test < high)  # peaks may be clipped
    gain, offset, related = _fit_line(residual, residual.compared & off_peaks)
    low, high = _clip_levels(gain * ref + offset, test, related)
    if np.isfinite([low, high]).any():  # the peaks may have bent the line
        line = gain * ref + offset
        gain, offset, related = _fit_line(residual, residual.compared & (line > low) & (line < high))
        low, high = _clip_levels(gain * ref + offset, test, related)

    found = []
    if residual.matters((gain - 1) * ref):
        db = float(20 * np.log10(abs(gain)))
        detail = f"its level is off by {db:+z.2f} dB{', and its sign is inverted' if gain < 0 else ''}."
        found.append(Diagnosis(fault="gain", detail=detail, db=db))
    residual.expected, residual.gain, residual.offset = gain * ref, gain, offset
    if residual.matters(np.full(len(ref), offset)):
        found.append(Diagnosis(fault="dc_offset", detail=f"it is offset by {offset:+.4g} of full scale.", level=offset))
    line = residual.expected + offset
    residual.expected = line.clip(low, high)
    if residual.matters(cut := (line - residual.expected) * residual.compared):
        level, start = float(min(abs(low), abs(high))), int(np.argmax(cut != 0))
        detail = f"it is clipped at {level:.4g} of full scale, first in {judge.place(start)}."
        found.append(Diagnosis(fault="clipping", detail=detail, frame=start // judge.hop, level=level))
    return found


def measure_noise(residual: Residual) -> list[Diagnosis]:
    """Noise is in every frame, at a steady power or one that follows the signal's, and is unrelated to the signal.

    It cannot be undone, so later causes have to stand out from it.
    """
    block, error = residual.judge.block, residual.error()
    usable = in_blocks(residual.compared, block).all(axis=1)
    usable &= (np.diff(in_blocks(residual.actual, block)) == 0).mean(axis=1) < 0.5  # not zeroed, and not clipped flat
    if usable.sum() < 6:
        return []
    errors, signal = residual.powers(error), residual.powers(residual.expected - residual.offset) + 1e-20
    quiet, _, loud = np.array_split(np.flatnonzero(usable)[signal[usable].argsort()], 3)
    share = float(np.quantile(errors[loud] / signal[loud], 0.25))
    steady = max(float(np.quantile(errors[quiet] - share * signal[quiet], 0.25)), 0)
    share = max(float(np.quantile((errors[loud] - steady) / signal[loud], 0.25)), 0)
    noise = steady + share * signal
    frames = np.arange(0, len(noise), 8)
    fits = usable & (errors < 8 * noise)
    everywhere = (np.add.reduceat((30 * errors - noise) * usable, frames) >= 0).all()
    if share > 0.7 or not everywhere or fits.sum() < usable.sum() / 2:
        return []
    error *= np.repeat(fits, block)
    if not residual.matters(error):
        residual.noise = noise
        return []
    if _follows_signal(residual, error, fits):
        return []
    residual.noise, db = noise, float(10 * np.log10(residual.power / errors[fits].mean()))
    detail = f"it has error throughout, {db:z.1f} dB under the signal and unrelated to it."
    return [Diagnosis(fault="noise", detail=detail, frame=0, db=db)]


def _fit_line(residual: Residual, usable: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The gain and offset of the blocks that a line fits best, and the samples of all that it fits at all.

    The gain is 1, and the offset 0, unless those blocks agree on another.
    """
    size = 2 * residual.judge.block
    x, y = (in_blocks(residual.in_band(signal) * usable, size) for signal in (residual.expected, residual.actual))
    counts = np.maximum(in_blocks(usable, size).sum(axis=1), 1)
    mean_x, mean_y = x.sum(axis=1) / counts, y.sum(axis=1) / counts
    xx, yy = row_dots(x, x) - counts * mean_x**2 + 1e-12, row_dots(y, y) - counts * mean_y**2 + 1e-12
    gains = (row_dots(x, y) - counts * mean_x * mean_y) / xx
    unfit = np.where(counts >= 16, np.maximum(1 - gains**2 * xx / yy, 0), 1)
    related = residual.compared & np.pad(np.repeat(unfit < 0.7, size), (0, len(usable) % size))
    if not (unfit < 0.5).any():
        return 1.0, 0.0, related
    best = unfit <= min(10 * np.quantile(unfit[unfit < 0.5], 0.05) + 1e-6, 0.5)
    gain, spread = _consensus(gains[best])
    # Other audio of the same power also has a least-squares gain under 1, by about half of the share that is unfit.
    if abs(gain - 1) < 3 * spread + 2 * abs(gain) * np.median(unfit[best]):
        gain = 1.0
    elif np.median(unfit[best]) > 1e-4:
        rest = residual.in_band(residual.actual - gain * residual.expected) * usable
        gain = 1.0 if _is_distortion(residual, rest, np.repeat(best, 2)) else gain
    offset, spread = _consensus((mean_y - gains * mean_x)[best])
    # A filter or a changing gain also scales the reference's own offset, and then the two estimates differ.
    spread += abs(offset - np.median((mean_y - gain * mean_x)[best]))
    return gain, offset if abs(offset) > 3 * spread else 0.0, related


def _consensus(values: np.ndarray) -> tuple[float, float]:
    """The median, and the median distance from it."""
    middle = float(np.median(values))
    return middle, float(np.median(np.abs(values - middle)))


def _clip_levels(line: np.ndarray, test: np.ndarray, related: np.ndarray) -> tuple[float, float]:
    """The levels, below and above, at which the test stays while the line goes on. Infinite where there is none."""
    line, test = line[related], test[related]

    def ceiling(line: np.ndarray, test: np.ndarray) -> float:
        level = np.median(test[np.argpartition(line, -5)[-5:]])
        for _ in range(2):
            if (over := line > level + ROUNDING).sum() < 4:
                return np.inf
            far = over & (line > np.median(line[over]))
            level = np.median(test[far]) if far.any() else np.inf
        if not np.isfinite(level):
            return level
        under, excess = ~over & (line > 0.7 * level), np.median(line[far] - level)
        scatter = np.median(np.abs(test[under] - line[under])) if under.any() else 0
        flat = max(np.median(np.abs(test[far] - level)), scatter) < excess / 6
        sharp = abs(np.median(test[over & ~far]) - level) < excess / 12  # a soft limiter is not
        highest = (test > level + excess / 2).sum() < over.sum() / 10 + 10  # but for a click
        return float(level) if flat and sharp and highest else np.inf

    return (-ceiling(-line, -test), ceiling(line, test)) if len(line) >= 5 else (-np.inf, np.inf)


def _follows_signal(residual: Residual, error: np.ndarray, blocks: np.ndarray) -> bool:
    """Whether a gain that changes, distortion or an echo accounts for much of the error."""
    size = 4 * residual.judge.block
    x, e = in_blocks(residual.expected, size), in_blocks(error, size)
    by_gain = (row_dots(x, e) ** 2 / (row_dots(x, x) + 1e-20)).sum()
    echo = max(aligned_snr(residual.expected, sign * error).corr or 0 for sign in (1, -1))
    return by_gain > 0.4 * energy_of(error) or echo > 0.5 or _is_distortion(residual, error, blocks)


def _is_distortion(residual: Residual, error: np.ndarray, blocks: np.ndarray) -> bool:
    """Whether a filter or a bent response predicts a third of the error in these blocks."""
    places = np.flatnonzero(np.repeat(blocks, residual.judge.block))
    places = places[:: len(places) // 4000 + 1]
    around, wanted = residual.expected.take(places[:, None] + FILTER_TAPS, mode="clip"), error[places]
    own = residual.expected[places] / np.abs(residual.expected).max(initial=1e-9)
    around = np.column_stack([around, own**2, own**3])
    around, wanted = around - around.mean(axis=0), wanted - wanted.mean()
    weights, *_ = np.linalg.lstsq(around.T @ around, around.T @ wanted)
    return energy_of(around @ weights) > energy_of(wanted) / 3


def undo_dropouts(residual: Residual) -> list[Span]:
    """Silence that starts or ends at once, where the reference has signal. It lies at 0, or at the DC offset."""
    edge, least, spans = residual.judge.block // 4, residual.least_energy(), []
    hiss = ROUNDING + 5 * np.sqrt(residual.noise.min())
    # Noise would blur the edges of true zeros, so those are looked for first.
    widths = [ROUNDING, hiss] if hiss > 2 * ROUNDING else [ROUNDING]
    for width, zero in product(widths, dict.fromkeys((0.0, residual.offset))):
        for start, size in spans_of(residual.compared & (np.abs(residual.actual - zero) <= width), least=edge // 2):
            lost, kept = residual.expected[start : start + size], residual.actual[start : start + size]
            if energy_of(lost - kept) < max(least, 4 * size * residual.noise.min()):
                continue
            faint = width > ROUNDING and (size < 2 * edge or abs(correlation(lost, kept) or 0) > 0.3)
            # A codec also quietens a pause. Short of true zeros, what is lost must be louder than the stream's noise.
            faint |= width > ROUNDING and lost.var() < residual.noise.mean()
            sides = slice(max(start - 2 * edge, 0), start), slice(start + size, start + size + 2 * edge)
            sudden = any(
                residual.compared[side].any() and residual.actual[side].var() > residual.expected[side].var() / 4
                for side in sides
            )
            if sudden and not faint and lost.var() > 4 * kept.var() + ROUNDING**2:
                spans.append((start, size))
                residual.exclude(start - edge, size + 2 * edge)
    return sorted(spans)


def unrelated_from(residual: Residual) -> int | None:
    """The sample from which the test, up to its end, has nothing to do with the reference."""
    block, size = residual.judge.block, 4 * residual.judge.block
    x, y = (in_blocks(signal * residual.compared, size) for signal in (residual.expected, residual.actual))
    x, y = x - x.mean(axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True)
    xx, yy = row_dots(x, x), row_dots(y, y)
    alike = np.abs(row_dots(x, y)) / np.sqrt(xx * yy + 1e-30)
    loud = np.maximum(xx, yy) > size * (residual.power / 300 + 8 * residual.noise.min())
    same = np.flatnonzero(loud & (alike > 0.995))
    first = int(same[-1]) + 1 if len(same) else 0
    evidence = np.cumsum((loud * (0.6 - alike))[first:][::-1])[::-1]
    if not len(evidence) or evidence.max() < 1:
        return None
    start = (first + len(evidence) - 1 - int(evidence[::-1].argmax())) * size
    # Other codes take over gradually, so the error starts a little before the likeness ends.
    right = np.flatnonzero(~residual.wrong(residual.error())[: start // block + 1])
    onset = (int(right[-1]) + 1) * block if len(right) else 0
    start = onset if start - onset < 32 * block else start
    rest = residual.compared[start:]
    expected, actual = residual.expected[start:][rest], residual.actual[start:][rest]
    related = rest.any() and abs(correlation(expected, actual) or 0) >= 0.5
    return None if related else start


def undo_other_audio(residual: Residual, start: int) -> list[Diagnosis]:
    """Unrelated audio is put down to other codes only if it has about the level and the spectrum of the codec's."""
    ours, theirs = residual.expected, residual.actual[start:][residual.compared[start:]]
    if len(theirs) < 3 * residual.judge.hop or not (ours.var() and theirs.var()):
        return []
    brightness = [np.diff(signal).var() / signal.var() for signal in (ours, theirs)]
    if not 1 / 100 < theirs.var() / ours.var() < 16 or brightness[1] > min(brightness[0] + 1, 30 * brightness[0]):
        return []
    residual.exclude(start, len(ours))
    detail = f"from {residual.judge.place(start)} on it is other audio, as if decoded from other codes."
    return [Diagnosis(fault="different_codes", detail=detail, frame=start // residual.judge.hop)]


def undo_changing_gain(residual: Residual) -> list[Diagnosis]:
    """Fades, and chunks that were scaled one by one: a gain that is a straight line in each 2.5 ms explains them."""
    block, size, error = residual.judge.block, residual.judge.block // 4, residual.error()
    # The stream's offset may have been added before the gain, or after it.
    signals = [residual.in_band(residual.expected - offset) for offset in dict.fromkeys((0.0, residual.offset))]
    least, spans, levels = residual.least_energy(), [], []
    for start, count in spans_of(residual.wrong(error), block):
        part = slice(start, start + count)
        errors = in_blocks(error[part], size)
        fits = (_fit_ramps(in_blocks(signal[part], size), errors) for signal in signals)
        (gains, after), before = min(fits, key=lambda fit: fit[1].sum()), row_dots(errors, errors)
        # A step in the gain fits no line, and neither does a click. Between equal gains, it is left for later.
        misfits, fitted = np.split(np.argsort(-after), [len(after) // 20])
        noise = 2 * block * residual.noise[start // block : (start + count) // block].sum()
        if after[fitted].sum() > min(before[fitted].sum() / 300 + noise, before[fitted].sum() / 8):
            continue
        steady = np.abs(gains.take(misfits + 1, mode="clip") - gains.take(misfits - 1, mode="clip")) < 0.02
        kept = misfits[steady & (after[misfits] > least)]
        in_blocks(residual.compared[part], size)[np.setdiff1d(np.arange(len(gains)), kept)] = False
        in_blocks(residual.expected[part], size)[kept] *= gains[kept - 1, None]
        if before.sum() > least:
            spans.append((start, count))
            levels += np.abs(residual.gain * gains[fitted]).tolist()
    low, high = (20 * np.log10(max(level, 1e-5)) for level in np.quantile(levels or [1], [0.02, 0.98]))
    words = f"its level changes, between {low:+z.1f} and {high:+z.1f} dB, in the {{size}} from {{place}}."
    return residual.judge.fault_at("gain", spans, words, db=max(low, high, key=abs))


def _fit_ramps(signal: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the gain at its middle that explains most of the error, and the energy that it leaves."""
    terms = np.stack([signal, signal * np.linspace(-1, 1, signal.shape[1])], axis=2)
    weights = np.linalg.pinv(terms.mT @ terms, hermitian=True) @ terms.mT @ error[..., None]
    rest = error - (terms @ weights)[..., 0]
    return 1 + weights[:, 0, 0], row_dots(rest, rest)


def undo_clicks(residual: Residual) -> list[Diagnosis]:
    """Error of up to 2.5 ms, with hardly any in the 20 ms on either side."""
    block, width, error = residual.judge.block, residual.judge.block // 4, residual.error()
    powers, least, spans = residual.powers(error), residual.least_energy(), []
    peaks = powers == sliding_window_view(np.pad(powers, 2), 5).max(axis=1)
    for at in np.flatnonzero(peaks & residual.wrong(error) & (powers * block > least / 2)).tolist():
        first = max(at - 2, 0) * block
        near = error[first : (at + 3) * block]
        sizable = np.flatnonzero(np.abs(near) > np.abs(near).max() / 3)
        core = slice(max(sizable[0] - width // 4, 0), sizable[-1] + width // 4 + 1)
        inside, start, size = energy_of(near[core]), first + int(sizable[0]), int(np.ptp(sizable)) + 1
        outside = energy_of(near) - inside - len(near) * residual.noise[at]
        expected, actual = (signal[first + sizable] for signal in (residual.expected, residual.actual))
        shaved_peak = ((actual / expected > 0.5) & (actual / expected < 1)).all() if expected.all() else False
        if size <= width and outside < inside / 10 and not shaved_peak:
            spans.append((start, size))
            residual.exclude(start - width, size + 2 * width)
    return residual.judge.fault_at("click", spans, "it has a click of {size} at {place}.")


def undo_seams(residual: Residual, known: Sequence[int]) -> list[Diagnosis]:
    """Error that jumps at the `known` frames, or else at every n-th, and not between them."""
    hop, error = residual.judge.hop, residual.error()
    wrong = np.flatnonzero(residual.wrong(error)) * residual.judge.block
    frames = np.arange(1, (len(error) + hop // 2) // hop)
    if not (len(wrong) and len(frames) and residual.matters(error)):
        return []
    jumps, between = (error_jumps(residual, error, frames * hop + shift) for shift in (0, hop // 3))
    # Before the error starts, and where there is none to see, a border says nothing.
    usable = np.isfinite(jumps) & (frames * hop > wrong[0] - 8 * hop)
    between = between[np.isfinite(between)]
    usual, spread = (np.median(between), max(between.std(), 3)) if len(between) else (0, 3)
    grids = [np.flatnonzero(np.isin(frames, known))] if known else (frames[n - 1 :: n] - 1 for n in frames[:MOST_CHUNK])
    best, start = 3 if known else 4.5, None  # standard deviations by which the seams must stand out together
    for grid in (grid[usable[grid]] for grid in grids):
        rises = np.minimum((jumps[grid] - usual) / spread, 5)
        early = frames[grid][frames[grid] * hop <= wrong[0] + hop // 2]  # the error must start at one of them
        if len(rises) < 2 or not len(early) or np.quantile(rises, 0.35) < (0.5 if known else 1):
            continue
        if (score := rises.sum() / np.sqrt(len(rises))) > best:
            best, start = score, int(early[-1])
    if start is None:
        return []
    residual.exclude(start * hop, len(error))
    detail = f"from {residual.judge.place(start * hop)} on, its error starts anew at the seams between chunks."
    return [Diagnosis(fault="seams", detail=detail, frame=start)]


def error_jumps(residual: Residual, error: np.ndarray, places: np.ndarray) -> np.ndarray:
    """By how many dB the error's curvature at each place exceeds that just before. NaN where there is no error."""
    width = residual.judge.block // 2
    around = places[:, None] + np.arange(-width, width // 2)
    bends = np.diff(error.take(around, mode="clip"), 2) ** 2
    floor = ROUNDING**2  # about what rounding leaves
    before, at, after = (part.mean(axis=1) for part in np.split(bends, [width - 4, width + 1], axis=1))
    jumps = 10 * np.log10((np.maximum(at, after) + floor) / (before + floor))
    measurable = (np.maximum(at, after) > floor) & residual.compared.take(around, mode="clip").all(axis=1)
    return np.where(measurable, jumps, np.nan)


def unexplained(residual: Residual) -> list[Span]:
    """Where the error that is left lies, if it would still fail."""
    error = residual.error()
    wrong = residual.wrong(error)
    error *= np.repeat(wrong, residual.judge.block)
    if residual.judge.close(residual.expected, residual.expected + error):
        return []
    spans = spans_of(wrong, residual.judge.block, bridge=25)
    large = [(start, size) for start, size in spans if energy_of(error[start:][:size]) > residual.least_energy()]
    return large or spans
