"""Cosmos ids: the grid that a clip gives, and their text form, which does not record the grid."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.errors import InputError
from mtk_assets.models.cosmos.fsq import CODEBOOK_SIZE
from mtk_assets.pipeline.encoded import checked_ids

SPACE, TIME = 16, 8  # compression
CHUNK_FRAMES = 8

Grid = tuple[int, int, int]  # steps, rows and columns, in the order of the ids
OPEN, CLOSE = "<cosmos>", "</cosmos>"

_ID = re.compile(r"<cosmos_([0-9]+)>|([0-9]+)")
_WORD = re.compile(r"<[^<>\s]*>|[^\s,<]+|<")
_HEADING = re.compile(r"^([0-9]+) cosmos tokens:\s*$", re.MULTILINE)  # `mtk cosmos encode` prints these two
_FOOTER = re.compile(r"^Saved: .*$", re.MULTILINE)


def grid_of(frames: int, height: int, width: int) -> Grid:
    """Refuses what the model would cut or pad in silence. It pads 8 frames to 9 by repeating the seventh."""
    if frames != CHUNK_FRAMES and frames % TIME != 1:
        raise InputError("frames", f"got {frames}, but Cosmos takes 8, or 1 plus a multiple of 8.")
    if height % SPACE or width % SPACE or not height or not width:
        raise InputError("frames", f"are {width}x{height}, but each side must be a multiple of {SPACE}.")
    return 1 + frames // TIME, height // SPACE, width // SPACE


def to_text(ids: ArrayLike) -> str:
    """One chunk as `<cosmos> <cosmos_26200> <cosmos_31160> ... </cosmos>`."""
    return " ".join([OPEN, *(f"<cosmos_{value}>" for value in checked_ids(ids, CODEBOOK_SIZE).ravel()), CLOSE])


def from_text(text: str, origin: object = "text") -> list[np.ndarray]:
    """The chunks in a text, each as flat ids.

    An id is `<cosmos_N>` or `N`, between spaces or commas. `<cosmos>` and `</cosmos>` enclose a chunk. Without
    them, all the ids are one.
    """
    declared = [int(count) for count in _HEADING.findall(text)]
    words = _WORD.findall(_FOOTER.sub("", _HEADING.sub("", text)))
    if OPEN not in words and CLOSE not in words:
        words = [OPEN, *words, CLOSE]
    chunks = []
    inside: list[str] | None = None
    for word in words:
        if word == OPEN and inside is None:
            inside = []
        elif word == CLOSE and inside is not None:
            chunks.append(_parse(inside, origin))
            inside = None
        elif inside is None or word == OPEN:
            raise InputError(origin, f"has {word[:30]!r} out of place. Each chunk goes between {OPEN} and {CLOSE}.")
        else:
            inside.append(word)
    if inside is not None:
        raise InputError(origin, f"is cut off: its last chunk has no {CLOSE}.")
    if declared and sum(declared) != (found := sum(map(len, chunks))):
        raise InputError(origin, f"announces {sum(declared)} ids and holds {found}.")
    return chunks


def _parse(words: Iterable[str], origin: object) -> np.ndarray:
    ids = []
    for word in words:
        if len(word) > 24 or not (match := _ID.fullmatch(word)):
            raise InputError(origin, f"has {word[:30]!r}, which is neither <cosmos_N> nor a whole number.")
        ids.append(int(match[1] or match[2]))
    return checked_ids(ids, CODEBOOK_SIZE, origin)
