"""Say what is wrong with audio, by one rule: fit a cause, undo it, and go on with what is left.

Faults of timing come first, since undoing what was moved, lost or put in lays the test over the reference. A cause is
named only if undoing it explains error. What no cause explains is `unexplained`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mtk_assets.parity.audio import causes, spectra
from mtk_assets.parity.audio.align import (
    PASSBAND,
    Run,
    Track,
    aligned_snr,
    fine_lag,
    fit_speed,
    in_blocks,
    lag_track,
    overlap,
    read_at,
    row_dots,
    stretched,
    usual_stretches,
)
from mtk_assets.parity.audio.causes import Residual
from mtk_assets.parity.audio.faults import Diagnosis, Judge, Span, by_severity

SAME_WAVEFORM_DB = 18  # a neural codec's waveform is nowhere this near the original's
LOUDEST_NOISE_DB = 4  # under the signal. Error as loud as this is another waveform.
FILTER_REACH = 32  # samples
UNEXPLAINED = "it differs in the {size} from {place}, and no known cause explains that."

DELAY_LINE = 20  # blocks. A lag of up to 0.2 s may cost as much audio at one end, with no fault of its own.


def diagnose(judge: Judge, ref: np.ndarray, test: np.ndarray, rate: int, seams: Sequence[int] = ()) -> list[Diagnosis]:
    """Every fault of `test`, the worst first, and none if it passes.

    Both signals are finite float64 arrays that are not empty. `rate` is that in the test's header, and `seams` are
    the frames at which its chunks start, if those are known.
    """
    found = []
    if rate != judge.rate:
        detail = f"its header says {rate} Hz, and the reference has {judge.rate} Hz."
        found.append(Diagnosis(fault="sample_rate", detail=detail, rate=rate))
    if len(test) == len(ref) and judge.close(ref, test):
        return found
    if not np.ptp(test) and not judge.close(*overlap(ref, test, 0)):
        return [*found, Diagnosis(fault="silence", detail=f"every sample is {test[0]:zg}.")]

    if not found and (resampled := spectra.other_resampler(judge, ref, test)):
        return resampled

    track = lag_track(ref, test, judge.block)
    if track.matched < 0.2 and (swapped := _bytes_swapped(test)) is not None:
        other = lag_track(ref, swapped, judge.block)
        if other.matched > 0.2:
            found.append(Diagnosis(fault="byte_order", detail="the two bytes of each 16-bit sample are swapped."))
            test, track = swapped, other
    stretch, fraction, as_given = 1.0, 0.0, (judge, ref, test, track)
    filtered = track.same < 0.4 and _is_filtered(judge, ref, test, track)
    if track.same < 0.4 and not filtered and (fit := _other_speed(judge, ref, test, rate, track)):
        stretch, ref, track = fit
        if rate == judge.rate or abs(stretch * judge.rate / rate - 1) > 1e-4:  # else the header tells the truth
            found.append(speed_fault(stretch * judge.rate / rate, rate))
        judge = replace(judge, rate=round(judge.rate * stretch), hop=max(round(judge.hop * stretch), 1))
    elif track.same < 0.4 and (fit := _fraction_of_a_sample(judge, ref, test, track)):
        fraction, ref, track = fit
    if filtered and track.runs:
        lag = _longest(track).lag
        whole = Run(lag, max(track.runs[0].start, lag), min(track.runs[-1].stop, len(ref) + lag))
        track = track._replace(runs=[whole])
    if rate != judge.rate and stretch == 1 and not track.runs:
        return [*found, *judge.fault_at("unexplained", [(0, len(ref))], UNEXPLAINED)]

    local = _waveform_faults(judge, ref, test, track, stretch, fraction, seams)
    best_match_db = np.inf if filtered or track.same > 0.4 else _best_match_db(judge, ref, test, track)
    if rate == as_given[0].rate and (spectral := _lossy_faults(*as_given, local, best_match_db)):
        return by_severity([*(one for one in found if one.fault != "speed"), *spectral])
    found += local
    if not found:  # errors that each pass, and fail together
        start = (judge.first_error(*overlap(ref, test, 0)) or 0) * judge.hop
        found = judge.fault_at("unexplained", [(start, len(ref) - start)], UNEXPLAINED)
    return by_severity(found)


def _waveform_faults(
    judge: Judge, ref: np.ndarray, test: np.ndarray, track: Track, stretch: float, fraction: float, seams: Sequence[int]
) -> list[Diagnosis]:
    """The faults of timing, level and place, once the reference has been put on the test's clock."""
    resampled = stretch != 1 or fraction != 0
    timing = Timing(judge, ref, test, track.runs, slack=round(3 * max(stretch, 1)) if resampled else 0)
    expected = _align_fractions(ref, test, timing) if resampled else ref
    band = PASSBAND * min(1, 1 / stretch) if resampled else None
    residual = Residual(judge, expected, *timing.undone(), band)
    levels = causes.undo_levels(residual)
    found = timing.faults(fraction) + causes.measure_noise(residual)
    dropouts = causes.undo_dropouts(residual)
    if (start := causes.unrelated_from(residual)) is None:  # or else nothing says where the audio should end
        found += timing.length_faults()
    else:
        related = Residual(judge, expected, *timing.undone(), band)
        related.exclude(start, len(ref))
        levels = causes.undo_levels(related)  # some line fits a few blocks of any audio
        if other := causes.undo_other_audio(residual, start):  # which has pauses of its own
            found, dropouts = found + other, [span for span in dropouts if span[0] <= start]
    found += judge.fault_at("dropout", dropouts, "it is silent for {size} from {place}.")
    changing = causes.undo_changing_gain(residual)
    if changing and sum(step.samples for step in changing[0].steps or []) > len(ref) / 3:  # no one gain is the stream's
        levels = [fault for fault in levels if fault.fault != "gain"]
    found += levels + changing + causes.undo_clicks(residual) + causes.undo_seams(residual, seams)
    return found + judge.fault_at("unexplained", causes.unexplained(residual), UNEXPLAINED)


