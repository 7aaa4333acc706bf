"""Read every file of a table, and compare it with the digest that was recorded when it was written."""

import contextlib
import errno
import json

from tqdm import tqdm

from mtk_assets.core.store import Store
from mtk_assets.tables.cache import DAMAGED, read_metadata
from mtk_assets.tables.format import Stored
from mtk_assets.tables.table import Table


def verify(table: Table) -> tuple[int, dict[str, str]]:
    """How many files were read, and what is wrong with each bad one. The next run is told, and rebuilds them."""
    store = table.store
    expected: dict[str, Stored | None] = {}
    for version in table.versions():
        manifest = table.manifest(version)
        expected |= {f"{manifest.folder}/{name}": stored for name, stored in manifest.files.items()}
    for shard in cached_shards(store.sizes("cache")):
        metadata = read_metadata(store, shard)
        expected[f"{shard}.parquet"] = metadata.stored if metadata else None

    files = tqdm(expected.items(), desc="verify", unit=" files", disable=None, delay=1, leave=False)
    faults = {name: fault for name, stored in files if (fault := _fault(store, name, stored))}
    with contextlib.suppress(OSError):  # a reader may have no right to write
        store.write(DAMAGED, json.dumps(sorted(faults)).encode()) if faults else store.remove(DAMAGED)
    return len(expected), faults


def cached_shards(files: dict[str, int]) -> list[str]:
    """Those of every recipe, from a listing of the cache."""
    shards = (name for name in files if name.endswith(".json") and name.count("/") == 2)
    return sorted(name.removesuffix(".json") for name in shards if not name.startswith("cache/digests/"))


def _fault(store: Store, name: str, stored: Stored | None) -> str | None:
    if stored is None:
        return "has damaged metadata"
    try:
        return None if Stored.of(store.read(name)) == stored else "is damaged"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        if error.errno == errno.EIO and store.on_disk:  # a bad sector. Other faults are not the file's.
            return f"cannot be read ({error.strerror})"
        raise
