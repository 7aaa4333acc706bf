"""Compare two sets of ids, A and B, item by item."""

import difflib
import heapq
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from pydantic import BaseModel, computed_field

from mtk_assets.errors import InputError
from mtk_assets.parity.reports import Report
from mtk_assets.parity.tokens.differences import Difference, compare_rows
from mtk_assets.parity.tokens.ids import Row, TableIds, open_ids

LISTED = 10
Pair = tuple[str, list[Row], list[Row], str | None]  # an item's name, its rows on each side, and a note


class Comparison(BaseModel, frozen=True):
    a: str
    b: str
    recipe_changes: dict[str, tuple[Any, Any]] = {}
    items: int = 0
    ids: int = 0
    equal: int = 0
    unequal_items: int = 0
    length_mismatches: int = 0
    shifted: int = 0
    only_in_a: list[str] = []
    only_in_b: list[str] = []
    first: Difference | None = None  # by name
    worst: list[Difference] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def equal_share(self) -> float | None:
        return self.equal / self.ids if self.ids else None

    @property
    def summary(self) -> str:
        return f"{self.equal} of {self.ids} ids are equal ({self.equal_share or 0:.2%}), in {self.items} items."

    def faults(self, min_equal_share: float) -> list[str]:
        """No precision changes a length or shifts ids, so those fail at any threshold."""
        counts = {
            "Items of unequal length": self.length_mismatches,
            "Items with shifted ids": self.shifted,
            "Sources only in A": len(self.only_in_a),
            "Sources only in B": len(self.only_in_b),
        }
        low = self.equal_share is not None and self.equal_share < min_equal_share
        share = [f"That is under the {100 * min_equal_share:g}% required."] if low else []
        return share + [f"{what}: {count}." for what, count in counts.items() if count]


class TokensReport(Report, frozen=True):
    stem: ClassVar[str] = "token_comparison"

    min_equal_share: float
    faults: list[str]
    comparison: Comparison


def report_tokens(a: str, b: str, min_equal_share: float, source: str | None, row: int | None) -> TokensReport:
    """`source` and `row` pick the part of a table that a file's ids stand for."""
    ids_a, ids_b = open_ids(a), open_ids(b)
    tables = [ids for ids in (ids_a, ids_b) if isinstance(ids, TableIds)]
    if len({table.manifest.recipe.name for table in tables}) > 1:
        kinds = [table.manifest.recipe.name for table in tables]
        raise InputError(b, f"holds {kinds[1]} ids, and {a} holds {kinds[0]} ids. Compare tables of one tokenizer.")
    for table in tables:
        if not table.sources:
            raise InputError(table.label, "has no rows to compare.")
    whole = source is None and row is None
    if not (tables or whole):
        raise InputError(a, "--source and --row pick from a table, and both sides are files.")

    if isinstance(ids_a, TableIds) and isinstance(ids_b, TableIds) and whole:
        comparison = compare_tables(ids_a, ids_b)
    else:
        labels = [ids.label if isinstance(ids, TableIds) else name for name, ids in ((a, ids_a), (b, ids_b))]
        item = _source_name(tables[0], source) if tables else "ids"
        pair = (item, _pick(ids_a, item, row), _pick(ids_b, item, row), None)
        comparison = _tally(Comparison(a=labels[0], b=labels[1]), [pair])
    faults = comparison.faults(min_equal_share)
    return TokensReport(
        passed=not faults,
        stand_in=any(table.manifest.recipe.stand_in for table in tables),
        min_equal_share=min_equal_share,
        faults=faults,
        comparison=comparison,
    )


def compare_tables(a: TableIds, b: TableIds, same_content_only: bool = False) -> Comparison:
    """Sources pair by name, or by content where a file was renamed. Only the codebooks that both have count."""
    shared = min(a.manifest.recipe.codebooks, b.manifest.recipe.codebooks)
    by_digest = {entry.digest: name for name, entry in b.sources.items() if name not in a.sources}
    partners = {name: name if name in b.sources else by_digest.get(entry.digest) for name, entry in a.sources.items()}
    renamed = {a.sources[name].digest for name, partner in partners.items() if partner not in (name, None)}

    def pairs() -> Iterator[Pair]:
        paired = [(name, partner) for name, partner in partners.items() if partner is not None]
        # Two runs fill their parts differently. In any other order, each source could cost a read of a whole part.
        for name, partner in sorted(paired, key=lambda pair: (a.sources[pair[0]].part, b.sources[pair[1]].part)):
            changed = a.sources[name].digest != b.sources[partner].digest
            if not (changed and same_content_only):
                note = "The source file itself differs." if changed else None
                yield name, a.rows(name, shared), b.rows(partner, shared), note

    recipe_a, recipe_b = a.manifest.recipe.model_dump(), b.manifest.recipe.model_dump()
    heading = Comparison(
        a=a.label,
        b=b.label,
        recipe_changes={key: (value, recipe_b[key]) for key, value in recipe_a.items() if value != recipe_b[key]},
        only_in_a=sorted(name for name, partner in partners.items() if partner is None),
        only_in_b=sorted(n for n, entry in b.sources.items() if n not in a.sources and entry.digest not in renamed),
    )
    return _tally(heading, pairs())


def _tally(heading: Comparison, pairs: Iterable[Pair]) -> Comparison:
    counts = dict.fromkeys(("items", "ids", "equal", "unequal_items", "length_mismatches", "shifted"), 0)
    first, worst = None, heading.worst
    for item, rows_a, rows_b, note in pairs:
        found, length = compare_rows(item, rows_a, rows_b, note), sum(len(row.ids) for row in rows_a)
        counts["items"] += 1
        counts["ids"] += found.ids if found else length
        counts["equal"] += found.equal if found else length
        if found:
            counts["unequal_items"] += 1
            counts["length_mismatches"] += found.length_a != found.length_b
            counts["shifted"] += found.shift is not None
            first = found if first is None or item < first.item else first
            worst = heapq.nsmallest(LISTED, [*worst, found], key=_badness)
    return heading.model_copy(update={**counts, "first": first, "worst": worst})


def _badness(found: Difference) -> tuple[bool, float, str]:
    """Shifts and lengths come first, since they always fail."""
    return found.shift is None and found.length_a == found.length_b, found.equal / found.ids, found.item


def _source_name(table: TableIds, source: str | None) -> str:
    if source is None and len(table.sources) > 1:
        cause = f"has {len(table.sources)} sources. Say which to compare, as in --source {min(table.sources)}"
        raise InputError(table.label, cause)
    return min(table.sources) if source is None else source


def _pick(ids: TableIds | list[Row], source: str, number: int | None) -> list[Row]:
    if not isinstance(ids, TableIds):
        return ids
    if source not in ids.sources:
        close = difflib.get_close_matches(source, ids.sources, n=1, cutoff=0)
        raise InputError(ids.label, f"has no source {source}. The nearest name is {close[0]}.")
    rows = ids.rows(source)
    if number is not None and number >= len(rows):
        raise InputError(ids.label, f"has no row {number} for {source}. Its last is {len(rows) - 1}.")
    return rows if number is None else [rows[number]]
