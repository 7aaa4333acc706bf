"""Faults of timing: what was moved, lost or put in. Undoing them lays the test over the reference."""

from itertools import pairwise

import numpy as np

from mtk_assets.parity.audio.faults import Diagnosis, Judge, Span
from mtk_assets.parity.audio.track import Run

DELAY_LINE = 20  # blocks. A lag of up to 0.2 s may cost as much audio at one end, with no fault of its own.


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
        """`fraction` is the part of a sample by which the reference was already delayed."""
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
        way = "long" if surplus > 0 else "short"
        detail = f"it is {self.judge.length(surplus)} too {way}, from {self.judge.place(reached)}."
        frame = reached // self.judge.hop
        return [
            Diagnosis(
                fault="extra_tail" if surplus > 0 else "truncated", detail=detail, frame=frame, samples=abs(surplus)
            )
        ]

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
        """Of test[low:high], if the run went on there at its own level."""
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
