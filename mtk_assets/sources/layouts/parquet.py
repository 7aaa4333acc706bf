"""Read a Parquet or Arrow file in place, as Hugging Face's datasets writes it. A column holds the media, or paths."""

import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mtk_assets.core.files import File, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.fields import MAX_MEMBER_BYTES, PATH_COLUMNS, media_column, path_row, too_large
from mtk_assets.sources.names import IMAGES, MEDIA, split
from mtk_assets.sources.source import Member, Modality, Row
from mtk_assets.sources.texts import plain_name, require_little_text

BATCH_BYTES = 8 << 20  # a row group can be a whole file, so it is never read at once
BASE = b"mtk.base"  # in a file's metadata: the folder that its paths start from


def index(file: File, modality: Modality, chosen: str | None) -> list[Row]:
    """Read a file's rows and hash their media, in one pass. `chosen` names the media's column."""
    rows, text_bytes = list[Row](), 0
    try:
        with _opened(file) as table:
            column = _media_column(file, table.schema, modality, chosen)
            others = [field.name for field in table.schema if field.name != column and not _has_media(field.type)]
            for number, batch in table.batches([column, *others]):
                require_little_text(file.location, text_bytes := text_bytes + batch.select(others).nbytes, number)
                values = batch.select(others).to_pylist() if others else [{} for _ in range(len(batch))]
                for cell, own in zip(batch[column], values, strict=True):
                    rows.append(_row(len(rows), cell, own, column))
    except _Damaged as error:
        cause = f"is cut off, damaged or not {'Arrow' if file.has_suffix('.arrow') else 'Parquet'}: {error}."
    except OverflowError as error:  # Arrow holds dates and durations that Python cannot
        cause = f"has a value that cannot be read ({brief(error)}). Store its column as text."
    else:
        return rows
    kept = f" The {len(rows)} rows before that are kept." if rows else ""
    return [*rows, Row(fault=cause + kept)]


def content_of(file: File, modality: Modality, chosen: str | None) -> Literal["media", "paths"] | InputError:
    """Whether a file holds media or paths, by its schema. One that cannot be read counts as media, to be rejected."""
    if not file.version:
        return "media"
    try:
        with _opened(file) as table:
            column = _media_column(file, table.schema, modality, chosen)
            return "media" if _has_media(table.schema.field(column).type) and table.has_bytes(column) else "paths"
    except _Damaged:
        return "media"
    except InputError as error:
        return error


def base_of(file: File) -> str:
    """The folder that its paths start from."""
    with suppress(_Damaged), _opened(file) as table:
        return (table.schema.metadata or {}).get(BASE, b"").decode() or file.folder
    return file.folder


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """Each member's bytes. They are in the order of their rows, and row groups with none are not read."""
    wanted = {member.position for member in members}
    try:
        with _opened(file) as table:
            for first, batch in table.batches([members[0].column], wanted):
                for number, cell in enumerate(batch[0], first):
                    if number in wanted:
                        yield iter([_content(cell)[0] or b""])
    except _Damaged:
        raise OSError("changed while it was read") from None


Batches = Iterator[tuple[int, pa.RecordBatch]]  # each with the number of its first row


class _Parquet:
    def __init__(self, stored: BinaryIO) -> None:
        self.file = pq.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        self.schema = self.file.schema_arrow
        self.groups = [self.file.metadata.row_group(group) for group in range(self.file.num_row_groups)]

    def batches(self, columns: list[str], wanted: set[int] | None = None) -> Batches:
        end = 0
        for group, sizes in enumerate(self.groups):
            first, end = end, end + sizes.num_rows
            if wanted is None or not wanted.isdisjoint(range(first, end)):
                at_once = min(max(1, BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)), 256)
                for batch in self.file.iter_batches(at_once, [group], columns, use_threads=False):
                    yield first, batch
                    first += len(batch)

    def has_bytes(self, column: str) -> bool:
        """False if its statistics show that the struct's `bytes` is null in every row."""
        chunks = (group.column(place) for group in self.groups for place in range(group.num_columns))
        own = [chunk for chunk in chunks if chunk.path_in_schema == f"{column}.bytes"]
        return not own or not all(chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in own)


class _Arrow:
    """The stream that `save_to_disk` writes. Its batches are read whole."""

    def __init__(self, stored: BinaryIO) -> None:
        stored.seek(8 if stored.read(6) == b"ARROW1" else 0)  # the file format is the stream behind a signature
        self.reader = pa.ipc.open_stream(stored)
        self.schema = self.reader.schema

    def batches(self, columns: list[str], wanted: set[int] | None = None) -> Batches:
        first = 0
        for batch in self.reader:
            yield first, batch.select(columns)
            first += len(batch)

    def has_bytes(self, column: str) -> bool:
        return True


