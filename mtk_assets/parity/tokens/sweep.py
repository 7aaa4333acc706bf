"""Encode a rotating sample of a table's rows again on the reference path, and judge each id that differs."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel

from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.parity.reports import Report
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.parity.tokens.comparison import Comparison, compare_tables
from mtk_assets.parity.tokens.differences import Difference, compare_rows
from mtk_assets.parity.tokens.ids import Row, TableIds
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.listing import Source
from mtk_assets.tables.agreement import Agreement

log = logging.getLogger(__name__)

# A row's number, then its source's digest. In this order a sample spreads over many sources.
Key = tuple[int, str]
START: Key = (-1, "")


class Sampled(BaseModel, frozen=True):
    source: str
    row: int
    ids: int
    unequal: int = 0
    near_ties: int = 0  # of those, so near their boundary that fp32 rounding explains them
    faults: int = 0  # of those, further than the table's precision explains
    distance: float = 0.0  # of the unequal id furthest from its boundary
    difference: Difference | None = None  # A is the reference, and B the table


class Sweep(BaseModel, frozen=True):
    table: str
    table_digest: str
    recipe: str
    weights: str | None
    fault: str | None
    near_tie_distance: float
    precision: str | None
    sample: list[Sampled]
    cursor: Key  # the next sweep starts after this row
    coverage: float  # the share of the rows up to the cursor, or 1 once it has been all the way round
    drift: Comparison | None  # from the last version of another recipe

    def total(self, field: str) -> int:
        return sum(getattr(row, field) for row in self.sample)

    @property
    def equal_share(self) -> float:
        return 1 - self.total("unequal") / max(self.total("ids"), 1)

    @property
    def summary(self) -> str:
        found = f"{self.total('near_ties')} near-ties and {self.total('faults')} faults"
        return self.fault or f"{self.equal_share:.2%} of {self.total('ids')} sampled ids are equal, with {found}."


class SweepReport(Report, frozen=True):
    stem: ClassVar[str] = "token_parity"

    sweeps: dict[str, Sweep]  # by table


def sweep_table(
    ids: TableIds, sources: list[Source], model: Model, settings: ParitySettings, earlier: Sweep | None
) -> Sweep:
    """`model` has the table's recipe. A sweep that fails leaves the cursor, so the next one fails too."""
    manifest = ids.manifest
    if earlier and earlier.recipe != manifest.recipe.digest:
        earlier = None
    at_hand = {s.digest: s for s in sources if s.name in ids.sources and ids.sources[s.name].digest == s.digest}
    counts = {digest: ids.sources[source.name].rows for digest, source in sorted(at_hand.items())}
    cursor, coverage = (earlier.cursor, earlier.coverage) if earlier else (START, 0.0)
    keys = list(islice(rotation(counts, cursor), settings.sample_rows))

    numbers = defaultdict(set)
    for number, digest in keys:
        numbers[digest].add(number)
    verifier = Verifier(model)
    sample = [row for digest in numbers for row in _encode_again(ids, at_hand[digest], numbers[digest], verifier)]
    fault = _fault(sample, model, settings.min_equal_share)
    if not fault:
        wrapped = keys[-1] <= cursor or keys[-1] < keys[0]
        cursor = keys[-1]
        done = sum(min(count, cursor[0] + (digest <= cursor[1])) for digest, count in counts.items())
        same_rows = earlier and earlier.table_digest == manifest.digest
        coverage = 1.0 if wrapped or (same_rows and coverage == 1) else done / sum(counts.values())
    return Sweep(
        table=ids.label,
        table_digest=manifest.digest,
        recipe=manifest.recipe.digest,
        weights=manifest.weights,
        fault=fault,
        near_tie_distance=model.exact_gate.distance,
        precision=manifest.recipe.precision,
        sample=sample,
        cursor=cursor,
        coverage=coverage,
        drift=earlier.drift if earlier and earlier.table == ids.label else _drift(ids),
    )


def rotation(counts: dict[str, int], cursor: Key) -> Iterator[Key]:
    """Every row once, from the one after `cursor`. `counts` gives each digest's rows, in the digests' order."""

    def rows(numbers: range) -> Iterator[Key]:
        return ((number, digest) for number in numbers for digest, count in counts.items() if number < count)

    yield from (key for key in rows(range(max(cursor[0], 0), max(counts.values(), default=0))) if key > cursor)
    yield from (key for key in rows(range(cursor[0] + 1)) if key <= cursor)


def _encode_again(ids: TableIds, source: Source, numbers: set[int], verifier: Verifier) -> Iterator[Sampled]:
    rows, left = ids.rows(source.name), set(numbers)
    try:
        for row, item in zip(rows[: max(numbers) + 1], verifier.model.items(source), strict=False):
            if row.number in numbers:
                left.remove(row.number)
                yield _judge(source.name, row, item.data, verifier)
        source.require_unchanged()
    except OSError as error:
        raise MtkError(f"{source.location}: cannot be read: {brief(error)}. The next sweep tries again.") from None
    for number in sorted(left):  # the source no longer decodes to that many rows
        count = len(rows[number].ids)
        yield Sampled(source=source.name, row=number, ids=count, unequal=count, faults=count)


def _judge(source: str, row: Row, data: Any, verifier: Verifier) -> Sampled:
    model, expected = verifier.model, verifier.expected(data)
    found = compare_rows(source, [row._replace(ids=expected.ids.ravel())], [row])
    if found is None:
        return Sampled(source=source, row=row.number, ids=len(row.ids))
    distances = np.zeros(0)  # an id that has no partner, or no code, has no distance and is a fault
    if found.length_a == found.length_b and row.ids.min() >= 0 and row.ids.max() < model.codebook_size:
        distances = verifier.distances(expected, row.ids).ravel()
        distances = distances[expected.ids.ravel() != row.ids]
    unequal = found.ids - found.equal
    return Sampled(
        source=source,
        row=row.number,
        ids=found.ids,
        unequal=unequal,
        near_ties=int((distances < model.exact_gate.distance).sum()),
        faults=unequal - int((distances < model.gate.distance).sum()),
        distance=distances.max(initial=0, where=np.isfinite(distances)),
        difference=found,
    )


def _fault(sample: list[Sampled], model: Model, min_equal_share: float | None) -> str | None:
    if not sample:
        return "The table has no row that can be encoded again."
    worst = max(sample, key=lambda row: row.faults)
    if worst.faults:
        detail = worst.difference.detail if worst.difference else "The source no longer gives that row."
        return f"{worst.source}, row {worst.row}: rounding does not explain {worst.faults} of the ids. {detail}"
    total = sum(row.ids for row in sample)
    agreement = Agreement(items=len(sample), ids=total, equal=total - sum(row.unequal for row in sample))
    low = model.gate.fault(agreement) if min_equal_share is None else agreement.equal / total < min_equal_share
    return f"Too many ids differ from the reference's: {agreement}." if low else None


def _drift(ids: TableIds) -> Comparison | None:
    table, now = ids.table, ids.manifest
    try:
        for version in reversed([version for version in table.versions() if version < now.version]):
            if (before := table.manifest(version)).recipe != now.recipe:
                return compare_tables(TableIds(table, before), ids, same_content_only=True)
    except InputError as error:
        log.warning("The drift from the previous recipe is not known: %s.", brief(error))
    return None
