"""Differences of the whole stream that show in its spectrum: a lossy codec, and a resampler's or a codec's top band.

A neural codec keeps the sound and not the waveform. The rules for local faults compare waveforms, so on its output
they would find faults everywhere. What is said of such audio rests on its spectrogram instead.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mtk_assets.core.wording import counted
from mtk_assets.parity.audio.align import EPSILON, ROUNDING, best_lag, energy_of, in_blocks, overlap, row_dots
from mtk_assets.parity.audio.causes import spans_of
from mtk_assets.parity.audio.faults import Diagnosis, Judge

BANDS, RANGE_DB = 24, 50  # of a spectrogram, under its loudest cells
WINDOW = 50  # blocks: two spectrograms are compared over half a second at a time
ALIKE = 0.6  # their least correlation. Other speech by the same reader has about 0.
LOWEST_TOP_BAND = 2000  # Hz


def power_spectra(signal: np.ndarray, block: int) -> np.ndarray:
    """(blocks, bins), each over the four blocks around one."""
    windows = sliding_window_view(np.pad(signal, (3 * block // 2, 5 * block // 2)), 4 * block)[:-1:block]
    taper = np.hanning(4 * block)
    parts = np.array_split(windows, len(windows) // 1000 + 1)
    return np.concatenate([np.abs(np.fft.rfft(part * taper)).astype(np.float32) ** 2 for part in parts])


def other_resampler(judge: Judge, ref: np.ndarray, test: np.ndarray) -> list[Diagnosis]:
    """The fault of a test that differs from the reference only as two good resamplers do. Empty for any other.

    They differ at the top of the band and in the first and last few milliseconds, and round a length either way.
    """
    surplus = len(test) - len(ref)
    if abs(surplus) > 2 or len(ref) < 16 * judge.block:
        return []
    ours, theirs = overlap(ref, test, 0)
    if np.abs(theirs - ours).max() <= ROUNDING:  # the same samples, but for rounding to 16 bits
        return []
    ours, theirs = ours[judge.block : -judge.block], theirs[judge.block : -judge.block]
    signal, error = power_spectra(ours, judge.block), power_spectra(theirs - ours, judge.block)
    hz, error_below = np.fft.rfftfreq(4 * judge.block, 1 / judge.rate), error.sum(0).cumsum()
    start, stop = np.searchsorted(error_below, error_below[-1] * np.array([0.01, 0.99]))
    first, is_filter = _top_band(judge, signal, error), _is_filter_error(ours, theirs - ours, 4 * judge.block)
    # White noise, too, shows only at the top, where speech is faint. But there is as much of it further down.
    if first and (is_filter or error[:, first : max(first, stop) + 1].mean() > 4 * error[:, :first].mean()):
        start, words = first, "it matches under {} Hz, and differs from there to {} Hz"
    elif judge.close(ours, theirs) and is_filter:
        words = "but for its very ends, it differs only slightly, between {} and {} Hz"
    else:
        return []
    band = int(round(hz[start], -2)), int(round(hz[stop], -2))
    detail = f"{words.format(*band)}, as after another resampler or low-pass."
    if surplus:
        detail += f" It is {counted(abs(surplus), 'sample')} {'longer' if surplus > 0 else 'shorter'}, as resamplers"
        detail += " round a length either way."
    return [Diagnosis(fault="lossy", detail=detail, db=Spectrograms(judge, ours, theirs).distance(), band_hz=band)]


def _top_band(judge: Judge, signal: np.ndarray, error: np.ndarray) -> int | None:
    """From the power spectra of the reference and of the error: the first bin that differs, if it is a high one."""
    signals, errors, smooth = signal.sum(0), error.sum(0), np.ones(9)
    differs = np.convolve(errors, smooth, "same") > np.convolve(signals, smooth, "same") / 1000 + signals.sum() / 1e8
    first = int(differs.argmax())
    is_high = first * judge.rate / (4 * judge.block) >= LOWEST_TOP_BAND
    low_error, top_error, top_signal = error[:, :first].sum(1), error[:, first:].sum(1), signal[:, first:].sum(1)
    passes_below = low_error.sum() <= signals.sum() * 10 ** (-judge.min_snr_db / 10)
    passes_below &= low_error.max() <= signal.sum(1).mean() * 10 ** (-judge.min_frame_snr_db / 10) * 4
    # A filter's error follows the signal in that band. Error that comes from nowhere is a fault in its own right.
    follows_signal = top_error[top_error > 4 * top_signal].sum() <= top_error.sum() / 10
    return first if is_high and passes_below and follows_signal else None


def _is_filter_error(signal: np.ndarray, error: np.ndarray, size: int) -> bool:
    """Whether one fixed filter on the signal gives most of the error."""
    x, e = (np.fft.rfft(in_blocks(part, size) * np.hanning(size)) for part in (signal, error))
    explained = np.abs((e * x.conj()).sum(0)) ** 2 / ((np.abs(x) ** 2).sum(0) + EPSILON)
    return bool(explained.sum() > 0.6 * (np.abs(e) ** 2).sum())


class Spectrograms:
    """Two equally long signals' spectrograms in dB, (blocks, bands). The test is scaled to the reference's level."""

    def __init__(self, judge: Judge, ref: np.ndarray, test: np.ndarray) -> None:
        hz = np.fft.rfftfreq(4 * judge.block, 1 / judge.rate)
        edges = np.unique(np.searchsorted(hz, np.geomspace(750, hz[-1] + 700, BANDS + 1)[:-1] - 700))  # the mel scale
        ours, theirs = (np.add.reduceat(power_spectra(signal, judge.block), edges, axis=1) for signal in (ref, test))
        floor = np.quantile(ours, 0.99) * 10 ** (-RANGE_DB / 10) + EPSILON
        self.loud = ours.sum(1) > ours.sum(1).mean() / 100
        ratios = (theirs.sum(1) / (ours.sum(1) + EPSILON))[self.loud]
        self.gain_db = float(10 * np.log10(np.median(ratios) + EPSILON)) if len(ratios) else 0.0
        self.ref, self.test = (10 * np.log10(p + floor) for p in (ours, theirs / 10 ** (self.gain_db / 10)))

    def distance(self) -> float:
        """The log-spectral distance in dB: the RMS over the bands, averaged over time, without the pauses."""
        distances = np.sqrt(np.square(self.ref - self.test).mean(1))
        return round(float(distances[self.loud].sum() / max(self.loud.sum(), 1)), 2)

    def alike(self) -> tuple[np.ndarray, np.ndarray]:
        """For each window, whether the two rise and fall together, and whether it has enough change to tell."""
        same, telling = [], []
        for part in np.array_split(np.arange(len(self.ref)), max(len(self.ref) // WINDOW, 1)):
            x, y = ((levels[part] - levels[part].mean(0)).ravel() for levels in (self.ref, self.test))
            same += [x @ y > ALIKE * np.sqrt(energy_of(x) * energy_of(y))] * len(part)
            telling += [max(x.std(), y.std()) > 4] * len(part)
        return np.array(same), np.array(telling)


def lossy(judge: Judge, ref: np.ndarray, test: np.ndarray) -> list[Diagnosis]:
    """The faults of a test that sounds like the reference and nowhere has its waveform. Empty for any other."""
    lag = _lag(judge, ref, test)
    start, stop = max(-lag, 0), min(len(ref), len(test) - lag)
    ours, theirs = ref[start:stop], test[start + lag : stop + lag]
    if len(ours) < WINDOW * judge.block:
        return []
    spectra = Spectrograms(judge, ours, theirs)
    same, telling = spectra.alike()
    if (same & telling).sum() < max(telling.sum() / 3, 1):
        return []
    db = spectra.distance()
    detail = (
        f"it has the reference's sound but not its waveform, as after a lossy codec. The spectra are {db} dB apart."
    )
    found = [Diagnosis(fault="lossy", detail=detail, db=db)]

    silent = [
        (start + at, size)
        for at, size in spans_of(np.abs(theirs) <= ROUNDING, least=2 * judge.block)
        if ours[at : at + size].var() > ours.var() / 30 and ours[at : at + size].std() > 30 * ROUNDING
    ]
    for at, size in silent:
        telling[max((at - start) // judge.block - WINDOW, 0) : (at - start + size) // judge.block + WINDOW] = False
    unlike = spans_of(telling & ~same, judge.block, bridge=WINDOW + 1, least=2 * WINDOW)
    words = "its spectrum is not the reference's in the {size} from {place}."
    found += judge.fault_at("dropout", silent, "it is silent for {size} from {place}.")
    found += judge.fault_at("unexplained", [(start + at, size) for at, size in unlike], words)
    if abs(spectra.gain_db) > 4:  # a codec alone changes the level by up to 3 dB
        detail = f"its level is off by about {spectra.gain_db:+.0f} dB."
        found.append(Diagnosis(fault="gain", detail=detail, db=spectra.gain_db))
    if lag:
        detail = f"it is about {judge.length(lag)} {'late' if lag > 0 else 'early'}."
        found.append(Diagnosis(fault="lag", detail=detail, samples=lag))
    # A codec fills or drops its last frame, and a delay line loses at one end what it gains at the other.
    surplus = len(test) - lag - len(ref)
    ends_alike = not unlike or sum(unlike[-1]) < len(ours) - WINDOW * judge.block  # or else where it ends is not known
    if ends_alike and min(abs(surplus), abs(len(test) - len(ref))) >= judge.hop:
        found.append(judge.length_fault(surplus, stop))
    return found


def _lag(judge: Judge, ref: np.ndarray, test: np.ndarray) -> int:
    """A codec moves the phase of each pitch, so a lag counts only if it is over 1 ms and fits far better than none."""

    def likeness(lag: int) -> float:
        x, y = (in_blocks(part, judge.block) for part in overlap(ref, test, lag))
        return float(row_dots(x, y).sum() / np.sqrt(row_dots(x, x).sum() * row_dots(y, y).sum() + EPSILON))

    lag = best_lag(ref, test)
    return lag if abs(lag) > judge.rate / 1000 and likeness(lag) > abs(likeness(0)) + 0.2 else 0
