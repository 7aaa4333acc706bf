"""The faults that audio can have, the floors by which it passes, and what a report holds for each file.

Every place is a place in the reference.
"""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import soundfile
from pydantic import BaseModel, Field

from mtk_assets.core.wording import counted
from mtk_assets.parity.audio.align import EPSILON, ROUNDING, aligned_snr, energy_of, overlap, snr_db

CLEAN_DB = 50.0

# The worst come first: a file that cannot be compared, then audio that is lost, damaged, or only scaled or moved.
Kind = Literal[
    "no_frames",
    "bad_codes",
    "missing",
    "over_limit",
    "unreadable",
    "empty",
    "non_finite",
    "sample_rate",
    "silence",
    "byte_order",
    "speed",
    "different_codes",
    "reordered",
    "dropped",
    "repeated",
    "inserted",
    "dropout",
    "truncated",
    "seams",
    "clipping",
    "lossy",
    "noise",
    "click",
    "gain",
    "unexplained",
    "dc_offset",
    "extra_tail",
    "lag",
    "skipped",
    "ok",
]
Span = tuple[int, int]  # where it starts, and its size, in samples

CLIP_SECONDS, CLIP_LEAD = 8, 2


class Step(BaseModel, frozen=True):
    frame: int
    samples: int  # negative if they were dropped


class Diagnosis(BaseModel, frozen=True):
    fault: Kind
    detail: str = ""
    frame: int | None = None  # where it starts
    samples: int | None = None
    db: float | None = None
    band_hz: tuple[int, int] | None = None  # where in frequency it differs, if not everywhere
    level: float | None = None
    rate: int | None = None
    ratio: float | None = None  # of its speed to the reference's
    chunk: int | None = None
    context: int | None = None
    steps: list[Step] | None = None  # every place where it occurs

    @property
    def passed(self) -> bool:
        return self.fault in ("ok", "skipped")

    def row(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


def by_severity(faults: Iterable[Diagnosis]) -> list[Diagnosis]:
    return sorted(faults, key=lambda found: get_args(Kind).index(found.fault))


def lag_in(faults: Iterable[Diagnosis]) -> int:
    return next((found.samples or 0 for found in faults if found.fault == "lag"), 0)


@dataclass(frozen=True)
class Judge:
    """The reference's rate and frame size, and the SNR floors that a test must clear."""

    rate: int
    hop: int
    min_snr_db: float
    min_frame_snr_db: float

    @property
    def block(self) -> int:
        """About 10 ms, the unit in which audio is matched and error is placed. It is a multiple of 4."""
        return 4 * max(round(self.rate / 400), 16)

    @property
    def clean_db(self) -> float:
        """Error this many dB under the stream's power does not count."""
        return max(CLEAN_DB, self.min_snr_db, self.min_frame_snr_db)

    def frame_snrs(self, ref: np.ndarray, test: np.ndarray) -> np.ndarray:
        """Each frame's SNR against the whole stream's power, so that error in a pause is not magnified."""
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
        wrong = self.frame_snrs(ref, test) < self.clean_db
        return next(map(int, np.flatnonzero(wrong & (peaks > ROUNDING))), None)

    def place(self, sample: int) -> str:
        return f"frame {sample // self.hop} ({sample / self.rate:.2f} s)"

    def length(self, samples: int) -> str:
        return f"{counted(abs(samples), 'sample')} ({abs(samples) / self.rate * 1000:.1f} ms)"

    def length_fault(self, surplus: int, start: int) -> Diagnosis:
        detail = f"it is {self.length(surplus)} too {'long' if surplus > 0 else 'short'}, from {self.place(start)}."
        kind: Kind = "extra_tail" if surplus > 0 else "truncated"
        return Diagnosis(fault=kind, detail=detail, frame=start // self.hop, samples=abs(surplus))

    def fault_at(self, kind: Kind, spans: Sequence[Span], words: str, **fields: Any) -> list[Diagnosis]:
        """One fault for all `spans`, or none if there are none. `words` describes the first: its {size} and {place}."""
        if not spans:
            return []
        start, size = spans[0]
        detail = words.format(size=self.length(size), place=self.place(start))
        if len(spans) > 1:
            detail += f" There are {len(spans)} such places, the last at {self.place(spans[-1][0])}."
        steps = [Step(frame=start // self.hop, samples=size) for start, size in spans]
        return [Diagnosis(fault=kind, detail=detail, frame=steps[0].frame, samples=abs(size), steps=steps, **fields)]


class Side(BaseModel, frozen=True):
    file: str
    diagnosis: Diagnosis  # the worst fault, or else `ok` or `skipped`
    # Older stored reports have only `diagnosis`.
    faults: list[Diagnosis] = Field(
        default_factory=lambda side: [] if side["diagnosis"].passed else [side["diagnosis"]]
    )
    snr_db: float | None = None
    corr: float | None = None
    lag: int | None = None
    note: str | None = None
    frame_snr_db: list[float] = []  # at lag 0

    @classmethod
    def of(cls, file: Path, faults: list[Diagnosis], **fields: Any) -> Self:
        """`faults` has the worst first."""
        return cls(file=file.name, diagnosis=faults[0] if faults else Diagnosis(fault="ok"), faults=faults, **fields)

    @classmethod
    def measured(
        cls,
        file: Path,
        faults: list[Diagnosis],
        judge: Judge,
        ref: np.ndarray,
        test: np.ndarray,
        notes: Sequence[str],
        reverse: bool = False,
    ) -> Self:
        """With `reverse` the figures take the test as the reference, as parity_diag.json does for a server."""
        lag = lag_in(faults)
        figures = aligned_snr(test, ref, -lag) if reverse else aligned_snr(ref, test, lag)
        frames = judge.frame_snrs(*overlap(ref, test, 0)).round(1).tolist()
        return cls.of(file, faults, note=" ".join(notes) or None, frame_snr_db=frames, **figures._asdict())

    def row(self) -> dict[str, Any]:
        extras = {"faults": [found.row() for found in self.faults], "note": self.note}
        figures = {"snr_db": self.snr_db, "corr": self.corr, "lag": self.lag}
        return figures | self.diagnosis.row() | {key: value for key, value in extras.items() if value}


class Clips(NamedTuple):
    """The same stretch of each signal, as WAV files."""

    start: float  # seconds
    files: dict[str, bytes]


def fault_frames(sides: Iterable[Side]) -> list[int]:
    faults = [found for side in sides for found in side.faults]
    starts = {found.frame for found in faults if found.frame is not None}
    return sorted(starts | {step.frame for found in faults for step in found.steps or []})


def clips_of(signals: dict[str, tuple[np.ndarray, int]], sides: Iterable[Side], judge: Judge) -> Clips:
    """Clips that start just before the first fault. Each signal comes with its rate, and the first is the reference."""
    reference, _ = next(iter(signals.values()))
    fault = min(fault_frames(sides), default=0) * judge.hop / judge.rate
    start = max(min(fault - CLIP_LEAD, len(reference) / judge.rate - CLIP_SECONDS), 0)
    clips = {
        name: (audio[round(start * rate) :][: CLIP_SECONDS * rate], rate) for name, (audio, rate) in signals.items()
    }
    return Clips(start, {name: _wav_bytes(audio.clip(-1, 1), rate) for name, (audio, rate) in clips.items()})


def _wav_bytes(audio: np.ndarray, rate: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, audio, rate, "PCM_16", format="WAV")
    return file.getvalue()
