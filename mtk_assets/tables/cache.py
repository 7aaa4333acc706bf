"""The rows that mtk reuses, by recipe and content digest.

A shard is a Parquet file of rows and its metadata, which says what came of each digest. The metadata is written last,
and a shard without one does not count. Writers share nothing, so any number can fill one cache at once.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from mtk_assets.core.store import Store
from mtk_assets.media.limits import Limits
from mtk_assets.media.versions import decoder_version
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import DIGEST, FORMAT_VERSION, Outcome, Recipe, Stored, from_parquet, to_parquet

# A shard closes at the first of these, which bounds what a killed run loses.
SHARD_SECONDS = 60
SHARD_IDS = 8_000_000

DAMAGED = "cache/damaged.json"  # the files that the last verification found damaged

Rows = list[dict[str, Any]]


class CommitConflict(Exception):
    """The table is not as it was when this run made its plan."""


class ShardMetadata(BaseModel):
    format_version: int = FORMAT_VERSION
    created: float
    decoder: str
    stored: Stored  # the Parquet file
    agreements: dict[str, Agreement]  # by writer: what its checks had found so far
    outcomes: list[Outcome]


def new_name() -> str:
    """For a run or a writer. Names sort by time."""
    return f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"


def known_damage(store: Store) -> set[str]:
    try:
        return set(json.loads(store.read(DAMAGED)))
    except (FileNotFoundError, ValueError):
        return set()


def write_shard(store: Store, shard: str, rows: pa.Table, **fields: Any) -> None:
    data = to_parquet(rows)
    store.write(f"{shard}.parquet", data)
    store.write(f"{shard}.json", ShardMetadata(stored=Stored.of(data), **fields).model_dump_json().encode())


def read_metadata(store: Store, shard: str) -> ShardMetadata | None:
    try:
        return ShardMetadata.model_validate_json(store.read(f"{shard}.json"))
    except (FileNotFoundError, ValueError):
        return None


def read_rows(store: Store, shard: str, metadata: ShardMetadata) -> pa.Table | None:
    """None if they are gone or damaged."""
    with contextlib.suppress(FileNotFoundError):
        if Stored.of(data := store.read(f"{shard}.parquet")) == metadata.stored:
            return from_parquet(data)
    return None


def remove_shard(store: Store, shard: str) -> None:
    store.remove(f"{shard}.json")
    store.remove(f"{shard}.parquet")


def latest_agreements(shards: Iterable[ShardMetadata]) -> dict[str, Agreement]:
    found = [entry for metadata in shards for entry in metadata.agreements.items()]
    return dict(sorted(found, key=lambda entry: entry[1].items))


class Cache:
    """One recipe's shards."""

    def __init__(self, store: Store, recipe: Recipe, columns: Sequence[pa.Field], limits: Limits) -> None:
        self.store, self.folder, self.decoder = store, f"cache/{recipe.digest}", decoder_version(limits)
        self.schema = pa.schema([DIGEST, *columns])
        self.shards: dict[str, ShardMetadata] = {}  # by shard
        self.outcomes: dict[str, Outcome] = {}
        self.shard_of: dict[str, str] = {}
        self.to_retry: dict[str, Outcome] = {}  # the last try of each digest that met a fault not its own

    def refresh(self) -> None:
        """Take in the shards that are new. The sources of a damaged one will be encoded again."""
        for name in known_damage(self.store):
            if name.startswith("cache/"):
                remove_shard(self.store, name.removesuffix(".parquet"))
        sizes = self.store.sizes(self.folder)
        shards = {name.removesuffix(".json") for name in sizes if name.endswith(".json")}
        for shard in sorted(shards - self.shards.keys()):
            if (metadata := read_metadata(self.store, shard)) and sizes.get(f"{shard}.parquet") == metadata.stored.size:
                self._admit(shard, metadata)

    def rows(self, shard: str) -> pa.Table:
        if (rows := read_rows(self.store, shard, self.shards[shard])) is None:
            remove_shard(self.store, shard)
            raise CommitConflict(f"{self.store.where(shard)}.parquet was gone or damaged")
        return rows.cast(self.schema)

    def agreement(self, digests: set[str]) -> Agreement:
        """What the checks found in the runs that encoded these digests."""
        shards = {self.shard_of[digest] for digest in digests}
        return sum(latest_agreements(self.shards[shard] for shard in sorted(shards)).values(), Agreement())

    def withdraw(self, run: str) -> None:
        """Remove all that a run wrote: a fault that shows late may have been there from the start."""
        for name in self.store.names(self.folder):
            if name.startswith(run):
                self.store.remove(f"{self.folder}/{name}")

    def _admit(self, shard: str, metadata: ShardMetadata) -> None:
        self.shards[shard] = metadata
        for outcome in metadata.outcomes:
            if outcome.retry:
                self.to_retry[outcome.digest] = outcome
            # Another decoder may read what this one could not.
            elif outcome.digest not in self.outcomes and (outcome.status == "ok" or metadata.decoder == self.decoder):
                self.outcomes[outcome.digest], self.shard_of[outcome.digest] = outcome, shard


class ShardWriter:
    """One worker's part in a run. Each shard records the `agreement` that the worker's checks have found so far."""

    def __init__(self, cache: Cache, run: str, agreement: Callable[[], Agreement] = Agreement) -> None:
        self.cache, self.name, self.agreement = cache, f"{run}-{uuid.uuid4().hex[:8]}", agreement
        self.shards = 0
        self._open: list[tuple[Outcome, pa.Table]] = []
        self._open_ids, self._opened = 0, time.monotonic()

    def write(self, results: Iterable[tuple[Outcome, Rows]]) -> int:
        """Returns the number of rows. Ctrl-C keeps the sources that were finished."""
        count = 0
        try:
            for outcome, rows in results:
                self._add(outcome, rows)
                count += outcome.rows
        except KeyboardInterrupt:
            self._close_shard()
            raise
        self._close_shard()
        return count

    def _add(self, outcome: Outcome, rows: Rows) -> None:
        rows = rows if outcome.status == "ok" else []
        outcome.rows, outcome.ids = len(rows), sum(len(row.get("ids", ())) for row in rows)
        stamped = [{"digest": outcome.digest, "index": index, **row} for index, row in enumerate(rows)]
        self._open.append((outcome, pa.Table.from_pylist(stamped, self.cache.schema)))
        self._open_ids += outcome.ids
        if self._open_ids >= SHARD_IDS or time.monotonic() - self._opened >= SHARD_SECONDS:
            self._close_shard()

    def _close_shard(self) -> None:
        if self._open:
            outcomes, tables = zip(*self._open, strict=True)
            write_shard(
                self.cache.store,
                f"{self.cache.folder}/{self.name}-{self.shards:06d}",
                pa.concat_tables(tables),
                created=time.time(),
                decoder=self.cache.decoder,
                agreements={self.name: self.agreement()},
                outcomes=outcomes,
            )
            self.shards += 1
        self._open, self._open_ids, self._opened = [], 0, time.monotonic()
