"""What video tokenizers share: a source's frames at one rate, whether it is a video, an animation or a folder."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice

import numpy as np

from mtk_assets.errors import InputError, Unsuitable
from mtk_assets.media.file import Media
from mtk_assets.media.frame import Frame, at_rate
from mtk_assets.media.images import look_unrelated, read_animation, read_frames
from mtk_assets.media.limits import UNLIKE_FRAMES, Limits
from mtk_assets.media.video import read_video
from mtk_assets.sources.listing import FEWEST_FRAMES
from mtk_assets.sources.names import ANIMATIONS, MAYBE_ANIMATED
from mtk_assets.sources.segments import video_segment
from mtk_assets.sources.source import Source

FRAME_RATE = 30  # also the rate at which a folder of images plays
PREVIEW_SIDE = 256

Read = Callable[[Media, Limits], Iterator[Frame]]


def source_frames(source: Source, limits: Limits, notes: dict[str, None], read: Read = read_video) -> Iterator[Frame]:
    """A frame for each tick of FRAME_RATE. The notes of every frame that is read are added to `notes`."""

    def noting(frames: Iterable[Frame]) -> Iterator[Frame]:
        for frame in frames:
            notes.update(dict.fromkeys(frame.notes))
            yield frame

    if source.is_folder:
        read = partial(_read_folder, source, notes)
    elif is_animation(source):
        read = read_animation
    frames = video_segment(source, source.span, limits, read) if source.span else read(source.paths[0], limits)
    return at_rate(noting(frames), FRAME_RATE)


def preview_frames(source: Source, limits: Limits, count: int) -> Iterator[np.ndarray]:
    """A source's first frames as small uint8 (height, width, 3), with the even sides that a video file needs."""
    size, limits = None, replace(limits, allow_unrelated_frames=True)  # A table has already accepted it.
    for frame in islice(source_frames(source, limits, {}), count):
        size = size or tuple(2 * max(1, round(PREVIEW_SIDE / 2 * side / max(frame.size))) for side in frame.size)
        yield np.asarray(frame.image().resize((size[0], size[1])))


def is_animation(source: Source) -> bool:
    return source.paths[0].suffix.lower() in ANIMATIONS | MAYBE_ANIMATED


def _read_folder(source: Source, notes: dict[str, None], _: Media, limits: Limits) -> Iterator[Frame]:
    paths = source.paths
    if len(paths) == 1:
        raise Unsuitable(source.location, "holds one image, which is not a clip.")
    if len(paths) < FEWEST_FRAMES:
        cause = f"has {len(paths)} frames, but a chunk needs {FEWEST_FRAMES}. Add frames or move the images."
        raise InputError(source.location, cause)
    frames = read_frames(paths, FRAME_RATE, limits)
    first = [replace(frame, image=cache(frame.image)) for frame in islice(frames, FEWEST_FRAMES)]
    if look_unrelated(first):
        if not limits.allow_unrelated_frames:
            way_out = "To use them anyway, pass --allow-unrelated-frames or set allow_unrelated_frames = true."
            raise InputError(source.location, f"is not a clip: its images look like unrelated photos. {way_out}")
        notes[UNLIKE_FRAMES] = None
    return chain(first, frames)
