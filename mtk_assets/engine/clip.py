"""The video that every stream plays."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mtk_assets.core.digests import file_digest
from mtk_assets.engine.layout import ordinary_file
from mtk_assets.errors import InputError, brief
from mtk_assets.media.container import open_container
from mtk_assets.media.limits import DEFAULT_LIMITS

log = logging.getLogger(__name__)

MAX_FRAMES = 20_000  # all are decoded to count them, and DeepStream plays all in every run
MAX_PIXELS = DEFAULT_LIMITS.max_pixels


@dataclass(frozen=True)
class Clip:
    path: Path
    digest: str
    container: str  # FFmpeg's names, as is the codec's
    codec: str
    width: int
    height: int
    declared_frames: int  # 0 if the header does not say

    @cached_property
    def frames(self) -> int:
        """Counted by decoding, since a file that was cut short keeps its header."""
        count = sum(1 for _ in islice(self._decode(threads=0), MAX_FRAMES + 1))
        _require_short(self.path, count)
        if count < 0.99 * self.declared_frames:
            log.warning("%s: only %d of its %d frames can be decoded.", self.path, count, self.declared_frames)
        return count

    def require_frames(self, count: int) -> None:
        if (found := sum(1 for _ in islice(self._decode(threads=1), count))) < count:
            raise InputError(self.path, f"has too few frames that can be decoded: {found}, and timing needs {count}.")

    @cached_property
    def keyframes(self) -> list[int]:
        """The packets that decoding can start from, counted from 0."""
        with open_container(self.path) as container:
            packets = container.demux(container.streams.best("video"))
            return [index for index, packet in enumerate(packets) if packet.is_keyframe or not index]

    def images(self, height: int, width: int, channels: int = 3, start: int = 0) -> Iterator[np.ndarray]:
        """Each frame from `start` on, as uint8 (height, width, channels), made on the calling thread alone."""
        scaler, pixels = VideoReformatter(), "rgb24" if channels == 3 else "gray"
        keyframe = max(index for index in self.keyframes if index <= start) if start else 0
        for frame in islice(self._decode(threads=1, first_packet=keyframe), start - keyframe, None):
            yield np.atleast_3d(scaler.reformat(frame, width, height, pixels, threads=1).to_ndarray())

    def different_images(self, count: int, height: int, width: int, channels: int = 3) -> np.ndarray:
        """Frames from across the clip, each shifted and tinted in its own way, so that even a still clip varies."""
        step = max(1, min(self.frames, 600) // count)
        frames = list(islice(self.images(height, width, channels), 0, step * count, step))
        random = np.random.default_rng(0)
        images = np.empty((count, height, width, channels), np.uint8)
        for row in range(count):
            shifted = np.roll(frames[row % len(frames)], random.integers((height, width)), axis=(0, 1))
            images[row] = shifted * random.uniform(0.4, 0.8, channels) + random.uniform(0, 50, channels)
        return images

    def _decode(self, threads: int, first_packet: int = 0) -> Iterator[av.VideoFrame]:
        """Packets are counted, since not every clip has timestamps to seek by."""
        with open_container(self.path) as container:
            stream = container.streams.best("video")
            assert isinstance(stream, av.VideoStream)
            stream.thread_count = threads
            for packet in islice(container.demux(stream), first_packet, None):
                with contextlib.suppress(av.InvalidDataError):  # a player skips a damaged frame too
                    yield from packet.decode()


def open_clip(path: Path) -> Clip:
    try:
        with open_container(ordinary_file(path)) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise InputError(path, "has no video that can be decoded.")
            if stream.width * stream.height > MAX_PIXELS:
                raise InputError(path, f"is {stream.width}x{stream.height}, and the limit is {MAX_PIXELS:,} pixels.")
            seconds = (container.duration or 0) / av.time_base
            _require_short(path, stream.frames or seconds * (stream.average_rate or 0))
            kind, codec = container.format.name, stream.codec_context.codec.canonical_name
            clip = Clip(path, file_digest(path), kind, codec, stream.width, stream.height, stream.frames)
    except OSError as error:
        raise InputError(path, f"cannot be read: {brief(error)}.") from None
    clip.require_frames(2)
    return clip


def _require_short(path: Path, frames: float) -> None:
    if frames > MAX_FRAMES:
        advice = "A minute is enough: ffmpeg -i LONG -t 60 -c copy SHORT"
        raise InputError(path, f"has more than {MAX_FRAMES:,} frames, which is the limit. {advice}")
