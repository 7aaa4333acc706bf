"""Evaluate a user's SQL expression on each source: the condition of --where, and the value of --group-by.

DuckDB runs in a child process, since neither its memory limit nor Ctrl-C stops it inside a function such as `range`.
"""

import re
import resource
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import pyarrow as pa

from mtk_assets.core.child import Child, NotStarted, Raised
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.sources.columns import Kind, as_table, column_value, common_kind, is_placeholder
from mtk_assets.sources.source import Record

WHERE, GROUP_BY = "--where", "--group-by"
BATCH, MAX_SECONDS, MAX_BYTES = 2048, 10, 1 << 30  # the limits for an expression on a batch of sources

# No file, network, extension or Python object can be reached from an expression.
_SEALED: dict[str, Any] = {
    "threads": 1,
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "lock_configuration": True,
}
_WORD = re.compile(r"""'[^']*'|"([^"]+)"|\b([^\W\d]\w*)""")  # a string, a quoted name or a bare one
# Functions that are random or read the clock. DuckDB's own list would also refuse `year` and `range`.
_UNSTEADY = re.compile(
    r"""'[^']*'|\b((?:random|gen_random_uuid|uuid(?:v[47])?|now|today|ago|get_current_\w+|transaction_timestamp)"""
    r"""(?="?\s*\()|current_(?:date|(?:local)?time(?:stamp)?)\b|localtime(?:stamp)?\b|using\s+sample|tablesample\b)"""
)
_PLACE = "mtk_row_number"

_idle: SimpleQueue[Child] = SimpleQueue()  # one takes half a second to start


def words_of(expression: str) -> set[str]:
    """The words of a SQL expression that may be column names, in lower case."""
    return {(quoted or bare).lower() for quoted, bare in _WORD.findall(expression)} - {""}


def choose(
    records: Mapping[str, Record], expression: str, kinds: Mapping[str, Kind] | None = None
) -> tuple[list[bool], set[str]]:
    """Whether a condition is true of each record, and the columns that it lacks, as in `evaluate`."""
    values, lacking = evaluate(records, expression, kinds, WHERE)
    return [value == "true" for value in values], lacking


def evaluate(
    records: Mapping[str, Record], expression: str, kinds: Mapping[str, Kind] | None, flag: str
) -> tuple[list[str | None], set[str]]:
    """An expression's value for each record, as text, and the columns that it names and they all lack.

    Those count as null, since other sources of the corpus may have them. `kinds` are the whole corpus's columns, if
    they are known. As in SQL, `Lang` and `lang` are one column.
    """
    if unsteady := next(filter(None, _UNSTEADY.findall(expression.lower())), None):
        cause = f"uses {unsteady}, which would give another result in each run."
        raise InputError(flag, f"{cause} For a fixed tenth of the sources, use: md5_number(source) % 10 = 0")
    words, folded_kinds = words_of(expression), dict[str, Kind]()
    for name, kind in (kinds or {}).items():
        folded_kinds[name.lower()] = common_kind(folded_kinds.get(name.lower()), kind)
    folded = {source: replace(record, columns=_folded(record.columns)) for source, record in records.items()}
    rows, child = as_table(folded, words, folded_kinds), _child()
    values, lacking = list[str | None](), set[str]()
    try:
        for start in range(0, max(len(rows), 1), BATCH):
            batch = rows.take(pa.array(range(start, min(start + BATCH, len(rows))), pa.int64()))
            ((own, lacks),) = child.stream(_in_child, batch, expression, flag, timeout=MAX_SECONDS)
            values, lacking = values + own, lacking | lacks
    except (NotStarted, Raised) as error:
        raise MtkError(f"The process that evaluates {flag} {error}.") from error
    except ChildProcessError as error:
        child.stop()
        limits = f"It may take {MAX_BYTES >> 30} GB and {MAX_SECONDS} s for {BATCH:,} sources."
        raise InputError(flag, f"is too costly: the process that evaluates it {error}. {limits}") from None
    finally:
        _idle.put(child)
    return values, lacking


def _folded(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower(): column_value(columns, name.lower()) for name in columns}


def _child() -> Child:
    with suppress(Empty):
        while True:
            if (child := _idle.get_nowait()).alive:
                return child
    return Child(OPENBLAS_NUM_THREADS="1")


def _in_child(rows: pa.Table, expression: str, flag: str) -> Iterator[tuple[list[str | None], set[str]]]:
    _limit_memory()
    with suppress(InputError):
        yield _values(rows, expression, flag), set()
        return
    for place, name in enumerate(rows.column_names):  # a column of "n/a" alone may hold numbers in other sources
        if name not in ("source", "text") and all(v is None or is_placeholder(v) for v in rows[name].to_pylist()):
            rows = rows.set_column(place, name, pa.nulls(len(rows)))
    unknown = sorted(words_of(expression) - set(rows.column_names))  # keywords and functions among them
    for name in unknown:
        rows = rows.append_column(name, pa.nulls(len(rows)))
    values, lacking = _values(rows, expression, flag), set()
    for name in unknown:
        try:
            _values(rows.slice(0, 0).drop_columns(name), expression, flag)
        except InputError:
            lacking.add(name)
    yield values, lacking


@cache
def _limit_memory() -> None:
    """The libraries reserve up to as much again as the expression may use."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY:
        with suppress(ValueError):  # macOS has no such limit
            resource.setrlimit(resource.RLIMIT_DATA, (2 * MAX_BYTES, hard))


def _values(rows: pa.Table, expression: str, flag: str) -> list[str | None]:
    import duckdb

    with duckdb.connect(config=_SEALED) as database:
        try:
            value = duckdb.SQLExpression(expression)
            database.from_arrow(rows).filter(value.isnull())  # refuses aggregates and windows, which span sources
            # A subquery, as in 'x' = ANY(tags), gives the rows in another order.
            numbered = database.from_arrow(rows.append_column(_PLACE, pa.array(range(len(rows)), pa.int64())))
            kinds = [str(kind) for kind in numbered.select(value).types]
            found = numbered.select(duckdb.ColumnExpression(_PLACE), value.cast(duckdb.string_type())).fetchall()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except duckdb.Error as error:
            example = "language = 'en' AND dnsmos > 3" if flag == WHERE else "split_part(source, '/', 1)"
            hint = f"The columns are {', '.join(rows.column_names)}. It is SQL, as in: {example}"
            raise InputError(flag, f"{brief(error).rstrip('!')}. {hint}") from None
    if len(found) != len(rows) or (flag == WHERE and kinds not in (["BOOLEAN"], ['"NULL"'])):
        wanted = "true or false" if flag == WHERE else "one value"
        raise InputError(flag, f"{expression!r} is not {wanted} for each source.")
    return [value for _, value in sorted(found, key=lambda row: row[0])]
