"""Make one channel of a recording's several."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from mtk_assets.errors import InputError
from mtk_assets.media.blocks import AudioBlock, require_finite

Channel = int | Literal["mix"]

SILENT_CHANNEL = "the channel that was read is silent, and another is not (choose one with --channel)"
SILENT_POWER = 1e-4  # of the loudest channel's: 40 dB below it, since an unused input still has noise


def one_channel(blocks: Iterable[AudioBlock], channel: Channel, name: str) -> Iterator[AudioBlock]:
    """From blocks of (samples, channels). If the channel was silent, a last, empty block has a note."""
    own = loudest = 0.0
    for block in blocks:
        count = block.samples.shape[1]
        if channel != "mix" and channel >= count:
            raise InputError(name, f"has no channel {channel}. It has {count}, numbered from 0.")
        samples = block.samples.mean(axis=1) if channel == "mix" else block.samples[:, channel].copy()
        require_finite(name, samples)
        if count > 1:
            own += float(np.einsum("i,i", samples, samples))
            loudest += float(np.einsum("ij,ij->j", block.samples, block.samples).max())
        yield block._replace(samples=samples)
    if own < SILENT_POWER * loudest:
        yield block._replace(samples=np.empty(0, np.float32), notes=(SILENT_CHANNEL,))
