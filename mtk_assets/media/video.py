"""Decode video to the pixels that the ffmpeg command extracts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from itertools import dropwhile
from typing import NamedTuple

import av
import numpy as np
import pyarrow as pa
from av.container import InputContainer
from av.filter import Graph
from av.stream import Disposition
from av.video.stream import VideoStream
from PIL import Image

from mtk_assets.errors import InputError, Unsuitable
from mtk_assets.media.container import LONGEST_GAP, TRANSIENT, ffmpeg_errors, open_container, packets, pixel_cap
from mtk_assets.media.file import Media, describe
from mtk_assets.media.frame import Frame
from mtk_assets.media.limits import DEFAULT_LIMITS, Damage, Limits

USUAL_FORMATS = {"yuv420p", "yuvj420p"}
UNTAGGED = 2  # FFmpeg's code for an unspecified colour space
HDR_TRANSFERS = {16, 18}  # PQ and HLG


def read_video(media: Media, limits: Limits = DEFAULT_LIMITS) -> Iterator[Frame]:
    """Every frame, in order. A file that is cut off raises after its last one."""
    with open_container(media, limits) as container:
        stream = video_stream(media, container)
        yield from decode_packets(media, stream, packets(media, container, stream, limits), limits)


def decode_packets(media: Media, stream: VideoStream, given: Iterable[av.Packet], limits: Limits) -> Iterator[Frame]:
    first: Fraction | None = None
    last: Frame | None = None
    to_rgb, is_avi = RgbConverter(), stream.container.format.name == "avi"
    tick, step = stream.time_base or Fraction(0), 1 / Fraction(stream.guessed_rate or 25)
    damage, count = Damage(describe(media), limits), 0
    for packet in given:
        count += bool(packet.size)
        if not packet.size and packet.pts is not None:  # how Theora repeats a frame; a decoder takes it for the end
            if last and packet.pts * tick > last.time:
                yield (last := replace(last, time=packet.pts * tick))
            continue
        for decoded in _decode(media, packet, stream, limits, damage):
            # AVI has only decoding times. With B-frames, the times and durations that FFmpeg makes up are wrong.
            ticks, length = (decoded.dts, 0) if is_avi else (decoded.pts, decoded.duration)
            untimed = last.time + step if last else Fraction(0)
            time = untimed if ticks is None else ticks * tick
            if last and not 0 <= (step := time - last.time) <= LONGEST_GAP:
                cause = f"jumps from {float(last.time):.2f} s to {float(time):.2f} s. Remux it with ffmpeg."
                raise InputError(describe(media), cause)
            first = time if first is None else first
            limits.check_length(describe(media), float(time - first + (length or 0) * tick))
            yield (last := _frame(media, decoded, stream, time, (length or 0) * tick, to_rgb, damage.notes))
    if last is None:
        raise InputError(describe(media), "holds no frames.")
    damage.require_few(count)
    if not set(damage.notes) <= set(last.notes):  # its last packets were lost, so the frame before is held
        yield replace(last, time=last.time + (last.duration or step), notes=(*last.notes, *damage.notes))


def probe_video(media: Media, limits: Limits = DEFAULT_LIMITS) -> Iterator[Frame]:
    """The times of `read_video`'s frames, from the packets. The first frame's image stands for all."""
    first = next(read_video(media, limits))
    with open_container(media, limits) as container:
        stream = video_stream(media, container)
        stamps = [
            (packet.pts, packet.duration or 0)
            for packet in packets(media, container, stream, limits)
            if (packet.size or packet.pts is not None) and not packet.is_discard
        ]
        tick = stream.time_base or Fraction(0)
        timed = sorted((pts, duration) for pts, duration in stamps if pts is not None)
        untimed = container.format.name == "avi" or len(timed) < len(stamps)
    if untimed:
        yield from read_video(media, limits)
    else:  # packets ahead of the first frame only prime the decoder
        limits.check_length(describe(media), float(sum(timed[-1]) * tick - first.time))
        shown = dropwhile(lambda stamp: stamp[0] * tick < first.time, timed)
        yield from (Frame(pts * tick, length * tick, first.size, first.image, first.notes) for pts, length in shown)


def _decode(
    media: Media, packet: av.Packet, stream: VideoStream, limits: Limits, damage: Damage
) -> Iterator[av.VideoFrame]:
    if not stream.codec_context.is_open:
        limits.check_frame(describe(media), stream.width, stream.height)
        stream.codec_context.options = pixel_cap(limits)
        if limits.conceals:  # how FFmpeg conceals depends on its number of threads
            stream.codec_context.thread_count = 1
    try:
        frames = stream.decode(packet)
    except av.FFmpegError as error:
        if not stream.width and error.errno not in TRANSIENT:  # FFmpeg forgets a size that is past its cap
            cause = f"is damaged, or has frames of over the {limits.max_pixels:,} pixels that max_pixels allows."
            raise InputError(describe(media), cause) from None
        if not isinstance(error, av.InvalidDataError):
            raise
        frames = None
    if frames is None or packet.is_corrupt or any(frame.is_corrupt for frame in frames):
        damage.add("video", float((packet.dts or 0) * (packet.time_base or 0)))
    for frame in frames or ():
        limits.check_frame(describe(media), frame.width, frame.height)
        yield frame


def video_stream(media: Media, container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            return stream
    if not container.streams.audio:
        raise InputError(describe(media), "holds no video or audio.")
    raise Unsuitable(describe(media), "has no video track.")


def _frame(
    media: Media,
    decoded: av.VideoFrame,
    stream: VideoStream,
    time: Fraction,
    duration: Fraction,
    to_rgb: "RgbConverter",
    damage: tuple[str, ...],
) -> Frame:
    turns = _turns(media, decoded)
    width, height = decoded.width * Fraction(stream.sample_aspect_ratio or 1), Fraction(decoded.height)
    notes = list(damage)
    if decoded.colorspace == UNTAGGED and not decoded.format.is_rgb:
        notes.append("untagged colour, read as BT.601")
    if stream.codec_context.color_trc in HDR_TRANSFERS:
        notes.append("HDR, converted without tone mapping")
    return Frame(
        time=time,
        duration=duration,
        size=(height, width) if Image.Transpose.TRANSPOSE in turns else (width, height),
        image=partial(_image, media, decoded, turns, to_rgb),
        notes=tuple(notes),
    )


def _turns(media: Media, decoded: av.VideoFrame) -> list[Image.Transpose]:
    """What sets a frame upright. PyAV's `rotation` cannot tell a mirrored frame from a turned one."""
    matrix = decoded.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if (a or d) and (b or c):
        raise InputError(describe(media), "is rotated by an angle that is no multiple of 90°.")
    swap, across, down = (True, c < 0, b < 0) if b or c else (False, a < 0, d < 0)
    turn = Image.Transpose
    wanted = {turn.TRANSPOSE: swap, turn.FLIP_LEFT_RIGHT: across, turn.FLIP_TOP_BOTTOM: down}
    return [step for step, needed in wanted.items() if needed]


