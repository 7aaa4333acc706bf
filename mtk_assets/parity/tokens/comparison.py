"""Compare two sets of ids, A and B, item by item: how many differ, where first, and whether one side is shifted."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, computed_field, model_serializer

from mtk_assets.core.files import is_url
from mtk_assets.core.wording import counted, percent
from mtk_assets.errors import InputError, brief
from mtk_assets.parity.tokens.causes import Cause, find_causes, find_shift
from mtk_assets.parity.tokens.frames import Framing, agreement_in_words, place_in_words
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table, database, table_and_version

if TYPE_CHECKING:
    import duckdb

log = logging.getLogger(__name__)

PROFILE_BINS = 200  # in the chart of where an item differs
LISTED = 10  # the worst items that a comparison lists
BATCH_IDS, BATCH_SOURCES = 1 << 25, 50_000  # the most of a table that a comparison holds at once


class IdRow(NamedTuple):
    """The flat ids of one row of a table, or of one part of a file."""

    number: int  # the table's `index`
    start: float | None  # seconds
    ids: np.ndarray
    framing: Framing = Framing()


class TableIds:
    """The ids of one version of a token table."""

    def __init__(self, table: Table, manifest: Manifest) -> None:
        if manifest.recipe.codebook_size is None:
            raise InputError(table.store.location, f"is a {manifest.recipe.name} table, which has no ids.")
        self.table, self.manifest, self.recipe = table, manifest, manifest.recipe
        self.label = f"{table.store.location}@{manifest.version}"

    @cached_property
    def sources(self) -> dict[str, str]:
        """Every source's digest, by name. Unlike the rest of this class, it takes memory for each source."""
        return self.table.digests(self.manifest)

    def read(self, names: Iterable[str], codebooks: int | None = None) -> Iterator[tuple[str, list[IdRow]]]:
        """The rows of these sources, in the table's order. With `codebooks`, only that many ids of each frame."""
        framing = Framing.of(self.recipe)._replace(codebooks=codebooks or self.recipe.codebooks)
        for name, rows in self.table.rows_by_source(self.manifest, names, ["index", "start", "ids"]):
            ids = [row.reshape(-1, self.recipe.codebooks)[:, :codebooks].ravel() for row in rows["ids"].to_numpy()]
            yield name, list(map(IdRow, rows["index"].to_pylist(), rows["start"].to_pylist(), ids, repeat(framing)))

    def scan(self, connection: "duckdb.DuckDBPyConnection", name: str) -> None:
        """Give a database the sources that have rows, as the view `name`."""
        sources = self.table.scan_sources(connection, self.manifest, ["source", "digest", "rows", "ids"])
        sources.filter('"rows" > 0').create_view(name)


def open_ids(name: str) -> TableIds:
    """A table, or TABLE@VERSION."""
    table, version = table_and_version(name)
    if not is_url(location := table.store.location) and not Path(location).expanduser().exists():
        raise InputError(location, "no such file or table.")
    return TableIds(table, table.manifest(version))


