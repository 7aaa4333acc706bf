"""What a table needs from whoever makes its rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from mtk_assets.core.store import Store
from mtk_assets.errors import InputError, Unsuitable, brief
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.media.versions import decoder_version
from mtk_assets.sources.listing import Kind, Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.cache import Cache, ShardWriter
from mtk_assets.tables.format import Outcome, Recipe

Rows = list[dict[str, Any]]


class Witness(Protocol):
    """Another implementation, which a table's ids must match."""

    @property
    def name(self) -> str: ...

    def verify(self, cases: list[tuple[Source, np.ndarray]]) -> Agreement:
        """Compare the ids of each source's first row. Raises CheckFailed if it cannot run, Mismatch if they differ."""


class RowProducer(ABC):
    kind: Kind
    columns: Sequence[pa.Field]
    limits = DEFAULT_LIMITS
    weights: str | None = None
    witness: Witness | None = None
    agreement = Agreement()  # what the check has found in this run

    @property
    @abstractmethod
    def recipe(self) -> Recipe: ...

    @abstractmethod
    def make(self, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
        """One outcome for each source. Raises Mismatch if what it has yielded cannot be trusted."""

    def cache(self, store: Store) -> Cache:
        return Cache(store, self.recipe, self.columns, decoder_version(self.limits))

    def fill(self, cache: Cache, run: str, sources: list[Source]) -> None:
        """Put each source's outcome in the cache, in shards that are named for the run."""
        self.write(ShardWriter(cache, run), sources)

    def write(self, writer: ShardWriter, sources: list[Source]) -> None:
        try:
            for outcome, rows in self.make(sources):
                writer.add(outcome, rows, self.agreement)
        except KeyboardInterrupt:
            writer.close_shard(self.agreement)
            raise
        writer.close_shard(self.agreement)


@contextmanager
def reading(source: Source, outcome: Outcome) -> Iterator[None]:
    """Record in `outcome` why a source could not be read, and go on."""
    try:
        try:
            yield
        finally:
            source.require_unchanged()  # else neither rows nor a fault belong to its digest
    except (InputError, OSError) as error:
        record_fault(outcome, error)


def record_fault(outcome: Outcome, error: InputError | OSError) -> Outcome:
    outcome.status = "skipped" if isinstance(error, Unsuitable) else "rejected"
    if isinstance(error, InputError):
        outcome.cause = error.cause
    else:
        outcome.cause, outcome.retry = f"cannot be read: {brief(error)}. The next run tries again.", True
    return outcome