def _image(media: Media, decoded: av.VideoFrame, turns: list[Image.Transpose], to_rgb: "RgbConverter") -> Image.Image:
    with ffmpeg_errors(media, "has colours that FFmpeg cannot convert"):
        image = to_rgb(decoded)
    for turn in turns:
        image = image.transpose(turn)
    return image


class Kind(NamedTuple):
    """What a filter is set up for."""

    width: int
    height: int
    format: str
    colorspace: int
    color_range: int


class RgbConverter:
    """Converts the frames of one stream, whose kind may change, through the filter that the ffmpeg command uses.

    PyAV's own conversion differs on interlaced, 10-bit and odd-sized video, by enough to change up to 15% of ids.
    """

    def __init__(self) -> None:
        self._graphs: dict[Kind, Graph] = {}

    def __call__(self, frame: av.VideoFrame) -> Image.Image:
        kind = Kind(frame.width, frame.height, frame.format.name, int(frame.colorspace), int(frame.color_range))
        if kind not in self._graphs:
            self._graphs[kind] = _graph(kind, "rgb0" if _padding_changes_nothing(kind) else "rgb24")
        return _convert(frame, self._graphs[kind])


@cache
def _padding_changes_nothing(kind: Kind) -> bool:
    """Whether rgb0, which Pillow takes without a copy, gives the same pixels as rgb24 on noise.

    On some CPUs FFmpeg has different code for the two, and rgb24 defines the right pixels.
    """
    if kind.format not in USUAL_FORMATS:
        return False
    noise, rng = av.VideoFrame(kind.width, kind.height, kind.format), np.random.default_rng(0)
    noise.colorspace, noise.color_range = kind.colorspace, kind.color_range
    for plane in noise.planes:
        plane.update(rng.bytes(plane.buffer_size))
    return _convert(noise, _graph(kind, "rgb0")).tobytes() == _convert(noise, _graph(kind, "rgb24")).tobytes()


def _graph(kind: Kind, output: str) -> Graph:
    graph = Graph()
    graph.threads = 1  # else each decoder starts one for each core
    source = graph.add(
        "buffer",
        time_base="1/30",
        video_size=f"{kind.width}x{kind.height}",
        pix_fmt=kind.format,
        colorspace=str(kind.colorspace),
        range=str(kind.color_range),
    )
    steps = [graph.add("scale", "flags=bicubic"), graph.add("format", output), graph.add("buffersink")]
    graph.link_nodes(source, *steps).configure()
    return graph


def _convert(frame: av.VideoFrame, graph: Graph) -> Image.Image:
    graph.vpush(frame)
    rgb = graph.vpull()
    if rgb.format.name == "rgb24":
        return Image.fromarray(rgb.to_ndarray())
    rows = np.frombuffer(memoryview(rgb.planes[0]), np.uint32).reshape(rgb.height, -1)
    pixels = np.ascontiguousarray(rows[:, : rgb.width])
    shared = pa.Array.from_buffers(pa.uint32(), pixels.size, [None, pa.py_buffer(pixels)])
    return Image.fromarrow(shared, "RGB", (rgb.width, rgb.height))
