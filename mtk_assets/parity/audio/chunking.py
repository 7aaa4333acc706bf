"""Decode codes exactly or as a stateless decoder would, and measure what each chunk size and left context loses."""

import logging
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel

from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.models.qwen3.codec import Codec
from mtk_assets.parity.audio.align import energy_of, overlap, snr_db
from mtk_assets.parity.audio.captures import BadFile, Capture, list_captures, read_codes
from mtk_assets.parity.audio.faults import Judge
from mtk_assets.parity.reports import Report
from mtk_assets.parity.settings import ParitySettings

log = logging.getLogger(__name__)

# The contexts to try at a seam. Each costs a decode of about ten frames, so those in common use come first.
CONTEXTS = (25, 72, *range(25), 30, 32, 40, 48, 50, 64, 100, 128, 144)


@dataclass(frozen=True)
class Chunking:
    starts: tuple[int, ...]  # frames, counted from the first of a voice clone's reference codes
    context: int
    chunk: int | None = None  # if they are all of one size

    def __str__(self) -> str:
        size = f"of {counted(self.chunk, 'frame')} " if self.chunk else ""
        return f"chunks {size}with a context of {self.context}"


def judge_of(codec: Codec, settings: ParitySettings) -> Judge:
    return Judge(codec.config.output_sample_rate, codec.config.hop, settings.min_snr_db, settings.min_frame_snr_db)


def decode_in_chunks(
    codec: Codec, codes: np.ndarray, exact: np.ndarray, starts: Sequence[int], context: int
) -> Iterator[np.ndarray]:
    """Turn a copy of the `exact` audio into a stateless decoder's, and yield it before the first chunk and after each.

    A chunk whose context covers all that it depends on is exact, and is skipped.
    """
    yield (audio := exact.copy())
    for start, stop in pairwise([*starts, len(codes)]):
        if context < min(start, codec.config.reach):
            piece = codec.decoder.decode_with_context(codes, start, stop, context)
            audio[start * codec.config.hop :][: len(piece)] = piece
            yield audio


class References:
    """The audio of one stream's codes, decoded exactly or in chunks.

    A voice clone decodes the `lead` frames of its reference clip first, and leaves their audio out.
    """

    def __init__(self, codec: Codec, codes: np.ndarray, lead: int = 0) -> None:
        self.codec, self.codes, self.lead = codec, codes, lead
        self.frames, self.hop = len(codes) - lead, codec.config.hop
        self._chunked: dict[Chunking, np.ndarray] = {}

    @classmethod
    def read(
        cls,
        codec: Codec,
        codes: Path,
        ref_codes: Path | None,
        max_seconds: float,
        audio_lengths: Set[int] = frozenset(),
    ) -> Self:
        own = read_codes(codes, codec.config, max_seconds, audio_lengths)
        lead = read_codes(ref_codes, codec.config, max_seconds) if ref_codes else own[:0]
        return cls(codec, np.concatenate([lead, own]), len(lead))

    @cached_property
    def _whole(self) -> np.ndarray:
        return self.codec.decode(self.codes).astype(np.float64)

    @property
    def exact(self) -> np.ndarray:
        return self._whole[self.lead * self.hop :]

    def without_lead(self, audio: np.ndarray) -> np.ndarray:
        """Upstream finds the end of the reference clip by a division, which can round down and keep its last sample."""
        kept = self.lead * self.hop - int(self.lead / len(self.codes) * len(self._whole))
        return audio[kept:] if len(audio) == len(self.exact) + kept else audio

    def stated(self, chunk: int | None, context: int | None, seams: Sequence[int]) -> Chunking | None:
        """Chunks of one size, or else those that start at the logged `seams`."""
        if context is None or not (chunk or seams):
            return None
        starts = range(0, len(self.codes), chunk) if chunk else [self.lead + seam for seam in (0, *seams)]
        return Chunking(tuple(starts), context, chunk)

    def chunked(self, chunking: Chunking) -> np.ndarray:
        if chunking not in self._chunked:
            *_, audio = decode_in_chunks(self.codec, self.codes, self._whole, chunking.starts, chunking.context)
            self._chunked[chunking] = audio[self.lead * self.hop :]
        return self._chunked[chunking]

    def fit_chunking(self, judge: Judge, audio: np.ndarray, seams: Sequence[int]) -> tuple[int, Chunking] | None:
        """The first wrong frame of `audio`, and the chunking that gives that very frame, if one does."""
        frame = judge.first_error(*overlap(self.exact, audio, 0))
        if not frame or len(rest := audio[frame * self.hop :]) < self.hop:
            return None
        start, error = self.lead + frame, rest[: self.hop] - self.exact[frame * self.hop :][: self.hop]
        if np.mean(error[:32] ** 2) < np.mean(error**2) / 300:  # a seam's error starts at once, a wrong code's later
            return None

        def afresh(frames: int, context: int) -> np.ndarray:
            return self.codec.decoder.decode_with_context(self.codes, start, start + frames, context).astype(np.float64)

        fitting = (
            c for c in CONTEXTS if c < start and energy_of(rest[: self.hop] - afresh(1, c)) < energy_of(error) / 30
        )
        if (context := next(fitting, None)) is None:
            return None
        even = seams and not self.lead and list(seams) == list(range(seams[0], self.frames, seams[0]))
        if frame in seams and (logged := self.stated(seams[0] if even else None, context, seams)):
            return frame, logged
        # The chunk ends where error starts again. A stream's first seam with error is no nearer than a chunk's length.
        chunk = judge.first_error(*overlap(afresh(start, context), rest, 0)) or start
        if start % chunk == 0 and start - chunk <= context:
            return frame, Chunking(tuple(range(0, len(self.codes), chunk)), context, chunk)
        return frame, Chunking(tuple(range(start, len(self.codes), chunk)), context)


