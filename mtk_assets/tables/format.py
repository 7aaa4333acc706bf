"""What a table stores. docs/tables.md describes it for readers."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from mtk_assets.core.digests import digest_of
from mtk_assets.media.blocks import Measurements
from mtk_assets.sources.source import MEASURED
from mtk_assets.tables.agreement import Agreement

FORMAT_VERSION = 3

LAST_NAME = "\U0010ffff"  # sorts after every name
Status = Literal["ok", "skipped", "rejected"]


class Recipe(BaseModel, frozen=True):
    """All that decides a table's rows. Rows of two recipes never mix."""

    name: str
    code_version: int  # raised only when rows change
    preprocessing: dict[str, str | int]
    checkpoint: str | None = None  # the digest of the encoder's files
    stand_in: bool = False
    codebook_size: int | None = None
    precision: str | None = None
    # In fp32 every path and device gives the same ids, so these are set only for a lossy precision.
    path: str | None = None
    device: str | None = None

    @property
    def codebooks(self) -> int:
        """The ids in a frame. A row holds them frame after frame."""
        return int(self.preprocessing.get("codebooks", 1))

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(exclude_none=True))[:16]


class UpstreamResult(BaseModel, frozen=True):
    """A comparison of the table's ids with another implementation's."""

    by: str
    agreement: Agreement


class Stored(BaseModel, frozen=True):
    """A file as it was written."""

    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Stored":
        return cls(size=len(data), sha256=hashlib.sha256(data).hexdigest())


class Tally(BaseModel, frozen=True):
    """The counts of a partition or of a whole version."""

    sources: int = 0
    skipped: int = 0
    rejected: int = 0
    retry: int = 0  # the rejects that the next run tries again
    rows: int = 0
    ids: int = 0
    with_rows: int = 0  # sources with rows
    with_text: int = 0  # sources with rows and a text
    with_text_fault: int = 0
    notes: dict[str, int] = {}  # how many sources have each
    agreement: Agreement = Agreement()  # with the reference path, over the rows that were compared with it
    sampled: bool = False  # whether any row was made by another path than the reference

    @staticmethod
    def total(tallies: "Sequence[Tally]") -> "Tally":
        counts = [name for name, field in Tally.model_fields.items() if field.annotation is int]
        return Tally(
            **{name: sum(getattr(tally, name) for tally in tallies) for name in counts},
            notes=sum((Counter(tally.notes) for tally in tallies if tally.notes), Counter()),
            agreement=sum((tally.agreement for tally in tallies if tally.agreement.items), Agreement()),
            sampled=any(tally.sampled for tally in tallies),
        )


class StoredPartition(Tally, frozen=True):
    """The sources of one input shard, or of one group of loose files or manifest rows, and their rows."""

    name: str
    digest: str  # of its sources, with their texts, columns and rows
    row_sum: str = ""  # the sum of the digests of its rows and texts, so that the total ignores partitioning
    first: str = ""  # the range of its sources' names
    last: str = LAST_NAME
    sources_file: str  # under the version's folder
    row_files: list[str]
    memo: str = ""  # the folder of the cache that remembers what was read of its files
    lacks: list[str] = []  # the columns that --where names and none of its sources has

    @property
    def files(self) -> list[str]:
        return [self.sources_file, *self.row_files]


