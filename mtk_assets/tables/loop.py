"""The tokenizing loop: decode ahead, batch, encode and check."""

import logging
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

from mtk_assets.media.sources import Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.check import Check
from mtk_assets.tables.format import Outcome
from mtk_assets.tables.maker import Rows, reading
from mtk_assets.tables.tokenizer import Item, Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")
DEFAULT_BATCH_SIZE = {"cpu": 1, "cuda": 8}
LOG_EVERY_SECONDS = 30


@dataclass
class _Work:
    source: Source
    outcome: Outcome
    rows: Rows = field(default_factory=list)


@dataclass
class _Batch:
    items: list[tuple[_Work, Item]] = field(default_factory=list)
    finished: list[_Work] = field(default_factory=list)  # sources with no item in a later batch
    load: float = 0.0
    last: bool = False


def tokenize(tokenizer: Tokenizer, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
    tokenizer.agreement, tokenizer.check_seconds = Agreement(), 0.0
    size = tokenizer.gpu.batch_size or DEFAULT_BATCH_SIZE[tokenizer.device.type]
    check, rows = Check(tokenizer), 0
    began = logged = time.monotonic()
    with (
        closing(_ahead(_batches(_decode(tokenizer, sources), size))) as batches,
        tqdm(total=len(sources), desc=tokenizer.name, unit=" sources", disable=None) as bar,
    ):
        done = 0
        for batch in batches:
            if batch.items:
                data = [item.data for _, item in batch.items]
                results = tokenizer.encode(data)
                check.consider([work.source.name for work, _ in batch.items], data, results, batch.last)
                for (work, item), result in zip(batch.items, results, strict=True):
                    work.rows.append({**item.columns, "ids": result.ids.ravel()})
            for work in batch.finished:
                yield work.outcome, work.rows

            rows, done = rows + len(batch.items), done + len(batch.finished)
            bar.set_postfix(rows=rows, refresh=False)
            if not bar.update(len(batch.finished)):
                bar.refresh()
            if batch.last or time.monotonic() - logged > LOG_EVERY_SECONDS:
                log.info("%s", _progress(tokenizer.name, sources, done, rows, time.monotonic() - began))
                logged = time.monotonic()


def _progress(name: str, sources: list[Source], done: int, rows: int, seconds: float) -> str:
    """The time left goes by bytes, which follow the work better than a count of files does."""
    sizes = [source.size for source in sources]
    behind, ahead = sum(sizes[:done]), sum(sizes[done:])
    left = f", about {tqdm.format_interval(seconds * ahead / behind)} left" if behind and ahead else ""
    return f"{name}: {done} of {len(sources)} sources, {rows} rows in {tqdm.format_interval(seconds)}{left}."


def _decode(tokenizer: Tokenizer, sources: list[Source]) -> Iterator[tuple[_Work, Item | None]]:
    """Each source's items, then None."""
    for source in sources:
        work = _Work(source, Outcome(source.digest))
        with reading(source, work.outcome):
            for item in tokenizer.items(source):
                work.outcome.notes += [note for note in item.notes if note not in work.outcome.notes]
                yield work, item
        yield work, None


def _batches(decoded: Iterable[tuple[_Work, Item | None]], size: int) -> Iterator[_Batch]:
    batch = _Batch()
    for work, item in decoded:
        if item is None:
            batch.finished.append(work)
            continue
        if batch.items and batch.load + item.load > size:
            yield batch
            batch = _Batch()
        batch.items.append((work, item))
        batch.load += item.load
    batch.last = True
    yield batch


def _ahead(values: Iterator[T]) -> Generator[T, None, None]:
    """Make the next value in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="decode") as thread:
        coming = thread.submit(next, values, None)
        while (value := coming.result()) is not None:
            coming = thread.submit(next, values, None)
            yield value
