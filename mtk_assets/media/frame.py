"""A frame of a video or of a folder, and the choice of frames for a fixed rate."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import repeat

from PIL import Image

HALF = Fraction(1, 2)


@dataclass(frozen=True, eq=False)
class Frame:
    time: Fraction  # seconds on the source's clock
    duration: Fraction  # 0 if unknown
    size: tuple[Fraction, Fraction]  # width and height as displayed: upright, and in square pixels
    image: Callable[[], Image.Image]  # upright RGB at full size, made on demand since many frames are passed over
    notes: tuple[str, ...] = ()


def at_rate(frames: Iterable[Frame], rate: int) -> Iterator[Frame]:
    """For each tick from the first frame's time on, the nearest frame, and the earlier on a tie.

    Nearest, not latest, because containers round times: Matroska stores 2/30 s as 0.067. But never one that
    starts over half a tick later, since a screen recording holds a frame for seconds.
    """
    frames = iter(frames)
    if (held := next(frames, None)) is None:
        return
    start, tick, before, held_at = held.time, 0, held, Fraction(0)
    for frame in frames:
        at = (frame.time - start) * rate  # in ticks
        taken_from = max(math.floor(held_at + at) // 2 + 1, math.ceil(at - HALF), tick)
        yield from repeat(held, taken_from - tick)
        before, held, held_at, tick = held, frame, at, taken_from
    end = held.time + (held.duration or held.time - before.time)
    yield from repeat(held, max(1, round((end - start) * rate)) - tick)