class _Damaged(Exception):
    pass


@contextmanager
def _opened(file: File) -> Iterator[_Parquet | _Arrow]:
    with open_file(file.location, buffered=True) as stored:
        try:
            yield _Arrow(stored) if file.has_suffix(".arrow") else _Parquet(stored)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports damage as a bare OSError, with no number.
            is_damage = (type(error) is OSError and not error.errno) or not isinstance(error, OSError | MemoryError)
            if not is_damage:
                raise
            fault = _Damaged(brief(error))
        else:
            return
        finally:
            pa.default_memory_pool().release_unused()
    raise fault  # out here, since open_file would turn it into an OSError


def _media_column(file: File, schema: pa.Schema, modality: Modality, chosen: str | None) -> str:
    def is_media(field: pa.Field) -> bool:
        name = plain_name(field.name)
        if pa.types.is_struct(field.type):
            parts = {part.name for part in field.type}
            return _is_samples(field.type) or ("bytes" in parts and "image" not in name and f".{name}" not in IMAGES)
        return _has_media(field.type) and (f".{name}" in MEDIA or name.startswith(("audio", "video")))

    likely = [field.name for field in schema if is_media(field)]
    likely = likely or [f.name for f in schema if plain_name(f.name) in PATH_COLUMNS and not pa.types.is_struct(f.type)]
    return media_column(file.location, schema.names, likely, modality, chosen)


def _is_samples(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {"array", "sampling_rate"} <= {part.name for part in kind}


def _has_media(kind: pa.DataType) -> bool:
    if kind.num_fields:
        return _is_samples(kind) or any(_has_media(kind.field(i).type) for i in range(kind.num_fields))
    return "binary" in str(kind)  # plain, large, of a fixed size, as a view or in a dictionary


def _content(cell: pa.Scalar) -> tuple[bytes | None, Any]:
    """The bytes, and the path. Samples become a WAV file."""
    if _is_samples(cell.type) and cell.is_valid and cell["array"].is_valid:
        return _as_wav(cell["array"].values, cell["sampling_rate"].as_py()), cell.get("path", pa.NA).as_py()
    if isinstance(value := cell.as_py(), dict):
        return value.get("bytes"), value.get("path")
    return (value, None) if isinstance(value, bytes) else (None, value)


def _as_wav(values: pa.Array, rate: Any) -> bytes:
    """A WAV file from a list of samples, or one list per channel. Anything else gives no bytes, and is rejected."""
    try:
        samples = values.to_numpy(zero_copy_only=False)
        samples = np.stack(list(samples)) if samples.dtype == object else samples[None]
        samples = samples.T if samples.shape[0] < samples.shape[1] else samples  # (time, channels)
        samples = (samples / 32768 if samples.dtype == np.int16 else samples).astype("<f4")
        frame, rate = 4 * samples.shape[1], int(rate)
        layout = struct.pack("<IHHIIHH", 16, 3, samples.shape[1], rate, rate * frame, frame, 32)
        body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", samples.nbytes) + samples.tobytes()
        return b"RIFF" + struct.pack("<I", len(body)) + body
    except (TypeError, ValueError, IndexError, struct.error):
        return b""


def _row(number: int, cell: pa.Scalar, values: dict[str, Any], column: str) -> Row:
    data, path = _content(cell)
    # A WebDataset that was converted has a column for each part of a sample.
    text = values.pop("txt") if isinstance(values.get("txt"), str) else ""
    values = (values.pop("json") if isinstance(values.get("json"), dict) else {}) | values
    values = json.loads(json.dumps(values, default=str))  # dates and decimals become text
    if not isinstance(data, bytes):
        row = path_row(f"row {number}", number, {**values, column: path}, column)
    elif len(data) > MAX_MEMBER_BYTES:
        row = Row(str(number), fault=too_large(len(data)))
    else:
        suffixes = [".wav"] if _is_samples(cell.type) else [split(str(path))[1], f".{plain_name(column)}"]
        suffix = next((each for each in suffixes if each in MEDIA), "")
        member = Member(number, len(data), suffix, hashlib.sha256(data).hexdigest(), column)
        row = Row(str(number), member=member, columns={"path": path} | values if path else values)
    row.text = text.strip()
    return row
