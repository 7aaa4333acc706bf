"""A frame of a video or of a folder, and the choice of frames for a fixed rate."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from PIL import Image

UNLIKE_FRAMES = "its first images look unrelated, and may be no clip"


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
    start, tick, step = held.time, 0, Fraction(0)
    for frame in frames:
        middle, earliest = (held.time + frame.time) / 2, frame.time - Fraction(1, 2 * rate)
        while (time := start + Fraction(tick, rate)) <= middle or time < earliest:
            yield held
            tick += 1
        held, step = frame, frame.time - held.time
    end = held.time + (held.duration or step)
    for _ in range(tick, max(1, round((end - start) * rate))):
        yield held
