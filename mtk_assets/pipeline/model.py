"""What a tokenizer implements: how a source becomes inputs, and two paths from inputs to the same ids."""

import copy
import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.core.settings import CodePath, GpuSettings, KernelName, Precision
from mtk_assets.errors import WORKAROUND, InputError, Mismatch, MtkError, OutOfMemory, brief
from mtk_assets.media.limits import Limits
from mtk_assets.pipeline.encoded import Encoded, Pending
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.pipeline.tuning import Remembered
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Gate
from mtk_assets.tables.build import UpstreamCheck
from mtk_assets.tables.format import Recipe

if TYPE_CHECKING:
    import torch
    from PIL import Image

    from mtk_assets.kernels.plain import Kernel

log = logging.getLogger(__name__)

T = TypeVar("T")
DeviceLock = Callable[[str], AbstractContextManager[None]]  # called with the name of a device

NOT_FINITE = "the model gave values that are not finite"
# The allocators of CUDA, cuDNN, cuBLAS, cuFFT, oneDNN and the CPU have no error class in common.
NO_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED|CUFFT_INTERNAL_ERROR|allocate memory")


@dataclass(frozen=True)
class Item:
    """The input for one row."""

    data: Any  # what the encoders take: an array, or anything else with a `shape`
    columns: dict[str, Any]  # of its row, but for the ids and their grid
    load: float = 1.0  # its share of one place in a batch
    notes: tuple[str, ...] = ()  # about its source
    traits: frozenset[str] = frozenset()  # what only some items exercise. The first with each is always verified.

    @property
    def size(self) -> int:
        return math.prod(self.data.shape)


class Encoder(Protocol):
    def encode(self, batch: list[Any]) -> Sequence[Encoded]:
        """A fast encoder gets a source's items in order. A batch that ran out of memory comes again, in halves."""


class Reference(Encoder, Protocol):
    """Keeps nothing between items, so it can encode any one alone."""

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        """For each of `ids`, how far the reference's latent is from giving it: 0 if it does."""

    def own_distances(self, encoded: Encoded) -> np.ndarray:
        """For each id, how far the latent beside it is from giving it. Only a gate with `own_distance` asks."""


