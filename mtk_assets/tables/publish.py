"""Finish the folder of a table's next version, and commit it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.digests import READERS
from mtk_assets.tables.cache import CommitConflict
from mtk_assets.tables.format import SOURCES, Manifest, Stored, to_parquet
from mtk_assets.tables.shards import known_damage
from mtk_assets.tables.table import Table, manifest_name

LOST_RACE = "another writer committed first"
REJECTS = ["source", "digest", "cause", "retry"]


def complete(table: Table, manifest: Manifest, previous: Manifest | None) -> Manifest:
    """Add the files that are the same as in `previous`, and the list of rejects."""
    store, files = table.store, dict(manifest.files)
    _require_next(table, manifest.version)
    # What a lost worker wrote must go, since other programs read every file in the folder.
    for stray in store.sizes(manifest.folder).keys() - {f"{manifest.folder}/{name}" for name in files}:
        store.remove(stray)
    if previous:
        kept = [name for partition in manifest.partitions for name in partition.files if name not in files]
        places = ([f"{version.folder}/{name}" for name in kept] for version in (previous, manifest))
        try:
            with ThreadPoolExecutor(1 if store.on_disk else READERS) as pool:
                list(pool.map(store.copy, *places))
        except FileNotFoundError:  # gc may have removed the version before
            _require_next(table, manifest.version)
            raise
        files |= {name: previous.files[name] for name in kept}
    listed = (table.sources_of(manifest, each, ["status", *REJECTS]) for each in manifest.partitions if each.rejected)
    rejects = [sources.filter(pc.field("status") == "rejected").select(REJECTS) for sources in listed]
    data = to_parquet(pa.concat_tables(rejects or [SOURCES.empty_table().select(REJECTS)]))
    store.write(f"{manifest.folder}/rejects.parquet", data)
    return manifest.model_copy(update={"files": files | {"rejects.parquet": Stored.of(data)}})


def point_at_newest(table: Table) -> None:
    """Move the links. Looking again afterwards keeps a slow writer from moving them back."""
    pointed = None
    while (newest := table.manifest().folder) != pointed:
        table.store.link_to(newest)
        pointed = newest


def commit(table: Table, manifest: Manifest) -> None:
    store, name, folder = table.store, manifest_name(manifest.version), manifest.folder
    try:
        _require_next(table, manifest.version)
        store.create(name, manifest.model_dump_json().encode())
    except (FileExistsError, CommitConflict):  # after any other error it may yet have happened, so the folder stays
        with contextlib.suppress(OSError):
            store.remove(folder)
        raise CommitConflict(LOST_RACE) from None
    # If this job was paused while others committed, gc may have freed its number and removed its files.
    files = {f"{folder}/{file}" for file in manifest.files}
    if max(table.versions()) > manifest.version and store.sizes(folder).keys() != files:
        store.remove(name)
        raise CommitConflict(LOST_RACE)


def _require_next(table: Table, version: int) -> None:
    if max(table.versions(), default=0) >= version:
        raise CommitConflict(LOST_RACE)


def intact_files(table: Table, manifest: Manifest | None) -> dict[str, Stored]:
    """The files that have the right size, and that the last verification did not find damaged. It opens none."""
    if manifest is None:
        return {}
    sizes, damaged = table.store.sizes(manifest.folder), known_damage(table.store)
    return {
        name: stored
        for name, stored in manifest.files.items()
        if sizes.get(place := f"{manifest.folder}/{name}") == stored.size and place not in damaged
    }