class Trial(BaseModel, frozen=True):
    context: int
    verdict: Literal["passes", "fails", "untested"]  # untested: so short a stream that each chunk saw all of it
    snr_db: float | None
    worst_frame_snr_db: float
    first_error_frame: int | None
    work: float  # frames decoded for each frame kept
    frame_snr_db: list[float]


class ChunkSize(BaseModel, frozen=True):
    chunk: int
    smallest_context: int | None  # None if the stream is too short to tell
    trials: list[Trial]


class ChunkingReport(Report, frozen=True):
    stem: ClassVar[str] = "chunking"

    codes: str
    frames: int
    weights: str
    judge: Judge
    exact_context: int  # with this much, any stream is exact
    required: bool  # whether the contexts had to pass, or were only measured
    sizes: list[ChunkSize]

    @property
    def summary(self) -> str:
        found = [
            f"{'unknown' if size.smallest_context is None else size.smallest_context} for chunks of {size.chunk}"
            for size in self.sizes
        ]
        words = [] if self.passed else ["Some chunk size is not shown to pass with any context given."]
        words += [f"The smallest context that passes is {', '.join(found)}."]
        if any(size.smallest_context is None for size in self.sizes):
            frames = f"{counted(self.frames, 'frame')} {'is' if self.frames == 1 else 'are'}"
            words += [f"Where it is unknown, {frames} too few to tell: capture a longer stream."]
        return " ".join(words)


def report_chunking(
    folder: Path,
    stream: int | None,
    codec: Codec,
    settings: ParitySettings,
    chunks: Sequence[int],
    contexts: Sequence[int],
    required: bool,
) -> ChunkingReport:
    """If the contexts are `required`, the report passes only when each chunk size passes with one of them."""
    capture, codes = _choose_codes(folder, codec, stream, settings.max_capture_seconds)
    survey = Survey(codec, judge_of(codec, settings), codes)
    sizes = [survey.size(chunk, contexts) for chunk in sorted(set(chunks))]
    return ChunkingReport(
        passed=not required or all(any(t.verdict == "passes" for t in size.trials) for size in sizes),
        stand_in=codec.checkpoint.stand_in,
        codes=str(capture.codes),
        frames=len(codes),
        weights=codec.checkpoint.label,
        judge=survey.judge,
        exact_context=codec.config.reach,
        required=required,
        sizes=sizes,
    )


