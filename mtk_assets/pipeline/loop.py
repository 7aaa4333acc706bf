"""The tokenizing loop: encode each batch, verify it, and write the rows."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from mtk_assets.errors import InputError, Mismatch, OutOfMemory
from mtk_assets.pipeline.encoded import Encoded, Pending
from mtk_assets.pipeline.feeder import Batch, Feeder, Work
from mtk_assets.pipeline.model import Item, LoadedEncoder, Model
from mtk_assets.pipeline.progress import Progress
from mtk_assets.pipeline.tuning import BatchSize, fastest_workers
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.build import record_fault
from mtk_assets.tables.cache import Cache, Rows, ShardWriter
from mtk_assets.tables.format import Outcome

QUEUES_WORK = {"cuda"}  # the kinds of device that compute while the host goes on


class Loop:
    """One worker's part in a run, which may come as several tasks. The model's weights live as long as it does."""

    def __init__(self, model: Model, cache: Cache, cpus: int) -> None:
        from mtk_assets.core.devices import describe_device  # imports torch

        self.model = model
        key = [describe_device(model.device), model.recipe.digest]
        # The reference path takes one item at a time anyway.
        given = model.gpu.batch_size or (1 if model.settings.path == "reference" else None)
        self.batch_size = BatchSize(given, model.device.type, key)
        self.feeder = Feeder(model, self.batch_size, cpus)
        self.verifier = Verifier(model)
        self.checked: dict[str, Agreement] = {}  # by digest
        self.has_kept_rows = False
        self._fullest: list[Item] = []  # of the batches so far
        self.writer = ShardWriter(cache, None if model.is_reference else self.checked)

    @cached_property
    def encoder(self) -> LoadedEncoder:
        return self.model.encoder()

    def run(self, sources: list[Source], progress: Progress | None = None) -> None:
        """Put each source's outcome in the cache."""
        self.writer.write(self._outcomes(sources, progress))

    def fastest_workers(self, cpus: int) -> int:
        inputs = [item.data for item in self._fullest]
        return fastest_workers(lambda: list(self.encoder.queue(inputs)), cpus) if inputs else 1

    def _outcomes(self, sources: list[Source], progress: Progress | None) -> Iterator[tuple[Outcome, Rows]]:
        not_finite = []
        with closing(self.feeder.batches(sources)) as batches:
            for batch in self._encoded(batches):
                for work in batch.finished:
                    if work.checked:
                        self.checked[work.outcome.digest] = work.checked
                    if work.finite or work.outcome.status != "ok":
                        yield work.outcome, work.ordered_rows
                    else:
                        if len(sources) == 1:
                            self._require_finite_reference(work)
                        not_finite.append(replace(work, rows=[], not_finite=None))  # many may wait, so no data is kept
                self.writer.save_if_due()
                if progress:
                    progress.advance([work.source for work in batch.finished], len(batch.items))
        for work in not_finite:
            self.checked.pop(work.outcome.digest, None)
            if len(sources) > 1:  # alone, since a NaN can spread to the other items of a batch
                yield from self._outcomes([work.source], None)
            else:
                yield record_fault(work.outcome, InputError(work.source.name, self.encoder.not_finite)), []

    def _encoded(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch, once its rows are in its works. A GPU gets the next one first, and so is never idle."""
        queued: list[tuple[Batch, Sequence[Encoded]]] = []
        for batch in batches:
            items, began = [item for _, item in batch.items], time.perf_counter()
            queued.append((batch, self._queue(items)))
            if self.batch_size.probing and not batch.last:
                len(queued[-1][1])  # waits for the results
                self.batch_size.record(batch.size, sum(item.size for item in items) / (time.perf_counter() - began))
            ahead = self.model.device.type in QUEUES_WORK and self.has_kept_rows and not batch.last
            while len(queued) > ahead:
                self._keep(*queued[0])
                yield queued.pop(0)[0]

    def _keep(self, batch: Batch, results: Sequence[Encoded]) -> None:
        for (work, item), result in zip(batch.items, results, strict=True):
            if work.finite and not result.is_finite:
                work.not_finite = item
        spoiled = dict.fromkeys(work.source.name for work, _ in batch.items if not work.finite)
        if spoiled and self.model.gpu.precision == "fp32":  # in 16 bits, one input can overflow
            raise Mismatch(f"{', '.join(spoiled)}: with {self.model.checkpoint.label}, {self.encoder.not_finite}")
        usable = [i for i, (work, _) in enumerate(batch.items) if work.finite]
        works = [batch.items[i][0] for i in usable]
        items, results = [batch.items[i][1] for i in usable], [results[i] for i in usable]
        try:
            found = self.verifier.consider([work.source.name for work in works], items, results, batch.last)
        except Mismatch as error:
            # Rows that this kernel gave earlier were only sampled. If there are any, the run fails and withdraws them.
            if not self.has_kept_rows and self.encoder.drop_kernel(str(error)):
                self.verifier.start_over()
                return self._keep(batch, self._queue([item for _, item in batch.items]))
            advice = [self.encoder.workaround, "fp32 is exact." if self.model.gpu.precision != "fp32" else ""]
            raise Mismatch(" ".join(filter(None, [f"{error} Nothing was published.", *advice]))) from None
        self.has_kept_rows |= bool(items)
        self._fullest = max(self._fullest, items, key=lambda each: sum(item.load for item in each))
        for i, (work, item, result) in enumerate(zip(works, items, results, strict=True)):
            if i in found:
                work.checked = found[i] + (work.checked or Agreement())
            # A copy: small tensors that live long keep the freed memory around them from being used again.
            work.rows.append({**item.columns, "ids": result.ids.flatten(), "grid": result.ids.shape})

    def _require_finite_reference(self, work: Work) -> None:
        """A source is to blame for an overflow only if fp32 has none."""
        if item := work.not_finite:
            try:
                self.verifier.expected(item.data)
            except Mismatch as error:
                raise Mismatch(f"{work.source.name}: with {error}") from None

    def _queue(self, items: list[Item]) -> Sequence[Encoded]:
        if not items:
            return []
        queued = self._whole_or_in_halves(items, lambda: self.encoder.queue([item.data for item in items]))
        # The wait can need memory too: a batch whose kernel turns out to have failed is encoded again.
        return Pending(lambda: list(self._whole_or_in_halves(items, lambda: list(queued))))

    def _whole_or_in_halves(self, items: list[Item], whole: Callable[[], Sequence[Encoded]]) -> Sequence[Encoded]:
        try:
            return whole()
        except OutOfMemory:
            if len(items) == 1:
                raise
        # Only outside the handler are the failed batch's tensors free.
        self.batch_size.halve(sum(item.load for item in items))
        half = len(items) // 2
        return [*self._queue(items[:half]), *self._queue(items[half:])]
