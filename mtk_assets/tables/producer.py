"""What a table needs from whoever makes its rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from mtk_assets.core.store import Store
from mtk_assets.errors import InputError, Unsuitable, brief
from mtk_assets.media.limits import Limits
from mtk_assets.sources.source import DEFAULT_OPTIONS, Modality, ReadOptions, Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.format import Outcome, Recipe


class UpstreamCheck(Protocol):
    """Another implementation, which a table's ids must match."""

    @property
    def name(self) -> str: ...

    def verify(self, cases: list[tuple[Source, np.ndarray]]) -> Agreement:
        """Compare the ids of each source's first row. Raises CheckFailed if it cannot run, Mismatch if they differ."""


@dataclass(frozen=True)
class RowProducer:
    recipe: Recipe
    modality: Modality
    columns: Sequence[pa.Field]
    limits: Limits
    # Puts each source's outcome in the cache, in shards that are named for the run.
    # It raises Mismatch if what it has written cannot be trusted.
    fill: Callable[[Cache, str, list[Source]], None]
    weights: str | None = None
    upstream_check: UpstreamCheck | None = None
    is_reference: bool = True  # else only a sample of its rows is checked
    options: ReadOptions = DEFAULT_OPTIONS

    def cache(self, store: Store) -> Cache:
        return Cache(store, self.recipe, self.columns, self.limits, self.is_reference)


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
