"""Share sources among workers that each hold the model. Paths go out, shards go to the cache, and nobody commits."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.child import Child
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.store import Store
from mtk_assets.errors import MtkError, OutOfMemory, brief, from_os_error
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.settings import TokenizerSettings
from mtk_assets.sources.listing import Source
from mtk_assets.tables.cache import Cache, ShardWriter
from mtk_assets.tables.heartbeat import is_running

if TYPE_CHECKING:
    from mtk_assets.pipeline.model import Tokenizer

log = logging.getLogger(__name__)

LOTS_EACH, LARGEST_LOT = 8, 2000  # small lots end together, and large ones keep the pipeline full
MOST_DECODERS = 16
MOST_LOSSES = 3  # of one lot, or of one place's workers while they start


class Worker(Protocol):
    def submit(self, function: Callable[..., Any], *args: Any) -> Future:
        """The future fails if the worker is lost."""

    def stop(self) -> None: ...


Place = tuple[str, int, Callable[[], Worker]]  # a device, the CPUs that go with it, and a way to start its worker


class Cluster(Protocol):
    def places(self, device: str) -> AbstractContextManager[Sequence[Place]]:
        """Raises OSError if the cluster cannot be used."""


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
    """All that a worker needs to make the driver's tokenizer for itself."""

    kind: type["Tokenizer"]
    settings: TokenizerSettings
    gpu: GpuSettings
    hub: HubClient
    recipe: str
    decoder: str
    table: str
    run: str


def decoders_for(gpu: GpuSettings, device: str, cpus: int) -> int:
    """A CPU needs its cores for the model, and a GPU needs them for decoding."""
    return gpu.decoders or (1 if device == "cpu" else max(1, min(cpus - 1, MOST_DECODERS)))


def share_out(tokenizer: "Tokenizer", cache: Cache, run: str, sources: list[Source], places: Sequence[Place]) -> None:
    """A lost worker's lot goes to another, and a new worker is started in its place."""
    each = math.ceil(len(sources) / len(places))
    decoders = max(decoders_for(tokenizer.gpu, device, cpus) for device, cpus, _ in places)  # each needs a source
    size = min(max(math.ceil(each / LOTS_EACH), decoders), each, LARGEST_LOT)
    lots = deque(sources[start : start + size] for start in range(0, len(sources), size))
    workers: dict[int, Worker] = {}
    busy: dict[Future, tuple[int, list[Source]]] = {}
    idle: list[int] = []
    losses: Counter[str | int] = Counter()
    progress = Progress(tokenizer.name, sources)

    def send(number: int, lot: list[Source]) -> None:
        device, cpus, start = places[number]
        if number not in workers:
            workers[number] = start()
        gpu = tokenizer.gpu.model_copy(update={"device": device, "ray_address": None})
        table = cache.store.where("").rstrip("/")
        same = tokenizer.recipe.digest, cache.decoder
        job = Job(type(tokenizer), tokenizer.settings, gpu, tokenizer.hub, *same, table, run)
        busy[workers[number].submit(_work, job, cpus, lot)] = number, lot

    def recover(number: int, lot: list[Source], error: BaseException) -> None:
        workers.pop(number).stop()
        losses[key := lot[0].name if lot else number] += not isinstance(error, OutOfMemory)
        doing = f"encoding {len(lot)} sources from {key} on" if lot else "starting"
        if isinstance(error, OutOfMemory) and not workers:  # else another program may be using that one device
            raise error
        if losses[key] == MOST_LOSSES and (lot or not workers):
            cause = f"{MOST_LOSSES} workers were lost while {doing}: {brief(error)}. Finished shards are kept."
            raise MtkError(f"{cache.store.location}: {cause}")
        log.warning("A worker on %s was lost while %s: %s.", places[number][0], doing, brief(error))
        cache.refresh()
        progress.advance([source for source in lot if source.digest in cache.outcomes], 0)
        if rest := [source for source in lot if source.digest not in cache.outcomes]:
            lots.appendleft(rest)
        if losses[number] < MOST_LOSSES and not isinstance(error, OutOfMemory):
            send(number, [])
        while idle:  # they may have gone with the same node, which must not count against the next lot
            send(idle.pop(), [])

    log.info("Starting %d workers.", min(len(places), len(lots)))
    try:
        for number in range(min(len(places), len(lots))):
            send(number, [])  # one that waits for its device must hold no lot
        while lots or any(lot for _, lot in busy.values()):
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                number, lot = busy.pop(future)
                result = future.exception() or future.result()
                if isinstance(result, int):
                    idle.append(number)
                    progress.advance(lot, result)
                elif future.exception() or isinstance(result, OutOfMemory):
                    recover(number, lot, result)
                else:
                    raise result
            while idle and lots:
                send(idle.pop(), lots.popleft())
    finally:
        progress.close()
        for worker in workers.values():
            worker.stop()


_started: "dict[str, tuple[Tokenizer, ShardWriter]]" = {}  # in a worker, by run


def _work(job: Job, cpus: int, lot: list[Source]) -> int | MtkError:
    """Returns the rows that it wrote. A failure is returned too, so that only a lost worker raises."""
    try:
        if job.run not in _started:
            _started[job.run] = _start(job, cpus)
        tokenizer, writer = _started[job.run]
        before = writer.rows
        tokenizer.write(writer, lot)
    except (MtkError, OSError) as error:
        return error if isinstance(error, MtkError) else from_os_error(error)
    return writer.rows - before


def _start(job: Job, cpus: int) -> tuple["Tokenizer", ShardWriter]:
    if not is_running(store := Store(job.table), job.run):
        raise MtkError(f"{job.table}: a worker does not see this run's table. Put it on storage that all nodes share.")
    tokenizer = job.kind(job.settings, job.gpu, job.hub)
    if tokenizer.recipe.digest != job.recipe:
        raise MtkError(
            f"{tokenizer.weights}: a worker on {job.gpu.device} has another recipe than the driver. "
            "Give every node the same checkpoint and the same release of mtk, and in 16 bits name the device."
        )
    if (cache := tokenizer.cache(store)).decoder != job.decoder:
        raise MtkError(f"A worker decodes with {cache.decoder}, and the driver with {job.decoder}. Install the same.")
    tokenizer.begin(cpus)
    return tokenizer, ShardWriter(cache, job.run)
