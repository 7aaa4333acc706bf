"""Ids and latents, as they leave an encoder and enter a decoder, and how far apart two of them are."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.errors import InputError


class Encoded(NamedTuple):
    """What a tokenizer gives for one item."""

    ids: np.ndarray  # int32
    latents: np.ndarray  # float32: what was quantized to give the ids

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.latents).all())


class Pending(Sequence[Encoded]):
    """A batch's results, which a GPU may still be working on. The first look at them waits for it."""

    def __init__(self, wait: Callable[[], list[Encoded]]) -> None:
        self._results = cache(wait)

    def __len__(self) -> int:
        return len(self._results())

    def __getitem__(self, index: Any) -> Any:
        return self._results()[index]


def split_rows(pack: Sequence[np.ndarray], counts: list[int]) -> list[Encoded]:
    """From a pack's ids and latents, those of each item, which has so many rows."""
    ids, latents = (np.split(array, np.cumsum(counts[:-1], dtype=int)) for array in pack)
    return list(map(Encoded, ids, latents))


def frame_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest error of a frame's latents, as a share of its length."""
    lengths = np.linalg.norm(expected, axis=1).clip(min=np.finfo(np.float32).tiny)
    return float((np.linalg.norm(actual - expected, axis=1) / lengths).max())


def checked_ids(ids: ArrayLike, size: int, origin: object = "ids") -> np.ndarray:
    """As int32. A decoder may read an id that is out of range as another, and say nothing."""
    try:
        ids = np.asarray(ids)
    except ValueError:
        raise InputError(origin, "holds rows of unequal length.") from None
    if not ids.size:
        raise InputError(origin, "holds no ids.")
    if ids.dtype.kind not in "iu":
        raise InputError(origin, f"holds {ids.dtype} values, but ids are whole numbers below {size}.")
    if (outside := ids[(ids < 0) | (ids >= size)]).size:
        raise InputError(origin, f"holds {outside[0]}, but ids run from 0 to {size - 1}, with no offset.")
    return ids.astype(np.int32)


def margins(
    latents: np.ndarray, ids: np.ndarray, others: np.ndarray, codebook: np.ndarray, whole: np.ndarray | None = None
) -> np.ndarray:
    """How far each latent is from the boundary between two codes, as a share of its length. 0 where they are equal.

    Where the latents are residuals, the length is that of the `whole` that they are left of.
    Under 1e-4 is rounding. More is a bug or a lossy precision.
    """
    known = (others >= 0) & (others < len(codebook))
    result = np.where(known, 0.0, np.inf)
    at = np.flatnonzero(known & (ids != others))
    h, ours, theirs = (rows.astype(np.float64) for rows in (latents[at], codebook[ids[at]], codebook[others[at]]))
    gap = np.abs(((h - theirs) ** 2).sum(1) - ((h - ours) ** 2).sum(1))
    scale = 2 * np.linalg.norm(ours - theirs, axis=1) * np.linalg.norm(h if whole is None else whole[at], axis=1)
    result[at] = gap / np.maximum(scale, np.finfo(np.float64).tiny)
    return result
