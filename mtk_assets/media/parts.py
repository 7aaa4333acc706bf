"""Read a long video in parts, each with a decoder of its own.

A part begins at a keyframe. That should give the same frames as decoding from the start, but in some files it does not.
So neighbouring parts overlap by a few frames, their seam, and the caller compares the digests that each takes of it.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import dropwhile, islice
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from mtk_assets.errors import InputError
from mtk_assets.media.container import open_container, packets
from mtk_assets.media.file import Media, describe
from mtk_assets.media.frame import Frame
from mtk_assets.media.limits import CONCEALED, Limits
from mtk_assets.media.video import decode_packets, video_stream

UNTIMED = {"avi", "mpeg"}  # AVI and MPEG-PS do not store a presentation time for each frame
SEAM_FRAMES = 16  # the most that H.264 and HEVC keep to predict from
SHORTEST_PART = 20  # seconds. Each seam costs about as much as decoding one second.


class Seam(NamedTuple):
    """A keyframe and the frames after it, which two parts decode."""

    target: int  # a seek to this timestamp comes to the keyframe
    position: int | None  # of the keyframe's packet, in bytes
    start: Fraction  # the times of its first and last frame
    end: Fraction


def find_seams(media: Media, limits: Limits, parts: int) -> list[Seam]:
    """Where to cut a video into at most so many parts of about one length. It reads only a few packets for each."""
    seams: list[Seam] = []
    with open_container(media, limits) as container:
        stream = video_stream(media, container)
        if container.format.name in UNTIMED or not (tick := stream.time_base):
            return []
        seconds = stream.duration * tick if stream.duration else Fraction(container.duration or 0, av.time_base)
        parts = min(parts, int(seconds / SHORTEST_PART))
        for number in range(1, parts):
            step = int(seconds / parts / tick)
            seam = _seam_near(media, container, stream, limits, (stream.start_time or 0) + number * step, step // 2)
            if seam and (not seams or seam.start > seams[-1].end):
                seams.append(seam)
    return seams


def _seam_near(
    media: Media, container: InputContainer, stream: VideoStream, limits: Limits, target: int, reach: int
) -> Seam | None:
    """The first keyframe after a seek to `target`, if it is within `reach`. In MPEG-TS a seek lands on any packet."""
    container.seek(target, stream=stream)
    given = packets(media, container, stream, limits)
    shown = ((packet.pts, packet) for packet in given if packet.pts is not None and not packet.is_discard)
    for start, packet in shown:
        if abs(start - target) > reach:
            break
        if packet.is_keyframe:
            after = list(islice((pts for pts, _ in shown if pts > start), SEAM_FRAMES - 1))
            return Seam(target, packet.pos, start * packet.time_base, max(after) * packet.time_base) if after else None
    return None


class Part:
    """The frames from a seam on, or from the start. Stop reading once they have passed the end of the next seam.

    Every part first yields the video's first frame, since ticks are counted from it. Anything odd raises InputError,
    and the caller then reads the whole file with one decoder.
    """

    def __init__(self, media: Media, limits: Limits, start: Seam | None, end: Seam | None) -> None:
        self.media, self.limits, self.start = media, limits, start
        self.digests = {seam: 0 for seam in (start, end) if seam}
        self.notes: tuple[str, ...] = ()  # which all frames must share
        self._awaited: dict[Fraction, int | None] = {}  # the positions of packets whose frames are to come, by time

    def __iter__(self) -> Iterator[Frame]:
        with open_container(self.media, self.limits) as container:
            stream = video_stream(self.media, container)
            # It also shows the decoder what only the first packet says, such as which encoder's bugs to allow for.
            frames = self._decode(container, stream, None)
            first = next(frames)
            if CONCEALED in first.notes:
                raise self._odd(first.time)
            self.notes = first.notes
            yield first
            if self.start:
                container.seek(self.start.target, stream=stream)
                frames = self._decode(container, stream, self.start)
            for frame in frames:
                self.limits.check_length(describe(self.media), float(frame.time + frame.duration - first.time))
                if frame.notes != first.notes:
                    raise self._odd(frame.time)
                yield frame

    def _decode(self, container: InputContainer, stream: VideoStream, seam: Seam | None) -> Iterator[Frame]:
        self._awaited.clear()
        given = packets(self.media, container, stream, self.limits)
        if seam:
            given = dropwhile(lambda p: (p.pos, _time(p)) != (seam.position, seam.start), given)
        for frame in decode_packets(self.media, stream, self._noting(given), self.limits):
            if seam and frame.time < seam.start:  # in an open GOP, they need frames from before the keyframe
                continue
            if frame.time not in self._awaited:
                raise self._odd(frame.time)
            self._digest(frame, self._awaited.pop(frame.time))
            self._forget(seam, before=frame.time)
            yield frame
        self._forget(seam, before=math.inf)

    def _noting(self, given: Iterable[av.Packet]) -> Iterator[av.Packet]:
        for packet in given:
            if (time := _time(packet)) is not None and not packet.is_discard:
                self._awaited[time] = packet.pos
            yield packet

    def _forget(self, seam: Seam | None, before: Fraction | float) -> None:
        """A decoder that starts late may drop a frame in silence, as H.264's does while it learns their order."""
        for time in [time for time in self._awaited if time < before]:
            if seam and time >= seam.start:
                raise self._odd(time)
            del self._awaited[time]

    def _digest(self, frame: Frame, position: int | None) -> None:
        for seam, digest in self.digests.items():
            if seam.start <= frame.time <= seam.end:  # with its position, since times repeat in files that were joined
                digest = zlib.crc32(repr((frame.time, frame.duration, position)).encode(), digest)
                self.digests[seam] = zlib.crc32(frame.image().tobytes(), digest)

    def _odd(self, time: Fraction) -> InputError:
        return InputError(
            describe(self.media), f"has a frame that is damaged, lost or of another kind at {float(time):.2f} s."
        )


def _time(packet: av.Packet) -> Fraction | None:
    return None if packet.pts is None else packet.pts * packet.time_base
