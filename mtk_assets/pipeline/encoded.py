"""Ids, as they leave an encoder and enter a decoder."""

from typing import NamedTuple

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
