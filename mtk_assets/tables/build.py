"""Build a partition: scan it, have the rows that the cache lacks made, and write its files in the next version.

This runs in the worker that takes the partition. The driver gets only the counts and the files' names.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from mtk_assets.core.digests import digest_of
from mtk_assets.core.prefetch import prefetch
from mtk_assets.errors import InputError, MtkError, Unsuitable, brief
from mtk_assets.media.blocks import MIXED
from mtk_assets.media.limits import Limits
from mtk_assets.redaction import redacted
from mtk_assets.sources.names import split_channel, whole_file
from mtk_assets.sources.partitions import Partition, Scanned
from mtk_assets.sources.source import DEFAULT_OPTIONS, MEASURED, Modality, ReadOptions, Source, with_pace
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.cache import Cache, Cached, CommitConflict, Run
from mtk_assets.tables.format import (
    LAST_NAME,
    RECIPE,
    SOURCE,
    SOURCES,
    SOURCES_FOLDER,
    STAND_IN,
    Manifest,
    Outcome,
    Recipe,
    Stored,
    StoredPartition,
    hex_sum,
    row_digests,
    to_parquet,
)
from mtk_assets.tables.measuring import add_measurements
from mtk_assets.tables.table import Table

FILE_IDS = 8_000_000  # a partition with more has several files of rows
EXAMPLES = 10  # how many rejected or skipped sources the log names

# Puts each source's outcome in the cache. It raises Mismatch if what it has written cannot be trusted.
Fill = Callable[[Cache, list[Source]], object]
# Builds the partitions, in any order and in any process.
Build = Callable[["Builder", list[Partition]], Generator["Built", None, None]]
SourceRow = dict[str, Any]  # a source's row in a version's list of sources


class UpstreamCheck(Protocol):
    """Another implementation, which a table's ids must match."""

    @property
    def name(self) -> str: ...

    def verify(self, cases: list[tuple[Source, np.ndarray]]) -> Agreement:
        """Compare the ids of each source's first row. Raises CheckFailed if it cannot run, Mismatch if they differ."""


@dataclass(frozen=True)
class RowProducer:
    """What a table needs from whoever makes its rows."""

    recipe: Recipe
    modality: Modality
    columns: Sequence[pa.Field]
    limits: Limits
    build: Build
    weights: str | None = None
    weights_from: dict[str, str | None] | None = None
    upstream_check: UpstreamCheck | None = None
    is_reference: bool = True  # else only a sample of its rows is checked
    options: ReadOptions = DEFAULT_OPTIONS
    measures: bool = False  # whether its sources are audio, which gets the measured columns


def in_this_process(fill: Fill) -> Build:
    """Make a `RowProducer.build` that uses no workers."""
    return lambda builder, partitions: builder.build_all(partitions, fill)


class Plan(NamedTuple):
    """All that a worker needs to know of the table."""

    table: str
    run: Run
    folder: str | None  # of the next version. With None, only the cache is filled.
    previous: int | None  # the newest version


class Built(NamedTuple):
    partition: StoredPartition
    files: dict[str, Stored]  # by their names under the version's folder
    encoded: int  # the sources whose rows this run made
    rows_encoded: int
    examples: list[tuple[str, Outcome]]  # some sources without rows
    warnings: list[str]
    is_final: bool  # False if a later run could get another result from the same files