def _lossy_faults(
    judge: Judge, ref: np.ndarray, test: np.ndarray, track: Track, local: list[Diagnosis], best_match_db: float
) -> list[Diagnosis]:
    """If the test is a lossy codec's output, its faults, which replace the `local` ones found in its waveform."""
    kinds = {found.fault: found for found in local}
    noise_db = kinds["noise"].db or 0 if "noise" in kinds else np.inf
    if not kinds.keys() & {"unexplained", "different_codes"} and noise_db > LOUDEST_NOISE_DB:
        return []
    # A codec that keeps the waveform roughly, such as MP3, adds noise that comes and goes with the sound.
    places = len(kinds["unexplained"].steps or []) if "unexplained" in kinds else 0
    roughly = places >= 3 and (aligned_snr(ref, test).snr_db or 0) > noise_db - 8  # and little error beside it
    if best_match_db > SAME_WAVEFORM_DB and not roughly:
        return []
    found = spectra.lossy(judge, ref, test)
    if len(track.runs) > 1 and (not found or any(one.fault == "unexplained" for one in found)):
        timing = Timing(judge, ref, test, track.runs)
        audio, present = timing.undone()
        undone = spectra.lossy(judge, ref * present, audio * present)
        if undone and not any(one.fault == "unexplained" for one in undone):
            return undone + [
                one for one in timing.faults() if one.fault != "lag" or abs(one.samples or 0) > judge.block
            ]
    return found


def _best_match_db(judge: Judge, ref: np.ndarray, test: np.ndarray, track: Track) -> float:
    """The SNR of the fifth of a second in which the test is most like the reference, whatever its level."""
    unfit = 1.0
    for lag, start, stop, _ in track.runs:
        x, y = (in_blocks(part, 20 * judge.block) for part in (ref[start - lag : stop - lag], test[start:stop]))
        x, y = (part - part.mean(1, keepdims=True) for part in overlap(x, y, 0))
        unfit = (1 - row_dots(x, y) ** 2 / (row_dots(x, x) * row_dots(y, y) + 1e-30)).min(initial=unfit)
    return float(-10 * np.log10(max(unfit, 1e-12)))


