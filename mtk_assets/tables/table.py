"""Read the published versions of a table."""

import json
import logging
import re
import tempfile
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.digests import digest_of
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.columns import as_table
from mtk_assets.sources.source import MEASURED, Cue, Record
from mtk_assets.tables.format import FORMAT_VERSION, SOURCES, Manifest, StoredPartition, Tally, from_parquet
from mtk_assets.tables.layout import TableStore

if TYPE_CHECKING:
    import duckdb
    import pandas as pd

log = logging.getLogger(__name__)

RECORD_COLUMNS = ["text", "cues", "columns", "media", *MEASURED]
# Formats 1 and 2 list the sources with these columns, and have the texts in a file of their own.
OLD_SOURCE_COLUMNS, RECORDS_FILE = set(SOURCES.names[:8]), "records.parquet"
DATABASE_MEMORY = "1GB"


def manifest_name(version: int) -> str:
    return f"manifests/{version:06d}.json"


class Table:
    def __init__(self, location: str | Path) -> None:
        self.store = TableStore(location)

    def versions(self) -> list[int]:
        return [int(name.removesuffix(".json")) for name in self.store.names("manifests")]

    def newest(self) -> Manifest | None:
        return self.manifest(versions[-1]) if (versions := self.versions()) else None

    def manifest(self, version: int | None = None) -> Manifest:
        """The manifest of a version, by default the newest."""
        versions = self.versions()
        if not versions:
            raise InputError(self.store.location, "holds no published table. Give the folder that has manifests/.")
        if version is not None and version not in versions:
            raise InputError(self.store.location, f"has no version {version}. Its newest is {versions[-1]}.")
        return self._manifest(versions[-1] if version is None else version)

    def manifests(self) -> list[Manifest]:
        """The manifests of all versions, oldest first."""
        return [self._manifest(version) for version in self.versions()]

    def _manifest(self, version: int) -> Manifest:
        name = manifest_name(version)
        try:
            fields = json.loads(self.store.read(name))
            if fields["format_version"] > FORMAT_VERSION:
                cause = f"has format {fields['format_version']}, and this mtk reads up to {FORMAT_VERSION}."
                raise InputError(self.store.where(name), f"{cause} Upgrade mtk.")
            return Manifest.model_validate(fields if fields["format_version"] > 2 else _as_one_partition(fields))
        except (ValueError, KeyError, TypeError) as error:
            cause = f"is damaged ({brief(error)}). Remove it to go back to the version before."
            if not any(folder.startswith(f"{version:06d}-") for folder in self.store.names("versions")):
                cause = "has the name of a manifest, but is not one, and no version has its number. Move it away."
            raise InputError(self.store.where(name), cause) from None

    def parts(self, manifest: Manifest, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """A version's rows, a file at a time. A source's rows are together, in order, in one file."""
        for partition in manifest.partitions:
            if partition.rows or not manifest.rows:  # an empty file only gives the columns
                yield from self.rows_of(manifest, partition, columns)

    def rows_of(
        self, manifest: Manifest, partition: StoredPartition, columns: list[str] | None = None
    ) -> Iterator[pa.Table]:
        for name in partition.row_files:
            yield self._read(f"{manifest.folder}/{name}", columns)

    def rows_by_source(
        self, manifest: Manifest, names: Iterable[str], columns: list[str] | None = None
    ) -> Iterator[tuple[str, pa.Table]]:
        """The rows of each of these sources, in the order in which they are stored."""
        for partition, held in _holding(manifest, names):
            for rows in self.rows_of(manifest, partition, columns and _unique(["source", *columns])):
                rows, start = _only(rows, held), 0
                for name, run in groupby(rows["source"].to_pylist()):
                    yield name, rows.slice(start, count := len(list(run)))
                    start += count

    def source_rows(self, manifest: Manifest, source: str) -> list[dict[str, Any]]:
        for _, rows in self.rows_by_source(manifest, [source]):
            return rows.to_pylist()
        raise InputError(
            self.store.location, f"has no rows for {source!r}. Give the path as its `source` column has it."
        )

    def sources_of(self, manifest: Manifest, partition: StoredPartition, columns: list[str] | None = None) -> pa.Table:
        """A row for each source that was listed, with or without rows."""
        place = f"{manifest.folder}/{partition.sources_file}"
        if manifest.format_version > 2 or (columns and set(columns) <= OLD_SOURCE_COLUMNS):
            return self._read(place, columns)
        stored = self._read(f"{manifest.folder}/{RECORDS_FILE}").to_pylist() if RECORDS_FILE in manifest.files else []
        records, rows = {record["source"]: record for record in stored}, []
        for row in self._read(place).to_pylist():
            record = records.get(row["source"]) or {"text": "", "cues": [], "columns": "{}", "media": row["digest"]}
            rows.append(row | record | {"content": record["media"], "text_fault": ""})
        return pa.Table.from_pylist(rows, SOURCES).select(columns or SOURCES.names)

    def sources(self, manifest: Manifest, columns: list[str] | None = None) -> pa.Table:
        """All the sources, in memory. For a table of any size, use `scan_sources`."""
        return pa.concat_tables(self.sources_of(manifest, partition, columns) for partition in manifest.partitions)

    def scan_sources(
        self, connection: "duckdb.DuckDBPyConnection", manifest: Manifest, columns: list[str]
    ) -> "duckdb.DuckDBPyRelation":
        """Copy these columns of all sources to a database, with each one's `partition`: its place in the manifest."""

        def batches() -> Iterator[pa.RecordBatch]:
            for number, partition in enumerate(manifest.partitions):
                try:
                    rows = self.sources_of(manifest, partition, columns)
                except InputError as error:  # DuckDB would wrap it in an error of its own
                    faults.append(error)
                    return
                yield from rows.append_column("partition", pa.repeat(number, len(rows))).cast(schema).to_batches()

        faults: list[InputError] = []
        schema, name = pa.schema([*map(SOURCES.field, columns), ("partition", pa.int64())]), f"t{uuid.uuid4().hex}"
        connection.from_arrow(pa.RecordBatchReader.from_batches(schema, batches())).create(name)
        if faults:
            raise faults[0]
        return connection.table(name)

    def digests(self, manifest: Manifest, names: Iterable[str] | None = None) -> dict[str, str]:
        """The digest of each source that has rows. `names` chooses sources."""
        return {row["source"]: row["digest"] for row in self._with_rows(manifest, names, ["digest"])}

    def records(self, manifest: Manifest, names: Iterable[str] | None = None) -> dict[str, Record]:
        """The text and columns of each source that has rows. `names` chooses sources."""
        return {row["source"]: record_of(row) for row in self._with_rows(manifest, names, RECORD_COLUMNS)}

    def rejects(self, manifest: Manifest) -> pa.Table:
        return self._read(f"{manifest.folder}/rejects.parquet")

    def text_fault(self, manifest: Manifest) -> str | None:
        """The first reason why a text of the corpus could not be read, with the number of the others."""
        faults = list(manifest.text_faults)
        if partition := next((each for each in manifest.partitions if each.with_text_fault), None):
            listed = self.sources_of(manifest, partition, ["rows", "text_fault"]).to_pylist()
            faults += [row["text_fault"] for row in listed if row["rows"] and row["text_fault"]]
        others = len(manifest.text_faults) + manifest.with_text_fault - 1
        return faults[0] + (f" There are {others} more such faults." if others else "") if faults else None

    def _with_rows(
        self, manifest: Manifest, names: Iterable[str] | None, columns: list[str]
    ) -> Iterator[dict[str, Any]]:
        for partition, held in _holding(manifest, names):
            sources = self.sources_of(manifest, partition, ["source", "rows", *columns])
            yield from _only(sources, held).filter(pc.field("rows") > 0).to_pylist()

    def _read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        try:
            return from_parquet(self.store.read(name), columns)
        except (OSError, pa.ArrowException, ValueError) as error:
            cause = f"cannot be read ({brief(error)}). To repair it, run `mtk status --verify` and tokenize again."
            raise InputError(self.store.where(name), cause) from None


def _as_one_partition(fields: dict[str, Any]) -> dict[str, Any]:
    """A manifest of format 1 or 2. Those of mtk 0.1 have no `row_sums`, and kept no texts."""
    keeps_texts = bool(fields.get("row_sums"))
    fields["with_rows"] = fields["sources"] - fields["skipped"] - fields["rejected"]
    whole = {
        **{name: value for name, value in fields.items() if name in Tally.model_fields},
        "name": "",
        "digest": digest_of(fields["files"]),
        "sources_file": "sources.parquet",
        "row_files": [f"rows/{part}" for part in fields["parts"]],
    }
    return fields | {"partitions": [whole], "keeps_texts": keeps_texts}


def _holding(manifest: Manifest, names: Iterable[str] | None) -> Iterator[tuple[StoredPartition, list[str] | None]]:
    """Each partition whose range has any of these names, with those names. None stands for all names."""
    wanted = None if names is None else sorted(set(names))
    for partition in manifest.partitions:
        if wanted is None:
            yield partition, None
        elif held := wanted[bisect_left(wanted, partition.first) : bisect_right(wanted, partition.last)]:
            yield partition, held


def _only(rows: pa.Table, names: list[str] | None) -> pa.Table:
    return rows if names is None else rows.filter(pc.field("source").isin(pa.array(names, pa.string())))


def record_of(row: dict[str, Any]) -> Record:
    """The record in a row of `Table.sources_of`."""
    cues = tuple(Cue(**cue) for cue in row["cues"])
    measured = {} if row["seconds"] is None else {name: row[name] for name in MEASURED}
    return Record(row["text"], cues, json.loads(row["columns"]), row["media"], measured)


@contextmanager
def database() -> "Iterator[duckdb.DuckDBPyConnection]":
    """For questions about a whole table. What does not fit its memory goes to a temporary folder."""
    import duckdb  # takes a tenth of a second

    with (
        tempfile.TemporaryDirectory(prefix="mtk-") as folder,
        duckdb.connect(config={"memory_limit": DATABASE_MEMORY, "temp_directory": folder}) as connection,
    ):
        yield connection


def table_and_version(given: str | Path) -> tuple[Table, int | None]:
    """Parse TABLE or TABLE@VERSION. If a table has that whole name, no version is split off."""
    match = re.fullmatch(r"(.+)@([0-9]{1,18})", str(given))
    if match and not Table(given).versions():
        return Table(match[1]), int(match[2])
    return Table(given), None


def read_table(
    location: str | Path,
    version: int | None = None,
    *,
    columns: Iterable[str] | None = None,
    sources: Iterable[str] | None = None,
) -> "pd.DataFrame":
    """The rows of a table, by source and time. The default version is the newest.

    `columns` and `sources` choose what is kept, so a part of a table that is larger than memory can be read.
    Example: `read_table("tokens/speech", columns=["start", "ids"], sources=["talks/a.wav"])`.
    """
    import pandas as pd

    table, order = Table(location), ["source", "index"]
    manifest = table.manifest(version)
    chosen = None if columns is None else _unique(columns)
    wanted = None if sources is None else _unique(sources)
    if wanted is not None:
        _require_among(location, "source", wanted, table.sources(manifest, ["source"])["source"].to_pylist())
    if chosen is not None:
        _require_among(location, "column", chosen, next(table.parts(manifest)).column_names)
    parts = table.parts(manifest, None if chosen is None else _unique([*order, *chosen]))
    # Joined and sorted in pandas, since one Arrow list column holds at most 2**31 values.
    rows = pd.concat(_only(part, wanted).to_pandas() for part in parts).sort_values(order, ignore_index=True)
    if "ids" in rows and (codebooks := manifest.recipe.codebooks) > 1:
        rows["ids"] = rows["ids"].map(lambda ids: np.asarray(_Frames(ids, codebooks)))
    return rows if chosen is None else rows[chosen]


@dataclass(slots=True)
class _Frames:
    """The `base` of a row's ids. They stay a plain, flat array, and `decode` can still find the size of a frame."""

    ids: np.ndarray
    codebooks: int

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self.ids.__array_interface__


def codebooks_of(ids: object) -> int | None:
    """The size of a frame, if these are a row's ids from `read_table`, or a slice of them."""
    while isinstance(ids, np.ndarray):
        ids = ids.base
    return ids.codebooks if isinstance(ids, _Frames) else None


def _unique(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _require_among(location: str | Path, kind: str, names: list[str], present: list[str]) -> None:
    if unknown := sorted(set(names) - set(present)):
        some = ", ".join(present[:12]) + (" and more" if len(present) > 12 else "")
        raise InputError(location, f"has no {kind} {unknown[0]!r}. It has {some}.")


def read_sources(location: str | Path, version: int | None = None) -> "pd.DataFrame":
    """A row for each source that has ids: `source`, `text`, the corpus's own columns, and `cues` if any has subtitles.

    Audio also has `seconds`, `peak_db`, `rms_db`, `clipped_share` and `chars_per_second`.
    Example: `read_table("tokens/speech").merge(read_sources("tokens/speech"), on="source")`.
    """
    table = Table(location)
    records = table.records(manifest := table.manifest(version))
    if not manifest.keeps_texts:
        log.warning("%s: keeps no texts. If its sources have any, tokenize again: nothing is encoded.", location)
    frame = as_table(records).to_pandas()
    if any(record.cues for record in records.values()):
        frame["cues"] = [[cue._asdict() for cue in record.cues] for record in records.values()]
    return frame


def read_rejects(location: str | Path, version: int | None = None) -> "pd.DataFrame":
    """The sources that could not be read, each with its cause."""
    table = Table(location)
    return table.rejects(table.manifest(version)).to_pandas()
