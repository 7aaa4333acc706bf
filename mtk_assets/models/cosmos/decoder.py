"""Decode ids back to frames: one chunk, or a range of time in a source's chunks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.core.devices import DTYPES, resolve_device
from mtk_assets.core.settings import CodePath, GpuSettings
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.models.cosmos.chunks import SHORT_SIDE, STRIDES
from mtk_assets.models.cosmos.fsq import CODEBOOK_SIZE
from mtk_assets.models.cosmos.ids import CHUNK_FRAMES, SPACE, TIME
from mtk_assets.models.cosmos.model import FastDecoder
from mtk_assets.models.cosmos.reference import ReferenceDecoder
from mtk_assets.models.cosmos.spec import ConventionName
from mtk_assets.pipeline.encoded import checked_ids
from mtk_assets.pipeline.video import FRAME_RATE
from mtk_assets.tables.format import Recipe


class Decoder:
    def __init__(self, checkpoint: Checkpoint, gpu: GpuSettings, path: CodePath) -> None:
        kind = FastDecoder if path == "fast" else ReferenceDecoder
        self.weights, device = checkpoint.label, resolve_device(gpu.device)
        try:
            self.model = kind(checkpoint.files[0], device, DTYPES[gpu.precision])
        except RuntimeError as error:
            raise MtkError(f"{self.weights}: loading on {device} failed: {brief(error)}.") from None

    def decode(self, ids: ArrayLike) -> np.ndarray:
        """uint8 (time, height, width, 3) from one chunk's grid of ids."""
        ids = checked_ids(ids, CODEBOOK_SIZE)
        if ids.ndim != 3:
            raise InputError("ids", f"have shape {ids.shape}. Reshape them to their grid: steps, rows, columns.")
        try:
            video = self.model.decode(ids)
        except RuntimeError as error:
            raise MtkError(f"{self.weights}: decoding failed: {brief(error)}.") from None
        steps, rows, columns = ids.shape
        if video.shape != (TIME * (steps - 1) + 1, SPACE * rows, SPACE * columns, 3) or not np.isfinite(video).all():
            cause = "gave frames of the wrong size, or not finite. Use the decoder of DV8x16x16, in fp32."
            raise InputError(self.weights, cause)
        return ((video + 1) * 127.5).round().clip(0, 255).astype(np.uint8)

    def first_frames(
        self, rows: Sequence[dict[str, Any]], recipe: Recipe, seconds: float
    ) -> tuple[Iterator[np.ndarray], int]:
        clip = Clip.of_rows(rows, recipe)
        return clip.decode(self, range(min(clip.frames, round(seconds * clip.rate)))), clip.rate


@dataclass(frozen=True)
class Clip:
    """The chunks of one source, as frames in time."""

    chunks: Sequence[np.ndarray]  # grids of one shape
    rate: int  # frames a second
    start: float = 0  # seconds on the source's clock
    padding: int = 0  # the frames that only fill out the last chunk

    @classmethod
    def of_rows(cls, rows: Sequence[dict[str, Any]], recipe: Recipe) -> Self:
        """From a source's rows in a table."""
        stride = STRIDES[cast(ConventionName, recipe.preprocessing["convention"])]
        in_last = math.ceil(round(rows[-1]["duration"] * FRAME_RATE) / stride)
        chunks = [np.reshape(row["ids"], row["grid"]) for row in rows]
        return cls(chunks, FRAME_RATE // stride, rows[0]["start"], CHUNK_FRAMES - in_last)

    @classmethod
    def of_chunks(cls, chunks: Sequence[np.ndarray]) -> Self:
        """From ids alone, whose shape tells the convention."""
        steps, *sides = chunks[0].shape
        is_aspect = (steps, min(sides) * SPACE) == (2, SHORT_SIDE)
        return cls(chunks, FRAME_RATE // STRIDES["aspect" if is_aspect else "square"])

    @property
    def chunk_frames(self) -> int:
        steps = len(self.chunks[0])
        return CHUNK_FRAMES if steps == 2 else TIME * (steps - 1) + 1  # two steps decode to a ninth, which is padding

    @property
    def padded_frames(self) -> int:
        return len(self.chunks) * self.chunk_frames

    @property
    def frames(self) -> int:
        return self.padded_frames - self.padding

    def decode(self, decoder: Decoder, wanted: range) -> Iterator[np.ndarray]:
        """uint8 (height, width, 3) for each wanted frame. No other chunk is decoded."""
        size = self.chunk_frames
        for first in range(wanted.start // size * size, wanted.stop, size):
            frames = decoder.decode(self.chunks[first // size])[:size]
            yield from frames[max(0, wanted.start - first) : wanted.stop - first]