class Builder:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.table = plan, Table(plan.table)
        self.cache = Cache(self.table.store, plan.run)

    def build_all(self, partitions: list[Partition], fill: Fill | None) -> Generator[Built, None, None]:
        with closing(self.scan(partitions)) as scans:
            for partition, scanned in scans:
                yield self.build(partition, scanned, fill)

    def scan(self, partitions: list[Partition]) -> Generator[tuple[Partition, Scanned], None, None]:
        """Scan the partitions. The next one is hashed while the caller encodes this one."""
        scans = ((partition, partition.scan(self.table.store)) for partition in partitions)
        return prefetch(scans) if partitions[1:] else scans

    def missing(self, sources: list[Source]) -> list[Source]:
        """The sources to encode, one for each uncached digest. Cached ones get their measurements and channel."""
        if self.plan.run.measures:
            add_measurements(self.cache, sources)
        wanted = {source.digest: source for source in sources if not source.error}
        known = self.cache.find(wanted)
        return [source for digest, source in wanted.items() if digest not in known]

    def build(self, partition: Partition, scanned: Scanned, fill: Fill | None) -> Built:
        """Encode what the cache lacks, and write the partition. With no `fill`, other jobs must have encoded it."""
        missing = self.missing(scanned.sources)
        for _ in range(2):  # a source may share its digest with another until its channel is chosen
            if missing and fill:
                fill(self.cache, missing)
                missing = self.missing(scanned.sources)
        if missing and fill:
            raise MtkError(f"{self.table.store.where(self.cache.folder)}: lacks what this run wrote. Run again.")
        if missing:
            raise MtkError(
                f"{self.table.store.location}: some sources, such as {missing[0].name}, have no rows by this recipe "
                "yet, so nothing was published. Run every job of --shard I/N to its end with the same settings, "
                "or leave --commit out to encode them here."
            )
        found = self.cache.find(source.digest for source in scanned.sources if not source.error)
        entries = {
            source.name: _entry(source, found.get(source.digest), partition.options) for source in scanned.sources
        }
        found |= self._keep_earlier_rows(partition, scanned.sources, entries)
        return self._record(partition, scanned, [entries[name] for name in sorted(entries)], found)

    def _keep_earlier_rows(
        self, partition: Partition, sources: list[Source], entries: dict[str, SourceRow]
    ) -> dict[str, Cached]:
        """Let a source that met an I/O error keep its previous rows and text. Returns where those rows are cached.

        So do the sources in a folder, shard or file that cannot be listed now. Nothing is kept if the table was read
        by other options, since it may be of another channel or text column, or be what --where now leaves out.
        """
        retried = sorted(name for name, entry in entries.items() if entry["retry"])
        previous = self._previous if retried else None
        harmless = {name: getattr(partition.options, name) for name in ("limit", "allow_missing_text")}
        if not previous or ReadOptions(**previous.options | harmless) != partition.options:
            return {}
        # A folder of frames that was listed holds no other sources. What looks like a segment may be a whole clip.
        unread = (s.name for s in sources if isinstance(s.error, OSError) and not (s.is_folder and s.files))
        unlisted = {holder: entries[name] for name in unread for holder in (name, whole_file(name))}
        earlier: dict[str, SourceRow] = {}
        for stored in previous.partitions:
            if stored.first <= retried[-1] + LAST_NAME and stored.last >= whole_file(retried[0]):
                with suppress(InputError):  # a damaged list has nothing to keep
                    earlier |= {row["source"]: row for row in self.table.sources_of(previous, stored).to_pylist()}
        kept = {}
        for name, old in earlier.items():
            holders = [split_channel(name)[0], *map(str, PurePosixPath(name).parents)]
            now = entries.get(name) or next((unlisted[holder] for holder in holders if holder in unlisted), None)
            if old["rows"] and now and now["retry"]:
                kept[name] = old | {key: now[key] for key in ("status", "cause", "retry")}
        found = self.cache.find(old["digest"] for old in kept.values())
        found = {digest: cached for digest, cached in found.items() if cached.outcome.rows}
        for name, old in kept.items():
            if cached := found.get(old["digest"]):
                entries[name] = old | {"rows": cached.outcome.rows, "ids": cached.outcome.ids}
        return found

    @cached_property
    def _previous(self) -> Manifest | None:
        return self.table.manifest(self.plan.previous) if self.plan.previous else None

    def _record(
        self, partition: Partition, scanned: Scanned, entries: list[SourceRow], found: dict[str, Cached]
    ) -> Built:
        held = [entry for entry in entries if entry["rows"]]
        used = {entry["digest"]: found[entry["digest"]] for entry in held}
        made = [cached.outcome for cached in used.values() if self.cache.made_now(cached.shard)]
        listed, files, row_sum = digest_of([partition.name, entries]), dict[str, Stored](), ""
        if self.plan.folder:
            files, row_sum = self._write(listed[:16], entries, held, found)
        statuses, (agreement, sampled) = Counter(entry["status"] for entry in entries), self.cache.checks_of(used)
        stored = StoredPartition(
            name=partition.name,
            digest=digest_of([listed, row_sum]),
            row_sum=row_sum,
            first=entries[0]["source"] if entries else "",
            last=entries[-1]["source"] if entries else "",
            sources_file=next(iter(files), ""),
            row_files=list(files)[1:],
            memo=partition.memo,
            lacks=scanned.lacks,
            sources=len(entries),
            skipped=statuses["skipped"],
            rejected=statuses["rejected"],
            retry=sum(entry["retry"] for entry in entries),
            rows=sum(entry["rows"] for entry in held),
            ids=sum(entry["ids"] for entry in held),
            with_rows=len(held),
            with_text=sum(bool(entry["text"]) for entry in held),
            with_text_fault=sum(bool(entry["text_fault"]) for entry in held),
            notes=Counter(note for entry in entries for note in entry["notes"]),
            agreement=agreement,
            sampled=sampled,
        )
        examples = [
            (entry["source"], Outcome(entry["digest"], entry["status"], entry["cause"]))
            for status in ("rejected", "skipped")
            for entry in islice((entry for entry in entries if entry["status"] == status), EXAMPLES)
        ]
        is_final = not (stored.retry or scanned.may_change)
        return Built(stored, files, len(made), sum(each.rows for each in made), examples, scanned.warnings, is_final)

    def _write(
        self, key: str, entries: list[SourceRow], held: list[SourceRow], found: dict[str, Cached]
    ) -> tuple[dict[str, Stored], str]:
        """Write the list of sources, and then the rows. Returns the files, and the partition's `row_sum`."""
        files, records = {}, [[entry[name] for name in ("source", "text", "cues", "columns")] for entry in held]

        def write(name: str, rows: pa.Table) -> None:
            self.table.store.write(f"{self.plan.folder}/{name}", data := to_parquet(rows))
            files[name] = Stored.of(data)

        write(f"{SOURCES_FOLDER}/part-{key}.parquet", pa.Table.from_pylist(entries, SOURCES))
        total = sum(int(digest_of(record), 16) for record in records if record[1:] != ["", [], "{}"])
        for number, rows in enumerate(self._rows(held, found)):
            write(f"rows/part-{digest_of([key, number])[:16]}.parquet", rows)
            total += sum(int.from_bytes(digest) for digest in row_digests(rows))
        return files, hex_sum([total])

    def _rows(self, held: list[SourceRow], found: dict[str, Cached]) -> Iterator[pa.Table]:
        """The rows, a file at a time. With no rows there is one empty file, from which readers get the columns."""
        by_shard = defaultdict(list)
        for entry in held:
            by_shard[found[entry["digest"]].shard].append(entry)
        pieces, ids = [_named(self.cache.schema.empty_table(), [])], 0
        for shard, entries in sorted(by_shard.items()):
            if ids >= FILE_IDS:
                yield self._with_recipe(pa.concat_tables(pieces))
                pieces, ids = [], 0
            pieces.append(_named(self.cache.rows(shard), entries))
            ids += sum(entry["ids"] for entry in entries)
        yield self._with_recipe(pa.concat_tables(pieces))

    def _with_recipe(self, rows: pa.Table) -> pa.Table:
        recipe = self.plan.run.recipe
        rows = rows.append_column(RECIPE, pa.repeat(recipe.digest, len(rows)))
        return rows.append_column(STAND_IN, pa.repeat(recipe.stand_in, len(rows))) if recipe.checkpoint else rows


