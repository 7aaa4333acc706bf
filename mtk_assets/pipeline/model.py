"""What Cosmos and WhisperVQ have in common: two paths to the same ids, and a way to compare them."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import CodePath, GpuSettings, Precision
from mtk_assets.errors import WORKAROUND, InputError, Mismatch, MtkError, OutOfMemory, brief
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.workers import Cluster, LocalWorker, decoders_for, share_out
from mtk_assets.sources.listing import Source
from mtk_assets.tables.agreement import Agreement, Gate
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.format import Outcome, Recipe
from mtk_assets.tables.producer import RowProducer, Rows

if TYPE_CHECKING:
    import torch

    from mtk_assets.pipeline.loop import Loop


@dataclass(frozen=True)
class Item:
    """The input for one row."""

    data: np.ndarray
    columns: dict[str, Any]  # of its row, but for the ids
    load: float = 1.0  # its share of one place in a batch
    notes: tuple[str, ...] = ()  # about its source


class Encoder(Protocol):
    def encode(self, batch: list[np.ndarray]) -> list[Encoded]: ...


class Tokenizer(RowProducer):
    """Makes a token table's rows. It imports torch and loads a model only when there is something to encode."""

    name: str
    code_version: int
    exact_gate: Gate
    lossy_gate: Gate
    cluster: Cluster | None = None  # where its workers run, if not on this host
    takes_turns = True  # false for a job to which a scheduler has given its devices
    loop: "Loop"  # of the run that is under way, or was the last

    def __init__(self, settings: Any, gpu: GpuSettings, hub: HubClient) -> None:
        self.settings, self.gpu, self.hub = settings, gpu, hub
        self.checkpoint = self.find_checkpoint()
        self.weights, self.limits = self.checkpoint.label, settings.limits
        self._progress: Progress | None = None

    @abstractmethod
    def find_checkpoint(self) -> Checkpoint: ...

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
            path=self.settings.path if lossy else None,
            device=self._kind_of_device() if lossy else None,
        )

    @cached_property
    def device(self) -> "torch.device":
        from mtk_assets.core.devices import resolve_device

        return resolve_device(self.gpu.device)

    @property
    def gate(self) -> Gate:
        return self.exact_gate if self.gpu.precision == "fp32" else self.lossy_gate

    @property
    def is_reference(self) -> bool:
        return (self.settings.path, self.gpu.precision) == ("reference", "fp32")

    @cached_property
    def reference(self) -> Encoder:
        """The reference path in fp32, by which all else is judged."""
        return self._load("reference", "fp32")

    @cached_property
    def encoder(self) -> Encoder:
        return self.reference if self.is_reference else self._load(self.settings.path, self.gpu.precision)

    def encode(self, batch: list[np.ndarray], on_reference: bool = False) -> list[Encoded]:
        encoder = self.reference if on_reference else self.encoder
        fast = self.settings.path == "fast" and not on_reference
        with self._explained("encoding", WORKAROUND if fast else ""):
            results = encoder.encode(batch)
        if not all(np.isfinite(result.latents).all() for result in results):
            advice = "Use fp32." if self.gpu.precision != "fp32" else "Is the checkpoint damaged?"
            advice += f" {WORKAROUND}" if fast else ""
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

    def fill(self, cache: Cache, run: str, sources: list[Source]) -> None:
        """In this process for one device, and otherwise in a worker for each."""
        with ExitStack() as stack:
            if self.cluster:
                try:
                    places = stack.enter_context(self.cluster.places(self.gpu.device))
                except OSError as error:
                    raise InputError(f"ray_address {self.gpu.ray_address!r}", f"{brief(error)}.") from None
                return share_out(self, cache, run, sources, places)

            from mtk_assets.core.devices import resolve_devices

            devices = [str(device) for device in resolve_devices(self.gpu.device)]
            stack.enter_context(self.turn(*devices))
            cache.refresh()  # the step that had the turn may have done the same work
            if not (sources := [source for source in sources if source.digest not in cache.outcomes]):
                return None
            cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            if len(devices) > 1:
                return share_out(self, cache, run, sources, [(d, cpus // len(devices), LocalWorker) for d in devices])
            self.begin(cpus, stack.enter_context(closing(Progress(self.name, sources))))
            return super().fill(cache, run, sources)

    def begin(self, cpus: int, progress: Progress | None = None) -> None:
        """Start a run."""
        from mtk_assets.pipeline.loop import Loop

        decoders = decoders_for(self.gpu, self.device.type, cpus)
        self.agreement, self.loop, self._progress = Agreement(), Loop(self, decoders), progress

    def make(self, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
        return self.loop.run(sources, self._progress)

    @contextmanager
    def turn(self, *devices: str) -> Iterator[None]:
        """Hold the devices, by default its own. A GPU's memory is given back with the turn."""
        with device_lock(*devices or [self.gpu.device]) if self.takes_turns else nullcontext():
            try:
                yield
            finally:
                if self.takes_turns and "device" in vars(self) and self.device.type == "cuda":
                    vars(self).pop("encoder", None)
                    vars(self).pop("reference", None)

    def _kind_of_device(self) -> str:
        """Without asking this host where that can be helped: a driver or a commit may run where there is no GPU."""
        if self.gpu.device == "auto":
            return "cuda" if self.cluster else self.device.type
        return "cpu" if self.gpu.device.startswith("cpu") else "cuda"

    def _load(self, path: CodePath, precision: Precision) -> Encoder:
        with self._explained("loading", ""):
            encoder = self.load(path, precision)
        self.checkpoint.require_unchanged()
        return encoder

    @contextmanager
    def _explained(self, doing: str, advice: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            failed = f"{self.weights}: {doing} on {self.device} failed: {brief(error)}."
            # The allocators of CUDA, cuDNN, cuBLAS, oneDNN and the CPU have no error class in common.
            if isinstance(error, MemoryError) or re.search("out of memory|ALLOC_FAILED|allocate memory", str(error)):
                raise OutOfMemory(f"{failed} Free some memory, or use a larger device.") from None
            raise MtkError(f"{failed} {advice}".strip()) from None
