"""Feed a model: decode sources ahead of it, and gather their items into batches."""

import logging
import math
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

from mtk_assets.core.prefetch import prefetch
from mtk_assets.core.settings import GpuSettings
from mtk_assets.pipeline.model import Item, Model
from mtk_assets.pipeline.tuning import BatchSize
from mtk_assets.sources.reader import Reader, units
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.build import reading
from mtk_assets.tables.cache import Rows
from mtk_assets.tables.format import Outcome

LEAST_SECONDS, LEAST_SHARE = 10, 0.25  # a shorter wait is not worth a word
CORES_FOR_A_DECODER = 8  # where the model runs on them too. A decoder that is ahead waits, and costs no time.


class Waiting:
    """One worker's account of its model's time. It warns at most once."""

    def __init__(self, name: str, decoders: int, cpus: int) -> None:
        self.name, self.decoders, self.cpus = name, decoders, cpus
        self.seconds = 0.0
        self._encoding = self._with_idle_decoders = 0.0
        self._warned = False

    def add(self, waited: float, encoded: float, busy_decoders: int) -> None:
        """The seconds of one batch."""
        self.seconds += waited
        self._encoding += encoded
        self._with_idle_decoders += waited if busy_decoders < self.decoders else 0
        if self._warned or self.seconds < LEAST_SECONDS:
            return
        if (share := self.seconds / (self.seconds + self._encoding)) >= LEAST_SHARE:
            self._warned = True
            log.warning(
                "%s: the model has waited for decoding %.0f%% of the time. %s", self.name, 100 * share, self._advice()
            )

    def _advice(self) -> str:
        if self._with_idle_decoders > self.seconds / 2 and self.decoders > 1:
            return f"Some of its {self.decoders} decoders had nothing to read. More files or shards would help."
        if self.decoders < self.cpus:
            return f"Set --decoders or gpu.decoders, now {self.decoders}, to as many as its {self.cpus} cores."
        return "Each of its cores has a decoder. More cores would help, or faster storage if they are not busy."


log = logging.getLogger(__name__)


def decoders_for(gpu: GpuSettings, device: str, cpus: int) -> int:
    """A CPU needs most of its cores for the model, and a GPU needs them for decoding."""
    return gpu.decoders or max(1, cpus // CORES_FOR_A_DECODER if device == "cpu" else cpus)


@dataclass
class Work:
    source: Source
    outcome: Outcome
    rows: Rows = field(default_factory=list)
    checked: Agreement | None = None
    not_finite: Item | None = None  # its first item whose latents are not finite
    in_parts: bool = False

    @property
    def finite(self) -> bool:
        return self.not_finite is None

    @property
    def ordered_rows(self) -> Rows:
        return sorted(self.rows, key=lambda row: row["start"]) if self.in_parts else self.rows


@dataclass
class Batch:
    size: float
    items: list[tuple[Work, Item]] = field(default_factory=list)
    finished: list[Work] = field(default_factory=list)  # sources with no item in a later batch
    load: float = 0.0
    last: bool = False


Decoded = Generator[tuple[Work, Item | None], None, None]  # each source's items, then None


class Feeder:
    def __init__(self, model: Model, batch_size: BatchSize, cpus: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.decoders = decoders_for(model.gpu, model.device.type, cpus)
        self.waiting = Waiting(model.spec.name, self.decoders, cpus)
        self._free = threading.Semaphore(self.decoders)
        self._busy: set[int] = set()  # the threads that hold a decoder

    @property
    def wait_seconds(self) -> float:
        """For which the model had nothing to do."""
        return self.waiting.seconds

    def batches(self, sources: list[Source]) -> Generator[Batch, None, None]:
        reader, shares = Reader(sources, self.model.spec.modality), _shares(sources, self.decoders)
        decoded = prefetch(*(self._decode(reader, shares) for _ in range(min(self.decoders, len(sources)))))
        with closing(prefetch(self._batches(decoded))) as batches:
            asked, busy = time.perf_counter(), 0
            for batch in batches:
                given, busy = time.perf_counter(), max(busy, len(self._busy))
                yield batch
                self.waiting.add(given - asked, time.perf_counter() - given, busy)
                asked, busy = time.perf_counter(), len(self._busy)

    def _decode(self, reader: Reader, shares: dict[str, int]) -> Decoded:
        for source in reader:
            work = (yield from self._in_parts(source, shares[source.name])) if source.name in shares else None
            if not work:
                work = Work(source, Outcome(source.digest))
                with reading(source, work.outcome):
                    yield from self._read(work, self._whole(source))
                if work.outcome.status == "ok" and (measured := source.measured):
                    work.outcome.measured = measured
                    work.outcome.digest = source.digest_with(measured.auto or source.channel)
            yield work, None

    def _whole(self, source: Source) -> Generator[Item, None, None]:
        """A generator, so that the source is opened only once a decoder is free."""
        yield from self.model.items(source)

    def _in_parts(self, source: Source, most: int) -> Generator[tuple[Work, Item | None], None, Work | None]:
        """Returns the work if the parts gave all of it. A fault is left for one decoder to find and name."""
        work = Work(source, Outcome(source.digest), in_parts=True)
        with reading(source, work.outcome):
            with self._decoder():
                parts = self.model.parts(source, most)
            yield from prefetch(*(self._read(work, part) for part in parts))
        if work.outcome.status != "ok":
            log.debug("%s cannot be read in parts: it %s", source.name, work.outcome.cause)
            return None
        return work if parts else None

    def _read(self, work: Work, items: Generator[Item, None, None]) -> Decoded:
        with self._decoder(), closing(items):
            for item in items:
                work.outcome.notes = list(dict.fromkeys([*work.outcome.notes, *item.notes]))
                yield work, item

    @contextmanager
    def _decoder(self) -> Iterator[None]:
        with self._free:
            self._busy.add(thread := threading.get_ident())
            try:
                yield
            finally:
                self._busy.remove(thread)

    def _batches(self, decoded: Decoded) -> Generator[Batch, None, None]:
        batch = Batch(self.batch_size.size)
        with closing(decoded):
            for work, item in decoded:
                if item is None:
                    batch.finished.append(work)
                    continue
                if batch.items and batch.load + item.load > batch.size:
                    yield batch
                    batch = Batch(self.batch_size.size)
                batch.items.append((work, item))
                batch.load += item.load
        batch.last = True
        yield batch


def _shares(sources: list[Source], decoders: int) -> dict[str, int]:
    """The decoders due to each source that has more than one, by its share of the bytes that are left at its turn.

    So a large corpus is read a file to a decoder, and its last or largest files leave none idle.
    """
    backwards = [source for unit in units(sources) for source in unit][::-1]
    left = accumulate(source.size for source in backwards)
    due = ((s.name, math.ceil(decoders * s.size / max(rest, 1))) for s, rest in zip(backwards, left, strict=True))
    return {name: count for name, count in due if count > 1}
