"""Write a version of a table from the cache, and commit it."""

import contextlib
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.digests import digest_of
from mtk_assets.tables.cache import Cache, CommitConflict, known_damage
from mtk_assets.tables.format import (
    RECORDS_FILE,
    SOURCES_SCHEMA,
    Manifest,
    Outcome,
    Stored,
    Witnessed,
    row_digests,
    to_parquet,
)
from mtk_assets.tables.origin import Origin
from mtk_assets.tables.parts import part_rows, plan_parts
from mtk_assets.tables.producer import RowProducer
from mtk_assets.tables.table import Table, manifest_name
from mtk_assets.tables.withdrawal import require_no_new_failure

LOST_RACE = "another writer committed first"


def publish(
    table: Table,
    cache: Cache,
    producer: RowProducer,
    outcomes: dict[str, Outcome],
    previous: Manifest | None,
    origin: Origin,
    witnessed: Witnessed | None,
) -> Manifest:
    """Commit the version after `previous`, unless it would hold the same. `outcomes` go by source."""
    store, recipe, listed = table.store, producer.recipe, sorted(outcomes.items())
    sources = pa.Table.from_pylist([{"source": name, **vars(outcome)} for name, outcome in listed], SOURCES_SCHEMA)
    members = [(name, outcome.digest) for name, outcome in listed if outcome.rows]
    parts, intact = plan_parts(cache, members), _intact(table, previous)
    lists = {"sources.parquet", "rejects.parquet", *([] if origin.records is None else [RECORDS_FILE])}
    if (
        previous
        and (previous.recipe, previous.witnessed) == (recipe, witnessed)
        and previous.model_dump(include=set(origin.fields)) == origin.fields
        # A version with no sums has a part for each shard.
        and set(intact) == {*(parts if previous.row_sums else plan_parts(cache, members, merged=False)), *lists}
        and table.sources(previous).equals(sources)
        and (origin.records is None or origin.records.equals(table.stored_records(previous)))
    ):
        return previous

    version = previous.version + 1 if previous else 1
    folder, files = f"versions/{version:06d}-{uuid.uuid4().hex[:8]}", {}
    row_sums = {name: known for name, known in previous.row_sums.items() if name in parts} if previous else {}

    def write(name: str, rows: pa.Table) -> None:
        store.write(f"{folder}/{name}", data := to_parquet(rows))
        files[name] = Stored.of(data)

    try:
        for name, part in parts.items():
            if name not in intact or name not in row_sums:
                rows = part_rows(cache, part)
                row_sums[name] = _hex_sum(int.from_bytes(digest) for digest in row_digests(rows))
            if previous and name in intact:
                store.copy(f"{previous.folder}/{name}", f"{folder}/{name}")
                files[name] = intact[name]
            else:
                write(name, rows)
        rejects = sources.filter(pc.field("status") == "rejected")
        write("sources.parquet", sources)
        write("rejects.parquet", rejects.select(["source", "digest", "cause", "retry"]))
        if origin.records is not None:
            write(RECORDS_FILE, origin.records)
        _require_next(table, version)
        require_no_new_failure(cache, producer.is_reference)
    except BaseException as error:
        with contextlib.suppress(OSError):  # a full disk needs the room
            store.remove(folder)
        if isinstance(error, FileNotFoundError):  # gc may have removed the version before
            _require_next(table, version)
        raise

    agreement, sampled = cache.checks_of({digest for _, digest in members})
    statuses = [outcome.status for outcome in outcomes.values()]
    manifest = Manifest(
        version=version,
        created=datetime.now(UTC),
        folder=folder,
        parts=[name.removeprefix("rows/") for name in parts],
        files=files,
        recipe=recipe,
        weights=producer.weights,
        **origin.fields,
        digest=digest_of([recipe.digest, _hex_sum(int(row_sum, 16) for row_sum in row_sums.values())]),
        row_sums=row_sums,
        sources=len(outcomes),
        skipped=statuses.count("skipped"),
        rejected=statuses.count("rejected"),
        rows=sum(outcome.rows for outcome in outcomes.values()),
        ids=sum(outcome.ids for outcome in outcomes.values()),
        agreement=agreement,
        sampled=sampled,
        witnessed=witnessed,
    )
    try:
        store.create(manifest_name(version), manifest.model_dump_json(indent=1).encode())
    except FileExistsError:  # after any other error the commit may yet have happened, so the folder stays
        with contextlib.suppress(OSError):
            store.remove(folder)
        raise CommitConflict(LOST_RACE) from None
    # A job that was paused over other commits and a gc may just have created a number that gc had removed.
    if max(table.versions()) > version and store.sizes(folder).keys() != {f"{folder}/{name}" for name in files}:
        store.remove(manifest_name(version))
        raise CommitConflict(LOST_RACE)
    return manifest


def point_at_newest(table: Table) -> None:
    """Move the links. Looking again afterwards keeps a slow writer from moving them back."""
    pointed = None
    while (newest := table.manifest().folder) != pointed:
        table.store.link_to(newest)
        pointed = newest


def _require_next(table: Table, version: int) -> None:
    if max(table.versions(), default=0) >= version:
        raise CommitConflict(LOST_RACE)


def _hex_sum(digests: Iterable[int]) -> str:
    return f"{sum(digests) % 2**256:064x}"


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
