"""Read a Parquet file in place, as Hugging Face's datasets writes it. A column holds the media's bytes, or paths."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mtk_assets.core.files import File, open_file
from mtk_assets.errors import brief
from mtk_assets.sources.layouts.fields import MAX_MEMBER_BYTES, PATH_COLUMNS, media_column, path_row, too_large
from mtk_assets.sources.names import IMAGES, MEDIA, split
from mtk_assets.sources.source import Member, Modality, Row
from mtk_assets.sources.texts import plain_name

BATCH_BYTES = 8 << 20  # a row group can be a whole file, so it is never read at once
BASE = b"mtk.base"  # in a file's metadata: the folder that its paths start from


def index(file: File, modality: Modality, chosen: str | None) -> list[Row]:
    """Reads it once, in order. `chosen` names the media's column."""
    rows: list[Row] = []
    try:
        with _opened(file) as parquet:
            schema = parquet.schema_arrow
            column = _media_column(file, schema, modality, chosen)
            others = [field.name for field in schema if field.name != column and not _has_bytes(field.type)]
            for group in range(parquet.num_row_groups):
                for values in _rows(parquet, group, [column, *others]):
                    rows.append(_row(len(rows), values, column))
    except _Damaged as error:
        cause = f"is cut off, damaged or not Parquet: {error}."
    except OverflowError as error:  # Arrow holds dates and durations that Python cannot
        cause = f"has a value that cannot be read ({brief(error)}). Store its column as text."
    else:
        return rows
    kept = f" The {len(rows)} rows before that are kept." if rows else ""
    return [*rows, Row(fault=cause + kept)]


def manifest_base(file: File, modality: Modality, chosen: str | None) -> str | None:
    """The folder that its paths start from. None if it is a shard, and no manifest."""
    try:
        with _opened(file) as parquet:
            schema = parquet.schema_arrow
            base = (schema.metadata or {}).get(BASE, b"").decode() or file.folder
            return None if _has_bytes(schema.field(_media_column(file, schema, modality, chosen)).type) else base
    except _Damaged:
        return None


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """Each member's bytes. They are in the order of their rows, and row groups with none are not read."""
    wanted, column, first = {member.position for member in members}, members[0].column, 0
    try:
        with _opened(file) as parquet:
            for group in range(parquet.num_row_groups):
                numbers = range(first, first := first + parquet.metadata.row_group(group).num_rows)
                if not wanted.isdisjoint(numbers):
                    for number, values in zip(numbers, _rows(parquet, group, [column]), strict=False):
                        if number in wanted:
                            yield iter([_content(values.get(column))[0] or b""])
    except _Damaged:
        raise OSError("changed while it was read") from None


class _Damaged(Exception):
    pass


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with open_file(file.location, buffered=True) as stored:
        try:
            yield pq.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports damage as a bare OSError, with no number.
            is_damage = (type(error) is OSError and not error.errno) or not isinstance(error, OSError | MemoryError)
            if not is_damage:
                raise
            fault = _Damaged(brief(error))
        else:
            return
    raise fault  # out here, since open_file would turn it into an OSError


def _rows(parquet: pq.ParquetFile, group: int, columns: list[str]) -> Iterator[dict[str, Any]]:
    sizes = parquet.metadata.row_group(group)
    at_once = min(max(1, BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)), 256)
    for batch in parquet.iter_batches(at_once, [group], columns, use_threads=False):
        yield from batch.to_pylist()


def _media_column(file: File, schema: pa.Schema, modality: Modality, chosen: str | None) -> str:
    def is_media(field: pa.Field) -> bool:
        name = plain_name(field.name)
        if pa.types.is_struct(field.type):
            return field.type.get_field_index("bytes") >= 0 and "image" not in name and f".{name}" not in IMAGES
        return _has_bytes(field.type) and (f".{name}" in MEDIA or name.startswith(("audio", "video")))

    likely = [field.name for field in schema if is_media(field)]
    likely = likely or [f.name for f in schema if plain_name(f.name) in PATH_COLUMNS and not pa.types.is_struct(f.type)]
    return media_column(file.location, schema.names, likely, modality, chosen)


def _has_bytes(kind: pa.DataType) -> bool:
    if kind.num_fields:
        return any(_has_bytes(kind.field(i).type) for i in range(kind.num_fields))
    return "binary" in str(kind)  # plain, large, of a fixed size, as a view or in a dictionary


def _content(cell: Any) -> tuple[bytes | None, Any]:
    """The bytes, and the path."""
    if isinstance(cell, dict):
        return cell.get("bytes"), cell.get("path")
    return (cell, None) if isinstance(cell, bytes) else (None, cell)


def _row(number: int, values: dict[str, Any], column: str) -> Row:
    data, path = _content(values.pop(column))
    # A WebDataset that was converted has a column for each part of a sample.
    text = values.pop("txt") if isinstance(values.get("txt"), str) else ""
    values = (values.pop("json") if isinstance(values.get("json"), dict) else {}) | values
    values = json.loads(json.dumps(values, default=str))  # dates and decimals become text
    if not isinstance(data, bytes):
        row = path_row(f"row {number}", number, {**values, column: path}, column)
    elif len(data) > MAX_MEMBER_BYTES:
        row = Row(str(number), fault=too_large(len(data)))
    else:
        suffix = next((each for each in (split(str(path))[1], f".{plain_name(column)}") if each in MEDIA), "")
        member = Member(number, len(data), suffix, hashlib.sha256(data).hexdigest(), column)
        row = Row(str(number), member=member, columns={"path": path} | values if path else values)
    row.text = text.strip()
    return row