def _entry(source: Source, cached: Cached | None, options: ReadOptions) -> SourceRow:
    outcome = record_fault(Outcome(""), source.error) if source.error else cached and cached.outcome
    if not outcome:
        raise CommitConflict(f"another job removed the cached rows of {source.name}")
    if source.origin and outcome.cause:
        outcome = replace(outcome, cause=f"{source.origin}: {outcome.cause}")
    record, measured = source.record, dict[str, float | None]()
    if source.measured and outcome.rows:
        measured = with_pace(vars(source.measured), record.text)
    is_mixed = (options.channel, source.channel) == ("auto", "mix")
    return {
        "source": source.name,
        **{name: getattr(outcome, name) for name in ("digest", "status", "cause", "rows", "ids", "retry")},
        "notes": [*outcome.notes, *filter(None, [source.note, is_mixed and MIXED])],
        "text": record.text,
        "cues": [cue._asdict() for cue in record.cues],
        "columns": redacted(json.dumps(record.columns)),
        "media": record.media,
        "content": source.content,
        "text_fault": str(source.text_fault or "").encode(errors="backslashreplace").decode(),
        **{name: measured.get(name) for name in MEASURED},
    }


def _named(rows: pa.Table, entries: list[SourceRow]) -> pa.Table:
    """The cached rows of these sources, under their names."""
    places = defaultdict(list)
    for place, digest in enumerate(rows["digest"].to_pylist()):
        places[digest].append(place)
    taken = [(entry["source"], place) for entry in entries for place in places[entry["digest"]]]
    rows = rows.take(pa.array([place for _, place in taken], pa.int64()))
    return rows.add_column(0, SOURCE, pa.array([name for name, _ in taken], pa.string()))


@contextmanager
def reading(source: Source, outcome: Outcome) -> Iterator[None]:
    """Record in `outcome` why a source could not be read, and go on."""
    try:
        try:
            yield
        finally:
            source.require_unchanged()  # else neither rows nor a fault belong to its digest
    except (InputError, OSError) as error:
        record_fault(outcome, error)


def record_fault(outcome: Outcome, error: InputError | OSError) -> Outcome:
    outcome.status = "skipped" if isinstance(error, Unsuitable) else "rejected"
    if isinstance(error, InputError):
        outcome.cause = error.cause
    else:
        outcome.cause, outcome.retry = f"cannot be read: {brief(error)}. The next run tries again.", True
    return outcome
