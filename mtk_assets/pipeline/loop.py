"""The tokenizing loop: decode ahead, batch, encode and verify."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import InputError, Mismatch, OutOfMemory
from mtk_assets.pipeline.batch_size import BatchSize
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Item, LoadedEncoder, Model
from mtk_assets.pipeline.prefetch import prefetch
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.cache import Cache, Rows, ShardWriter
from mtk_assets.tables.format import Outcome
from mtk_assets.tables.producer import reading, record_fault

MOST_DECODERS = 16


def decoders_for(gpu: GpuSettings, device: str, cpus: int) -> int:
    """A CPU needs its cores for the model, and a GPU needs them for decoding."""
    return gpu.decoders or (1 if device == "cpu" else max(1, min(cpus - 1, MOST_DECODERS)))


@dataclass
class _Work:
    source: Source
    outcome: Outcome
    rows: Rows = field(default_factory=list)
    checked: Agreement | None = None
    not_finite: Item | None = None  # its first item whose latents are not finite

    @property
    def finite(self) -> bool:
        return self.not_finite is None


@dataclass
class _Batch:
    size: float
    items: list[tuple[_Work, Item]] = field(default_factory=list)
    finished: list[_Work] = field(default_factory=list)  # sources with no item in a later batch
    load: float = 0.0
    last: bool = False


Decoded = Generator[tuple[_Work, Item | None], None, None]  # each source's items, then None


class Loop:
    """One worker's part in a run, which may come as several tasks. The model's weights live as long as it does."""

    def __init__(self, model: Model, cache: Cache, run: str, cpus: int) -> None:
        from mtk_assets.core.devices import describe_device  # imports torch

        self.model, self.decoders = model, decoders_for(model.gpu, model.device.type, cpus)
        key = [describe_device(model.device), model.recipe.digest]
        # The reference path takes one item at a time anyway.
        given = model.gpu.batch_size or (1 if model.settings.path == "reference" else None)
        self.batch_size = BatchSize(given, model.device.type, key)
        self.verifier = Verifier(model)
        self.checked: dict[str, Agreement] = {}  # by digest
        self.writer = ShardWriter(cache, run, None if model.is_reference else self.checked)
        self.wait_seconds = 0.0  # for which the model had nothing to do

    @cached_property
    def encoder(self) -> LoadedEncoder:
        return self.model.encoder()

    def run(self, sources: list[Source], progress: Progress | None = None) -> int:
        """Put each source's outcome in the cache. Returns the number of rows."""
        return self.writer.write(self._outcomes(sources, progress))

    def _outcomes(self, sources: list[Source], progress: Progress | None) -> Iterator[tuple[Outcome, Rows]]:
        reader, not_finite = Reader(sources, self.model.spec.modality), []
        decoded = prefetch(*(self._decode(reader) for _ in range(min(self.decoders, len(sources)))))
        with closing(prefetch(self._batches(decoded))) as batches:
            asked = time.perf_counter()
            for batch in batches:
                self.wait_seconds += time.perf_counter() - asked
                if batch.items:
                    self._encode(batch)
                for work in batch.finished:
                    if work.checked:
                        self.checked[work.source.digest] = work.checked
                    if work.finite or work.outcome.status != "ok":
                        yield work.outcome, work.rows
                    else:
                        if len(sources) == 1:
                            self._require_finite_reference(work)
                        not_finite.append(replace(work, rows=[], not_finite=None))  # many may wait, so no data is kept
                if progress:
                    progress.advance([work.source for work in batch.finished], len(batch.items))
                asked = time.perf_counter()
        for work in not_finite:
            self.checked.pop(work.source.digest, None)
            if len(sources) > 1:  # alone, since a NaN can spread to the other items of a batch
                yield from self._outcomes([work.source], None)
            else:
                yield record_fault(work.outcome, InputError(work.source.name, self.encoder.not_finite)), []

    def _decode(self, reader: Reader) -> Decoded:
        for source in reader:
            work = _Work(source, Outcome(source.digest))
            with reading(source, work.outcome):
                for item in self.model.items(source):
                    work.outcome.notes += [note for note in item.notes if note not in work.outcome.notes]
                    yield work, item
            yield work, None

    def _batches(self, decoded: Decoded) -> Generator[_Batch, None, None]:
        batch = _Batch(self.batch_size.size)
        with closing(decoded):
            for work, item in decoded:
                if item is None:
                    batch.finished.append(work)
                    continue
                if batch.items and batch.load + item.load > batch.size:
                    yield batch
                    batch = _Batch(self.batch_size.size)
                batch.items.append((work, item))
                batch.load += item.load
        batch.last = True
        yield batch

    def _encode(self, batch: _Batch) -> None:
        items, began = [item for _, item in batch.items], time.perf_counter()
        results = self._encode_what_fits(items)
        if not batch.last:
            self.batch_size.record(batch.size, sum(item.size for item in items) / (time.perf_counter() - began))
        for (work, item), result in zip(batch.items, results, strict=True):
            if work.finite and not result.is_finite:
                work.not_finite = item
        spoiled = dict.fromkeys(work.source.name for work, _ in batch.items if not work.finite)
        if spoiled and self.model.gpu.precision == "fp32":  # in 16 bits, one input can overflow
            raise Mismatch(f"{', '.join(spoiled)}: with {self.model.checkpoint.label}, {self.encoder.not_finite}")
        usable = [i for i, (work, _) in enumerate(batch.items) if work.finite]
        works = [batch.items[i][0] for i in usable]
        items, results = [items[i] for i in usable], [results[i] for i in usable]
        found = self.verifier.consider([work.source.name for work in works], items, results, batch.last)
        for i, (work, item, result) in enumerate(zip(works, items, results, strict=True)):
            if i in found:
                work.checked = found[i] + (work.checked or Agreement())
            # A copy: small tensors that live long keep the freed memory around them from being used again.
            work.rows.append({**item.columns, "ids": result.ids.flatten(), "grid": result.ids.shape})

    def _require_finite_reference(self, work: _Work) -> None:
        """A source is to blame for an overflow only if fp32 has none."""
        if item := work.not_finite:
            try:
                self.verifier.expected(item.data)
            except Mismatch as error:
                raise Mismatch(f"{work.source.name}: with {error}") from None

    def _encode_what_fits(self, items: list[Item]) -> list[Encoded]:
        try:
            return self.encoder.encode([item.data for item in items], require_finite=False)
        except OutOfMemory:
            if len(items) == 1:
                raise
        # Only outside the handler are the failed batch's tensors free.
        self.batch_size.halve(sum(item.load for item in items))
        half = len(items) // 2
        return self._encode_what_fits(items[:half]) + self._encode_what_fits(items[half:])