def _choose_codes(folder: Path, codec: Codec, number: int | None, max_seconds: float) -> tuple[Capture, np.ndarray]:
    """The stream of that number, or else the longest, since a short one hides the loss."""
    captures = list_captures(folder, max_seconds)
    if number is not None:
        if not (chosen := [capture for capture in captures if int(capture.number) == number]):
            raise InputError(folder, f"has no stream {number}. Its last is {captures[-1].number}.")
        return chosen[0], read_codes(chosen[0].codes, codec.config, max_seconds)
    usable = []
    for capture in captures:
        try:
            usable.append((capture, read_codes(capture.codes, codec.config, max_seconds)))
        except BadFile as error:
            log.warning("%s", error)
    if not usable:
        raise InputError(folder, "holds no codes that can be decoded.")
    return max(usable, key=lambda pair: len(pair[1]))


class Survey:
    def __init__(self, codec: Codec, judge: Judge, codes: np.ndarray) -> None:
        self.codec, self.judge, self.codes = codec, judge, codes
        self.exact = codec.decode(codes).astype(np.float64)

    def size(self, chunk: int, contexts: Sequence[int]) -> ChunkSize:
        trials = [self.trial(chunk, context) for context in sorted(set(contexts))]
        last_start = (len(self.codes) - 1) // chunk * chunk
        # Bisect between the largest context that is known to fail and the smallest that is known to pass.
        passes = min(
            [last_start, self.codec.config.reach, *(trial.context for trial in trials if trial.verdict != "fails")]
        )
        fails = max([-1, *(trial.context for trial in trials if trial.context < passes)])
        while passes - fails > 1:
            middle = (passes + fails) // 2
            passes, fails = (middle, fails) if self.is_close(chunk, middle) else (passes, middle)
        smallest = None if self.untested(chunk, passes) else passes
        return ChunkSize(chunk=chunk, smallest_context=smallest, trials=trials)

    def untested(self, chunk: int, context: int) -> bool:
        return (len(self.codes) - 1) // chunk * chunk <= context < self.codec.config.reach

    def trial(self, chunk: int, context: int) -> Trial:
        *_, audio = self.chunked(chunk, context)
        frames, frame_snrs = len(self.codes), self.judge.frame_snrs(self.exact, audio)
        close = self.judge.close(self.exact, audio)
        trial = Trial(
            context=context,
            verdict="untested" if self.untested(chunk, context) else "passes" if close else "fails",
            snr_db=snr_db(self.exact, audio),
            worst_frame_snr_db=frame_snrs.min(),
            first_error_frame=self.judge.first_error(self.exact, audio),
            work=1 + sum(min(context, start) for start in range(0, frames, chunk)) / frames,
            frame_snr_db=frame_snrs.round(1).tolist(),
        )
        figures = (
            f"{trial.snr_db or 0:.1f} dB, worst frame {trial.worst_frame_snr_db:.1f} dB, {trial.work:.1f}x the work"
        )
        log.info("Chunks of %d with context %d: %s (%s).", chunk, context, trial.verdict, figures)
        return trial

    def is_close(self, chunk: int, context: int) -> bool:
        """Later chunks can only add error, so this looks after 1, 2, 4, ... of them, and stops once it fails."""
        for done, audio in enumerate(self.chunked(chunk, context)):
            if done.bit_count() == 1 and not self.judge.close(self.exact, audio):
                return False
        return self.judge.close(self.exact, audio)

    def chunked(self, chunk: int, context: int) -> Iterator[np.ndarray]:
        return decode_in_chunks(self.codec, self.codes, self.exact, range(0, len(self.codes), chunk), context)
