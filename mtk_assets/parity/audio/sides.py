"""What a report holds for one audio file: its faults, its figures, and a clip to play."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import soundfile
from pydantic import BaseModel, Field

from mtk_assets.parity.audio.align import aligned_snr, overlap
from mtk_assets.parity.audio.faults import Diagnosis, Judge

CLIP_SECONDS, CLIP_LEAD = 8, 2


class Side(BaseModel, frozen=True):
    file: str
    diagnosis: Diagnosis  # the worst fault, or else `ok` or `skipped`
    # Reports of the first release name one fault, and have no such list.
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
        lag = next((found.samples or 0 for found in faults if found.fault == "lag"), 0)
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
    """From a little before the first fault. Each signal comes with its rate, and the first is the reference."""
    reference, _ = next(iter(signals.values()))
    fault = min(fault_frames(sides), default=0) * judge.hop / judge.rate
    start = max(min(fault - CLIP_LEAD, len(reference) / judge.rate - CLIP_SECONDS), 0)
    clips = {
        name: (audio[round(start * rate) :][: CLIP_SECONDS * rate], rate) for name, (audio, rate) in signals.items()
    }
    return Clips(start, {name: wav_bytes(audio.clip(-1, 1), rate) for name, (audio, rate) in clips.items()})


def wav_bytes(audio: np.ndarray, rate: int, subtype: str = "PCM_16") -> bytes:
    file = io.BytesIO()
    soundfile.write(file, audio, rate, subtype, format="WAV")
    return file.getvalue()
