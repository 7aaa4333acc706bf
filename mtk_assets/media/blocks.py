"""Blocks of decoded audio: joining them, and making one channel of several."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from mtk_assets.errors import InputError

BLOCK = 1 << 18  # samples, over all channels
LOUDEST = 1e12  # a sample past this overflows a power spectrum in float32
SILENT_CHANNEL = "the channel that was read is silent, and another is not (choose one with --channel)"
SILENT_POWER = 1e-4  # of the loudest channel's: 40 dB below it, since an unused input still has noise
Channel = int | Literal["mix"]


class AudioBlock(NamedTuple):
    samples: np.ndarray  # float32, with full scale at 1
    rate: int
    start: Fraction = Fraction(0)  # of the whole track or segment, in seconds on the source's clock
    notes: tuple[str, ...] = ()


def require_finite(name: str, samples: np.ndarray) -> None:
    """One NaN turns every id of its window into 0, which looks valid."""
    if not (np.abs(samples) < LOUDEST).all():
        raise InputError(name, "holds samples that are not finite (NaN, infinite or enormous).")


def joined(blocks: list[AudioBlock]) -> AudioBlock:
    notes = tuple(dict.fromkeys(note for block in blocks for note in block.notes))
    samples = blocks[0].samples if len(blocks) == 1 else np.concatenate([block.samples for block in blocks])
    return blocks[0]._replace(samples=samples, notes=notes)


def large_blocks(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """A codec's own frames would cost more to pass on than to decode. All before a bad packet is still given."""
    held: list[AudioBlock] = []
    count, fault = 0, None
    try:
        for block in blocks:
            like = held and (block.rate, block.samples.shape[1:]) == (held[0].rate, held[0].samples.shape[1:])
            if held and (count >= BLOCK or not like):
                yield joined(held)
                held, count = [], 0
            held.append(block)
            count += block.samples.size
    except InputError as error:
        fault = error
    if held:
        yield joined(held)
    if fault:
        raise fault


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
