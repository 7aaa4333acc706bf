"""Divide sources among workers that each hold the model. Paths go out, shards go to the cache, and nobody commits."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.child import Child
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.store import Store
from mtk_assets.errors import MtkError, OutOfMemory, brief, from_os_error
from mtk_assets.pipeline.feeder import decoders_for
from mtk_assets.pipeline.loop import Loop
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec
from mtk_assets.sources.reader import units
from mtk_assets.sources.source import Source
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.heartbeat import is_running

log = logging.getLogger(__name__)

TASKS_EACH, LARGEST_TASK = 8, 2000  # small tasks end together, and large ones keep the pipeline full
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
    recipe: str
    decoder: str
    table: str
    run: str


def dispatch(
    model: Model, hub: HubClient, cache: Cache, run: str, sources: list[Source], slots: Sequence[Slot]
) -> None:
    """A lost worker's task goes to another, and a new worker is started in its slot."""
    each = math.ceil(len(sources) / len(slots))
    decoders = max(decoders_for(model.gpu, device, cpus) for device, cpus, _ in slots)  # each needs a source
    size = min(max(math.ceil(each / TASKS_EACH), decoders), each, LARGEST_TASK)
    tasks = deque(_tasks(sources, size, each))
    workers: dict[int, Worker] = {}
    busy: dict[Future, tuple[int, list[Source]]] = {}
    idle: list[int] = []
    losses: Counter[str | int] = Counter()
    progress = Progress(model.spec.name, sources)

    def send(number: int, task: list[Source]) -> None:
        device, cpus, start = slots[number]
        if number not in workers:
            workers[number] = start()
        gpu = model.gpu.model_copy(update={"device": device, "ray_address": None})
        table = cache.store.where("").rstrip("/")
        same = model.recipe.digest, cache.decoder
        job = Job(model.spec, model.settings, gpu, hub, *same, table, run)
        busy[workers[number].submit(_work, job, cpus, task)] = number, task

    def recover(number: int, task: list[Source], error: BaseException) -> None:
        workers.pop(number).stop()
        losses[key := task[0].name if task else number] += not isinstance(error, OutOfMemory)
        doing = f"encoding {len(task)} sources from {key} on" if task else "starting"
        if isinstance(error, OutOfMemory) and not workers:  # while others remain, only this slot is given up
            raise error
        if losses[key] == MOST_LOSSES and (task or not workers):
            cause = f"{MOST_LOSSES} workers were lost while {doing}: {brief(error)}. Finished shards are kept."
            raise MtkError(f"{cache.store.location}: {cause}")
        log.warning("A worker on %s was lost while %s: %s.", slots[number].device, doing, brief(error))
        cache.refresh()
        progress.advance([source for source in task if source.digest in cache.outcomes], 0)
        if rest := [source for source in task if source.digest not in cache.outcomes]:
            tasks.appendleft(rest)
        if losses[number] < MOST_LOSSES and not isinstance(error, OutOfMemory):
            send(number, [])
        while idle:  # they may have gone with the same node, which must not count against the next task
            send(idle.pop(), [])

    log.info("Starting %d workers.", min(len(slots), len(tasks)))
    try:
        for number in range(min(len(slots), len(tasks))):
            send(number, [])  # one that waits for its device must hold no task
        while tasks or any(task for _, task in busy.values()):
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                number, task = busy.pop(future)
                result = future.exception() or future.result()
                if isinstance(result, int):
                    idle.append(number)
                    progress.advance(task, result)
                elif future.exception() or isinstance(result, OutOfMemory):
                    recover(number, task, result)
                else:
                    raise result
            while idle and tasks:
                send(idle.pop(), tasks.popleft())
    finally:
        progress.close()
        for worker in workers.values():
            worker.stop()


def _tasks(sources: list[Source], size: int, largest: int) -> Iterator[list[Source]]:
    """A shard, or a file's segments, goes whole to one worker, unless it is more than a worker's share."""
    task: list[Source] = []
    for unit in units(sources):
        for start in range(0, len(unit), largest):
            task += unit[start : start + largest]
            if len(task) >= size:
                yield task
                task = []
    if task:
        yield task


_loops: dict[str, Loop] = {}  # in a worker, by run


def _work(job: Job, cpus: int, task: list[Source]) -> int | MtkError:
    """Returns the rows that it wrote. A failure is returned too, so that only a lost worker raises."""
    try:
        if job.run not in _loops:
            _loops[job.run] = _start(job, cpus)
        return _loops[job.run].run(task)
    except (MtkError, OSError) as error:
        return error if isinstance(error, MtkError) else from_os_error(error)


def _start(job: Job, cpus: int) -> Loop:
    if not is_running(store := Store(job.table), job.run):
        raise MtkError(f"{job.table}: a worker does not see this run's table. Put it on storage that all nodes share.")
    model = job.spec.open(job.settings, job.gpu, job.hub)
    if model.recipe.digest != job.recipe:
        raise MtkError(
            f"{model.checkpoint.label}: a worker on {job.gpu.device} has another recipe than the driver. "
            "Give every node the same checkpoint and the same release of mtk, and in 16 bits name the device."
        )
    if (cache := Cache(store, model.recipe, model.columns, model.settings.limits)).decoder != job.decoder:
        raise MtkError(f"A worker decodes with {cache.decoder}, and the driver with {job.decoder}. Install the same.")
    return Loop(model, cache, job.run, cpus)