class Manifest(Tally, frozen=True):
    """One published version. One of format 1 or 2 is read as a single partition."""

    format_version: int
    version: int
    created: datetime
    folder: str  # under the table's root
    recipe: Recipe
    weights: str | None  # the checkpoint's label, for people
    weights_from: dict[str, str | None] | None = None  # the settings that find it. Formats 1 and 2 have none.
    source_root: str  # a folder, a file or a pattern
    source_base: str | None = None  # format 1 has none
    options: dict[str, Any] = {}  # those by which the sources were read, other than the defaults
    digest: str  # of the recipe, the rows and the texts
    witnessed: UpstreamResult | None
    keeps_texts: bool = True  # mtk 0.1 kept none
    text_faults: list[str] = []  # the first few of the corpus's metadata files
    partitions: list[StoredPartition]
    files: dict[str, Stored]  # all under the folder

    def only(self, is_wanted: Callable[[StoredPartition], bool]) -> "Manifest":
        """A copy with only some of the partitions, for reading them. The counts stay those of the whole."""
        return self.model_copy(update={"partitions": list(filter(is_wanted, self.partitions))})

    @property
    def base(self) -> str:
        """The folder that the sources' names start from."""
        return self.source_base or self.source_root

    @property
    def evidence(self) -> str:
        """Why these ids can be trusted, in words."""
        own = "made by the reference path"
        if self.agreement.items:
            own = f"against the reference path, {self.agreement}"
        elif self.sampled:
            own = "its runs passed their checks, on sources that this version does not hold"
        other = f"; against {self.witnessed.by}, {self.witnessed.agreement}" if self.witnessed else ""
        return own + other if self.rows else "no rows to check"


@dataclass
class Outcome:
    """The result of encoding one digest. `cause` names no path, since the file may be renamed."""

    digest: str
    status: Status = "ok"
    cause: str = ""
    notes: list[str] = field(default_factory=list)
    rows: int = 0
    ids: int = 0
    retry: bool = False  # the fault was not the file's, so the next run tries again
    measured: Measurements | None = None  # of audio
    decode_only: bool = False  # it was decoded only to be measured, and any rows belong to another outcome


def column(name: str, kind: pa.DataType, description: str) -> pa.Field:
    return pa.field(name, kind, metadata={"description": description})


SOURCE = column("source", pa.string(), "The path under the source folder.")
DIGEST = column("digest", pa.string(), "SHA-256 of the source's content, with its span and channel if it has any.")
TIME_COLUMNS = [
    column("index", pa.int32(), "The row's place in its source, from 0."),
    column("start", pa.float64(), "Seconds on the source's clock."),
    column("duration", pa.float64(), "Seconds of the source in this row, without padding."),
]
IDS = column("ids", pa.list_(pa.int32()), "Token ids, with no offset.")
RECIPE = column("recipe", pa.string(), "Digest of all that decided the rows.")
STAND_IN = column("stand_in", pa.bool_(), "True if stand-in weights made the ids, which no real model shares.")

SOURCES_FOLDER = "sources.parquet"  # pandas reads a folder as it does a file
# One row for each source that was listed. A source with `retry` keeps the digest, rows and text that it had before.
SOURCES = pa.schema(
    [
        SOURCE,
        DIGEST,
        ("status", pa.string()),
        ("cause", pa.string()),
        ("notes", pa.list_(pa.string())),
        ("rows", pa.int64()),
        ("ids", pa.int64()),
        ("retry", pa.bool_()),
        ("text", pa.string()),
        ("cues", pa.list_(pa.struct([("start", pa.float64()), ("end", pa.float64()), ("text", pa.string())]))),
        ("columns", pa.string()),  # a JSON object
        ("media", pa.string()),  # the digest of its content and span, which a video and its own audio share
        ("content", pa.string()),  # the digest of its file alone, which a recording's segments and channels share
        ("text_fault", pa.string()),  # why its text cannot be read
        *((name, pa.float64()) for name in MEASURED),  # null for video
    ]
)


def hex_sum(digests: Iterable[int]) -> str:
    return f"{sum(digests) % 2**256:064x}"


def row_digests(rows: pa.Table) -> Iterator[bytes]:
    """The SHA-256 of each row's values, however they are stored."""
    has_ids = IDS.name in rows.column_names
    others = (rows.drop_columns(IDS.name) if has_ids else rows).to_pylist()
    for row, ids in zip(others, rows[IDS.name].to_numpy() if has_ids else [b""] * len(rows), strict=True):
        yield hashlib.sha256(json.dumps(row, sort_keys=True).encode() + bytes(ids)).digest()


def to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue().to_pybytes()


def from_parquet(data: bytes, columns: list[str] | None = None) -> pa.Table:
    """Read with no threads: one of Arrow's could free `data` while Python exits, which aborts the process."""
    file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False, page_checksum_verification=True)
    return file.read(columns, use_threads=False)