def _bytes_swapped(test: np.ndarray) -> np.ndarray | None:
    whole = (test.clip(-1, 1) * 32768).astype(np.int32).astype(np.int16)
    return whole.byteswap() / 32768 if np.array_equal(whole / 32768, test) else None


def _longest(track: Track) -> Run:
    return max(track.runs, key=lambda run: run.stop - run.start)


def _is_filtered(judge: Judge, ref: np.ndarray, test: np.ndarray, track: Track) -> bool:
    """Whether one filter at one lag explains the test far better than the track does.

    A filter delays each pitch differently, so the lag wanders as if samples were lost or the clock drifted.
    """
    if not track.runs or np.ptp([run.lag for run in track.runs]) > FILTER_REACH:
        return False
    places = np.linspace(track.runs[0].start, min(track.runs[-1].stop, len(test)) - 1, 2000).astype(int)
    around = ref.take(places[:, None] - _longest(track).lag + np.arange(-FILTER_REACH, FILTER_REACH + 1), mode="clip")
    taps, *_ = np.linalg.lstsq(around, test[places])
    other = lag_track(np.correlate(np.pad(ref, FILTER_REACH), taps), test, judge.block)
    return len(other.runs) == 1 and other.cost < track.cost - 10


def _other_speed(
    judge: Judge, ref: np.ndarray, test: np.ndarray, rate: int, track: Track
) -> tuple[float, np.ndarray, Track] | None:
    """The stretch, and the reference and the track on the test's clock, if another clock explains the test better."""
    guesses = [1.0]
    if track.matched < 0.5 and track.same < 0.05:
        guesses = sorted({len(test) / len(ref), rate / judge.rate, 1.0, *usual_stretches(judge.rate)})
    elif len(track.runs) > 2:
        guesses = sorted({len(test) / len(ref), 1.0})
    fit = fit_speed(ref, test, guesses, judge.block)
    if not fit or abs(fit[0] - 1) * len(ref) < 0.3:
        return None
    moved = stretched(ref, *fit)
    other = lag_track(moved, test, judge.block)
    return (fit[0], moved, other) if other.cost < track.cost and other.matched > 0.2 else None


def _fraction_of_a_sample(
    judge: Judge, ref: np.ndarray, test: np.ndarray, track: Track
) -> tuple[float, np.ndarray, Track] | None:
    """The part of a sample by which the test is late, and the reference and track with it, if that halves the error."""
    lag = _fine_lag_of(ref, test, _longest(track), judge.block) if track.runs else 0
    if abs(fraction := lag - round(lag)) < 0.02:
        return None
    moved = stretched(ref, 1, fraction)
    other = lag_track(moved, test, judge.block)
    return (fraction, moved, other) if other.cost < track.cost - 3 else None


def _fine_lag_of(ref: np.ndarray, test: np.ndarray, run: Run, block: int) -> float:
    """The run's lag to a fraction of a sample, measured where it matches best."""
    (lag, start, stop, _), size = run, 4 * block
    start, stop = max(start, lag), min(stop, len(ref) + lag)
    x, y = in_blocks(ref[start - lag : stop - lag], size), in_blocks(test[start:stop], size)
    if not len(x):
        return lag
    best = start + size * int(((x * y).sum(axis=1) ** 2 / ((y * y).sum(axis=1) + 1e-20)).argmax())
    return fine_lag(ref, test, 1, lag, best, best + size)


def _align_fractions(ref: np.ndarray, test: np.ndarray, timing: "Timing") -> np.ndarray:
    """A cut made before a change of speed is no whole number of samples after it. Move each run by the fraction."""
    expected = ref.copy()
    for run in timing.runs:
        lag, start, stop, _ = run
        if abs((fine := _fine_lag_of(ref, test, run, timing.judge.block)) - lag) > 0.01:
            expected[start - lag : stop - lag] = read_at(ref, start - fine, 1, stop - start)
    return expected


