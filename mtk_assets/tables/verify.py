"""Read every file of a table, and compare it with the digest that was recorded when it was written."""

import contextlib
import errno
import json
import os
from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from mtk_assets.core.store import Store
from mtk_assets.tables.format import Stored
from mtk_assets.tables.shards import DAMAGED, cached_shards, read_metadata, read_rows
from mtk_assets.tables.table import Table


def verify(table: Table) -> tuple[int, dict[str, str]]:
    """Returns how many files were read, and what is wrong with each bad one. The next run rebuilds those."""
    store = table.store
    checks: dict[str, Callable[[], str | None]] = {}
    found: dict[object, Stored] = {}
    for manifest in table.manifests():
        for name, stored in manifest.files.items():
            place = f"{manifest.folder}/{name}"
            checks[place] = partial(_file_fault, store, place, stored, found)
    for shard in cached_shards(store.sizes("cache")):
        checks[f"{shard}.parquet"] = partial(_shard_fault, store, shard)

    files = tqdm(checks.items(), desc="verify", unit=" files", disable=None, delay=1, leave=False)
    faults = {name: fault for name, check in files if (fault := fault_of(check, store.on_disk))}
    with contextlib.suppress(OSError):  # a reader may have no right to write
        if faults:
            store.write(DAMAGED, json.dumps(sorted(faults)).encode())
        else:
            store.remove(DAMAGED)
    return len(checks), faults


def _file_fault(store: Store, name: str, stored: Stored, found: dict[object, Stored]) -> str | None:
    """`found` is by inode, so that a part which many versions share is read once."""
    key: object = name
    if store.on_disk and (status := os.stat(store.path(name))).st_nlink > 1:
        key = status.st_dev, status.st_ino
    if key not in found:
        found[key] = Stored.of(store.read(name))
    return None if found[key] == stored else "is damaged"


def _shard_fault(store: Store, shard: str) -> str | None:
    if (metadata := read_metadata(store, shard)) is None:
        return "has damaged metadata"
    if read_rows(store, shard, metadata) is None:
        return "is damaged" if store.exists(f"{shard}.parquet") else "is missing"
    return None


def fault_of(check: Callable[[], str | None], on_disk: bool = True) -> str | None:
    """What `check` finds wrong with a file, or why it could not read it."""
    try:
        return check()
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        if error.errno == errno.EIO and on_disk:  # a bad sector. Other faults are not the file's.
            return f"cannot be read ({error.strerror})"
        raise
