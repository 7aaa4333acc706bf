"""After a failed check, no unpublished row that was only sampled is used again, whichever run made it.

A fault that shows late may have been there from the start, and in the runs before. Each failure leaves a new mark, and
each shard records the mark that its run saw. So `Run.doubts` needs no clock, and nothing depends on a shard's removal.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mtk_assets.core.store import Store
from mtk_assets.errors import CheckFailed, InputError, Mismatch
from mtk_assets.tables.cache import PUBLISHED, CommitConflict, Run, read_published
from mtk_assets.tables.format import DIGEST, Recipe, row_digests
from mtk_assets.tables.shards import ShardPart, cached_shards, read_metadata, read_rows, remove_shard, rewrite_shards
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

FAILED_CHECK = "failed-check"  # in a recipe's folder: the mark of its last failed check. It is never removed.


def last_failure(store: Store, recipe: Recipe) -> str:
    """The mark of this recipe's last failed check. It is empty if none has ever failed."""
    try:
        return f"x{store.read(f'cache/{recipe.digest}/{FAILED_CHECK}').hex()}"  # a damaged mark is a new one
    except FileNotFoundError:
        return ""


@contextlib.contextmanager
def withdrawing(store: Store, run: Run) -> Iterator[None]:
    """If a check fails, record that and remove the run's shards. Even reference rows can fail an upstream check."""
    try:
        yield
    except Mismatch:
        mark = f"{run.folder}/{FAILED_CHECK}", uuid.uuid4().hex[:16].encode()
        with contextlib.suppress(OSError):  # a full disk has room only once the shards are gone
            store.write(*mark)
        for name in store.names(run.folder):
            if name.startswith(run.name):
                store.remove(f"{run.folder}/{name}")
        store.write(*mark)
        raise


def require_no_new_failure(store: Store, run: Run) -> None:
    """Just before a commit: another run may have failed its check since this one began."""
    if last_failure(store, run.recipe) == run.failure:
        return
    if run.is_reference:  # only the rows that it reused are in doubt
        raise CommitConflict("another run failed its check")
    raise CheckFailed(
        f"{store.location}: another run of the same recipe failed its check while this one was at work, "
        "so nothing was published. That run's log gives the cause."
    )


def settle_suspects(table: Table, run: Run) -> None:
    """Before a run, go through the shards that a failed check cast doubt on, and drop their unpublished rows.

    It compares the rows themselves: a source may have been published from one shard, and be wrong in another.
    """
    store, (settled_after, cleared) = table.store, read_published(table.store, run.folder)
    if not run.failure or (settled_after == run.failure and not run.is_reference):
        return
    published, withdrawn = None, 0
    for name in sorted(set(cached_shards(store.sizes(run.folder))) - set(cleared)):
        if not (metadata := read_metadata(store, name)) or not run.doubts(metadata):
            continue
        if (rows := read_rows(store, name, metadata)) is None:
            remove_shard(store, name)
            continue
        published = _published_rows(table, run) if published is None else published
        found = _short_digests(rows)
        is_published = published.searchsorted(found) < published.searchsorted(found, "right")
        dropped = set(rows["digest"].filter(pa.array(~is_published)).to_pylist())
        kept = [outcome for outcome in metadata.outcomes if outcome.digest not in dropped]
        if settled := rewrite_shards(store, [ShardPart(name, metadata, kept)]) if dropped else name:
            cleared.append(settled)
        withdrawn += len(dropped)
    store.write(f"{run.folder}/{PUBLISHED}", "\n".join([run.failure, *cleared]).encode())
    if withdrawn:
        log.warning("A check has failed, so the unpublished rows of %d sources from other runs are dropped.", withdrawn)


def _published_rows(table: Table, run: Run) -> np.ndarray:
    """The sorted digests of the rows of the last version that has this recipe."""
    found = [np.empty(0, "S16")]
    with contextlib.suppress(InputError):  # a damaged version clears no rows
        manifests = map(table.manifest, reversed(table.versions()))
        if manifest := next((each for each in manifests if each.recipe == run.recipe), None):
            found += map(_short_digests, table.parts(manifest, [field.name for field in (DIGEST, *run.columns)]))
    return np.sort(np.concatenate(found))


def _short_digests(rows: pa.Table) -> np.ndarray:
    return np.array(list(row_digests(rows)), "S16")