class Timing:
    """The runs of a lag track, grown to the sample at which each gives way to the next."""

    def __init__(self, judge: Judge, ref: np.ndarray, test: np.ndarray, runs: list[Run], slack: int = 0) -> None:
        """A length that is off by up to `slack` samples is no fault, nor is a lag of a third of that."""
        self.judge, self.ref, self.test, self.slack = judge, ref, test, slack
        self.inserted: list[Span] = []
        runs = runs or [Run(0, 0, 0)]
        last = next((n for n, run in enumerate(runs) if run.stop - run.lag > len(ref) - judge.block), None)
        if last is not None and not self._moved_back(runs):  # once all has been played, the rest is a tail
            runs = runs[: last + 1]
        starts, stops = [max(runs[0].lag, 0)], []
        for before, after in pairwise(runs):
            stop, start = self._join(before, after, starts[-1])
            stops.append(stop)
            starts.append(start)
        stops.append(len(test))
        self.runs = [
            Run(run.lag, max(start, run.lag), min(stop, len(ref) + run.lag))
            for run, start, stop in zip(runs, starts, stops, strict=True)
        ]
        self.in_order = sorted(self.runs, key=lambda run: run.start - run.lag)  # the reference's order
        self.lag = self.runs[0].lag
        if self._moved_back(self.runs):  # the first to be played may not be the reference's first
            self.lag = self.runs[0].start - (self.in_order[0].start - self.in_order[0].lag)
            self.lag = self.lag if abs(self.lag) > judge.block or self.runs[0] is self.in_order[0] else 0

    def undone(self) -> tuple[np.ndarray, np.ndarray]:
        """The test at the reference's places, and which of those it has."""
        audio, present = np.zeros(len(self.ref)), np.zeros(len(self.ref), bool)
        for lag, start, stop, _ in self.runs[::-1]:
            audio[start - lag : stop - lag], present[start - lag : stop - lag] = self.test[start:stop], True
        if len(self.runs) > 1 or self.slack:  # a resampler rings at each cut
            guard = self.judge.block // 4
            for edge in (edge - run.lag for run in self.runs for edge in (run.start, run.stop)):
                present[max(edge - guard, 0) : edge + guard] = False
        return audio, present

    def faults(self, fraction: float = 0.0) -> list[Diagnosis]:
        """The faults of timing. `fraction` is the part of a sample by which the reference was already delayed."""
        judge, lag = self.judge, self.lag
        steps, reached = [], self.in_order[0].stop - self.in_order[0].lag
        neighbours = set(pairwise(self.runs))
        for before, run in pairwise(self.in_order):
            start, stop = run.start - run.lag, run.stop - run.lag
            size = min(reached, stop) - start
            # Cuts that were placed one by one need not meet to the sample.
            if size and ((before, run) in neighbours or abs(size) > judge.block):
                steps.append((reached, size))
            reached = max(reached, stop)
        found = self._drift([*steps, *self.inserted])
        if found:
            self.slack = max(self.slack, 2)
            steps, self.inserted = ([span for span in spans if abs(span[1]) > 1] for spans in (steps, self.inserted))
        if lag < 0 and self._is_a_loss(0, first := self.in_order[0].start - self.in_order[0].lag):
            steps.insert(0, (0, -first))
        found += judge.fault_at("dropped", [s for s in steps if s[1] < 0], "it loses {size} at {place}.")
        found += judge.fault_at("repeated", [s for s in steps if s[1] > 0], "it plays {size} again at {place}.")
        found += judge.fault_at("inserted", self.inserted, "it has {size} at {place} that the reference lacks.")
        found += judge.fault_at(
            "reordered", self._moved_back(self.runs), "the {size} from {place} come after later audio."
        )
        if fraction or abs(lag) > self.slack / 3:
            amount = f"{abs(lag + fraction):.2f} samples" if fraction else judge.length(lag)
            detail = f"it is {amount} {'late' if lag + fraction > 0 else 'early'}."
            found.append(Diagnosis(fault="lag", detail=detail, samples=lag))
        return found

    def length_faults(self) -> list[Diagnosis]:
        reached = max(run.stop - run.lag for run in self.runs)
        surplus = len(self.test) - self.runs[-1].stop - (len(self.ref) - reached)
        # A delay line of fixed length loses at one end what it gains at the other.
        delayed = abs(surplus + self.lag) <= self.slack and not self._is_a_loss(reached, len(self.ref))
        if delayed or abs(surplus) <= self.slack:
            return []
        return [self.judge.length_fault(surplus, reached)]

    def _is_a_loss(self, start: int, stop: int) -> bool:
        """Whether this part of the reference is too long for a delay line, and not silent."""
        if stop - start <= DELAY_LINE * self.judge.block:
            return False
        silenced = self.ref.copy()
        silenced[start:stop] = silenced[start:stop].mean()
        return not self.judge.close(self.ref, silenced)

    def _join(self, before: Run, after: Run, earliest: int) -> tuple[int, int]:
        """Where one run stops and the next starts. What lies between was inserted."""
        low = max(before.stop - 2 * self.judge.block, earliest, before.start)
        high = min(after.start + 2 * self.judge.block, after.stop)
        head, tail = (np.cumsum(np.append(0, self._errors(run, low, high))) for run in (before, after))
        cut = int((head - tail).argmin())
        if 0 < (size := after.lag - before.lag) <= high - low:
            start = int((head[:-size] - tail[size:]).argmin())
            middle = min(max(cut, start), start + size)
            as_repeat = head[middle] - head[start] + tail[start + size] - tail[middle]
            extra = self.test[low + start :][:size]
            if as_repeat >= 0.9 * np.abs(extra - (np.median(extra) if size > 8 else 0)).sum():
                self.inserted.append((low + start - before.lag, size))
                return low + start, low + start + size
        # After lost codes the audio takes a while to match again, but it stops being exact at once.
        cut = min(low + cut, before.stop + 2 * self.judge.block) if before.exact else low + cut
        return cut, cut

    def _errors(self, run: Run, low: int, high: int) -> np.ndarray:
        """The error of each sample of test[low:high], if the run went on there at its own level."""
        own, source = self.test[run.start : run.stop], self.ref[run.start - run.lag : run.stop - run.lag]
        centred = source - source.mean()
        gain = float(centred @ own / (centred @ centred + 1e-20))
        moved = self.ref.take(np.arange(low, high) - run.lag, mode="clip")
        return np.abs(self.test[low:high] - gain * (moved - source.mean()) - own.mean())

    def _moved_back(self, runs: list[Run]) -> list[Span]:
        """Runs that go back in the reference, to audio that had not been played."""
        played, reached, spans = np.zeros(len(self.ref), bool), 0, []
        for lag, start, stop, _ in runs:
            part = played[start - lag : stop - lag]
            if stop - lag <= reached and len(part) and part.mean() < 0.5:
                spans.append((start - lag, stop - start))
            part[:], reached = True, max(reached, stop - lag)
        return sorted(spans)

    def _drift(self, steps: list[Span]) -> list[Diagnosis]:
        """A clock that is kept in step by leaving out a sample, or adding one, at even intervals."""
        single = np.array(sorted(step for step in steps if abs(step[1]) == 1)).reshape(-1, 2)
        gaps = np.diff(single[:, 0])
        if len(single) < 3 or np.ptp(single[:, 1]) or np.median(np.abs(gaps / np.median(gaps) - 1)) > 0.1:
            return []
        return [speed_fault(1 + single[0, 1] / np.median(gaps), self.judge.rate)]


def speed_fault(stretch: float, rate: int) -> Diagnosis:
    ratio = float(1 / stretch)
    if abs(ratio - 1) < 0.01:
        detail = f"its clock is {abs(ratio - 1) * 1e6:.0f} ppm {'fast' if ratio > 1 else 'slow'}."
    else:
        detail = f"it plays at {ratio:.4g} times the speed: its samples are at {rate * stretch:.0f} Hz, not {rate} Hz."
    return Diagnosis(fault="speed", detail=detail, ratio=ratio, rate=round(rate * stretch))
