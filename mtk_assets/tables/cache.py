"""The rows that mtk reuses, by recipe and content digest. Writers share no file, so any number can work at once."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from mtk_assets.core.digests import READERS
from mtk_assets.core.store import Store
from mtk_assets.errors import MtkError
from mtk_assets.media.blocks import Measurements
from mtk_assets.media.limits import CONCEALED, MAYBE_FALSE_GAPS, UNLIKE_FRAMES, Limits, decoder_version
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import DIGEST, Outcome, Recipe
from mtk_assets.tables.shards import (
    SHARD_SOURCES,
    ShardMetadata,
    keys_of,
    latest_agreements,
    read_keys,
    read_metadata,
    read_rows,
    remove_shard,
    write_shard,
)

# A shard closes at the first of these, or at SHARD_SOURCES. That bounds what a killed run loses.
SHARD_SECONDS = 60
SHARD_IDS = 8_000_000

PUBLISHED = "published-shards"  # a file with the mark of a failed check, then the shards that were cleared after it
SHARD_BITS = np.uint64(2**24 - 1)  # an index entry is 40 bits of a digest, and 24 for the number of its shard

Rows = list[dict[str, Any]]
# Which cached failures a run accepts without trying again: bad files, none, or bad files and I/O errors.
Accepts = Literal["rejects", "nothing", "retries"]


class CommitConflict(MtkError):
    """The table is not as it was when this run made its plan."""


class Run(NamedTuple):
    """What a run's driver and all its workers agree on."""

    name: str
    recipe: Recipe
    columns: Sequence[pa.Field]
    limits: Limits
    is_reference: bool = True
    failure: str = ""  # the mark of the recipe's last failed check, as the driver saw it at the start
    accepts: Accepts = "rejects"
    measures: bool = False  # whether its sources are audio, which gets the measured columns

    @property
    def folder(self) -> str:
        return f"cache/{self.recipe.digest}"

    def doubts(self, metadata: ShardMetadata) -> bool:
        """Whether the last failed check casts doubt on a shard that was only sampled.

        It does if the shard's run began before that failure. A run on the reference path doubts later ones too.
        """
        return bool(self.failure) and metadata.sampled and (self.is_reference or metadata.failure != self.failure)


class Cached(NamedTuple):
    outcome: Outcome
    shard: str


