"""What a table needs from whoever makes its rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from mtk_assets.errors import InputError, Unsuitable, brief
from mtk_assets.media.sources import Kind, Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import Outcome, Recipe

Rows = list[dict[str, Any]]


class Witness(Protocol):
    """Another implementation, which a table's ids must match."""

    @property
    def name(self) -> str: ...

    def verify(self, cases: list[tuple[Source, np.ndarray]]) -> Agreement:
        """Compare the ids of each source's first row. Raises CheckFailed if it cannot run, Mismatch if they differ."""


class RowMaker(ABC):
    kind: Kind
    columns: Sequence[pa.Field]
    weights: str | None = None
    witness: Witness | None = None
    agreement = Agreement()  # what the check has found since `make` began

    @property
    @abstractmethod
    def recipe(self) -> Recipe: ...

    @abstractmethod
    def make(self, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
        """One outcome for each source. Raises Mismatch if what it has yielded cannot be trusted."""


@contextmanager
def reading(source: Source, outcome: Outcome) -> Iterator[None]:
    """Record in `outcome` why a source could not be read, and go on."""
    try:
        try:
            yield
        finally:
            source.require_unchanged()  # else neither rows nor a fault belong to its digest
    except (InputError, OSError) as error:
        record_fault(source, outcome, error)


def record_fault(source: Source, outcome: Outcome, error: InputError | OSError) -> Outcome:
    outcome.status = "skipped" if isinstance(error, Unsuitable) else "rejected"
    if isinstance(error, InputError):
        frames = [str(frame) for frame in source.frames]
        place = f"frame {frames.index(error.subject) + 1} of {len(frames)} " if error.subject in frames else ""
        outcome.cause = place + error.cause
    else:
        outcome.cause, outcome.retry = f"cannot be read: {brief(error)}. The next run tries again.", True
    return outcome
