"""What Cosmos and WhisperVQ have in common: two paths to the same ids, and a way to compare them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.encoded import Encoded
from mtk_assets.errors import WAY_ROUND, Mismatch, MtkError, brief
from mtk_assets.media.sources import Source
from mtk_assets.settings import CodePath, GpuSettings, Precision
from mtk_assets.tables.agreement import Agreement, Gate
from mtk_assets.tables.format import Outcome, Recipe
from mtk_assets.tables.maker import RowMaker, Rows

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Item:
    """The input for one row."""

    data: np.ndarray
    columns: dict[str, Any]  # of its row, but for the ids
    load: float = 1.0  # its share of one place in a batch
    notes: tuple[str, ...] = ()  # about its source


class Encoder(Protocol):
    def encode(self, batch: list[np.ndarray]) -> list[Encoded]: ...


class Tokenizer(RowMaker):
    """Makes a token table's rows. It imports torch and loads a model only when there is something to encode."""

    name: str
    code_version: int
    exact_gate: Gate
    lossy_gate: Gate
    check_seconds = 0.0  # spent on the reference path since `make` began

    def __init__(self, checkpoint: Checkpoint, gpu: GpuSettings, path: CodePath) -> None:
        self.checkpoint, self.gpu, self.path = checkpoint, gpu, path
        self.weights = checkpoint.label
        if gpu.device not in ("auto", "cpu"):
            _ = self.device  # one that is absent is an error even when there is nothing to encode

    @property
    @abstractmethod
    def codebook_size(self) -> int: ...

    @property
    @abstractmethod
    def preprocessing(self) -> dict[str, str | int]: ...

    @abstractmethod
    def items(self, source: Source) -> Iterator[Item]:
        """Decode a source. A fault may show only after its last item."""

    @abstractmethod
    def load(self, path: CodePath, precision: Precision) -> Encoder: ...

    @abstractmethod
    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        """For each of `ids`, how far the reference's latent is from giving it: 0 if it does."""

    @abstractmethod
    def latent_error(self, expected: np.ndarray, actual: np.ndarray) -> float: ...

    @cached_property
    def recipe(self) -> Recipe:
        lossy = self.gpu.precision != "fp32"
        return Recipe(
            name=self.name,
            code_version=self.code_version,
            preprocessing=self.preprocessing,
            checkpoint=self.checkpoint.digest,
            stand_in=self.checkpoint.stand_in,
            codebook_size=self.codebook_size,
            precision=self.gpu.precision,
            path=self.path if lossy else None,
            device=self.device.type if lossy else None,
        )

    @cached_property
    def device(self) -> "torch.device":
        from mtk_assets.devices import resolve_device

        return resolve_device(self.gpu.device)

    @property
    def gate(self) -> Gate:
        return self.exact_gate if self.gpu.precision == "fp32" else self.lossy_gate

    @property
    def is_reference(self) -> bool:
        return (self.path, self.gpu.precision) == ("reference", "fp32")

    @cached_property
    def reference(self) -> Encoder:
        """The reference path in fp32, by which all else is judged."""
        return self._load("reference", "fp32")

    @cached_property
    def encoder(self) -> Encoder:
        return self.reference if self.is_reference else self._load(self.path, self.gpu.precision)

    def encode(self, batch: list[np.ndarray], on_reference: bool = False) -> list[Encoded]:
        encoder = self.reference if on_reference else self.encoder
        fast = self.path == "fast" and not on_reference
        try:
            results = encoder.encode(batch)
        except (RuntimeError, MemoryError) as error:
            advice = f"If memory ran out, lower the batch size. {WAY_ROUND}" if fast else ""
            raise MtkError(f"{self.weights}: encoding on {self.device} failed: {brief(error)}. {advice}") from None
        if not all(np.isfinite(result.latents).all() for result in results):
            advice = "Use fp32." if self.gpu.precision != "fp32" else "Is the checkpoint damaged?"
            advice += f" {WAY_ROUND}" if fast else ""
            raise Mismatch(f"{self.weights}: the model gave values that are not finite, so no id is valid. {advice}")
        return results

    def compare(self, expected: Encoded, actual: Encoded) -> Agreement:
        if (expected.ids.shape, expected.latents.shape) != (actual.ids.shape, actual.latents.shape):
            return Agreement(items=1, ids=expected.ids.size, distance=np.inf)
        return Agreement(
            items=1,
            ids=expected.ids.size,
            equal=int((expected.ids == actual.ids).sum()),
            distance=float(self.distances(expected, actual.ids).max()),
            latent_error=self.latent_error(expected.latents, actual.latents),
        )

    def make(self, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
        from mtk_assets.tables.loop import tokenize

        return tokenize(self, sources)

    def _load(self, path: CodePath, precision: Precision) -> Encoder:
        encoder = self.load(path, precision)
        self.checkpoint.require_unchanged()
        return encoder
