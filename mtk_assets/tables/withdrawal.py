"""After a failed check, no unpublished row that was only sampled is used again, whichever run made it.

A fault that shows late may have been there from the start, and in the runs before.
"""

import contextlib
import logging

from mtk_assets.errors import InputError
from mtk_assets.tables.cache import Cache, ShardPart, read_rows, remove_shard, rewrite_shards
from mtk_assets.tables.format import row_digests
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

BEGUN, DONE = b"withdrawing", b"withdrawn"


def withdraw(table: Table, cache: Cache, run: str) -> None:
    """`run` failed a check. All that it wrote goes, since the reference path can fail one too."""
    with contextlib.suppress(OSError):  # on a full disk the shards must go all the same
        table.store.write(_marker(cache), BEGUN)
    for name in table.store.names(cache.folder):
        if name.startswith(run):
            table.store.remove(f"{cache.folder}/{name}")
    _remove_unpublished(table, cache)
    table.store.write(_marker(cache), DONE)


def finish_withdrawal(table: Table, cache: Cache, is_reference: bool) -> None:
    """Before a run. The failed one may have been killed half way, and the faulty path may have run again since."""
    try:
        state = table.store.read(_marker(cache))
    except FileNotFoundError:
        return
    if state != DONE or is_reference:
        _remove_unpublished(table, cache)
        table.store.write(_marker(cache), DONE)


def forget_failure(table: Table, cache: Cache) -> None:
    """After a commit."""
    table.store.remove(_marker(cache))


def _marker(cache: Cache) -> str:
    return f"{cache.folder}/failed-check"


def _remove_unpublished(table: Table, cache: Cache) -> None:
    """It compares the rows themselves: a source may have been published from one shard, and be wrong in another."""
    published, withdrawn = _published_rows(table, cache), 0
    for name, metadata in cache.listing().items():
        if not metadata.sampled:
            continue
        if (rows := read_rows(table.store, name, metadata)) is None:
            remove_shard(table.store, name)
            continue
        pairs = zip(rows["digest"].to_pylist(), row_digests(rows), strict=True)
        if suspect := {source for source, row in pairs if row not in published}:
            kept = [outcome for outcome in metadata.outcomes if outcome.digest not in suspect]
            rewrite_shards(table.store, [ShardPart(name, metadata, kept)])
            withdrawn += len(suspect)
    if withdrawn:
        log.warning("A check has failed, so the unpublished rows of %d sources from other runs are dropped.", withdrawn)


def _published_rows(table: Table, cache: Cache) -> set[bytes]:
    """Those of the last version that has this recipe."""
    found: set[bytes] = set()
    with contextlib.suppress(InputError):  # what is damaged vouches for nothing
        manifests = map(table.manifest, reversed(table.versions()))
        if manifest := next((each for each in manifests if each.recipe == cache.recipe), None):
            for part in table.parts(manifest, cache.schema.names):
                found.update(row_digests(part))
    return found
