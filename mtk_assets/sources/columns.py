"""Sources as a table of their texts and columns, and a filter on it."""

import json
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import pyarrow as pa

from mtk_assets.errors import InputError, brief
from mtk_assets.sources.source import MEASURED, Record, is_missing

# No file, network, extension or Python object can be reached from an expression.
_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "lock_configuration": True,
}
_WORD = re.compile(r"""'[^']*'|"([^"]+)"|\b([^\W\d]\w*)""")  # a string, a quoted name or a bare one
_PLACE = "mtk_row_number"

# A column's type, as JSON: null, a name, a list of its items' kind, or an object of its fields' kinds.
# An "int" is exact as a double, and a "long" is not.
Kind = Any
MIXED = "mixed"  # values that share no type, and are kept as text
MAX_COLUMNS, MAX_DEPTH = 200, 16


def as_table(
    records: Mapping[str, Record], only: Container[str] | None = None, kinds: Mapping[str, Kind] | None = None
) -> pa.Table:
    """`source`, `text`, each column that any record has, and the measured columns. One of mixed types becomes text.

    `only` chooses columns, by their names in lower case. `kinds` are the whole corpus's columns, if they are known.
    If the corpus has its own `seconds`, the measured one is `measured_seconds`. `only` may always use that name.
    """
    table = {
        "source": pa.array(records, pa.string()),
        "text": pa.array([r.text for r in records.values()], pa.string()),
    }
    known = kinds or {}
    for name in dict.fromkeys(name for record in records.values() for name in record.columns) | {**known}:
        if only is None or name.lower() in only:
            values = [record.columns.get(name) for record in records.values()]
            kind = known[name] if name in known else reduce(common_kind, map(kind_of, values), None)
            table[printable(name)] = as_array(values, kind)
    if any(record.measured for record in records.values()):
        taken = {name.lower() for name in (*known, *(name for record in records.values() for name in record.columns))}
        for name in MEASURED:
            free = [alias for alias in (name, f"measured_{name}") if alias not in taken]
            for alias in free[:1] if only is None else [alias for alias in free if alias in only]:
                table[alias] = pa.array([record.measured.get(name) for record in records.values()], pa.float64())
    return pa.table(table)


def words_of(expression: str) -> set[str]:
    """In lower case, all that may name a column in a SQL expression."""
    return {(quoted or bare).lower() for quoted, bare in _WORD.findall(expression)} - {""}


def choose(
    records: Mapping[str, Record], expression: str, kinds: Mapping[str, Kind] | None = None
) -> tuple[list[bool], set[str]]:
    """Whether a SQL expression is true of each record, and the columns that it names and they all lack.

    Those count as null, since other sources of the corpus may have them. `kinds` is as in `as_table`.
    """
    words = words_of(expression)
    rows = as_table(records, words, kinds)
    with suppress(InputError):
        return matching(rows, expression), set()
    unknown = sorted(words - set(map(str.lower, rows.column_names)))  # keywords and functions among them
    for name in unknown:
        rows = rows.append_column(name, pa.nulls(len(rows)))
    verdicts, lacking = matching(rows, expression), set()
    for name in unknown:
        try:
            matching(rows.slice(0, 0).drop_columns(name), expression)
        except InputError:
            lacking.add(name)
    return verdicts, lacking


def matching(rows: pa.Table, expression: str) -> list[bool]:
    """For each row, whether a SQL expression is true of it."""
    import duckdb  # a tenth of a second

    with duckdb.connect(config=_SEALED) as database:
        try:
            condition = duckdb.SQLExpression(expression)
            database.from_arrow(rows).filter(condition)  # refuses aggregates and windows, which span several sources
            # A subquery, as in 'x' = ANY(tags), gives the rows in another order.
            numbered = database.from_arrow(rows.append_column(_PLACE, pa.array(range(len(rows)), pa.int64())))
            result = numbered.select(duckdb.ColumnExpression(_PLACE), condition)
            kinds, values = [str(kind) for kind in result.types[1:]], result.fetchall()
        except duckdb.Error as error:
            hint = f"The columns are {', '.join(rows.column_names)}. It is SQL, as in: language = 'en' AND dnsmos > 3"
            raise InputError("--where", f"{brief(error).rstrip('!')}. {hint}") from None
    if kinds not in (["BOOLEAN"], ['"NULL"']) or len(values) != len(rows):
        raise InputError("--where", f"{expression!r} is not true or false for each source.")
    return [bool(value) for _, value in sorted(values)]


def kind_of(value: Any, depth: int = 0) -> Kind:
    if is_missing(value):
        return None
    if isinstance(value, str):
        return MIXED if depth and not value.isascii() and printable(value) != value else "string"
    if isinstance(value, bool | float):
        return "bool" if isinstance(value, bool) else "double"
    if isinstance(value, int):
        return "int" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else MIXED
    if depth < MAX_DEPTH and isinstance(value, list):
        item = reduce(common_kind, (kind_of(item, depth + 1) for item in value), None)
        return MIXED if item == MIXED else [item]
    if depth < MAX_DEPTH and isinstance(value, dict) and all(isinstance(k, str) and k == printable(k) for k in value):
        return _struct({name: kind_of(item, depth + 1) for name, item in value.items()})
    return MIXED


def common_kind(one: Kind, other: Kind) -> Kind:
    """The kind that holds the values of both."""
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return MIXED if (item := common_kind(one[0], other[0])) == MIXED else [item]
    if isinstance(one, dict) and isinstance(other, dict):
        return _struct({name: common_kind(one.get(name), other.get(name)) for name in one | other})
    if "int" in (one, other) and (wider := other if one == "int" else one) in ("double", "long"):
        return wider
    return MIXED


def _struct(fields: dict[str, Kind]) -> Kind:
    """Objects with too many keys between them are text, or each row would pay for every key."""
    fits = len(fields) <= MAX_COLUMNS and MIXED not in fields.values()
    return dict(sorted(fields.items())) if fits else MIXED


def arrow_type(kind: Kind) -> pa.DataType:
    return pa.string() if _is_text(kind) else _exact_type(kind)


def as_array(values: list[Any], kind: Kind) -> pa.Array:
    """In a column of text, any other value is written as JSON."""
    if not _is_text(kind):
        return pa.array(values, _exact_type(kind), from_pandas=True)
    texts = (None if is_missing(v) else v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
    return pa.array([text and printable(text) for text in texts], pa.string())


def _is_text(kind: Kind) -> bool:
    return kind in ("string", MIXED) or "struct<>" in str(_exact_type(kind))  # which Parquet cannot hold


def _exact_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(_exact_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({name: _exact_type(field) for name, field in kind.items()})
    return pa.int64() if kind in ("int", "long") else pa.type_for_alias(kind or "null")


def printable(text: str) -> str:
    """JSON can hold half a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
