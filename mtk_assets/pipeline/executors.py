"""Where a model runs: in this process, in a process for each device, or on Ray."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from itertools import chain

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.locks import cluster_lock, device_lock
from mtk_assets.core.machine import usable_cpus
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import InputError, brief
from mtk_assets.pipeline.loop import Loop
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.ray_cluster import ray_slots
from mtk_assets.pipeline.workers import LocalWorker, Slot, dispatch
from mtk_assets.sources.partitions import Partition, Scanned
from mtk_assets.tables.build import Builder, Built

WORTH_WORKERS = 120  # seconds of work that must be left on a CPU, since each new worker loads and checks the model


@dataclass(frozen=True, kw_only=True)
class Executor(ABC):
    hub: HubClient  # with which each worker finds the checkpoint for itself
    locks_devices: bool = True  # false for a job to which a scheduler has given its devices

    def lock(self, *devices: str) -> AbstractContextManager[None]:
        return device_lock(*devices) if self.locks_devices else nullcontext()

    @abstractmethod
    def build(self, model: Model, builder: Builder, partitions: list[Partition]) -> Generator[Built, None, None]:
        """Each partition, in any order. Raises Mismatch if the rows that it has made cannot be trusted."""

    def _require_upstream_runs(self, model: Model) -> None:
        """Another implementation that cannot run should say so before the work."""
        if upstream := model.upstream_check(self.lock):
            upstream.verify([])


class LocalExecutor(Executor):
    """In this process for one device, or else in several workers. Until it must encode, it needs no device."""

    def build(self, model: Model, builder: Builder, partitions: list[Partition]) -> Generator[Built, None, None]:
        with ExitStack() as stack:
            scans = stack.enter_context(closing(builder.scan(partitions)))
            for done, (partition, scanned) in enumerate(scans):
                if builder.missing(scanned.sources):
                    partitions = partitions[done:]
                    break
                yield builder.build(partition, scanned, None)
            else:
                return
            from mtk_assets.core.devices import resolve_devices  # imports torch

            self._require_upstream_runs(model)
            devices, cpus = [str(device) for device in resolve_devices(model.gpu.device)], usable_cpus()
            stack.enter_context(self.lock(*devices))
            if len(devices) == 1:
                builder.cache.refresh()  # the step that had the lock may have done the same work
                may_spread = model.gpu.device == "auto" and devices == ["cpu"]
                scans_left = chain([(partition, scanned)], scans)
                partitions, workers = yield from _build_here(model, builder, partitions, scans_left, may_spread)
                devices *= workers
            if partitions:
                scans.close()
                slots = [Slot(device, cpus // len(devices), LocalWorker) for device in devices]
                yield from dispatch(model, self.hub, builder, partitions, slots)


def _build_here(
    model: Model,
    builder: Builder,
    partitions: list[Partition],
    scans: Iterable[tuple[Partition, Scanned]],
    may_spread: bool,
) -> Generator[Built, None, tuple[list[Partition], int]]:
    """It stops early if several workers would be faster, and returns the partitions that are left and that number."""
    loop, began = Loop(model, builder.cache, usable_cpus()), time.monotonic()
    total, done = sum(partition.size for partition in partitions), 0
    with closing(Progress(model.spec.name, partitions)) as progress:
        for count, (partition, scanned) in enumerate(scans, start=1):
            built = builder.build(partition, scanned, lambda _, missing: loop.run(missing, progress))
            progress.finish(partition.name, built.partition)
            yield built
            done += partition.size
            seconds_left = (time.monotonic() - began) * (total - done) / max(done, 1)
            if may_spread and loop.has_kept_rows and seconds_left > WORTH_WORKERS:
                if (workers := loop.fastest_workers(usable_cpus())) > 1:
                    return partitions[count:], workers
                may_spread = False
    return [], 1


@dataclass(frozen=True, kw_only=True)
class RayExecutor(Executor):
    """In an actor for each GPU of a cluster, or else for each node. Ray gives each its device."""

    address: str

    def build(self, model: Model, builder: Builder, partitions: list[Partition]) -> Generator[Built, None, None]:
        self._require_upstream_runs(model)
        with cluster_lock(self.address) if self.locks_devices else nullcontext(), ExitStack() as stack:
            try:
                slots: Sequence[Slot] = stack.enter_context(ray_slots(self.address, model.gpu.device))
            except OSError as error:
                raise InputError(f"ray_address {self.address!r}", f"{brief(error)}.") from None
            yield from dispatch(model, self.hub, builder, partitions, slots)


def executor_for(gpu: GpuSettings, hub: HubClient, locks_devices: bool = True) -> Executor:
    if gpu.ray_address:
        return RayExecutor(hub=hub, locks_devices=locks_devices, address=gpu.ray_address)
    return LocalExecutor(hub=hub, locks_devices=locks_devices)
