"""Write a version of a table from the cache, and commit it."""

import contextlib
import uuid
from collections import defaultdict
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.digests import digest_of
from mtk_assets.tables.cache import Cache, CommitConflict, known_damage
from mtk_assets.tables.format import (
    RECIPE,
    SOURCE,
    SOURCES_SCHEMA,
    STAND_IN,
    Manifest,
    Outcome,
    Recipe,
    Stored,
    Witnessed,
    to_parquet,
)
from mtk_assets.tables.producer import RowProducer
from mtk_assets.tables.table import Table, manifest_name

Members = list[tuple[str, str]]  # (source, digest)
Parts = dict[str, tuple[str, Members]]  # by file: its shard, and what it takes from it

LOST_RACE = "another writer committed first"


def publish(
    table: Table,
    cache: Cache,
    producer: RowProducer,
    outcomes: dict[str, Outcome],
    previous: Manifest | None,
    source_root: str,
    witnessed: Witnessed | None,
) -> Manifest:
    """Commit the version after `previous`, unless it would hold the same. `outcomes` go by source."""
    store, recipe, listed = table.store, producer.recipe, sorted(outcomes.items())
    sources = pa.Table.from_pylist([{"source": name, **vars(outcome)} for name, outcome in listed], SOURCES_SCHEMA)
    members = [(name, outcome.digest) for name, outcome in listed if outcome.rows]
    parts, intact = _plan_parts(cache, members), _intact(table, previous)
    if (
        previous
        and (previous.recipe, previous.source_root, previous.witnessed) == (recipe, source_root, witnessed)
        and set(intact) == {*parts, "sources.parquet", "rejects.parquet"}
        and table.sources(previous).equals(sources)
    ):
        return previous

    version = previous.version + 1 if previous else 1
    folder, files = f"versions/{version:06d}-{uuid.uuid4().hex[:8]}", {}

    def write(name: str, rows: pa.Table) -> None:
        store.write(f"{folder}/{name}", data := to_parquet(rows))
        files[name] = Stored.of(data)

    try:
        for name, (shard, held) in parts.items():
            if previous and name in intact:
                store.copy(f"{previous.folder}/{name}", f"{folder}/{name}")
                files[name] = intact[name]
            else:
                write(name, _part(cache.rows(shard) if held else cache.schema.empty_table(), held, recipe))
        rejects = sources.filter(pc.field("status") == "rejected")
        write("sources.parquet", sources)
        write("rejects.parquet", rejects.select(["source", "digest", "cause", "retry"]))
        # After gc, the manifest of a version that is long superseded could be created a second time.
        if max(table.versions(), default=0) >= version:
            raise CommitConflict(LOST_RACE)
    except BaseException:
        with contextlib.suppress(OSError):  # a full disk needs the room
            store.remove(folder)
        raise

    statuses = [outcome.status for outcome in outcomes.values()]
    manifest = Manifest(
        version=version,
        created=datetime.now(UTC),
        folder=folder,
        parts=[name.removeprefix("rows/") for name in parts],
        files=files,
        recipe=recipe,
        weights=producer.weights,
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
    try:
        store.create(manifest_name(version), manifest.model_dump_json(indent=1).encode())
    except FileExistsError:  # after any other error the commit may yet have happened, so the folder stays
        with contextlib.suppress(OSError):
            store.remove(folder)
        raise CommitConflict(LOST_RACE) from None
    return manifest


def point_at_newest(table: Table) -> None:
    """Move the links. Looking again afterwards keeps a slow writer from moving them back."""
    pointed = None
    while (newest := table.manifest().folder) != pointed:
        table.store.point("current", f"{newest}/rows")
        table.store.point("rejects.parquet", f"{newest}/rejects.parquet")
        pointed = newest


def _intact(table: Table, manifest: Manifest | None) -> dict[str, Stored]:
    """Going by sizes and by the last verification, since reading a whole table at each run would cost too much."""
    if manifest is None:
        return {}
    sizes, damaged = table.store.sizes(manifest.folder), known_damage(table.store)
    return {
        name: stored
        for name, stored in manifest.files.items()
        if sizes.get(place := f"{manifest.folder}/{name}") == stored.size and place not in damaged
    }


def _plan_parts(cache: Cache, members: Members) -> Parts:
    """A part for each shard in use, named for what it holds, so that an unchanged one is known by its name."""
    by_shard: dict[str, Members] = defaultdict(list)
    for name, digest in members:
        by_shard[cache.shard_of[digest]].append((name, digest))
    # A table with no rows still has a part, from which readers get the columns.
    planned = sorted(by_shard.items()) or [(cache.folder, [])]
    return {f"rows/part-{digest_of([shard, held])[:16]}.parquet": (shard, held) for shard, held in planned}


def _part(rows: pa.Table, members: Members, recipe: Recipe) -> pa.Table:
    places = defaultdict(list)
    for place, digest in enumerate(rows["digest"].to_pylist()):
        places[digest].append(place)
    rows = rows.take(pa.array([place for _, digest in members for place in places[digest]], pa.int64()))
    names = pa.array([name for name, digest in members for _ in places[digest]], pa.string())
    rows = rows.add_column(0, SOURCE, names).append_column(RECIPE, pa.repeat(recipe.digest, len(rows)))
    return rows.append_column(STAND_IN, pa.repeat(recipe.stand_in, len(rows))) if recipe.checkpoint else rows
