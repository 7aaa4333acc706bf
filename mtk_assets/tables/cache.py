"""The rows that mtk reuses, by recipe and content digest. Writers share no file, so any number can work at once."""

import math
import time
import uuid
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.media.limits import CONCEALED, Limits, decoder_version
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import DIGEST, Outcome, Recipe
from mtk_assets.tables.shards import (
    ShardMetadata,
    known_damage,
    latest_agreements,
    read_metadata,
    read_rows,
    remove_shard,
    run_start,
    write_shard,
)

# A shard closes at the first of these, which bounds what a killed run loses.
SHARD_SECONDS = 60
SHARD_IDS = 8_000_000

FAILED_CHECK = "failed-check"  # in a recipe's folder: the time of its last failed check. It is never removed.

Rows = list[dict[str, Any]]


class CommitConflict(Exception):
    """The table is not as it was when this run made its plan."""


def last_failure(store: Store, folder: str) -> int:
    """When a check of this folder's recipe last failed, in nanoseconds. 0 if none ever has."""
    try:
        return int(store.read(f"{folder}/{FAILED_CHECK}"))
    except FileNotFoundError:
        return 0
    except ValueError:
        cause = "is damaged, so no row beside it can be trusted. Remove its whole folder."
        raise InputError(store.where(f"{folder}/{FAILED_CHECK}"), cause) from None


class Cache:
    """One recipe's shards."""

    def __init__(
        self, store: Store, recipe: Recipe, columns: Sequence[pa.Field], limits: Limits, for_reference: bool = False
    ) -> None:
        self.store, self.recipe, self.folder = store, recipe, f"cache/{recipe.digest}"
        self.schema, self.decoder = pa.schema([DIGEST, *columns]), decoder_version(limits)
        self.conceals = limits.conceals
        self.shards: dict[str, ShardMetadata] = {}  # by name
        self.outcomes: dict[str, Outcome] = {}  # by digest
        self.shard_of: dict[str, str] = {}  # by digest
        self.to_retry: dict[str, Outcome] = {}  # by digest: its last fault that was the machine's, not the file's
        self.failure = last_failure(store, self.folder)
        # Never later than now: another host's clock may have timed the failure, and a run must trust its own rows.
        self._suspect_before = math.inf if self.failure and for_reference else min(self.failure, time.time_ns())
        self.published: set[str] = set()  # shards that are known to hold published rows alone

    def is_suspect(self, shard: str, metadata: ShardMetadata) -> bool:
        """Whether a failed check casts doubt on a shard: it was only sampled, and may hold unpublished rows.

        That holds for runs that began before the failure. A run on the reference path doubts later ones too.
        """
        return metadata.sampled and shard not in self.published and run_start(shard) < self._suspect_before

    def listing(self, known: Container[str] = ()) -> dict[str, ShardMetadata]:
        """The whole shards that are in the store now, oldest first, except the `known` ones."""
        sizes = self.store.sizes(self.folder)
        names = sorted(name.removesuffix(".json") for name in sizes if name.endswith(".json"))
        found = ((name, read_metadata(self.store, name)) for name in names if name not in known)
        return {name: shard for name, shard in found if shard and sizes.get(f"{name}.parquet") == shard.stored.size}

    def refresh(self) -> None:
        """Take in the shards that are new. The sources of a damaged one will be encoded again."""
        for name in known_damage(self.store):
            if name.startswith("cache/"):
                remove_shard(self.store, name.removesuffix(".parquet"))
        for shard, metadata in self.listing(self.shards).items():
            if not self.is_suspect(shard, metadata):
                self._admit(shard, metadata)

    def forget_rejects(self) -> None:
        """So that this run tries them again."""
        self.outcomes = {digest: outcome for digest, outcome in self.outcomes.items() if outcome.status != "rejected"}

    def rows(self, shard: str) -> pa.Table:
        if (rows := read_rows(self.store, shard, self.shards[shard])) is None:
            remove_shard(self.store, shard)
            raise CommitConflict(f"{self.store.where(shard)}.parquet was gone or damaged")
        return rows.cast(self.schema)

    def checks_of(self, digests: set[str]) -> tuple[Agreement, bool]:
        """What the checks found in these sources, and whether another path than the reference made any of them."""
        held = defaultdict(set)
        for digest in digests:
            held[self.shard_of[digest]].add(digest)
        agreements = latest_agreements(self.shards[shard].agreements_of(held[shard]) for shard in sorted(held))
        return sum(agreements.values(), Agreement()), any(self.shards[shard].sampled for shard in held)

    def _admit(self, shard: str, metadata: ShardMetadata) -> None:
        """A digest's first rows stand. Until it has rows, its last outcome does."""
        self.shards[shard] = metadata
        for outcome in metadata.outcomes:
            if CONCEALED in outcome.notes and outcome.rows and not self.conceals:
                continue
            if outcome.retry:
                self.to_retry[outcome.digest] = outcome
            elif (earlier := self.outcomes.get(outcome.digest)) and earlier.status == "ok":
                continue
            elif outcome.status == "ok" or metadata.decoder == self.decoder:  # another decoder may read the file
                self.outcomes[outcome.digest], self.shard_of[outcome.digest] = outcome, shard


class ShardWriter:
    """One worker's part in a run. `checked` is what its check has found by digest, or None on the reference path."""

    def __init__(self, cache: Cache, run: str, checked: Mapping[str, Agreement] | None = None) -> None:
        self.cache, self.name, self.checked = cache, f"{run}-{uuid.uuid4().hex[:8]}", checked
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
            checked = self.checked or {}
            write_shard(
                self.cache.store,
                f"{self.cache.folder}/{self.name}-{self.shards:06d}",
                pa.concat_tables(tables),
                created=time.time(),
                decoder=self.cache.decoder,
                sampled=self.checked is not None,
                agreements={o.digest: checked[o.digest] for o in outcomes if o.rows and o.digest in checked},
                outcomes=outcomes,
            )
            self.shards += 1
        self._open, self._open_ids, self._opened = [], 0, time.monotonic()
