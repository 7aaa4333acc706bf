"""Decode a source's audio, or a segment of a video. This runs in a decoder process, which keeps the file open."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any, NamedTuple

from mtk_assets.core.child import still_working
from mtk_assets.errors import InputError
from mtk_assets.media.audio import read_channels
from mtk_assets.media.blocks import AudioBlock, Measurements, one_channel
from mtk_assets.media.frame import Frame
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits
from mtk_assets.sources.source import Source, Span

SLACK = 0.1  # seconds by which a rounded duration may miss the file's, and a frame may outlast a segment's edge
ROUNDING = 1e-3  # of a frame's time, in containers that count milliseconds


class _Piece(NamedTuple):
    start: float  # seconds from the start of the file
    end: float
    value: Any


class _Cursor:
    """A file that is being decoded, and the pieces that a later segment still needs."""

    def __init__(self, key: object, pieces: Iterator[_Piece]) -> None:
        self.key, self.pieces, self.kept = key, pieces, deque[_Piece]()
        self.dropped = -math.inf  # Pieces that end before this time are gone.
        self.reached = 0.0
        self.fault: InputError | None = None

    def over(self, start: float, end: float, keep_from: float) -> Iterator[_Piece]:
        at = 0
        while at < len(self.kept) or self._advance():
            if (piece := self.kept[at]).end <= keep_from:
                self.dropped = self.kept.popleft().end
            else:
                at += 1
            if piece.end > start and piece.start < end:
                yield piece
            if piece.end >= end:
                return

    def _advance(self) -> bool:
        if self.fault:
            raise self.fault
        try:
            piece = next(self.pieces, None)
        except InputError as error:
            self.fault = error
            raise
        if piece:
            self.kept.append(piece)
            self.reached = piece.end
            still_working()
        return bool(piece)


# The open files, by pass. Choosing the channel of a long segment takes a second pass, which follows the first.
_open: dict[int, _Cursor] = {}


def audio_segment(source: Source, span: Span, limits: Limits, reading: int = 0) -> Iterator[AudioBlock]:
    """A segment's audio. It is cut at the file's own rate, so it equals the segment saved as a file."""

    def pieces() -> Iterator[_Piece]:
        time = Fraction(0)
        for block in read_channels(source.paths[0], _for_whole_file(limits)):
            yield _Piece(float(time), float(time := time + Fraction(len(block.samples), block.rate)), block)

    start, rest, reached = None, [], 0.0
    for piece in _pieces(source, span, limits, "audio", pieces, SLACK if span.rounded else 0, reading):
        block, reached = piece.value, piece.end
        offset = _samples(span.offset, block.rate)
        first = offset - _samples(piece.start, block.rate)
        last = len(block.samples) if span.duration is None else max(first + _samples(span.duration, block.rate), 0)
        if len(samples := block.samples[max(first, 0) : last]):
            start = block.start + Fraction(offset, block.rate) if start is None else start
            yield block._replace(samples=samples, start=start)
        if last < len(block.samples):
            rest.append(block._replace(samples=block.samples[last:], start=start))
    if start is None:
        raise InputError(source.location, "has no sample in this segment.")
    if span.rounded and reached < span.end + SLACK:
        yield from rest


def video_segment(source: Source, span: Span, limits: Limits, read: Callable[..., Iterator[Frame]]) -> Iterator[Frame]:
    """The frames that start in a segment. A frame that is held across its edge, as on a still screen, is trimmed."""

    def pieces() -> Iterator[_Piece]:
        frames = read(source.paths[0], _for_whole_file(limits))
        first, step = next(frames), Fraction(0)
        for frame, following in pairwise(chain([first], frames, [None])):
            assert frame
            step = following.time - frame.time if following else frame.duration or step
            start = frame.time - first.time
            yield _Piece(float(start), float(start + step), replace(frame, duration=step))

    found = False
    for start, end, frame in _pieces(source, span, limits, read, pieces):
        if end > span.end + SLACK:
            frame = replace(frame, duration=Fraction(span.end - start))
        if start < span.offset - ROUNDING:
            if end <= span.offset + SLACK:
                continue
            early = Fraction(span.offset - start)
            frame = replace(frame, time=frame.time + early, duration=frame.duration - early)
        if start < span.end - ROUNDING:
            found = True
            yield frame
    if not found:
        raise InputError(source.location, "has no frame in this segment.")


def _pieces(
    source: Source,
    span: Span,
    limits: Limits,
    kind: object,
    read: Callable[[], Iterator[_Piece]],
    beyond: float = 0,
    reading: int = 0,
) -> Iterator[_Piece]:
    """The frames or audio blocks that touch a span. Raises if the file ends before the span does."""
    limits.check_length(source.location, span.duration or 0)
    key, start = (source.files, limits, kind), span.offset - 2 * ROUNDING
    cursor = _open.pop(reading, None)
    if not cursor or cursor.key != key or start < cursor.dropped:
        cursor = _Cursor(key, read())
    keep_from = math.inf if source.next_offset is None else source.next_offset - 2 * ROUNDING
    if source.next_offset is not None:
        _open[reading] = cursor
    try:
        for piece in cursor.over(start, span.end + beyond + 2 * ROUNDING, keep_from):
            limits.check_length(source.location, min(piece.end, span.end) - span.offset - ROUNDING)
            yield piece
    except OSError:  # so the next segment opens the file again
        _open.clear()
        raise
    if cursor.reached <= span.offset or (span.duration and cursor.reached < span.end - span.overrun):
        wanted = f"{span.offset:g} to {span.end:g} s" if span.duration else f"{span.offset:g} s on"
        raise InputError(source.location, f"ends at {cursor.reached:.2f} s, so it has no segment from {wanted}.")


def _samples(seconds: float, rate: int) -> int:
    """A half rounds up, as in Lhotse and FFmpeg."""
    return math.floor(round(seconds * rate, 4) + 0.5)


def _for_whole_file(limits: Limits) -> Limits:
    """A low max_seconds limits the segments, and not the file that they are cut from."""
    return replace(limits, max_seconds=max(limits.max_seconds, DEFAULT_LIMITS.max_seconds))


def source_audio(source: Source, limits: Limits) -> Iterator[AudioBlock]:
    """The audio of a source's segment and channel."""

    def read(reading: int) -> Iterator[AudioBlock]:
        if source.span:
            return audio_segment(source, source.span, limits, reading)
        return read_channels(source.paths[0], limits)

    yield from one_channel(read(0), source.channel or 0, source.location, lambda: read(1))
    if source.next_offset is None:
        _open.clear()


def source_measurements(source: Source, limits: Limits) -> Iterator[Measurements]:
    for block in source_audio(source, limits):
        still_working()
        if block.measured:
            yield block.measured


def channel_count(source: Source, limits: Limits) -> Iterator[int]:
    yield next(read_channels(source.paths[0], limits)).samples.shape[1]


def audio_seconds(source: Source, limits: Limits, enough: float) -> Iterator[float]:
    """The length of the whole file. It decodes no more than `enough` seconds."""
    seconds = 0.0
    for block in read_channels(source.paths[0], limits):
        if (seconds := seconds + len(block.samples) / block.rate) >= enough:
            break
    yield seconds
