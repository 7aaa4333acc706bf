"""Where a model runs: in this process, in a process for each device, or on Ray."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.locks import cluster_lock, device_lock
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import InputError, brief
from mtk_assets.pipeline.loop import Loop
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.prefetch import usable_cpus
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.ray_cluster import ray_slots
from mtk_assets.pipeline.workers import LocalWorker, Slot, dispatch
from mtk_assets.sources.source import Source
from mtk_assets.tables.cache import Cache


@dataclass(frozen=True, kw_only=True)
class Executor(ABC):
    hub: HubClient  # with which each worker finds the checkpoint for itself
    locks_devices: bool = True  # false for a job to which a scheduler has given its devices

    def lock(self, *devices: str) -> AbstractContextManager[None]:
        return device_lock(*devices) if self.locks_devices else nullcontext()

    @abstractmethod
    def fill(self, model: Model, cache: Cache, run: str, sources: list[Source]) -> None:
        """Put each source's outcome in the cache. Raises Mismatch if what it has written cannot be trusted."""


class LocalExecutor(Executor):
    """In this process for one device, and otherwise in a process for each."""

    def fill(self, model: Model, cache: Cache, run: str, sources: list[Source]) -> None:
        from mtk_assets.core.devices import resolve_devices  # imports torch

        devices = [str(device) for device in resolve_devices(model.gpu.device)]
        with self.lock(*devices):
            if not (sources := _still_missing(cache, sources)):
                return
            cpus = usable_cpus()
            if len(devices) > 1:
                slots = [Slot(device, cpus // len(devices), LocalWorker) for device in devices]
                dispatch(model, self.hub, cache, run, sources, slots)
                return
            with closing(Progress(model.spec.name, sources)) as progress:
                Loop(model, cache, run, cpus).run(sources, progress)


@dataclass(frozen=True, kw_only=True)
class RayExecutor(Executor):
    """In an actor for each GPU of a cluster, or else for each node. Ray gives each its device."""

    address: str

    def fill(self, model: Model, cache: Cache, run: str, sources: list[Source]) -> None:
        with cluster_lock(self.address) if self.locks_devices else nullcontext(), ExitStack() as stack:
            if not (sources := _still_missing(cache, sources)):
                return
            try:
                slots: Sequence[Slot] = stack.enter_context(ray_slots(self.address, model.gpu.device))
            except OSError as error:
                raise InputError(f"ray_address {self.address!r}", f"{brief(error)}.") from None
            dispatch(model, self.hub, cache, run, sources, slots)


def _still_missing(cache: Cache, sources: list[Source]) -> list[Source]:
    """The step that had the lock may have done the same work."""
    cache.refresh()
    return [source for source in sources if source.digest not in cache.outcomes]


def executor_for(gpu: GpuSettings, hub: HubClient, locks_devices: bool = True) -> Executor:
    if gpu.ray_address:
        return RayExecutor(hub=hub, locks_devices=locks_devices, address=gpu.ray_address)
    return LocalExecutor(hub=hub, locks_devices=locks_devices)