class Cache:
    """One recipe's shards, as one run sees them. It holds 8 bytes for each source, and reads the rest when asked."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run, self.folder = store, run, run.folder
        self.schema, self.decoder = pa.schema([DIGEST, *run.columns]), decoder_version(run.limits)
        self.metadata = lru_cache(16)(partial(read_metadata, store))
        self._sizes: dict[str, int | None] = {}  # of each shard's rows, as they were listed
        self._shards: list[str] = []  # by their numbers in the index
        self._index: list[np.ndarray] = []  # sorted arrays, each under half as long as the one before
        self._is_listed = False

    def refresh(self) -> None:
        """Take in the shards that other writers have added."""
        sizes, self._is_listed = self.store.sizes(self.folder), True
        names = (name.removesuffix(".json") for name in sizes if name.endswith(".json"))
        new = {name: sizes.get(f"{name}.parquet") for name in names if name not in self._sizes}
        with ThreadPoolExecutor(1 if self.store.on_disk else READERS) as pool:
            self._add(new, pool.map(partial(read_keys, self.store), new))

    def add(self, shard: str, metadata: ShardMetadata) -> None:
        """Take in a shard that this process has written."""
        self._add({shard: metadata.stored.size}, [keys_of(outcome.digest for outcome in metadata.outcomes)])

    def find(self, digests: Iterable[str]) -> dict[str, Cached]:
        """The outcomes that this run can reuse: a digest's first rows, or its last fault if it has no rows.

        A fault that was found when a source was decoded again for its measurements overrides its rows.
        """
        found: dict[str, Cached] = {}
        decoded: dict[str, Cached] = {}
        for outcome, shard, metadata in self._outcomes(digests):
            if not self._accepts(outcome, shard, metadata):
                continue
            if outcome.decode_only:
                decoded[outcome.digest] = Cached(outcome, shard)
            elif not self.run.doubts(metadata) or shard in self._published:
                earlier = found.get(outcome.digest)
                if not earlier or (earlier.outcome.status != "ok" and outcome.retry <= earlier.outcome.retry):
                    found[outcome.digest] = Cached(outcome, shard)
        return found | {digest: cached for digest, cached in decoded.items() if cached.outcome.status != "ok"}

    def measurements(self, digests: Iterable[str]) -> dict[str, Measurements]:
        """The cached measurements of these digests, preferring those that say which channel "auto" reads."""
        found: dict[str, Measurements] = {}
        for outcome, _, _ in self._outcomes(digests):
            if outcome.measured and (outcome.digest not in found or outcome.measured.auto is not None):
                found[outcome.digest] = outcome.measured
        return found

    def _outcomes(self, digests: Iterable[str]) -> Iterator[tuple[Outcome, str, ShardMetadata]]:
        """Every outcome of these digests in an intact shard, oldest first."""
        for shard in self._shards_for(wanted) if (wanted := set(digests)) else ():
            metadata = self.metadata(shard)
            if metadata and metadata.stored.size == self._sizes[shard]:
                yield from ((outcome, shard, metadata) for outcome in metadata.outcomes if outcome.digest in wanted)

    def made_now(self, shard: str) -> bool:
        return shard.startswith(f"{self.folder}/{self.run.name}")

    def has_rows(self) -> bool:
        self.refresh()
        return any(o.rows for metadata in map(self.metadata, self._shards) if metadata for o in metadata.outcomes)

    def rows(self, shard: str) -> pa.Table:
        if not (metadata := self.metadata(shard)) or (rows := read_rows(self.store, shard, metadata)) is None:
            remove_shard(self.store, shard)
            raise CommitConflict(f"{self.store.where(shard)}.parquet was gone or damaged")
        return rows.cast(self.schema)

    def checks_of(self, used: Mapping[str, Cached]) -> tuple[Agreement, bool]:
        """What the checks found in these sources, and whether another path than the reference made any of them."""
        held = defaultdict(set)
        for digest, cached in used.items():
            held[cached.shard].add(digest)
        agreements, sampled = [], False
        for shard, digests in sorted(held.items()):
            if metadata := self.metadata(shard):
                agreements.append(metadata.agreements_of(digests))
                sampled |= metadata.sampled
        return sum(latest_agreements(agreements).values(), Agreement()), sampled

    def _accepts(self, outcome: Outcome, shard: str, metadata: ShardMetadata) -> bool:
        if MAYBE_FALSE_GAPS in outcome.notes:
            return False
        if UNLIKE_FRAMES in outcome.notes and outcome.status == "ok":
            return self.run.limits.allow_unrelated_frames
        if outcome.status == "ok":
            return self.run.limits.conceals or CONCEALED not in outcome.notes
        if self.made_now(shard):
            return True
        if outcome.retry:
            return self.run.accepts == "retries"
        # Another decoder may read the file.
        return metadata.decoder == self.decoder and (outcome.status == "skipped" or self.run.accepts != "nothing")

    @cached_property
    def _published(self) -> set[str]:
        return set(read_published(self.store, self.folder)[1])

    def _add(self, sizes: Mapping[str, int | None], keys: Iterable[np.ndarray]) -> None:
        entries = [each & ~SHARD_BITS | np.uint64(number) for number, each in enumerate(keys, len(self._shards))]
        self._sizes |= sizes
        self._shards += sizes
        while entries and self._index and len(self._index[-1]) <= 2 * sum(map(len, entries)):
            entries.append(self._index.pop())
        if entries:
            self._index.append(np.sort(np.concatenate(entries)))

    def _shards_for(self, digests: Iterable[str]) -> list[str]:
        """The shards that may hold any of the digests, oldest first."""
        if not self._is_listed:
            self.refresh()
        keys, numbers = keys_of(digests), set()
        for entries in self._index:
            starts, ends = entries.searchsorted(keys & ~SHARD_BITS), entries.searchsorted(keys | SHARD_BITS, "right")
            places = [place for span in map(range, starts.tolist(), ends.tolist()) for place in span]
            numbers.update((entries[places] & SHARD_BITS).tolist())
        return sorted(self._shards[number] for number in numbers)


def read_published(store: Store, folder: str) -> tuple[str, list[str]]:
    """The failure after which shards were last compared with the published rows, and those that passed."""
    with suppress(FileNotFoundError, ValueError):
        failure, *shards = store.read(f"{folder}/{PUBLISHED}").decode().split()
        return failure, shards
    return "", []


class ShardWriter:
    """Writes one worker's rows to the cache. `checked` has its check's results, or is None on the reference path."""

    def __init__(self, cache: Cache, checked: Mapping[str, Agreement] | None = None) -> None:
        self.cache, self.name, self.checked = cache, f"{cache.run.name}-{uuid.uuid4().hex[:8]}", checked
        self.shards = 0
        self._outcomes: list[Outcome] = []
        self._rows: Rows = []
        self._ids, self._opened = 0, time.monotonic()

    def write(self, results: Iterable[tuple[Outcome, Rows]]) -> None:
        """Add results to the cache. After Ctrl-C, those that were finished are saved."""
        try:
            for outcome, rows in results:
                rows = rows if outcome.status == "ok" else []
                outcome.rows, outcome.ids = len(rows), sum(len(row.get("ids", ())) for row in rows)
                self._rows += [{"digest": outcome.digest, "index": index, **row} for index, row in enumerate(rows)]
                self._outcomes.append(outcome)
                self._ids += outcome.ids
                self.save_if_due()
        except KeyboardInterrupt:
            self._save()
            raise
        self._save()

    def save_if_due(self) -> None:
        """Call it while a long source is under way too, so that those before it are not left waiting."""
        is_full = self._ids >= SHARD_IDS or len(self._outcomes) >= SHARD_SOURCES
        if self._outcomes and (is_full or time.monotonic() - self._opened >= SHARD_SECONDS):
            self._save()

    def _save(self) -> None:
        if outcomes := self._outcomes:
            shard, checked = f"{self.cache.folder}/{self.name}-{self.shards:06d}", self.checked or {}
            metadata = write_shard(
                self.cache.store,
                shard,
                pa.Table.from_pylist(self._rows[: sum(outcome.rows for outcome in outcomes)], self.cache.schema),
                created=time.time(),
                decoder=self.cache.decoder,
                sampled=self.checked is not None,
                failure=self.cache.run.failure,
                agreements={o.digest: checked[o.digest] for o in outcomes if o.rows and o.digest in checked},
                outcomes=outcomes,
            )
            self.cache.add(shard, metadata)
            self.shards += 1
        self._outcomes, self._rows, self._ids, self._opened = [], [], 0, time.monotonic()
