"""What a version keeps of its corpus: where it was, how it was read, and each source's text and columns."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from mtk_assets.core.files import absolute
from mtk_assets.errors import InputError
from mtk_assets.sources.source import DEFAULT_OPTIONS, ReadOptions, Record, Source
from mtk_assets.tables.format import CORPUS_FORMAT_VERSION, FORMAT_VERSION, RECORDS, Manifest
from mtk_assets.tables.table import Table


class Origin(NamedTuple):
    fields: dict[str, Any]  # of the manifest
    records: pa.Table | None  # None if there is nothing to keep


def origin_of(
    table: Table,
    previous: Manifest | None,
    root: str | Path,
    options: ReadOptions,
    sources: list[Source],
    digests: dict[str, str],
) -> Origin:
    """`digests` are of the sources that have rows."""
    chosen = {name: value for name, value in vars(options).items() if value != getattr(DEFAULT_OPTIONS, name)}
    base = sources[0].base or absolute(root)
    is_plain = base == absolute(root) and options.channel == 0 and all(source.is_plain for source in sources)
    fields = {
        "format_version": FORMAT_VERSION if is_plain else CORPUS_FORMAT_VERSION,
        "source_root": absolute(root),
        "source_base": None if is_plain else base,
        "options": chosen,
    }
    records = {source.name: source.record for source in sources if source.digest == digests.get(source.name)}
    if previous and len(records) < len(digests):  # a source that cannot be read now keeps its text with its rows
        with suppress(InputError):
            records = table.records(previous) | records
    if is_plain and not any(record.text or record.columns for record in records.values()):
        return Origin(fields, None)
    names = sorted(digests)
    ordered = [records.get(name) or Record(media=digests[name]) for name in names]
    columns = [
        names,
        [record.text for record in ordered],
        [record.cues for record in ordered],
        [json.dumps(record.columns) if record.columns else "{}" for record in ordered],
        [record.media for record in ordered],
    ]
    return Origin(fields, pa.table(columns, schema=RECORDS))
