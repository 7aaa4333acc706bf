"""Free a table's old versions and the cached rows that nothing needs, and merge small shards."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import compress, groupby, pairwise
from typing import NamedTuple

import numpy as np

from mtk_assets.core.retention import Retention
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.sources.dataframe import SAVED, SAVED_SHARDS
from mtk_assets.tables import heartbeat
from mtk_assets.tables.cache import PUBLISHED
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.layout import AWAITING, inspect_page_name
from mtk_assets.tables.publish import point_at_newest
from mtk_assets.tables.shards import (
    FULL_BYTES,
    SHARD_SOURCES,
    ShardPart,
    cached_shards,
    keys_of,
    read_metadata,
    remove_shard,
    rewrite_shards,
)
from mtk_assets.tables.table import Table, manifest_name

log = logging.getLogger(__name__)


class Step(NamedTuple):
    what: str
    do: Callable[[], object]


def collect(table: Table, retention: Retention, pinned: set[int], dry_run: bool = False) -> Iterator[str]:
    """Remove what has expired, and yield a line for each step.

    A version's age counts from when the next one was published. The `pinned` versions always stay.
    """
    with ExitStack() as stack:
        run = ""
        if not dry_run:
            with suppress(OSError):  # the heartbeat only keeps a second gc away, and a full disk has no room for it
                run = stack.enter_context(heartbeat.running(table.store))
            point_at_newest(table)  # a run may have been killed between its commit and moving the links
        for step in _steps(table, run, retention, pinned):
            if not dry_run:
                step.do()
            yield step.what


def _steps(table: Table, run: str, retention: Retention, pinned: set[int]) -> Iterator[Step]:
    # The order matters: a job that starts meanwhile has no file in these lists, and one that ends has its manifest.
    store = table.store
    folders, cached = store.names("versions"), store.sizes("cache")
    jobs = {name: heartbeat.is_running(store, name) for name in store.names(heartbeat.FOLDER) if name != run}
    manifests = table.manifests()

    if any(jobs.values()):
        log.info(
            "%s: left alone, since a job is at work on it. A killed job counts for %d minutes.",
            store.location,
            heartbeat.DEAD_SECONDS // 60,
        )
        return
    replaced = {manifest.version: successor.created.timestamp() for manifest, successor in pairwise(manifests)}
    expired = set(retention.expired(replaced | {manifests[-1].version: math.inf})) - pinned
    old = [manifest for manifest in manifests if manifest.version in expired]
    for manifest in old:
        yield Step(f"remove version {manifest.version}", partial(_remove_version, store, manifest))
    # The next version's folder stays until that number is taken: its job may only be paused.
    superseded = {f"versions/{name}" for name in folders if int(name.partition("-")[0]) <= manifests[-1].version}
    left = sorted(superseded - {manifest.folder for manifest in manifests})
    for name in left + [f"{heartbeat.FOLDER}/{name}" for name in jobs]:
        yield Step(f"remove {name}, which a killed job left", partial(store.remove, name))

    kept = [manifest for manifest in manifests if manifest.version not in expired]
    # Rows that were made since the last commit may be those of a run that was killed.
    settled = min(retention.since, manifests[-1].created.timestamp())
    yield from _cache_steps(table, cached, kept, settled)


def _cache_steps(table: Table, cached: dict[str, int], kept: list[Manifest], settled: float) -> Iterator[Step]:
    store, names = table.store, cached_shards(cached)
    whole = {f"{name}.{suffix}" for name in names for suffix in ("parquet", "keys")} | {SAVED}
    whole |= {name for name in cached if _folder(name) == SAVED_SHARDS and name.endswith(".parquet")}
    for name in cached:
        if name.endswith((".parquet", ".keys", ".tmp")) and name not in whole:
            yield Step(f"remove {name}, which a killed job left", partial(store.remove, name))
    awaiting = {_folder(name) for name in cached if name.rpartition("/")[2].startswith(AWAITING)}
    memos = {_folder(name) for name in cached if name.startswith(("cache/index/", "cache/digests/"))}
    unused = memos - {each.memo for manifest in kept for each in manifest.partitions}
    for memo in [] if awaiting else sorted(unused):
        yield Step(f"remove {memo}, which is about files that no version has", partial(store.remove, memo))
    for folder, shards in groupby(names, _folder):
        needed = None if folder in awaiting else _needed_keys(table, kept, folder)
        sizes = {name: cached.get(f"{name}.parquet") for name in shards}
        yield from _recipe_steps(store, folder, sizes, needed, settled)


def _needed_keys(table: Table, kept: list[Manifest], folder: str) -> np.ndarray | None:
    """The sorted keys of the sources in the kept versions. None if a list is damaged, so any row may be needed."""
    keys, seen = [keys_of([])], set()
    try:
        for manifest in (each for each in kept if folder == f"cache/{each.recipe.digest}"):
            for partition in (each for each in manifest.partitions if each.digest not in seen):
                seen.add(partition.digest)
                digests = table.sources_of(manifest, partition, ["digest"])["digest"].to_pylist()
                keys.append(keys_of(filter(None, digests)))
    except InputError:
        return None
    return np.sort(np.concatenate(keys))


def _recipe_steps(
    store: Store, folder: str, sizes: dict[str, int | None], needed: np.ndarray | None, settled: float
) -> Iterator[Step]:
    """Remove or merge one recipe's shards, newest first, since only a digest's last fault of each kind is kept."""
    faults: set[object] = set()
    small: dict[object, list[ShardPart]] = defaultdict(list)  # shards that may be merged, by what they must share

    def merged(parts: list[ShardPart]) -> Iterator[Step]:
        if parts[1:] or len(parts[0].outcomes) < len(parts[0].metadata.outcomes):
            what = f"rewrite {len(parts)} of {folder}'s cache files as one"
            yield Step(what, partial(_merge, store, folder, parts[::-1]))

    for name, size in reversed(sizes.items()):
        metadata, live = read_metadata(store, name), []
        if metadata and metadata.stored.size == size:
            keys = keys_of(outcome.digest for outcome in metadata.outcomes)
            is_needed = np.ones(len(keys), bool)
            if needed is not None and metadata.created <= settled:
                is_needed = needed.searchsorted(keys) < needed.searchsorted(keys, "right")
            for outcome in compress(metadata.outcomes, is_needed):
                if outcome.status == "ok":
                    live.append(outcome)
                elif (fault := (outcome.digest, metadata.decoder, outcome.retry, outcome.decode_only)) not in faults:
                    faults.add(fault)
                    live.append(outcome)
        if not (metadata and live):
            yield Step(f"remove the cache file {name}, which nothing needs", partial(remove_shard, store, name))
        elif _is_small([part := ShardPart(name, metadata, live)]):
            (parts := small[key := (metadata.decoder, metadata.sampled, metadata.failure)]).append(part)
            if not _is_small(parts):
                yield from merged(small.pop(key))
    for parts in small.values():
        yield from merged(parts)


def _merge(store: Store, folder: str, parts: list[ShardPart]) -> None:
    store.remove(f"{folder}/{PUBLISHED}")  # it knows shards by their names, and the next run makes it again
    rewrite_shards(store, parts)


def _is_small(parts: list[ShardPart]) -> bool:
    return sum(map(_live_bytes, parts)) < FULL_BYTES / 2 and sum(len(p.outcomes) for p in parts) < SHARD_SOURCES / 8


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _live_bytes(part: ShardPart) -> float:
    rows = sum(outcome.rows for outcome in part.metadata.outcomes)
    return part.metadata.stored.size * sum(outcome.rows for outcome in part.outcomes) / max(rows, 1)


def _remove_version(store: Store, manifest: Manifest) -> None:
    store.remove(inspect_page_name(manifest.folder))
    store.remove(manifest_name(manifest.version))  # before its files, so that no manifest ever lacks them
    store.remove(manifest.folder)
