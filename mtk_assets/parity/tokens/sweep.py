"""Encode a rotating sample of a table's rows again on the reference path, and judge each id that differs."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, ClassVar

from pydantic import BaseModel

from mtk_assets.core.wording import counted, percent
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.parity.reports import Report
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.parity.tokens.comparison import Comparison, Difference, Row, TableIds, compare_rows, drift
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Agreement

# A row's number, then its source's digest. In this order a sample spreads over many sources.
Key = tuple[int, str]
START: Key = (-1, "")

Checked = dict[str, dict[int, str]]  # by a source's digest and a row's number: a digest of its ids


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
    coverage: float  # the share of the table's rows that are in `checked`
    checked: Checked = {}  # the rows that have passed a sweep, and that the table still holds
    drift: Comparison | None  # from the last version of another recipe

    def total(self, field: str) -> int:
        return sum(getattr(row, field) for row in self.sample)

    @property
    def equal_share(self) -> float:
        return 1 - self.total("unequal") / self.total("ids") if self.total("ids") else 0.0

    @property
    def summary(self) -> str:
        found = f"{counted(self.total('near_ties'), 'near-tie')} and {counted(self.total('faults'), 'fault')}"
        sampled = counted(self.total("ids"), "sampled id")
        return self.fault or f"The equal share of {sampled} is {percent(self.equal_share)}, with {found}."


class SweepReport(Report, frozen=True):
    stem: ClassVar[str] = "token_parity"

    sweeps: dict[str, Sweep]  # by table

    @property
    def summary(self) -> str:
        if faults := [f"{name}: {sweep.fault}" for name, sweep in self.sweeps.items() if sweep.fault]:
            return " ".join(faults)
        ids, unequal = (sum(sweep.total(field) for sweep in self.sweeps.values()) for field in ("ids", "unequal"))
        return f"Equal to the reference: {ids - unequal:,} of {counted(ids, 'sampled id', ',')}."


def sweep_table(
    ids: TableIds, sources: list[Source], model: Model, settings: ParitySettings, earlier: Sweep | None
) -> Sweep:
    """A sweep that fails does not move the cursor, so the next one checks the same rows."""
    manifest = ids.manifest
    _require_same_recipe(ids, model)
    if earlier and earlier.recipe != manifest.recipe.digest:
        earlier = None
    at_hand = {s.digest: s for s in sources if s.name in ids.sources and ids.sources[s.name].digest == s.digest}
    counts = {digest: ids.sources[source.name].rows for digest, source in sorted(at_hand.items())}
    cursor = earlier.cursor if earlier else START
    keys = list(islice(rotation(counts, cursor), settings.sample_rows))

    numbers = defaultdict(set)
    for number, digest in keys:
        numbers[digest].add(number)
    verifier = Verifier(model)
    sample = [row for digest in numbers for row in _encode_again(ids, at_hand[digest], numbers[digest], verifier)]
    fault = _fault(sample, model, settings.min_equal_share)
    names = {entry.digest: name for name, entry in ids.sources.items()}
    checked = _still_held(earlier, ids, names) if earlier else {}
    if not fault:
        cursor = keys[-1]
        for digest in numbers:
            rows = ids.rows(names[digest])
            passed = {number: _row_digest(rows[number]) for number in numbers[digest]}
            checked[digest] = checked.get(digest, {}) | passed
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
        coverage=sum(map(len, checked.values())) / sum(ids.sources[name].rows for name in names.values()),
        checked=checked,
        drift=earlier.drift if earlier and earlier.table == ids.label else _drift(ids),
    )


def rotation(counts: dict[str, int], cursor: Key) -> Iterator[Key]:
    """Every row once, from the one after `cursor`. `counts` gives each digest's rows, in the digests' order."""

    def rows(numbers: range) -> Iterator[Key]:
        return ((number, digest) for number in numbers for digest, count in counts.items() if number < count)

    yield from (key for key in rows(range(max(cursor[0], 0), max(counts.values(), default=0))) if key > cursor)
    yield from (key for key in rows(range(cursor[0] + 1)) if key <= cursor)


def _require_same_recipe(ids: TableIds, model: Model) -> None:
    """The path and the device do not matter to the reference."""
    made, now = (recipe.model_dump(exclude={"path", "device"}) for recipe in (ids.manifest.recipe, model.recipe))
    if changed := [key for key in made if made[key] != now[key]]:
        raise InputError(
            ids.label,
            f"was made with another {' and '.join(changed)} than the settings now give, so it cannot be swept. "
            f"Materialize {model.spec.tokens_asset} first.",
        )


def _still_held(earlier: Sweep, ids: TableIds, names: dict[str, str]) -> Checked:
    if earlier.table == ids.label and earlier.table_digest == ids.manifest.digest:
        return dict(earlier.checked)
    held = {}
    for digest in sorted(earlier.checked.keys() & names.keys(), key=lambda digest: ids.sources[names[digest]].part):
        now = {row.number: _row_digest(row) for row in ids.rows(names[digest])}
        held[digest] = dict(earlier.checked[digest].items() & now.items())
    return held


def _row_digest(row: Row) -> str:
    return hashlib.sha256(row.ids.tobytes()).hexdigest()[:8]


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
    expected = verifier.expected(data)
    found = compare_rows(source, [row._replace(ids=expected.ids.ravel())], [row])
    if found is None:
        return Sampled(source=source, row=row.number, ids=len(row.ids))
    judged = verifier.judge(expected, row.ids)
    return Sampled(
        source=source,
        row=row.number,
        ids=len(judged.unequal),
        unequal=int(judged.unequal.sum()),
        near_ties=int(judged.near_ties.sum()),
        faults=int(judged.faults.sum()),
        distance=judged.furthest,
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
    for version in reversed([version for version in table.versions() if version < now.version]):
        with suppress(InputError):  # a damaged manifest
            if (before := table.manifest(version)).recipe != now.recipe:
                return drift(table, before, now)
    return None
