"""Free a table's old versions and the cached rows that nothing needs, and merge small shards."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.tables import heartbeat
from mtk_assets.tables.cache import (
    ShardMetadata,
    latest_agreements,
    new_name,
    read_metadata,
    read_rows,
    remove_shard,
    write_shard,
)
from mtk_assets.tables.format import Manifest, Outcome
from mtk_assets.tables.publish import point_at_newest
from mtk_assets.tables.table import Table, manifest_name
from mtk_assets.tables.verify import cached_shards

log = logging.getLogger(__name__)

MERGED_BYTES = 16 << 20  # about a full shard


class Step(NamedTuple):
    what: str
    do: Callable[[], None]


class _Shard(NamedTuple):
    name: str
    metadata: ShardMetadata
    live: list[Outcome]


def collect(table: Table, keep: int, older_than: float, pinned: set[int], dry_run: bool = False) -> Iterator[str]:
    """Says each step as it is taken. A version stays if it is one of the last `keep`, is `pinned`, or was current
    after the time `older_than`."""
    with ExitStack() as stack:
        run = ""
        if not dry_run:
            with suppress(OSError):  # the heartbeat only keeps a second gc away, and a full disk has no room for it
                run = stack.enter_context(heartbeat.running(table.store))
            point_at_newest(table)  # a run may have been killed between its commit and moving the links
        for step in _steps(table, run, keep, older_than, pinned):
            if not dry_run:
                step.do()
            yield step.what


def _steps(table: Table, run: str, keep: int, older_than: float, pinned: set[int]) -> Iterator[Step]:
    # In this order, the files of a job that starts meanwhile are not seen, and one that ends has its manifest.
    store = table.store
    folders, cached = store.names("versions"), store.sizes("cache")
    jobs = {name: heartbeat.is_running(store, name) for name in store.names(heartbeat.FOLDER) if name != run}
    manifests = [table.manifest(version) for version in table.versions()]

    old = [
        manifest
        for manifest, successor in pairwise(manifests[: max(len(manifests) - keep + 1, 0)])
        if manifest.version not in pinned and successor.created.timestamp() < older_than
    ]
    if any(jobs.values()):
        log.info(
            "%s: left alone, since a job is at work on it. A killed job counts for %d minutes.",
            store.location,
            heartbeat.DEAD_SECONDS // 60,
        )
        return
    for manifest in old:
        yield Step(f"remove version {manifest.version}", partial(_remove_version, store, manifest))
    left = [f"versions/{name}" for name in folders if f"versions/{name}" not in {m.folder for m in manifests}]
    for name in left + [f"{heartbeat.FOLDER}/{name}" for name in jobs]:
        yield Step(f"remove {name}, which a killed job left", partial(store.remove, name))

    kept = [manifest for manifest in manifests if manifest not in old]
    # Rows that were made since the last commit may be waiting for the next.
    settled = min(older_than, manifests[-1].created.timestamp())
    yield from _cache_steps(table, cached, kept, settled)


def _cache_steps(table: Table, cached: dict[str, int], kept: list[Manifest], settled: float) -> Iterator[Step]:
    store, needed, unknown = table.store, defaultdict(set), set()
    for manifest in kept:
        try:
            needed[f"cache/{manifest.recipe.digest}"].update(table.sources(manifest)["digest"].to_pylist())
        except InputError:  # its list is damaged, so any of that recipe's rows may be needed
            unknown.add(f"cache/{manifest.recipe.digest}")
    names = cached_shards(cached)
    whole = {f"{name}.parquet" for name in names}
    for name in cached:
        if name.endswith((".parquet", ".tmp")) and name not in whole:
            yield Step(f"remove {name}, which a killed job left", partial(store.remove, name))

    small, seen = defaultdict(list), set()
    for name in names:
        folder, metadata, live = name.rpartition("/")[0], read_metadata(store, name), []
        for outcome in metadata.outcomes if metadata and cached.get(f"{name}.parquet") == metadata.stored.size else ():
            assert metadata
            key = folder, outcome.digest, outcome.status == "ok" or (metadata.decoder, outcome.retry)
            if key not in seen and (
                metadata.created > settled or folder in unknown or outcome.digest in needed[folder]
            ):
                seen.add(key)
                live.append(outcome)
        if not metadata or not live:
            yield Step(f"remove the shard {name}, which nothing needs", partial(remove_shard, store, name))
        elif _live_bytes(shard := _Shard(name, metadata, live)) < MERGED_BYTES / 2:
            small[folder, metadata.decoder].append(shard)

    for (folder, _), shards in small.items():
        for group in _groups(shards):
            if len(group) > 1 or len(group[0].live) < len(group[0].metadata.outcomes):
                yield Step(f"rewrite {len(group)} of {folder}'s shards as one", partial(_merge, store, folder, group))


def _live_bytes(shard: _Shard) -> float:
    rows = sum(outcome.rows for outcome in shard.metadata.outcomes)
    return shard.metadata.stored.size * sum(outcome.rows for outcome in shard.live) / max(rows, 1)


def _groups(shards: list[_Shard]) -> Iterator[list[_Shard]]:
    group, size = [], 0.0
    for shard in shards:
        group.append(shard)
        if (size := size + _live_bytes(shard)) >= MERGED_BYTES / 2 or shard is shards[-1]:
            yield group
            group, size = [], 0.0


def _merge(store: Store, folder: str, group: list[_Shard]) -> None:
    """The new shard is whole before an old one goes. A damaged one is dropped, and its sources are encoded again."""
    read = [(shard, rows) for shard in group if (rows := read_rows(store, shard.name, shard.metadata)) is not None]
    if read:
        tables = [
            rows.filter(pc.field("digest").isin(pa.array([o.digest for o in shard.live if o.rows], pa.string())))
            for shard, rows in read
        ]
        write_shard(
            store,
            f"{folder}/{new_name()}",
            pa.concat_tables(tables),
            created=max(shard.metadata.created for shard in group),
            decoder=group[0].metadata.decoder,
            agreements=latest_agreements(shard.metadata for shard, _ in read),
            outcomes=[outcome for shard, _ in read for outcome in shard.live],
        )
    for shard in group:
        remove_shard(store, shard.name)


def _remove_version(store: Store, manifest: Manifest) -> None:
    store.remove(manifest_name(manifest.version))  # first, so that no manifest ever lacks its files
    store.remove(manifest.folder)
