from typing import NamedTuple

import numpy as np


class Encoded(NamedTuple):
    """What a tokenizer gives for one item."""

    ids: np.ndarray  # int32
    latents: np.ndarray  # float32: what was quantized to give the ids
