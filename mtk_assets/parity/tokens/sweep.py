"""Encode a rotating sample of a table's rows again on the reference path, and judge each id that differs."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from mtk_assets.core.wording import counted, percent
from mtk_assets.errors import InputError, MtkError, brief, from_os_error
from mtk_assets.parity.reports import Report
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.parity.tokens.comparison import Comparison, Difference, IdRow, TableIds, compare_rows, drift
from mtk_assets.parity.tokens.source_check import IdCounts
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.originals import TableSources
from mtk_assets.tables.table import database

if TYPE_CHECKING:
    import duckdb

log = logging.getLogger(__name__)

DATABASE_MEMORY = "128MB"  # a larger table spills to disk, and leaves the memory to the model
MOST_SKIPPED = 200  # sources whose media has changed or gone, after which a sweep makes do with the rows that it has

# A row's number, then its source's digest. In this order a sample spreads over many sources.
Key = tuple[int, str]
START: Key = (-1, "")

Checked = dict[str, dict[int, str]]  # by a source's digest and a row's number: a digest of its ids


class Sampled(IdCounts, frozen=True):
    source: str
    row: int
    difference: Difference | None = None  # A is the reference, and B the table


class Unchecked(BaseModel, frozen=True):
    """A source whose turn it was, but whose media is no longer what was tokenized."""

    source: str
    reason: str  # "changed", "missing" or "unreadable"
    detail: str


class Sweep(BaseModel, frozen=True):
    table: str
    version: int | None = None  # the reports of mtk 0.2 have none
    table_digest: str
    recipe: str
    weights: str | None
    fault: str | None
    near_tie_distance: float
    precision: str | None
    sample: list[Sampled]
    unchecked: list[Unchecked] = []
    cursor: Key  # the next sweep starts after this row
    coverage: float  # the share of the table's rows that are in `checked`
    checked: Checked = {}  # the rows that have passed a sweep, and that the table still holds
    drift: Comparison | None  # from the last version of another recipe

    def total(self, field: str) -> int:
        return sum(getattr(row, field) for row in self.sample)

    @property
    def equal_share(self) -> float | None:
        """None if nothing was compared."""
        return 1 - self.total("unequal") / self.total("ids") if self.total("ids") else None

    @property
    def left_out(self) -> str:
        """How many sources were not checked, why, and what to do. It is empty if there were none."""
        if not (count := len(self.unchecked)):
            return ""
        reasons = Counter(each.reason for each in self.unchecked)
        why = ", ".join(f"{number} {reason}" for reason, number in sorted(reasons.items()))
        sources = f"{'At least ' * (count >= MOST_SKIPPED)}{counted(count, 'source')}"
        return (
            f"{sources} could not be checked ({why} since tokenizing), such as {self.unchecked[0].source}. "
            "Restore the media, or materialize the table to bring it up to date."
        )

    @property
    def summary(self) -> str:
        found = f"{counted(self.total('near_ties'), 'near-tie')} and {counted(self.total('faults'), 'fault')}"
        sampled = counted(self.total("ids"), "sampled id")
        result = self.fault or f"The equal share of {sampled} is {percent(self.equal_share or 0)}, with {found}."
        return f"{result} {self.left_out}".rstrip()


class SweepReport(Report, frozen=True):
    stem: ClassVar[str] = "token_parity"

    sweeps: dict[str, Sweep]  # by table

    @property
    def summary(self) -> str:
        left_out = [f"{name}: {s.left_out}" for name, s in self.sweeps.items() if s.unchecked and not s.fault]
        if faults := [f"{name}: {sweep.summary}" for name, sweep in self.sweeps.items() if sweep.fault]:
            return " ".join(faults + left_out)
        ids, unequal = (sum(sweep.total(field) for sweep in self.sweeps.values()) for field in ("ids", "unequal"))
        return " ".join([f"Equal to the reference: {ids - unequal:,} of {counted(ids, 'sampled id', ',')}.", *left_out])


def sweep_table(ids: TableIds, model: Model, settings: ParitySettings, earlier: Sweep | None) -> Sweep:
    """Check the rows that come after those of the `earlier` sweep. If that one failed, they are the same rows."""
    manifest = ids.manifest
    _require_same_recipe(ids, model)
    if earlier and earlier.recipe != manifest.recipe.digest:
        earlier = None
    cursor, checked = (earlier.cursor, earlier.checked) if earlier else (START, {})
    same_version = earlier and (earlier.version, earlier.table_digest) == (manifest.version, manifest.digest)

    with database() as connection:
        connection.execute(f"SET threads = 1; SET memory_limit = '{DATABASE_MEMORY}'")
        ids.scan(connection, "sources")
        # Copies of a file share their rows, so they count once. Only the keys of a group can spill, so it has no name.
        connection.execute("""
            CREATE TABLE skipped (source TEXT);
            CREATE VIEW available AS FROM sources ANTI JOIN skipped USING (source);
            CREATE VIEW contents AS SELECT DISTINCT digest, "rows" AS size FROM available
        """)
        ((total_rows,),) = connection.execute("SELECT sum(size) FROM contents").fetchall()
        if checked and not same_version:
            checked = _still_held(ids, _names(connection, checked), checked)
        media = TableSources(ids.table, manifest, model.spec.modality)
        chosen, unchecked = _choose(connection, media, cursor, settings.sample_rows)
        if unchecked:  # an earlier pass says nothing of media that has changed since
            available = _names(connection, checked)
            checked = {digest: rows for digest, rows in checked.items() if digest in available}

    verifier, sample, passed = Verifier(model), list[Sampled](), Checked()
    for name, rows in ids.read(source.name for source in chosen.values()):
        keys = [key for key, source in chosen.items() if source.name == name]
        sample += _encode_again(chosen[keys[0]], rows, {number for number, _ in keys}, verifier)
        for number, digest in keys:
            passed.setdefault(digest, {})[number] = _row_digest(rows[number])
    if not (fault := _fault(sample, model, settings.min_equal_share)):
        cursor = list(chosen)[-1]
        checked = checked | {digest: checked.get(digest, {}) | new for digest, new in passed.items()}
    return Sweep(
        table=ids.label,
        version=manifest.version,
        table_digest=manifest.digest,
        recipe=manifest.recipe.digest,
        weights=manifest.weights,
        fault=fault,
        near_tie_distance=model.exact_gate.distance,
        precision=manifest.recipe.precision,
        sample=sample,
        unchecked=unchecked,
        cursor=cursor,
        coverage=sum(map(len, checked.values())) / total_rows,
        checked=checked,
        drift=earlier.drift if earlier and same_version else _drift(ids),
    )


def rows_after(connection: "duckdb.DuckDBPyConnection", cursor: Key, most: int) -> list[Key]:
    """The next rows of `contents` after the cursor, going round to the start."""
    query = """
        FROM (SELECT unnest(range(size)) AS number, digest FROM contents)
        ORDER BY number < $1 OR (number = $1 AND digest <= $2), number, digest
        LIMIT $3
    """
    return connection.execute(query, [*cursor, most]).fetchall()


def _names(connection: "duckdb.DuckDBPyConnection", digests: Iterable[str]) -> dict[str, str]:
    """For each of these digests that the table has, the name of one source."""
    query = "SELECT digest, min(source) FROM available WHERE digest IN (SELECT unnest(?::TEXT[])) GROUP BY digest"
    return dict(connection.execute(query, [list(digests)]).fetchall())


def _choose(
    connection: "duckdb.DuckDBPyConnection", media: TableSources, cursor: Key, count: int
) -> tuple[dict[Key, Source], list[Unchecked]]:
    """The next rows whose media is still what was tokenized, each with its source, and the sources passed over."""
    opened: dict[str, Source] = {}
    unchecked: list[Unchecked] = []
    while True:
        due, lost = rows_after(connection, cursor, count), []
        names = _names(connection, (digest for _, digest in due))
        for name in sorted(set(names.values()) - opened.keys()):
            try:
                opened[name] = media.source(name)
            except (InputError, OSError) as error:
                unchecked.append(_unchecked(name, error))
                log.warning("The sweep skips a source. %s", unchecked[-1].detail)
                lost.append(name)
        if lost:
            connection.execute("INSERT INTO skipped SELECT unnest(?)", [lost])
        if not lost or len(unchecked) >= MOST_SKIPPED:
            return {key: opened[name] for key in due if (name := names[key[1]]) in opened}, unchecked


def _unchecked(name: str, error: InputError | OSError) -> Unchecked:
    if isinstance(error, OSError):
        return Unchecked(source=name, reason="unreadable", detail=str(from_os_error(error)))
    reasons = {"has changed": "changed", "is gone": "missing"}  # by how `TableSources` begins its cause
    reason = next((reason for start, reason in reasons.items() if error.cause.startswith(start)), "unreadable")
    return Unchecked(source=name, reason=reason, detail=str(error))


def _require_same_recipe(ids: TableIds, model: Model) -> None:
    """Refuse settings that give other ids than the table's. The path and the device do not matter to the reference."""
    made, now = (recipe.model_dump(exclude={"path", "device"}) for recipe in (ids.manifest.recipe, model.recipe))
    if changed := [key for key in made if made[key] != now[key]]:
        raise InputError(
            ids.label,
            f"was made with another {' and '.join(changed)} than the settings now give, so it cannot be swept. "
            f"Materialize {model.spec.tokens_asset} first.",
        )


def _still_held(ids: TableIds, names: dict[str, str], checked: Checked) -> Checked:
    """The checked rows that still have the same ids. `names` gives a source of the table for each digest."""
    digests, held = {name: digest for digest, name in names.items()}, {}
    for name, rows in ids.read(digests):
        now = {row.number: _row_digest(row) for row in rows}
        held[digests[name]] = dict(checked[digests[name]].items() & now.items())
    return held


def _row_digest(row: IdRow) -> str:
    return hashlib.sha256(row.ids.tobytes()).hexdigest()[:8]


def _encode_again(source: Source, rows: list[IdRow], numbers: set[int], verifier: Verifier) -> Iterator[Sampled]:
    left = set(numbers)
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


def _judge(source: str, row: IdRow, data: Any, verifier: Verifier) -> Sampled:
    expected = verifier.expected(data)
    difference = compare_rows(source, [row._replace(ids=expected.ids.ravel())], [row])
    return Sampled.of(verifier.judge(expected, row.ids), source=source, row=row.number, difference=difference)


def _fault(sample: list[Sampled], model: Model, min_equal_share: float | None) -> str | None:
    if not sample:
        return "Nothing was compared, since the table has no row that can be encoded again."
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
