"""Sources as a table of their texts and columns, and a filter on it."""

import json
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from mtk_assets.errors import InputError, brief
from mtk_assets.sources.source import Record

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


def as_table(records: Mapping[str, Record], only: Container[str] | None = None) -> pa.Table:
    """`source`, `text`, and each column that any record has. One of mixed types becomes text.

    `only` chooses columns, by their names in lower case.
    """
    table = {
        "source": pa.array(records, pa.string()),
        "text": pa.array([r.text for r in records.values()], pa.string()),
    }
    for name in dict.fromkeys(name for record in records.values() for name in record.columns):
        if only is None or name.lower() in only:
            table[_printable(name)] = _array([record.columns.get(name) for record in records.values()])
    return pa.table(table)


def choose(records: Mapping[str, Record], expression: str) -> tuple[list[bool], set[str]]:
    """Whether a SQL expression is true of each record, and the columns that it names and they all lack.

    Those count as null, since other sources of the corpus may have them.
    """
    words = {(quoted or bare).lower() for quoted, bare in _WORD.findall(expression)} - {""}
    rows = as_table(records, only=words)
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


def with_null_columns(rows: pa.Table, expression: str) -> pa.Table:
    """Each word of an expression that names no column gets one of nulls. Those that are keywords do no harm."""
    words = {(quoted or bare).lower() for quoted, bare in re.findall(r"""'[^']*'|"([^"]+)"|(\w+)""", expression)}
    for name in sorted(words - {"", *map(str.lower, rows.column_names)}):
        rows = rows.append_column(name, pa.nulls(len(rows)))
    return rows


def _array(values: list[Any]) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
        if "struct<>" not in str(array.type):  # which Parquet cannot hold
            return array
    except (pa.ArrowException, OverflowError, UnicodeEncodeError, TypeError):
        pass
    texts = [value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values]
    return pa.array([text and _printable(text) for text in texts], pa.string())


def _printable(text: str) -> str:
    """JSON can hold half a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
