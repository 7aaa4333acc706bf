"""Sources as a table of their texts and columns, and the types of those columns."""

import json
from collections.abc import Container, Mapping
from functools import reduce
from typing import Any

import pyarrow as pa

from mtk_assets.sources.source import MEASURED, Record, is_missing

# A column's type, as JSON: null, a name, a list of its items' kind, or an object of its fields' kinds.
# An "int" is exact as a double, and a "long" is not.
Kind = Any
MIXED = "mixed"  # values that share no type, and are kept as text
BLANK = "blank"  # only PLACEHOLDERS, which are text beside other text, and null beside any other kind
PLACEHOLDERS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown")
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


def column_value(columns: Mapping[str, Any], name: str) -> Any:
    """None if it is missing. `Lang` and `lang` are one column, since files of metadata may differ in case."""
    if not is_missing(value := columns.get(name)):
        return value
    return next((v for key, v in columns.items() if key.lower() == name.lower() and not is_missing(v)), None)


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in PLACEHOLDERS


def kind_of(value: Any, depth: int = 0) -> Kind:
    if is_missing(value):
        return None
    if not depth and is_placeholder(value):
        return BLANK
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
    if BLANK in (one, other):
        return other if one == BLANK else one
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
        return pa.array([None if is_placeholder(v) else v for v in values], _exact_type(kind), from_pandas=True)
    texts = (None if is_missing(v) else v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
    return pa.array([text and printable(text) for text in texts], pa.string())


def _is_text(kind: Kind) -> bool:
    return kind in ("string", BLANK, MIXED) or "struct<>" in str(_exact_type(kind))  # which Parquet cannot hold


def _exact_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(_exact_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({name: _exact_type(field) for name, field in kind.items()})
    return pa.int64() if kind in ("int", "long") else pa.type_for_alias(kind or "null")


def printable(text: str) -> str:
    """JSON can hold half a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
