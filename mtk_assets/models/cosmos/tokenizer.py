"""Cosmos as a tokenizer for tables."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa
from PIL import Image

from mtk_assets.core.settings import CodePath
from mtk_assets.media.limits import Limits
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.chunks import (
    STRIDES,
    chunk_pixels,
    chunk_pixels_in_parts,
    pixels_of_images,
    preprocessing,
)
from mtk_assets.models.cosmos.ids import CHUNK_FRAMES
from mtk_assets.models.cosmos.spec import ConventionName, VideoSettings
from mtk_assets.pipeline.model import Encoder, Item, Model
from mtk_assets.pipeline.video import FRAME_RATE
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Gate
from mtk_assets.tables.format import IDS, TIME_COLUMNS, Recipe, column

if TYPE_CHECKING:
    import torch


class CosmosModel(Model):
    exact_gate = Gate(distance=1e-3, latent_error=2e-4, equal_share=0.995)
    # In bf16 even two batch sizes agree on only 92% of ids, so this finds gross faults alone.
    lossy_gate = Gate(distance=1, latent_error=np.inf, equal_share=0.85)

    settings: VideoSettings

    @property
    def columns(self) -> Sequence[pa.Field]:
        return *TIME_COLUMNS, IDS, column("grid", pa.list_(pa.int32()), "The shape of the ids: steps, rows, columns.")

    @property
    def codebook_size(self) -> int:
        return fsq.CODEBOOK_SIZE

    @property
    def preprocessing(self) -> dict[str, str | int]:
        return preprocessing(self.settings.convention)

    def items(self, source: Source) -> Iterator[Item]:
        for pixels, columns, notes in decode(chunk_pixels, source, self.settings.limits, self.settings.convention):
            yield Item(pixels, columns, notes=notes)

    def parts(self, source: Source, most: int) -> Sequence[Generator[Item, None, None]]:
        parts = chunk_pixels_in_parts(source, self.settings.limits, self.settings.convention, most)
        return [(Item(pixels, columns, notes=notes) for pixels, columns, notes in part) for part in parts]

    def input_from_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        return pixels_of_images(images, self.settings.convention)

    @staticmethod
    def first_frames(source: Source, limits: Limits, recipe: Recipe, seconds: float) -> tuple[np.ndarray, int]:
        convention = cast(ConventionName, recipe.preprocessing["convention"])
        rate = FRAME_RATE // STRIDES[convention]
        count = math.ceil(round(seconds * rate, 6))
        chunks = decode(chunk_pixels, source, limits, convention, math.ceil(count / CHUNK_FRAMES))
        return np.concatenate([pixels for pixels, _, _ in chunks])[:count], rate

    def load(self, path: CodePath, dtype: "torch.dtype") -> Encoder:
        from mtk_assets.models.cosmos.model import FastEncoder
        from mtk_assets.models.cosmos.reference import ReferenceEncoder

        given = self.checkpoint.folder / "encoder.jit", self.device, dtype
        return FastEncoder(*given, self.kernel()) if path == "fast" else ReferenceEncoder(*given)

    def latent_error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        return fsq.latent_error(expected, actual)
