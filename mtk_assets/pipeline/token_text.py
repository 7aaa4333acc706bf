"""An audio tokenizer's ids as a language model's text, and the way back from whatever that model writes."""

import logging
import re

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.pipeline.encoded import checked_ids
from mtk_assets.pipeline.spec import TokenizerSpec

log = logging.getLogger(__name__)


def to_text(ids: ArrayLike, spec: TokenizerSpec) -> str:
    """One block, as an export spells it, from ids of shape (frames, codebooks)."""
    size, (pattern, begin, end) = spec.model_class.codebook_size, spec.spelling
    frames = checked_ids(ids, size)
    if frames.ndim != 2 or frames.shape[1] > spec.max_codebooks:
        cause = f"has shape {frames.shape}, not (frames, codebooks) with 1 to {spec.max_codebooks} codebooks."
        raise InputError("ids", f"{cause} For a table's row, give row.ids.reshape(row.grid).")
    numbers = frames + size * np.arange(frames.shape[1])
    return "".join([begin, *map(pattern.format, numbers.ravel()), end])


def from_text(text: str, spec: TokenizerSpec, codebooks: int | None = None, origin: object = "text") -> np.ndarray:
    """The whole frames of every block, as int32 (frames, codebooks). All else is dropped, with one warning.

    A frame is whole if it goes through the codebooks in order. Without `codebooks`, it must reach the last codebook
    that the blocks mention. With it, later codebooks are left out.
    """
    if not isinstance(text, str):
        raise InputError(origin, f"is of type {type(text).__name__}. Give one string, as tokenizer.decode returns it.")
    if codebooks is not None and not 1 <= codebooks <= spec.max_codebooks:
        raise InputError(f"codebooks = {codebooks}", f"must be from 1 to {spec.max_codebooks}.")
    size = spec.model_class.codebook_size
    blocks, outside, words = _blocks(text, spec)
    if not (numbers := [number for block in blocks for number in block if number < size * spec.max_codebooks]):
        example = spec.spelling.pattern.format(7)
        raise InputError(origin, f"holds no block of {spec.title} tokens, such as {example}.")
    written = max(numbers) // size + 1
    width = codebooks or written

    frames, cut_off, misplaced = [], 0, 0
    for block in blocks:
        frame: list[int] = []
        for book, code in (divmod(number, size) for number in block):
            if width <= book < written and not frame:  # a codebook that was not asked for
                continue
            if book != len(frame):
                misplaced, frame = misplaced + len(frame), []
            if book == len(frame):
                frame.append(code)
            else:
                misplaced += 1
            if len(frame) == width:
                frames.append(frame)
                frame = []
        cut_off += len(frame)
    if not frames:
        raise InputError(origin, f"has no whole frame: none goes through {counted(width, 'codebook')} in order.")
    # Only the next frame or the closing marker shows that a frame has no more codebooks.
    ends_with_it = len(frames) == 1 and len(blocks[-1]) >= width and numbers[-1] // size == width - 1
    if ends_with_it and not codebooks and width < spec.max_codebooks:
        cause = f"may be cut off in its first frame, after {counted(width, 'codebook')}"
        raise InputError(origin, f"{cause}. If the model has no more, give that number as codebooks.")

    losses = {"of a cut-off frame": cut_off, "out of codebook order": misplaced, "outside a block": outside}
    dropped = [f"{counted(count, 'token')} {where}" for where, count in losses.items() if count]
    if other := " ".join(words):
        dropped.append(f"other text ({other[:60] + '...' * (len(other) > 60)!r})")
    if dropped:
        kept = f"{counted(len(frames), 'frame')} of {counted(width, 'codebook')}"
        log.warning("%s: kept %s, and dropped %s.", origin, kept, ", ".join(dropped))
    return np.array(frames, np.int32)


def _blocks(text: str, spec: TokenizerSpec) -> tuple[list[list[int]], int, list[str]]:
    """Each block's token numbers, how many tokens lie outside the blocks, and the words that are not tokens."""
    pattern, begin, end = spec.spelling
    token = "([0-9]{1,9})".join(map(re.escape, pattern.split("{}")))
    parts = re.compile(f"{token}|{re.escape(begin)}|{re.escape(end)}")
    # A prompt ends with the begin marker, so what a model adds to it starts inside a block.
    inside = begin not in text.partition(end)[0]
    blocks: list[list[int]] = [[]]
    outside = 0
    for match in parts.finditer(text):
        if match[1] is None:
            inside = match[0] == begin
            blocks.append([])
        elif inside:
            blocks[-1].append(int(match[1]))
        else:
            outside += 1
    return blocks, outside, [word for word in parts.sub(" ", text).split() if word != ","]
