"""Judge a WAV against the exact decode, and name what is wrong with it. Places are frames of the exact decode."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from pydantic import BaseModel

from mtk_assets.parity.audio.align import EPSILON, best_lag, correlation, energy_of, overlap, snr_db
from mtk_assets.parity.audio.track import lag_track

ROUNDING = 2 / 32768  # no error this small is a fault, however quiet the stream
CLEAN_DB = 50.0

Kind = Literal[
    "ok",
    "skipped",
    "no_frames",
    "bad_codes",
    "missing",
    "over_limit",
    "unreadable",
    "empty",
    "non_finite",
    "sample_rate",
    "silence",
    "lag",
    "truncated",
    "extra_tail",
    "gain",
    "clipping",
    "dropped",
    "repeated",
    "different_codes",
    "seams",
    "noise",
]


class Step(BaseModel, frozen=True):
    frame: int
    samples: int  # negative if they were dropped


class Diagnosis(BaseModel, frozen=True):
    fault: Kind
    detail: str = ""
    frame: int | None = None  # where it starts
    samples: int | None = None
    db: float | None = None
    level: float | None = None
    rate: int | None = None
    steps: list[Step] | None = None

    @property
    def passed(self) -> bool:
        return self.fault in ("ok", "skipped")


@dataclass(frozen=True)
class Judge:
    """What the codec gives, and how near to it a WAV must be."""

    rate: int
    hop: int
    min_snr_db: float
    min_frame_snr_db: float

    def frame_snrs(self, ref: np.ndarray, test: np.ndarray) -> np.ndarray:
        """The whole stream's power over each frame's error, so that pauses raise no alarm."""
        starts = np.arange(0, len(ref), self.hop)
        errors = np.add.reduceat((ref - test) ** 2, starts) + EPSILON
        return 10 * np.log10((energy_of(ref) + EPSILON) / len(ref) * np.diff(starts, append=len(ref)) / errors)

    def close(self, ref: np.ndarray, test: np.ndarray) -> bool:
        if np.abs(ref - test).max() <= ROUNDING:
            return True
        snr = snr_db(ref, test)
        return bool(
            snr is not None and snr >= self.min_snr_db and self.frame_snrs(ref, test).min() >= self.min_frame_snr_db
        )

    def first_error(self, ref: np.ndarray, test: np.ndarray) -> int | None:
        """The first frame with more error than rounding explains."""
        peaks = np.maximum.reduceat(np.abs(ref - test), np.arange(0, len(ref), self.hop))
        wrong = self.frame_snrs(ref, test) < max(CLEAN_DB, self.min_snr_db, self.min_frame_snr_db)
        return next(map(int, np.flatnonzero(wrong & (peaks > ROUNDING))), None)

    def diagnose(self, exact: np.ndarray, wav: np.ndarray, rate: int) -> Diagnosis:
        """The first fault that fits. Both signals are finite float64 arrays that are not empty."""
        if rate != self.rate:
            detail = f"its header says {rate} Hz, and the codec gives {self.rate} Hz."
            return Diagnosis(fault="sample_rate", detail=detail, rate=rate)
        if len(wav) == len(exact) and self.close(exact, wav):
            return Diagnosis(fault="ok")
        for test in _TESTS:
            if found := test(self, exact, wav):
                return found
        return _error_from_some_frame(self, exact, wav)

    def place(self, frame: int) -> str:
        return f"frame {frame} ({frame * self.hop / self.rate:.2f} s)"

    def span(self, samples: int) -> str:
        return f"{abs(samples)} samples ({abs(samples) / self.rate * 1000:.1f} ms)"


def _silence(judge: Judge, exact: np.ndarray, wav: np.ndarray) -> Diagnosis | None:
    return None if np.ptp(wav) else Diagnosis(fault="silence", detail=f"every sample is {wav[0]:g}.")


def _lag(judge: Judge, exact: np.ndarray, wav: np.ndarray) -> Diagnosis | None:
    lag = best_lag(exact, wav)
    return _lag_of(judge, lag) if lag and judge.close(*overlap(exact, wav, lag)) else None


def _lag_of(judge: Judge, lag: int) -> Diagnosis:
    return Diagnosis(fault="lag", detail=f"it is {judge.span(lag)} {'late' if lag > 0 else 'early'}.", samples=lag)


def _length(judge: Judge, exact: np.ndarray, wav: np.ndarray) -> Diagnosis | None:
    ref, test = overlap(exact, wav, 0)
    if not judge.close(ref, test):
        return None
    surplus, frame = len(wav) - len(exact), len(ref) // judge.hop
    way = "long" if surplus > 0 else "short"
    return Diagnosis(
        fault="extra_tail" if surplus > 0 else "truncated",
        detail=f"it is right up to {judge.place(frame)}, but {judge.span(surplus)} too {way}.",
        frame=frame,
        samples=abs(surplus),
    )


def _level(judge: Judge, exact: np.ndarray, wav: np.ndarray) -> Diagnosis | None:
    """A gain or a clip. Slight ones can both come close, so the one that leaves less error wins."""
    ref, test = overlap(exact, wav, 0)
    centred = ref - ref.mean()  # 16-bit writers round down, and that offset would bias a faint signal's gain
    gain, peak = float(centred @ test) / (energy_of(centred) + EPSILON), float(np.abs(test).max())
    scaled, clipped = gain * ref, ref.clip(-peak, peak)
    best = min(scaled, clipped, key=lambda guess: energy_of(guess - test))
    # Noise that only just fails would otherwise be put down to a gain of nearly 0 dB, and faint noise to a huge loss.
    explains = energy_of(best - test) < min(energy_of(ref - test), energy_of(test)) / 2
    if not (explains and judge.close(best, test)):
        return None
    if best is clipped:
        frame = int(np.argmax(np.abs(ref) > peak)) // judge.hop
        detail = f"it is clipped at {peak:.4g} of full scale, first in {judge.place(frame)}."
        return Diagnosis(fault="clipping", detail=detail, frame=frame, level=peak)
    db = float(20 * np.log10(abs(gain)))
    detail = f"its level is off by {db:+.2f} dB{', and its sign is inverted' if gain < 0 else ''}."
    return Diagnosis(fault="gain", detail=detail, db=db)


def _slips(judge: Judge, exact: np.ndarray, wav: np.ndarray) -> Diagnosis | None:
    track = lag_track(exact, wav)
    steps = [Step(frame=a.stop // judge.hop, samples=b.lag - a.lag) for a, b in pairwise(track)]
    if not steps:
        return _lag_of(judge, track[0].lag) if track and track[0].lag else None
    first = steps[0]
    verb = "loses" if first.samples < 0 else "gains"
    more = f" The lag steps {len(steps)} times in all, last at frame {steps[-1].frame}." if steps[1:] else ""
    return Diagnosis(
        fault="dropped" if first.samples < 0 else "repeated",
        detail=f"it {verb} {judge.span(first.samples)} at {judge.place(first.frame)}.{more}",
        frame=first.frame,
        samples=abs(first.samples),
        steps=steps,
    )


def _error_from_some_frame(judge: Judge, exact: np.ndarray, wav: np.ndarray) -> Diagnosis:
    ref, test = overlap(exact, wav, 0)
    frame = judge.first_error(ref, test) or 0
    start, place = frame * judge.hop, judge.place(frame)
    if (correlation(ref[start:], test[start:]) or 0) < 0.5:
        detail = f"from {place} on it is other audio, as if decoded from other codes."
        return Diagnosis(fault="different_codes", detail=detail, frame=frame)
    # Rounding error grows with the signal, so a quiet opening looks clean. Only its own SNR shows that it is.
    if (snr_db(ref[:start], test[:start]) or 0) > max(snr_db(ref, test) or 0, 0) + 10:
        detail = f"it is right up to {place}, where error starts, as at a chunk with too little left context."
        return Diagnosis(fault="seams", detail=detail, frame=frame)
    return Diagnosis(fault="noise", detail="it has error throughout, as from low precision or other weights.", frame=0)


_TESTS: list[Callable[[Judge, np.ndarray, np.ndarray], Diagnosis | None]] = [_silence, _lag, _length, _level, _slips]
