"""A tokenizer that costs nothing, so that a benchmark measures mtk's own bookkeeping.

It decodes no audio. Each source gives the ids of a 5 s clip in Mimi's shape, drawn from its digest.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mtk_assets.media.blocks import Measurements
from mtk_assets.pipeline.audio import AudioModel
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Item
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Gate
from tests.support.loudness import LOUDNESS

FRAMES, CODEBOOKS, CODES = 62, 8, 2048


class Echo:
    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        return [Encoded(ids, ids.astype(np.float32)) for ids in batch]

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == expected.ids, 0, np.inf)


class Instant(AudioModel):
    exact_gate = lossy_gate = Gate(distance=1e-6, latent_error=0)
    sample_rate, samples_per_id, codebook_size, codebooks = 24_000, 1920, CODES, CODEBOOKS

    def items(self, source: Source) -> Iterator[Item]:
        drawn = np.frombuffer(hashlib.shake_128(source.digest.encode()).digest(2 * FRAMES * CODEBOOKS), np.uint16)
        ids = (drawn % CODES).astype(np.int32).reshape(FRAMES, CODEBOOKS)
        source.measured = Measurements(FRAMES / 12.5, int(drawn[0]) / -9000, -20 - int(drawn[1]) / 9000, 0.0)
        yield Item(ids, {"start": 0.0, "duration": FRAMES / 12.5}, load=1 / 6)

    def load(self, path: str, dtype: object) -> Echo:
        return Echo()


INSTANT = replace(LOUDNESS, name="instant", section="instant", sources_asset="clips", model=f"{__name__}:Instant")


def install(site: Path) -> None:
    """Register it for the processes that have this folder on their path."""
    (info := site / "instant-1.0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: instant\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[mtk.tokenizers]\ninstant = {__name__}:INSTANT\n")