class Model(ABC):
    """A checkpoint and its settings. It holds no weights: they live as long as the encoders that it loads."""

    exact_gate: Gate
    lossy_gate: Gate
    measures = False  # whether `items` reads a source with mtk's audio decoder, which measures it
    cpu_layer: tuple[int, int] | None = None  # the rows and width on which kernels are timed, if the model is small

    def __init__(self, spec: TokenizerSpec, settings: Any, gpu: GpuSettings, checkpoint: Checkpoint) -> None:
        self.spec, self.settings, self.gpu, self.checkpoint = spec, settings, gpu, checkpoint

    @property
    @abstractmethod
    def columns(self) -> Sequence[pa.Field]: ...

    @property
    @abstractmethod
    def codebook_size(self) -> int: ...

    @property
    @abstractmethod
    def preprocessing(self) -> dict[str, str | int]:
        """All but the weights and the precision that decides the ids."""

    @abstractmethod
    def items(self, source: Source) -> Iterator[Item]:
        """Decode a source. A fault may show only after its last item."""

    def parts(self, source: Source, most: int) -> Sequence[Generator[Item, None, None]]:
        """A long source's items, divided for several decoders. Their rows are put in the order of `start`.

        If there are no parts, or one raises InputError or OSError, `items` is used instead.
        """
        return []

    def input_from_images(self, images: "Sequence[Image.Image]") -> np.ndarray:
        """For video: what the encoders take for one row, from its frames as RGB images."""
        raise InputError(self.spec.title, "cannot encode a list of images.")

    @staticmethod
    def first_frames(source: Source, limits: Limits, recipe: Recipe, seconds: float) -> tuple[np.ndarray, int]:
        """For video: the start of a source as uint8 (time, height, width, 3), and its frames a second.

        `mtk inspect` shows them, with no checkpoint. Override this to show the frames as the encoder was given them.
        """
        from mtk_assets.pipeline.video import FRAME_RATE, preview_frames  # imports PyAV

        count = math.ceil(round(seconds * FRAME_RATE, 6))
        return np.stack(list(decode(preview_frames, source, limits, count))), FRAME_RATE

    @abstractmethod
    def load(self, path: CodePath, dtype: "torch.dtype") -> Encoder:
        """An encoder on `self.device`. That of the reference path is a Reference."""

    @abstractmethod
    def latent_error(self, expected: np.ndarray, actual: np.ndarray) -> float: ...

    def upstream_check(self, lock: DeviceLock) -> UpstreamCheck | None:
        """Another implementation that a table must match, if the user has named one. It holds `lock` while it runs."""
        return None

    @cached_property
    def recipe(self) -> Recipe:
        lossy = self.gpu.precision != "fp32"
        return Recipe(
            name=self.spec.name,
            code_version=self.spec.code_version,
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

    @cached_property
    def kernel_name(self) -> str:
        """The fast path's kernel: the one that is set, or the fastest on this device. 16 bits have only the plain."""
        import torch

        from mtk_assets.core.devices import describe_device
        from mtk_assets.kernels.probe import NAMES, fastest_kernel

        names = NAMES[self.device.type]
        if self.gpu.precision != "fp32":
            return "plain"
        if self.gpu.kernel in names:
            return self.gpu.kernel
        if self.gpu.kernel != "auto":
            cause = f"does not run on {self.device}. Use one of: auto, {', '.join(names)}."
            raise InputError(f"kernel {self.gpu.kernel!r}", cause)
        remembered = Remembered(
            "kernels", [describe_device(self.device), str(torch.__version__), names, self.cpu_layer]
        )
        if (name := remembered.read()) not in names:
            name = fastest_kernel(self.device, self.cpu_layer)
            # On a GPU, plain also wins while Triton cannot compile or memory is full, and those get mended.
            if (self.device.type, name) != ("cuda", "plain"):
                remembered.write(name)
        return name

    def kernel(self) -> "Kernel":
        from mtk_assets.kernels.probe import load_kernel

        return load_kernel(self.kernel_name)

    def with_kernel(self, name: KernelName) -> Self:
        other = copy.copy(self)
        other.gpu, other.kernel_name = self.gpu.model_copy(update={"kernel": name}), name
        return other

    @property
    def gate(self) -> Gate:
        return self.exact_gate if self.gpu.precision == "fp32" else self.lossy_gate

    @property
    def is_reference(self) -> bool:
        return (self.settings.path, self.gpu.precision) == ("reference", "fp32")

    def encoder(self) -> "LoadedEncoder":
        """The path and precision of the settings."""
        return LoadedEncoder(self, self.settings.path, self.gpu.precision)

    def reference(self) -> "LoadedEncoder":
        """The reference path in fp32, by which all else is judged."""
        return LoadedEncoder(self, "reference", "fp32")

    @contextmanager
    def explained(self, doing: str, advice: str = "") -> Iterator[None]:
        """Turn torch's errors into one message."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            failed = f"{self.checkpoint.label}: {doing} on {self.device} failed: {brief(error)}."
            if isinstance(error, MemoryError) or NO_MEMORY.search(str(error)):
                raise OutOfMemory(f"{failed} Free some memory, or use a larger device.") from None
            raise MtkError(f"{failed} {advice}".strip()) from None

    def _kind_of_device(self) -> str:
        """Without asking this host where that can be helped: a driver or a commit may run where there is no GPU."""
        if self.gpu.device == "auto":
            return "cuda" if self.gpu.ray_address else self.device.type
        return "cpu" if self.gpu.device.startswith("cpu") else "cuda"


class KernelFailed(MtkError):
    """A fault on the fast path that the plain kernel may not have."""


class LoadedEncoder:
    """One path of a model. A kernel that the probe chose gives way to the plain one if it raises or overflows."""

    network: Any

    def __init__(self, model: Model, path: CodePath, precision: Precision) -> None:
        self.path, self.precision = path, precision
        self._load(model)

    def encode(self, batch: list[Any]) -> list[Encoded]:
        """Wait for a batch's results. Raises Mismatch if any latent is not finite."""
        results = list(self.queue(batch))
        if not all(result.is_finite for result in results):
            raise Mismatch(f"{self.model.checkpoint.label}: {self.not_finite}")
        return results

    def queue(self, batch: list[Any]) -> Sequence[Encoded]:
        """Give the device a batch, without waiting for it. The latents may turn out not to be finite."""
        droppable = self.droppable
        if (queued := self._attempt("encoding", lambda: self.network.encode(batch))) is None:
            return self.queue(batch)

        def results() -> list[Encoded]:
            if (found := self._attempt("encoding", lambda: list(queued))) is None:
                return list(self.queue(batch))
            if droppable and not all(result.is_finite for result in found):
                self.drop_kernel(f"With it, {NOT_FINITE}.")
                return list(self.queue(batch))
            return found

        return Pending(results)

    @property
    def droppable(self) -> bool:
        return self.kernel != "plain" and self.model.gpu.kernel == "auto"

    def drop_kernel(self, cause: str) -> bool:
        """Go on with the plain kernel. False if that runs already, or if the user set this one."""
        if not self.droppable:
            return False
        log.warning("Going on with the plain kernel, in place of %s. %s", self.kernel, cause)
        self.network = None  # so that the weights are not in memory twice
        failed = f"The {self.kernel} kernel failed, and the plain one could not be loaded. {cause} {self.workaround}"
        try:
            self._load(self.model.with_kernel("plain"))
        except InputError:
            raise
        except OutOfMemory as error:  # no smaller batch would help
            raise MtkError(str(error)) from None
        except MtkError as error:  # after some faults, CUDA refuses all further work from the process
            raise MtkError(failed) from error
        return True

    @property
    def workaround(self) -> str:
        if self.kernel != "plain":
            return 'Workaround: use --kernel plain, or the setting kernel = "plain" under [gpu].'
        return WORKAROUND if self.path == "fast" else ""

    @property
    def not_finite(self) -> str:
        """The cause, for a message."""
        advice = "Use fp32." if self.precision != "fp32" else "Is the checkpoint damaged?"
        return f"in {self.precision} {NOT_FINITE}, so no id is valid. {advice} {self.workaround}".strip()

    def _load(self, model: Model) -> None:
        from mtk_assets.core.devices import DTYPES, without_autocast

        with model.explained("choosing a kernel"), without_autocast():
            self.model, self.kernel = model, model.kernel_name if self.path == "fast" else "plain"
        with without_autocast():  # a fast path multiplies weights together as it loads them
            network = self._attempt("loading", lambda: model.load(self.path, DTYPES[self.precision]))
        if network is not None:
            self.network = network
            model.checkpoint.require_unchanged()

    def _attempt(self, doing: str, action: Callable[[], T]) -> T | None:
        """None if the kernel failed, and the plain one has taken its place."""
        try:
            with self._explained(doing):
                return action()
        except KernelFailed as error:
            if not self.droppable:
                raise
            cause = str(error)
        self.drop_kernel(cause)  # outside the handler, whose traceback holds the failed kernel's weights
        return None

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        advice = "" if self.droppable else self.workaround
        try:
            with self.model.explained(doing, advice):
                yield
        except Exception as error:  # Triton, ONNX Runtime and torch's private operators have no error class in common
            if self.kernel == "plain" or isinstance(error, InputError | OutOfMemory):
                raise
            cause = f"The {self.kernel} kernel failed: {brief(error)}. {advice}".strip()
            raise KernelFailed(str(error) if isinstance(error, MtkError) else cause) from None
