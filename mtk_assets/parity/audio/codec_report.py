"""Compare each stream of a capture folder with the exact decode of its codes, and write the report."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel
from tqdm import tqdm

from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted
from mtk_assets.models.qwen3.codec import Codec
from mtk_assets.parity.audio.align import aligned_snr, overlap
from mtk_assets.parity.audio.captures import BadFile, Capture, Wav, list_captures, read_seams, read_wav
from mtk_assets.parity.audio.chunking import Chunking, References, judge_of
from mtk_assets.parity.audio.diagnose import diagnose
from mtk_assets.parity.audio.faults import Clips, Diagnosis, Judge, Side, by_severity, clips_of, fault_frames, lag_in
from mtk_assets.parity.reports import Report
from mtk_assets.parity.settings import CODE_VERSION, ParitySettings, codec_criteria

log = logging.getLogger(__name__)

COMPARISONS = {"client": "exact_vs_client_chunked", "server": "full_server_vs_exact"}
LIKE_CHUNKING = ("seams", "unexplained", "different_codes", "lossy")  # the faults that a chunked decode can look like

ROWS_FILE = "parity_diag.json"
PLAYED_STREAMS = 3


class Stream(BaseModel, frozen=True):
    i: int
    inputs: str  # the digest of its files, the checkpoint and the settings
    passed: bool
    frames: int = 0
    seams: list[int] = []
    sides: dict[str, Side]  # "client" and "server", or only "codes" if those cannot be decoded

    @property
    def failed_sides(self) -> dict[str, Side]:
        return {name: side for name, side in self.sides.items() if side.faults}

    @property
    def fault_frames(self) -> list[int]:
        return fault_frames(self.sides.values())

    @property
    def snr_db(self) -> float | None:
        """The SNR of the worse side."""
        return min((side.snr_db for side in self.sides.values() if side.snr_db is not None), default=None)

    @property
    def hint(self) -> str | None:
        """A likely explanation, from the faults of the client and the server together."""
        worst = [side.diagnosis for side in self.failed_sides.values()]
        from_start = [
            one for one in worst if one.fault in ("noise", "lossy", "different_codes", "unexplained") and not one.frame
        ]
        if len(from_start) == 2:
            return "Both sides differ from the start: is this the model that made the capture, or a voice clone?"
        if list(self.failed_sides) == ["server"] and worst[0].fault == "different_codes" and worst[0].frame:
            return "The two server runs most likely sampled different tokens."
        if from_start:
            return f"It differs from the start. A voice clone does, unless client_{self.i}.ref_codes.npy is there."
        return None

    def row(self) -> dict[str, Any] | None:
        """Its row of parity_diag.json. A stream that was not decoded has none."""
        if not self.frames:
            return None
        comparisons = {key: self.sides[name].row() for name, key in COMPARISONS.items()}
        return {"i": self.i, "frames": self.frames, **comparisons, "passed": self.passed}


def compare_stream(
    capture: Capture, inputs: str, codec: Codec, judge: Judge, settings: ParitySettings, skipped: Collection[str]
) -> tuple[Stream, Clips | None]:
    """`skipped` names the sides for which no stream has audio."""
    i, files = int(capture.number), {"client": capture.client, "server": capture.server}
    wavs, sides = {}, {name: Side(file=file.name, diagnosis=Diagnosis(fault="skipped")) for name, file in files.items()}
    for name in (name for name in files if name not in skipped):
        try:
            wavs[name] = read_wav(files[name], capture.max_seconds, judge.rate, judge.hop)
        except BadFile as error:
            sides[name] = Side.of(files[name], [error.diagnosis])
    try:
        ref_codes = capture.ref_codes if capture.ref_codes.exists() else None
        audio_lengths = {len(wav.channels) for wav in wavs.values()}
        references = References.read(codec, capture.codes, ref_codes, capture.max_seconds, audio_lengths)
    except BadFile as error:
        side = Side.of(error.file, [error.diagnosis])
        return Stream(i=i, inputs=inputs, passed=False, sides={"codes": side}), None

    seams = read_seams(capture.chunk_log, references.frames, capture.max_seconds)
    for name, wav in wavs.items():
        logged = seams if name == "client" else []
        stated = references.stated(settings.chunk, settings.context, logged)
        sides[name] = _judge_side(judge, references, files[name], wav, logged, stated, reverse=name == "server")
    signals = {"exact": (references.exact, judge.rate)} | {name: (wav.mono, wav.rate) for name, wav in wavs.items()}
    stream = Stream(
        i=i,
        inputs=inputs,
        passed=not any(side.faults for side in sides.values()),
        frames=references.frames,
        seams=seams,
        sides=sides,
    )
    return stream, clips_of(signals, sides.values(), judge)


def _judge_side(
    judge: Judge, references: References, file: Path, wav: Wav, seams: list[int], stated: Chunking | None, reverse: bool
) -> Side:
    """The exact decode always passes. Other audio is compared with the `stated` chunking if that fits it better."""
    ref, audio, notes = references.exact, references.without_lead(wav.mono), wav.notes
    faults = diagnose(judge, ref, audio, wav.rate, seams)
    if stated and faults:
        chunked = references.chunked(stated)
        others = diagnose(judge, chunked, audio, wav.rate, seams)
        if _misfit(others, chunked, audio) <= _misfit(faults, ref, audio):
            ref, faults = chunked, others
            notes.append(f"It was held against {stated}, not the exact decode.")
    if any(found.fault in LIKE_CHUNKING for found in faults):
        faults = _with_chunking_undone(judge, references, audio, wav.rate, seams, stated, faults)
    if references.frames == references.codes.shape[1] and faults and faults[0].fault == "different_codes":
        notes.append("The codes are square, and were read with a frame in each row.")
    return Side.measured(file, faults, judge, ref, audio, notes, reverse)


def _misfit(faults: list[Diagnosis], ref: np.ndarray, audio: np.ndarray) -> tuple[float, int, float]:
    """A sort key: the better reference explains the audio for longer, or else with fewer faults or less error."""
    explained = min((found.frame or 0 for found in faults if found.fault in LIKE_CHUNKING), default=np.inf)
    return -explained, len(faults), -(aligned_snr(ref, audio).snr_db or 0)


def _with_chunking_undone(
    judge: Judge,
    references: References,
    audio: np.ndarray,
    rate: int,
    seams: list[int],
    stated: Chunking | None,
    faults: list[Diagnosis],
) -> list[Diagnosis]:
    """With the model at hand, a seam can be proved: some stateless decoder gives the very same error."""
    lag = lag_in(faults)
    moved = audio[lag:] if lag >= 0 else np.append(references.exact[:-lag], audio)
    fit = references.fit_chunking(judge, overlap(references.exact, moved, 0)[1], seams)
    if fit is None or fit[1] == stated:
        return faults
    frame, chunking = fit
    flags = (f"--chunk {chunking.chunk} " if chunking.chunk else "") + f"--context {chunking.context}"
    advice = f" Pass {flags} to accept that." if chunking.chunk or seams else ""
    detail = f"from {judge.place(frame * judge.hop)} it has too little left context: it is the audio of {chunking}."
    seam = Diagnosis(fault="seams", detail=detail + advice, frame=frame, chunk=chunking.chunk, context=chunking.context)
    rest = diagnose(judge, references.chunked(chunking), audio, rate, seams)
    return by_severity([seam, *(found for found in rest if found.fault != "seams")])


class CodecReport(Report, frozen=True):
    stem: ClassVar[str] = "codec_parity"

    captures: str
    weights: str
    judge: Judge
    streams: list[Stream]

    @property
    def summary(self) -> str:
        failed = [stream for stream in self.streams if not stream.passed]
        of_all = f"of {counted(len(self.streams), 'stream')}"
        if not failed:
            return f"{len(self.streams)} {of_all} passed."
        kinds = Counter(one.fault for stream in failed for side in stream.sides.values() for one in side.faults)
        counts = ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
        return f"{len(failed)} {of_all} failed: {counts}."

    @property
    def figures(self) -> dict[str, float]:
        """The figures that the UI plots across runs."""
        figures: dict[str, float] = {
            "streams": len(self.streams),
            "failed_streams": sum(not stream.passed for stream in self.streams),
        }
        for name in COMPARISONS:
            sides = [stream.sides[name] for stream in self.streams if stream.frames]
            if snrs := [side.snr_db for side in sides if side.snr_db is not None]:
                figures[f"{name}/min_snr_db"], figures[f"{name}/median_snr_db"] = min(snrs), median(snrs)
                figures[f"{name}/worst_frame_snr_db"] = min(snr for side in sides for snr in side.frame_snr_db)
        return figures


def worst_first(streams: Iterable[Stream]) -> list[Stream]:
    return sorted(streams, key=lambda s: (s.passed, s.snr_db is None, s.snr_db or 0, s.i, s.inputs))


def report_codec(
    folder: Path,
    codec: Codec,
    settings: ParitySettings,
    out: Store,
    earlier: CodecReport | None = None,
    on_row: Callable[[dict[str, Any]], None] = lambda row: None,
    run_id: str | None = None,
) -> CodecReport:
    """Compare every stream and write the report. A stream whose inputs are unchanged is taken from `earlier`."""
    listed, judge = list_captures(folder, settings.max_capture_seconds), judge_of(codec, settings)
    has_audio = {"client": any(c.client.exists() for c in listed), "server": any(c.server.exists() for c in listed)}
    skipped = ["server"] if not has_audio["server"] else ["client"] if not has_audio["client"] else []
    for name in skipped:
        log.info("No stream has the %s's audio, so that comparison is skipped.", name)
    shared = [CODE_VERSION, codec.checkpoint.digest, codec_criteria(settings), skipped]
    captures: dict[str, Capture] = {digest_of([*shared, c.number, c.digest()]): c for c in listed}
    # A file that could not be read may be unchanged, and the disk well again.
    known = {
        stream.inputs: stream
        for stream in (earlier.streams if earlier else [])
        if not any(side.diagnosis.fault in ("unreadable", "bad_codes") for side in stream.sides.values())
    }

    def compare(inputs: str) -> tuple[Stream, Clips | None]:
        return compare_stream(captures[inputs], inputs, codec, judge, settings, skipped)

    streams, rows = [], []
    played: list[Stream] = []
    clips: dict[str, Clips | None] = {}
    for inputs in tqdm(captures, desc="streams", disable=None, leave=False):
        stream, clips[inputs] = (known[inputs], None) if inputs in known else compare(inputs)
        streams.append(stream)
        _log_faults(stream)
        if row := stream.row():
            rows.append(row | ({"stand_in": True} if codec.checkpoint.stand_in else {}))
            on_row(rows[-1])
            played = worst_first([*played, stream])[:PLAYED_STREAMS]
            clips = {stream.inputs: clips[stream.inputs] for stream in played}

    report = CodecReport(
        passed=all(stream.passed for stream in streams),
        stand_in=codec.checkpoint.stand_in,
        captures=str(folder),
        weights=codec.checkpoint.label,
        judge=judge,
        streams=streams,
    )
    out.write(ROWS_FILE, json.dumps(rows, indent=1, allow_nan=False).encode())
    if report != earlier or not out.exists(f"{report.stem}.html"):
        clips = {stream.inputs: clips[stream.inputs] or compare(stream.inputs)[1] for stream in played}
        report.write(out, run_id, ranked=worst_first(streams), clips=clips)
    return report


def _log_faults(stream: Stream) -> None:
    for name, side in stream.sides.items():
        for found in side.faults:
            log.warning("Stream %d, %s: %s. %s: %s", stream.i, name, found.fault, side.file, found.detail)
        if side.note:
            log.info("Stream %d, %s: %s", stream.i, name, side.note)
    if stream.hint:
        log.info("Stream %d: %s", stream.i, stream.hint)
