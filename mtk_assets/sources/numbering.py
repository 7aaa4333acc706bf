"""Put the frames of a folder in order by their names, or say why that would be a guess."""

import re
from itertools import pairwise

GAPS = "gaps in the frame numbers"


class Unordered(Exception):
    def __init__(self, frames: tuple[str, str], cause: str) -> None:
        self.frames, self.cause = frames, cause


def in_order(frames: list[str]) -> tuple[list[str], bool]:
    """The frames, with 2.png before 10.png, and whether their numbers have gaps."""
    # Text and digits by turns.
    fields = {frame: re.split(r"([0-9]+)", frame.rpartition(".")[0].casefold()) for frame in frames}
    keys = {frame: [int(part) if i % 2 else part for i, part in enumerate(parts)] for frame, parts in fields.items()}
    frames = sorted(frames, key=lambda frame: (keys[frame], frame))
    gaps = False
    for pair in pairwise(frames):
        a, b = keys[pair[0]], keys[pair[1]]
        if a == b:
            raise Unordered(pair, "are the same frame number. Remove one.")
        if len(a) == len(b) == 1:  # neither has a number
            continue
        # In one series, neighbours first differ in a number. A cover image, or a mask beside each frame, does not.
        at = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), 0)
        if at % 2 == 0:
            raise Unordered(
                pair, "are named in two ways, so they are not frames of one clip. Keep one series a folder."
            )
        if at > 1 and a[at - 1] == "." and fields[pair[0]][at] > fields[pair[1]][at]:
            raise Unordered(pair, "could go in either order. Give each the same number of decimals.")
        gaps |= int(b[at]) - int(a[at]) > 1
    return frames, gaps
