"""Divide partitions among workers that each hold the model. They scan, encode and record them, and nobody commits."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.child import Child
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.wording import counted
from mtk_assets.errors import MtkError, OutOfMemory, brief, from_os_error
from mtk_assets.pipeline.feeder import decoders_for
from mtk_assets.pipeline.loop import Loop
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec
from mtk_assets.sources.partitions import WHOLE, Partition, Share
from mtk_assets.tables.build import Builder, Built, Plan
from mtk_assets.tables.heartbeat import is_running

log = logging.getLogger(__name__)

TASKS_EACH, LARGEST_TASK = 8, 8  # partitions: small tasks end together, and large ones keep the pipeline full
MOST_LOSSES = 3  # of one task, or of one slot's workers while they start


class Worker(Protocol):
    def submit(self, function: Callable[..., Any], *args: Any) -> Future:
        """The future fails if the worker is lost."""

    def stop(self) -> None: ...


class Slot(NamedTuple):
    """Room for one worker."""

    device: str
    cpus: int
    start: Callable[[], Worker]


class LocalWorker:
    def __init__(self) -> None:
        self.child, self.thread = Child(), ThreadPoolExecutor(1)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future:
        return self.thread.submit(lambda: list(self.child.stream(_yield_result, function, *args))[0])  # noqa: RUF015

    def stop(self) -> None:
        self.child.stop()
        self.thread.shutdown()


def _yield_result(function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    yield function(*args)


@dataclass(frozen=True)
class Job:
    """All that a worker needs to make the driver's model for itself."""

    spec: TokenizerSpec
    settings: TokenizerSettings
    gpu: GpuSettings
    hub: HubClient
    decoder: str
    plan: Plan


class Task(NamedTuple):
    partitions: Sequence[Partition] = ()  # with none, a worker only starts
    is_begun: bool = False  # whether other workers have made some of their rows


def dispatch(
    model: Model, hub: HubClient, builder: Builder, partitions: list[Partition], slots: Sequence[Slot]
) -> Iterator[Built]:
    """A lost worker's task goes to another, and a new worker is started in its slot."""
    decoders = max(decoders_for(model.gpu, device, cpus) for device, cpus, _ in slots)
    tasks, whole = deque(_tasks(partitions, len(slots), decoders)), {each.name: each for each in partitions}
    pieces = Counter(partition.name for task in tasks for partition in task.partitions if partition.piece != WHOLE)
    workers: dict[int, Worker] = {}
    busy: dict[Future, tuple[int, Task]] = {}
    idle: list[int] = []
    losses: Counter[object] = Counter()
    progress = Progress(model.spec.name, partitions)

    def send(number: int, task: Task) -> None:
        device, cpus, start = slots[number]
        if number not in workers:
            workers[number] = start()
        gpu = model.gpu.model_copy(update={"device": device, "ray_address": None})
        job = Job(model.spec, model.settings, gpu, hub, builder.cache.decoder, builder.plan)
        busy[workers[number].submit(_work, job, cpus, task)] = number, task

    def recover(number: int, task: Task, error: BaseException) -> None:
        workers.pop(number).stop()
        first = next(iter(task.partitions), None)
        losses[key := (first.name, first.piece) if first else number] += not isinstance(error, OutOfMemory)
        doing = f"encoding {first.title}" if first else "starting"
        if isinstance(error, OutOfMemory) and not workers:  # while others remain, only this slot is given up
            raise error
        if losses[key] == MOST_LOSSES and (first or not workers):
            cause = f"{MOST_LOSSES} workers were lost while {doing}: {brief(error)}. Finished sources are kept."
            raise MtkError(f"{builder.table.store.location}: {cause}")
        log.warning("A worker on %s was lost while %s: %s.", slots[number].device, doing, brief(error))
        if first:
            tasks.appendleft(task._replace(is_begun=True))
        if losses[number] < MOST_LOSSES and not isinstance(error, OutOfMemory):
            send(number, Task())
        while idle:  # they may have gone with the same node, which must not count against the next task
            send(idle.pop(), Task())

    log.info("Starting %s.", counted(min(len(slots), len(tasks)), "worker"))
    try:
        for number in range(min(len(slots), len(tasks))):
            send(number, Task())  # one that waits for its device must hold no task
        while tasks or any(task.partitions for _, task in busy.values()):
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                number, task = busy.pop(future)
                result = future.exception() or future.result()
                if future.exception() or isinstance(result, OutOfMemory):
                    recover(number, task, result)
                    continue
                if isinstance(result, BaseException):
                    raise result
                idle.append(number)
                for built in result:
                    progress.finish(built.partition.name, built.partition)
                    yield built
                for name in (partition.name for partition in task.partitions if partition.piece != WHOLE):
                    pieces[name] -= 1
                    if not pieces[name]:
                        tasks.append(Task([whole[name]], is_begun=True))
            while idle and tasks:
                send(idle.pop(), tasks.popleft())
    finally:
        progress.close()
        for worker in workers.values():
            worker.stop()


def _tasks(partitions: list[Partition], workers: int, decoders: int) -> Iterator[Task]:
    """Where partitions are few, each is encoded in pieces, and recorded by a further task.

    Each piece of a shard or of a file's segments reads that whole file, so those are cut only to leave no worker idle.
    """
    size = min(len(partitions) // (workers * TASKS_EACH), LARGEST_TASK)
    if size or workers == 1:
        size = size or 1
        yield from (Task(partitions[start : start + size]) for start in range(0, len(partitions), size))
        return
    for partition in partitions:
        files = len({source.location for source in partition.listed})
        small = min(math.ceil(files / decoders), math.ceil(workers * TASKS_EACH / len(partitions)))
        pieces = min(max(small, math.ceil(workers / len(partitions))), partition.count or workers)
        yield from (Task([replace(partition, piece=Share(number, pieces))]) for number in range(pieces))


_started: dict[str, tuple[Builder, Loop]] = {}  # in a worker, by run


def _work(job: Job, cpus: int, task: Task) -> list[Built] | MtkError:
    """Returns the whole partitions that it built. A failure is returned too, so that only a lost worker raises."""
    try:
        if job.plan.run.name not in _started:
            _started[job.plan.run.name] = _start(job, cpus)
        builder, loop = _started[job.plan.run.name]
        if task.is_begun:
            builder.cache.refresh()
        if task.partitions and (piece := task.partitions[0]).piece != WHOLE:
            loop.run(builder.missing(piece.scan(builder.table.store).sources))
            return []
        return list(builder.build_all(list(task.partitions), lambda _, missing: loop.run(missing)))
    except (MtkError, OSError) as error:
        return error if isinstance(error, MtkError) else from_os_error(error)


def _start(job: Job, cpus: int) -> tuple[Builder, Loop]:
    import torch

    torch.set_num_threads(max(1, min(torch.get_num_threads(), cpus)))  # each worker would otherwise take every core
    builder, run = Builder(job.plan), job.plan.run
    if not is_running(builder.table.store, run.name):
        raise MtkError(
            f"{job.plan.table}: a worker does not see this run's table. Put it on storage that all nodes share."
        )
    model = job.spec.open(job.settings, job.gpu, job.hub)
    if model.recipe != run.recipe:
        raise MtkError(
            f"{model.checkpoint.label}: a worker on {job.gpu.device} has another recipe than the driver. "
            "Give every node the same checkpoint and the same release of mtk, and in 16 bits name the device."
        )
    if (decoder := builder.cache.decoder) != job.decoder:
        raise MtkError(f"A worker decodes with {decoder}, and the driver with {job.decoder}. Install the same.")
    return builder, Loop(model, builder.cache, cpus)
