"""Cut a clip into chunks of eight resized frames, by either convention, with one decoder process or several."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from PIL import Image

from mtk_assets.core.child import still_working
from mtk_assets.errors import InputError
from mtk_assets.media.frame import Frame, at_rate
from mtk_assets.media.limits import Limits
from mtk_assets.media.parts import Part, Seam, find_seams
from mtk_assets.media.video import probe_video
from mtk_assets.models.cosmos.ids import CHUNK_FRAMES, SPACE, grid_of
from mtk_assets.models.cosmos.spec import ConventionName
from mtk_assets.pipeline.video import FRAME_RATE, is_animation, source_frames
from mtk_assets.sources.isolated import decode, local_copy
from mtk_assets.sources.source import Source

SQUARE_SIDE, SHORT_SIDE = 160, 256
LONGEST_SIDE = 8 * SHORT_SIDE  # memory grows with it, and a file of a few pixels can be any shape
STRIDES: dict[ConventionName, int] = {"square": 1, "aspect": 3}  # a chunk takes every n-th frame

ChunkPixels = tuple[np.ndarray, dict[str, Any], tuple[str, ...]]


@dataclass(frozen=True)
class Chunk:
    start: Fraction
    duration: Fraction  # without the frames that fill out a last chunk
    frames: list[Frame]
    size: tuple[int, int]  # width and height after resizing

    @property
    def times(self) -> dict[str, float]:
        return {"start": float(self.start), "duration": float(self.duration)}


def preprocessing(convention: ConventionName) -> dict[str, str | int]:
    return {"convention": convention, "frame_rate": FRAME_RATE}


def seconds_of(preprocessing: dict[str, Any], ids: int, chunks: int | None) -> float | None:
    """Ids alone do not tell it in the `aspect` convention, where their number depends on each video's shape."""
    convention = preprocessing["convention"]
    if convention == "square":
        chunks = ids // math.prod(grid_of(CHUNK_FRAMES, SQUARE_SIDE, SQUARE_SIDE))
    return None if chunks is None else chunks * CHUNK_FRAMES * STRIDES[convention] / FRAME_RATE


def frame_size(convention: ConventionName, width: Fraction | int, height: Fraction | int) -> tuple[int, int]:
    if convention == "square":
        return SQUARE_SIDE, SQUARE_SIDE
    scale = Fraction(SHORT_SIDE, SPACE) / min(width, height)
    if SPACE * scale * max(width, height) > LONGEST_SIDE:
        raise InputError("the clip", "is over 8 times as long one way as the other. Use the square convention.")
    return SPACE * round(width * scale), SPACE * round(height * scale)  # ties go to the even multiple


def resize(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Pillow's filter is part of the recipe: FFmpeg's bilinear scaler changes 5% of ids.

    torch's SIMD resize rounds the weights, and so changes pixels. Exact banded matrix products are no faster.
    """
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def pixels_of_images(images: Sequence[Image.Image], convention: ConventionName) -> np.ndarray:
    """uint8 (time, height, width, 3) from RGB images, all at the size that the convention gives the first."""
    grid_of(len(images), SPACE, SPACE)  # refuses a count that the model cannot take
    size = frame_size(convention, *images[0].size)
    return np.stack([resize(image, size) for image in images])


def with_pixels(chunks: Iterable[Chunk]) -> Iterator[tuple[np.ndarray, dict[str, float]]]:
    """uint8 (time, height, width, 3), and the chunk's times. A frame is converted once, however long it is held."""
    image = None
    for chunk in chunks:
        pixels = np.empty((CHUNK_FRAMES, *chunk.size[::-1], 3), np.uint8)
        for step, frame in enumerate(chunk.frames):
            if frame.image is not image:
                image, resized = frame.image, resize(frame.image(), chunk.size)
            pixels[step] = resized
        yield pixels, chunk.times


def chunk_pixels(
    source: Source, limits: Limits, convention: ConventionName, first: int | None = None
) -> Iterator[ChunkPixels]:
    """Each chunk's pixels, its columns in a token table, and notes on the source."""
    notes: dict[str, None] = {}
    chunks = islice(cut(source_frames(source, limits, notes), convention), first)
    # One chunk behind, so that the last has the notes of frames that no chunk shows.
    for (pixels, times), _ in pairwise(chain(with_pixels(chunks), [(np.empty(0), {})])):
        yield pixels, times, tuple(notes)


def chunk_plans(source: Source, limits: Limits, convention: ConventionName) -> Iterator[dict[str, Any]]:
    """Each chunk's row in `frame_sets`."""
    for chunk in cut(source_frames(source, limits, {}, probe_video), convention):
        width, height = chunk.size
        times = [float(frame.time) for frame in chunk.frames]
        yield {**chunk.times, "frame_times": times, "width": width, "height": height}


def cut(frames: Iterable[Frame], convention: ConventionName) -> Iterator[Chunk]:
    """Chunks do not overlap. The last is filled out with the last frame, before every n-th is taken."""
    stride = STRIDES[convention]
    span = CHUNK_FRAMES * stride
    taken: list[Frame] = []
    count = 0
    for frame in frames:
        if count == 0:
            start, size = frame.time, frame_size(convention, *frame.size)
        if count % stride == 0:
            taken.append(frame)
        count += 1
        if count % span == 0:
            yield Chunk(start + Fraction(count - span, FRAME_RATE), Fraction(span, FRAME_RATE), taken, size)
            taken = []
    if rest := count % span:
        taken += [frame] * (CHUNK_FRAMES - len(taken))
        yield Chunk(start + Fraction(count - rest, FRAME_RATE), Fraction(rest, FRAME_RATE), taken, size)


def chunk_pixels_in_parts(
    source: Source, limits: Limits, convention: ConventionName, most: int
) -> list[Generator[ChunkPixels, None, None]]:
    """Together the parts give what `chunk_pixels` does, unless one raises. Empty if the source cannot be cut."""
    if source.is_folder or source.span:
        return []
    source = local_copy(source)
    if is_animation(source) or not (seams := list(decode(_seams, source, limits, most))):
        return []
    digests: dict[Seam, int] = {}  # from whichever of a seam's two parts ends first

    def part(start: Seam | None, end: Seam | None) -> Generator[ChunkPixels, None, None]:
        for value in decode(_part_pixels, source, limits, convention, start, end):
            if not isinstance(value, dict):
                yield value
                continue
            for seam, digest in value.items():
                if digests.setdefault(seam, digest) != digest:
                    raise InputError(source.name, f"has other frames after a seek to {float(seam.start):.2f} s.")

    return [part(start, end) for start, end in pairwise([None, *seams, None])]


def _seams(source: Source, limits: Limits, parts: int) -> list[Seam]:
    return find_seams(source.paths[0], limits, parts)


def _part_pixels(
    source: Source, limits: Limits, convention: ConventionName, start: Seam | None, end: Seam | None
) -> Iterator[ChunkPixels | dict[Seam, int]]:
    """The chunks that begin at or after `start.end` and before `end.end`. Last come the two seams' digests."""
    part = Part(source.paths[0], limits, start, end)

    def own_chunks() -> Iterator[Chunk]:
        for number, chunk in enumerate(cut(at_rate(part, FRAME_RATE), convention)):
            if end and chunk.start >= end.end:
                return
            if not start or chunk.start >= start.end:
                yield chunk
            elif number % 4096 == 0:
                still_working()

    for pixels, times in with_pixels(own_chunks()):
        yield pixels, times, part.notes
    yield part.digests
