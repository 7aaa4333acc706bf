"""Write a version of a table from the cache, and commit it."""

import contextlib
import uuid
from collections import defaultdict
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.digests import digest_of
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.format import (
    RECIPE,
    SOURCE,
    SOURCES_SCHEMA,
    STAND_IN,
    Manifest,
    Outcome,
    Recipe,
    Witnessed,
    to_parquet,
)
from mtk_assets.tables.table import Table, manifest_name

Members = list[tuple[str, str]]  # (source, digest)


class LostRace(Exception):
    """Another writer committed the version that this one meant to."""


def publish(
    table: Table,
    cache: Cache,
    recipe: Recipe,
    outcomes: dict[str, Outcome],
    previous: Manifest | None,
    *,
    source_root: str,
    weights: str | None,
    witnessed: Witnessed | None,
) -> Manifest:
    """Commit the version after `previous`, unless it would hold the same. `outcomes` go by source."""
    store = table.store
    sources = pa.Table.from_pylist([{"source": n, **vars(o)} for n, o in sorted(outcomes.items())], SOURCES_SCHEMA)
    members = [(name, outcome.digest) for name, outcome in sorted(outcomes.items()) if outcome.rows]
    parts = _plan_parts(cache, members)
    at_hand = set(store.names(f"{previous.folder}/rows")) if previous else set()
    if (
        previous
        and (previous.recipe, previous.source_root, previous.witnessed) == (recipe, source_root, witnessed)
        and at_hand == set(parts)
        and {"sources.parquet", "rejects.parquet"} <= set(store.names(previous.folder))
        and table.sources(previous).equals(sources)
    ):
        return previous

    version = previous.version + 1 if previous else 1
    statuses = [outcome.status for outcome in outcomes.values()]
    manifest = Manifest(
        version=version,
        created=datetime.now(UTC),
        folder=f"versions/{version:06d}-{uuid.uuid4().hex[:8]}",
        parts=list(parts),
        recipe=recipe,
        weights=weights,
        source_root=source_root,
        digest=digest_of([recipe.digest, members]),
        sources=len(outcomes),
        skipped=statuses.count("skipped"),
        rejected=statuses.count("rejected"),
        rows=sum(outcome.rows for outcome in outcomes.values()),
        ids=sum(outcome.ids for outcome in outcomes.values()),
        agreement=cache.agreement({digest for _, digest in members}),
        witnessed=witnessed,
    )
    for part, (shard, held) in parts.items():
        name = f"{manifest.folder}/rows/{part}"
        if previous and part in at_hand:
            store.copy(f"{previous.folder}/rows/{part}", name)
        else:
            rows = cache.rows(shard) if held else cache.schema.empty_table()
            store.write(name, to_parquet(_part(rows, held, recipe)))
    rejects = sources.filter(pc.field("status") == "rejected").select(["source", "digest", "cause", "retry"])
    store.write(f"{manifest.folder}/sources.parquet", to_parquet(sources))
    store.write(f"{manifest.folder}/rejects.parquet", to_parquet(rejects))
    try:
        store.create(manifest_name(version), manifest.model_dump_json(indent=1).encode())
    except FileExistsError:
        with contextlib.suppress(OSError):
            store.remove(manifest.folder)
        raise LostRace from None
    return manifest


def point_at_newest(table: Table) -> None:
    """Move the links. Looking again afterwards keeps a slow writer from moving them back."""
    pointed = None
    while (newest := table.manifest().folder) != pointed:
        table.store.point("current", f"{newest}/rows")
        table.store.point("rejects.parquet", f"{newest}/rejects.parquet")
        pointed = newest


def _plan_parts(cache: Cache, members: Members) -> dict[str, tuple[str, Members]]:
    """A part for each shard in use, named for what it holds, so that an unchanged one is known by its name."""
    by_shard: dict[str, Members] = defaultdict(list)
    for name, digest in members:
        by_shard[cache.shard_of[digest]].append((name, digest))
    # A table with no rows still has a part, from which readers get the columns.
    planned = sorted(by_shard.items()) or [("", [])]
    return {f"part-{digest_of([cache.folder, shard, held])[:16]}.parquet": (shard, held) for shard, held in planned}


def _part(rows: pa.Table, members: Members, recipe: Recipe) -> pa.Table:
    places = defaultdict(list)
    for place, digest in enumerate(rows["digest"].to_pylist()):
        places[digest].append(place)
    rows = rows.take(pa.array([place for _, digest in members for place in places[digest]], pa.int64()))
    names = pa.array([name for name, digest in members for _ in places[digest]], pa.string())
    rows = rows.add_column(0, SOURCE, names).append_column(RECIPE, pa.repeat(recipe.digest, len(rows)))
    return rows.append_column(STAND_IN, pa.repeat(recipe.stand_in, len(rows))) if recipe.checkpoint else rows
