"""Cosmos as a tokenizer for tables."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.core.settings import CodePath, Precision
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.checkpoint import find_cosmos
from mtk_assets.models.cosmos.chunks import chunk_pixels, preprocessing
from mtk_assets.models.cosmos.settings import CODE_VERSION, VideoSettings
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Encoder, Item, Tokenizer
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.listing import Source
from mtk_assets.tables.agreement import Gate
from mtk_assets.tables.format import IDS, TIME_COLUMNS, column


class CosmosTokenizer(Tokenizer):
    name, kind, code_version = "cosmos", "video", CODE_VERSION
    columns = (*TIME_COLUMNS, IDS, column("grid", pa.list_(pa.int32()), "The shape of the ids: steps, rows, columns."))
    exact_gate = Gate(distance=1e-3, latent_error=2e-4, equal_share=0.995)
    # In bf16 even two batch sizes agree on only 92% of ids, so this finds gross faults alone.
    lossy_gate = Gate(distance=1, latent_error=np.inf, equal_share=0.85)

    settings: VideoSettings

    def find_checkpoint(self) -> Checkpoint:
        return find_cosmos(self.settings, self.hub)

    @property
    def codebook_size(self) -> int:
        return fsq.CODEBOOK_SIZE

    @property
    def preprocessing(self) -> dict[str, str | int]:
        return preprocessing(self.settings.convention)

    def items(self, source: Source) -> Iterator[Item]:
        for pixels, columns, notes in decode(chunk_pixels, source, self.limits, self.settings.convention):
            yield Item(pixels, columns, notes=notes)

    def load(self, path: CodePath, precision: Precision) -> Encoder:
        from mtk_assets.core.devices import DTYPES
        from mtk_assets.models.cosmos.model import FastEncoder
        from mtk_assets.models.cosmos.reference import ReferenceEncoder

        kind = FastEncoder if path == "fast" else ReferenceEncoder
        return kind(self.checkpoint.folder / "encoder.jit", self.device, DTYPES[precision])

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        ids = ids.reshape(expected.ids.shape)
        return np.where(ids == expected.ids, 0, fsq.distances(expected.latents, ids))

    def latent_error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        """The largest difference. Rounding grows with the values, so it is scaled down where their RMS passes 1."""
        return float(np.abs(actual - expected).max() / max(1, np.sqrt(np.mean(expected**2))))
