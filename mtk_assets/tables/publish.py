"""Write a version of a table from the cache, and commit it."""

import contextlib
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.tables.cache import Cache, CommitConflict
from mtk_assets.tables.format import (
    RECORDS_FILE,
    SOURCES_SCHEMA,
    Manifest,
    Outcome,
    Stored,
    UpstreamResult,
    row_digests,
    to_parquet,
)
from mtk_assets.tables.origin import Origin
from mtk_assets.tables.parts import Part, part_rows, plan_parts
from mtk_assets.tables.producer import RowProducer
from mtk_assets.tables.shards import known_damage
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
    witnessed: UpstreamResult | None,
) -> Manifest:
    """Commit the version after `previous`, unless it would hold the same. `outcomes` go by source."""
    recipe, listed = producer.recipe, sorted(outcomes.items())
    members = [(name, outcome.digest) for name, outcome in listed if outcome.rows]
    sources = pa.Table.from_pylist([{"source": name, **vars(outcome)} for name, outcome in listed], SOURCES_SCHEMA)
    rejects = sources.filter(pc.field("status") == "rejected").select(["source", "digest", "cause", "retry"])
    lists = {"sources.parquet": sources, "rejects.parquet": rejects}
    if origin.records is not None:
        lists[RECORDS_FILE] = origin.records
    parts, intact = plan_parts(cache, members), _intact(table, previous)
    if (
        previous
        and (previous.recipe, previous.witnessed) == (recipe, witnessed)
        and previous.model_dump(include=set(origin.fields)) == origin.fields
        # The first release's versions, which have no sums, have a part for each shard.
        and set(intact) == {*(parts if previous.row_sums else plan_parts(cache, members, merged=False)), *lists}
        and table.sources(previous, SOURCES_SCHEMA.names).equals(sources)
        and (origin.records is None or origin.records.equals(table.stored_records(previous)))
    ):
        return previous

    version = previous.version + 1 if previous else 1
    folder = f"versions/{version:06d}-{uuid.uuid4().hex[:8]}"
    try:
        files, row_sums = _write_parts(cache, folder, parts, previous, intact)
        files |= {name: _write(table.store, f"{folder}/{name}", rows) for name, rows in lists.items()}
        _require_next(table, version)
        require_no_new_failure(cache, producer.is_reference)
    except BaseException as error:
        with contextlib.suppress(OSError):  # a full disk needs the room
            table.store.remove(folder)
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
    _commit(table, manifest)
    return table.manifest(version)


def point_at_newest(table: Table) -> None:
    """Move the links. Looking again afterwards keeps a slow writer from moving them back."""
    pointed = None
    while (newest := table.manifest().folder) != pointed:
        table.store.link_to(newest)
        pointed = newest


def _write_parts(
    cache: Cache, folder: str, parts: dict[str, Part], previous: Manifest | None, intact: dict[str, Stored]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """Each part's file, and the sum of its rows' digests. A part that `previous` has `intact` is copied."""
    files = {}
    row_sums = {name: known for name, known in previous.row_sums.items() if name in parts} if previous else {}
    for name, part in parts.items():
        if name not in intact or name not in row_sums:
            rows = part_rows(cache, part)
            row_sums[name] = _hex_sum(int.from_bytes(digest) for digest in row_digests(rows))
        if previous and name in intact:
            cache.store.copy(f"{previous.folder}/{name}", f"{folder}/{name}")
            files[name] = intact[name]
        else:
            files[name] = _write(cache.store, f"{folder}/{name}", rows)
    return files, row_sums


def _write(store: Store, name: str, rows: pa.Table) -> Stored:
    store.write(name, data := to_parquet(rows))
    return Stored.of(data)


def _commit(table: Table, manifest: Manifest) -> None:
    store, name, folder = table.store, manifest_name(manifest.version), manifest.folder
    try:
        store.create(name, manifest.model_dump_json(indent=1).encode())
    except FileExistsError:  # after any other error the commit may yet have happened, so the folder stays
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


def _hex_sum(digests: Iterable[int]) -> str:
    return f"{sum(digests) % 2**256:064x}"


def _intact(table: Table, manifest: Manifest | None) -> dict[str, Stored]:
    """The files that seem whole, by their sizes and the last verification. Reading them all would cost too much."""
    if manifest is None:
        return {}
    sizes, damaged = table.store.sizes(manifest.folder), known_damage(table.store)
    return {
        name: stored
        for name, stored in manifest.files.items()
        if sizes.get(place := f"{manifest.folder}/{name}") == stored.size and place not in damaged
    }
