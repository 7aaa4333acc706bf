"""Compare one captured stream with the exact decode of its codes."""

import io
from typing import Any, NamedTuple

import numpy as np
import soundfile
from pydantic import BaseModel

from mtk_assets.models.qwen3_codec.checkpoint import Codec
from mtk_assets.parity.audio.align import aligned_snr, overlap
from mtk_assets.parity.audio.captures import BadFile, Capture, Wav, read_codes, read_seams, read_wav
from mtk_assets.parity.audio.faults import Diagnosis, Judge

COMPARISONS = {"client": "exact_vs_client_chunked", "server": "full_server_vs_exact"}
CLIP_FRAMES, CLIP_LEAD = 100, 25  # 8 s, from 2 s before the fault


class Side(BaseModel, frozen=True):
    """What came of one of a stream's files."""

    file: str
    diagnosis: Diagnosis
    snr_db: float | None = None
    corr: float | None = None
    lag: int | None = None
    note: str | None = None
    frame_snr_db: list[float] = []  # at lag 0

    def row(self) -> dict[str, Any]:
        found = self.diagnosis.model_dump(exclude_defaults=True) | ({"note": self.note} if self.note else {})
        return {"snr_db": self.snr_db, "corr": self.corr, "lag": self.lag, **found}


class Stream(BaseModel, frozen=True):
    i: int
    inputs: str  # the digest of all that decided it
    passed: bool
    frames: int = 0
    seams: list[int] = []
    sides: dict[str, Side]  # "client" and "server", or only "codes" if those cannot be decoded

    @property
    def faults(self) -> dict[str, Side]:
        return {name: side for name, side in self.sides.items() if not side.diagnosis.passed}

    @property
    def fault_frames(self) -> list[int]:
        found = [side.diagnosis for side in self.faults.values()]
        starts = {one.frame for one in found if one.frame is not None}
        return sorted(starts | {step.frame for one in found for step in one.steps or []})

    @property
    def snr_db(self) -> float | None:
        """Of the worse side."""
        return min((side.snr_db for side in self.sides.values() if side.snr_db is not None), default=None)

    @property
    def hint(self) -> str | None:
        """What the two sides say together."""
        kinds = [side.diagnosis.fault for side in self.faults.values()]
        if len(kinds) == 2 and set(kinds) <= {"noise", "different_codes"}:
            return "Both sides differ from the exact decode: is this the model that made the capture?"
        if list(self.faults) == ["server"] and kinds == ["different_codes"]:
            return "The two server runs most likely sampled different tokens."
        return None

    def row(self) -> dict[str, Any] | None:
        """Its row of parity_diag.json. A stream that was not decoded has none."""
        if not self.frames:
            return None
        comparisons = {key: self.sides[name].row() for name, key in COMPARISONS.items()}
        return {"i": self.i, "frames": self.frames, **comparisons, "passed": self.passed}


class Clips(NamedTuple):
    """The same stretch of each signal, as WAV files."""

    start: float  # seconds
    files: dict[str, bytes]


def compare_stream(
    capture: Capture, inputs: str, codec: Codec, judge: Judge, with_server: bool
) -> tuple[Stream, Clips | None]:
    i = int(capture.number)
    try:
        codes = read_codes(capture.codes, codec.config, capture.max_seconds)
    except BadFile as error:
        side = Side(file=capture.codes.name, diagnosis=error.diagnosis)
        return Stream(i=i, inputs=inputs, passed=False, sides={"codes": side}), None

    exact = codec.decode(codes).astype(np.float64)
    wavs, sides = {"exact": Wav(exact, judge.rate, 1)}, {}
    for name, file in (("client", capture.client), ("server", capture.server)):
        if name == "server" and not with_server:
            sides[name] = Side(file=file.name, diagnosis=Diagnosis(fault="skipped"))
            continue
        try:
            wav = wavs[name] = read_wav(file, codec.config, capture.max_seconds)
        except BadFile as error:
            sides[name] = Side(file=file.name, diagnosis=error.diagnosis)
            continue
        # The server's figures take it as the reference, which is what readers of parity_diag.json expect.
        figures = aligned_snr(exact, wav.samples) if name == "client" else aligned_snr(wav.samples, exact)
        sides[name] = Side(
            file=file.name,
            diagnosis=judge.diagnose(exact, wav.samples, wav.rate),
            note=f"The mean of its {wav.channels} channels was compared." if wav.channels > 1 else None,
            frame_snr_db=judge.frame_snrs(*overlap(exact, wav.samples, 0)).round(1).tolist(),
            **figures._asdict(),
        )
    stream = Stream(
        i=i,
        inputs=inputs,
        passed=all(side.diagnosis.passed for side in sides.values()),
        frames=len(codes),
        seams=read_seams(capture.chunk_log, len(codes), capture.max_seconds),
        sides=sides,
    )
    return stream, _clips(stream, wavs, judge)


def _clips(stream: Stream, wavs: dict[str, Wav], judge: Judge) -> Clips:
    frame = min(stream.fault_frames, default=0)
    start = max(min(frame - CLIP_LEAD, stream.frames - CLIP_FRAMES), 0) * judge.hop
    files = {}
    for name, wav in wavs.items():
        file = io.BytesIO()
        soundfile.write(file, wav.samples[start : start + CLIP_FRAMES * judge.hop].clip(-1, 1), wav.rate, format="WAV")
        files[name] = file.getvalue()
    return Clips(start / judge.rate, files)
