"""A source's audio, as a decoder process sends it."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from mtk_assets.media.audio import BLOCK, AudioBlock, read_audio
from mtk_assets.media.limits import Limits
from mtk_assets.sources.listing import Source


def source_audio(source: Source, limits: Limits) -> Iterator[AudioBlock]:
    """In large blocks: a codec's own frames would cost more to send between processes than to decode."""
    held: list[AudioBlock] = []
    count = 0
    for sound in chain(read_audio(source.paths[0], limits), [None]):
        if held and (sound is None or count >= BLOCK):
            notes = max(part.notes for part in held)
            yield held[0]._replace(samples=np.concatenate([part.samples for part in held]), notes=notes)
            held, count = [], 0
        if sound is not None:
            held.append(sound)
            count += sound.samples.size