class Place(BaseModel, frozen=True):
    position: int  # among the item's ids
    row: int
    row_start: float | None  # seconds
    a: int | None  # None past that side's end
    b: int | None
    frame: int | None = None  # among the item's frames, where the ids are known to be in frames
    codebook: int | None = None
    seconds: float | None = None  # from the start of those frames

    @model_serializer(mode="wrap")
    def _without_unknowns(self, serialize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        fields = serialize(self)
        return {key: value for key, value in fields.items() if value is not None or key in ("row_start", "a", "b")}


class Difference(BaseModel, frozen=True):
    """One item that is not the same on both sides."""

    item: str
    length_a: int
    length_b: int
    equal: int
    equal_by_codebook: list[float] = []  # shares, where a frame has several
    first: Place | None  # None if only the layout differs
    shift: int | None  # from the first difference on, a[t] is b[t + shift]
    equal_when_shifted: float | None
    note: str | None = None
    causes: list[Cause] = []  # except for swapped axes, these are found only for the items that are listed
    unequal_by_bin: list[float]
    bin_ids: int
    seams: list[int]  # where rows start, if they are few enough to draw

    @property
    def ids(self) -> int:
        """The length of the longer side. An id that only one side has counts as unequal."""
        return max(self.length_a, self.length_b)

    @property
    def detail(self) -> str:
        words = [f"{self.equal} of {counted(self.ids, 'id')} are equal."]
        if first := self.first:
            when = "" if first.row_start is None else f" (row {first.row}, from {first.row_start:.2f} s)"
            where = place_in_words(first.position, first.frame, first.codebook, first.seconds)
            a, b = ("nothing" if one is None else one for one in (first.a, first.b))
            words += agreement_in_words(self.equal_by_codebook)
            words += [f"The first difference is at {where}{when}: A has {a} and B has {b}."]
        words += [cause.detail for cause in self.causes]
        if self.shift and not self.causes:
            way, share = "late" if self.shift > 0 else "early", self.equal_when_shifted
            words += [f"From there B is {abs(self.shift)} {way}, and {share:.1%} are equal once it is moved back."]
        if self.length_a != self.length_b:
            words += [f"A has {counted(self.length_a, 'id')} and B has {self.length_b}."]
        return " ".join([*words, *filter(None, [self.note])])


class Pair(NamedTuple):
    """One item's rows on each side."""

    item: str
    a: list[IdRow]
    b: list[IdRow]
    note: str | None = None
    layout: Cause | None = None  # swapped axes, which have been undone in the rows


def flat_ids(rows: list[IdRow]) -> np.ndarray:
    return np.concatenate([row.ids for row in rows])


def compare_rows(
    item: str, rows_a: list[IdRow], rows_b: list[IdRow], note: str | None = None, layout: Cause | None = None
) -> Difference | None:
    """Compare the joined rows of each side. Returns None if the ids are the same, and were in the same layout."""
    a, b = flat_ids(rows_a), flat_ids(rows_b)
    shared, unequal = min(len(a), len(b)), np.ones(max(len(a), len(b)), bool)
    unequal[:shared] = a[:shared] != b[:shared]
    if not (unequal.any() or layout):
        return None

    position, framing = int(unequal.argmax()), rows_a[0].framing
    rows = rows_b if rows_a[0].start is None or (position >= len(a) and rows_b[0].start is not None) else rows_a
    starts = np.cumsum([0, *(len(row.ids) for row in rows[:-1])])
    row = rows[int(np.searchsorted(starts, position, side="right")) - 1]
    at_a, at_b = (int(ids[position]) if position < len(ids) else None for ids in (a, b))
    first = Place(position=position, row=row.number, row_start=row.start, a=at_a, b=at_b, **framing.place(position))
    shift, share = find_shift(a[position:], b[position:], row_ids=len(rows[0].ids))
    width = -(-len(unequal) // PROFILE_BINS)
    edges = np.arange(0, len(unequal), width)
    return Difference(
        item=item,
        length_a=len(a),
        length_b=len(b),
        equal=int((~unequal).sum()),
        equal_by_codebook=framing.agreement(unequal),
        first=first if unequal.any() else None,
        shift=shift,
        equal_when_shifted=share,
        note=note,
        causes=[layout] if layout else [],
        unequal_by_bin=(np.add.reduceat(unequal, edges) / np.diff(edges, append=len(unequal))).round(4).tolist(),
        bin_ids=width,
        seams=starts[1:].tolist() if len(starts) <= PROFILE_BINS / 2 else [],
    )


class Comparison(BaseModel, frozen=True):
    a: str
    b: str
    recipe_changes: dict[str, tuple[Any, Any]] = {}
    items: int = 0
    ids: int = 0
    equal: int = 0
    unequal_items: int = 0
    equal_by_codebook: list[float] = []  # shares, where every item has the same several codebooks
    length_mismatches: int = 0
    swapped_axes: int = 0
    shifted: int = 0
    only_in_a: list[str] = []
    only_in_b: list[str] = []
    unreadable: list[str] = []  # why, for each file of a folder that could not be compared
    first: Difference | None = None  # by name
    worst: list[Difference] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def equal_share(self) -> float | None:
        return self.equal / self.ids if self.ids else None

    @property
    def summary(self) -> str:
        share = percent(self.equal_share or 0)
        return f"{self.equal} of {counted(self.ids, 'id')} are equal ({share}), in {counted(self.items, 'item')}."

    def faults(self, min_equal_share: float) -> list[str]:
        """Why the comparison fails. Rounding never changes a length or shifts ids, so those fail at any threshold."""
        counts = {
            "Items of unequal length": self.length_mismatches,
            "Items with shifted ids": self.shifted,
            "Items with swapped axes": self.swapped_axes,
            "Sources only in A": len(self.only_in_a),
            "Sources only in B": len(self.only_in_b),
            "Files that cannot be read": len(self.unreadable),
        }
        low = self.equal_share is not None and self.equal_share < min_equal_share
        share = [f"That is under the {100 * min_equal_share:g}% required."] if low else []
        return share + [f"{what}: {count}." for what, count in counts.items() if count]


def drift(table: Table, before: Manifest, after: Manifest, most: int | None = None) -> Comparison | None:
    """Compare two versions of a table on the sources that did not change, or on the first `most` of those."""
    try:
        a, b = TableIds(table, before), TableIds(table, after)
        with _matched(a, b) as connection:
            pairs = connection.execute("FROM pairs WHERE NOT changed ORDER BY name LIMIT ?", [most])
            return tally(heading_of(a, b), _read_pairs(a, b, pairs))
    except InputError as error:
        log.warning("The drift from the previous recipe is not known: %s.", brief(error))
        return None


def compare_tables(a: TableIds, b: TableIds) -> Comparison:
    """Sources pair by name, or by content where a file was renamed. Only the codebooks that both have count."""
    with _matched(a, b) as connection:
        alone = {
            view: [name for (name,) in connection.execute(f"SELECT source FROM {view} ORDER BY source").fetchall()]
            for view in ("only_in_a", "only_in_b")
        }
        pairs = connection.execute("FROM pairs ORDER BY name")
        return tally(heading_of(a, b).model_copy(update=alone), _read_pairs(a, b, pairs))


def heading_of(a: TableIds, b: TableIds) -> Comparison:
    ours, theirs = a.recipe.model_dump(), b.recipe.model_dump()
    changes = {key: (value, theirs[key]) for key, value in ours.items() if value != theirs[key]}
    return Comparison(a=a.label, b=b.label, recipe_changes=changes)


@contextmanager
def _matched(a: TableIds, b: TableIds) -> "Iterator[duckdb.DuckDBPyConnection]":
    """A database with the views `pairs`, `only_in_a` and `only_in_b`."""
    with database() as connection:
        a.scan(connection, "a")
        b.scan(connection, "b")
        connection.execute("""
            CREATE VIEW named_in_a AS FROM a ANTI JOIN b USING (source);
            CREATE VIEW named_in_b AS FROM b ANTI JOIN a USING (source);
            CREATE VIEW only_in_a AS FROM named_in_a ANTI JOIN named_in_b USING (digest);
            CREATE VIEW only_in_b AS FROM named_in_b ANTI JOIN named_in_a USING (digest);
            CREATE VIEW pairs AS
                SELECT source AS name, source AS partner, a.digest != b.digest AS changed, b.ids
                FROM a JOIN b USING (source)
                UNION ALL
                SELECT source, partner, false, renamed.ids
                FROM named_in_a
                JOIN (SELECT digest, min(source) AS partner, max(ids) AS ids FROM named_in_b GROUP BY digest) renamed
                USING (digest)
        """)
        yield connection


def _read_pairs(a: TableIds, b: TableIds, pairs: "duckdb.DuckDBPyConnection") -> Iterator[Pair]:
    """Two tables store their sources in different orders, so a batch of B's is held while A's are read."""
    codebooks = min(a.recipe.codebooks, b.recipe.codebooks)
    for batch in _batches(pairs):
        held = dict(b.read((partner for partner, _ in batch.values()), codebooks))
        for name, rows in a.read(batch, codebooks):
            partner, changed = batch[name]
            yield Pair(name, rows, held[partner], "The source file itself differs." if changed else None)


def _batches(pairs: "duckdb.DuckDBPyConnection") -> Iterator[dict[str, tuple[str, bool]]]:
    batch, size = {}, 0
    for name, partner, changed, ids in iter(pairs.fetchone, None):
        batch[name], size = (partner, changed), size + ids
        if size >= BATCH_IDS or len(batch) >= BATCH_SOURCES:
            yield batch
            batch, size = {}, 0
    yield batch


def tally(heading: Comparison, pairs: Iterable[Pair]) -> Comparison:
    """Compare each pair, and add the totals, the first item that differs and the worst ones to `heading`."""
    counts = Counter[str]()
    equal_by_width: dict[int, np.ndarray] = {}  # the equal ids in each codebook, by the codebooks in a frame
    first: tuple[Difference, Pair] | None = None
    worst: list[tuple[Difference, Pair]] = []
    for pair in pairs:
        found, codebooks = compare_rows(*pair), pair.a[0].framing.codebooks
        ids = found.ids if found else sum(len(row.ids) for row in pair.a)
        counts.update(items=1, ids=ids, equal=found.equal if found else ids)
        shares = found.equal_by_codebook if found and codebooks > 1 else [1] * codebooks
        equal_by_width[codebooks] = equal_by_width.get(codebooks, 0) + np.array(shares) * ids
        if found:
            counts["unequal_items"] += 1
            counts["length_mismatches"] += found.length_a != found.length_b
            counts["shifted"] += found.shift is not None
            counts["swapped_axes"] += pair.layout is not None
            first = (found, pair) if first is None or pair.item < first[0].item else first
            worst = heapq.nsmallest(LISTED, [*worst, (found, pair)], key=lambda entry: _worst_first(entry[0]))
    # Precision is the cause only if nothing else that changes ids differs between the two tables.
    changes = {key: values for key, values in heading.recipe_changes.items() if key not in ("path", "device")}
    precisions = changes["precision"] if list(changes) == ["precision"] else None
    listed: dict[str, Any] = {
        "first": first and _with_causes(*first, precisions),
        "worst": [_with_causes(*entry, precisions) for entry in worst],
    }
    if len(equal_by_width) == 1 and codebooks > 1:
        listed["equal_by_codebook"] = (equal_by_width[codebooks] / counts["ids"]).tolist()
    return heading.model_copy(update={**counts, **listed})


def _with_causes(found: Difference, pair: Pair, precisions: tuple[str, str] | None) -> Difference:
    row_ids = min(len(rows[0].ids) for rows in (pair.a, pair.b))
    causes = find_causes(
        flat_ids(pair.a), flat_ids(pair.b), row_ids, pair.a[0].framing, None if pair.note else precisions
    )
    return found.model_copy(update={"causes": found.causes + causes})


def _worst_first(found: Difference) -> tuple[bool, float, str]:
    """Shifts and lengths come first, since they always fail."""
    return found.shift is None and found.length_a == found.length_b, found.equal / found.ids, found.item
