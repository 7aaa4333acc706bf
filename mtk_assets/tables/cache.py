"""The rows that mtk reuses, by recipe and content digest.

A shard is a Parquet file of rows and its metadata, which says what came of each digest. The metadata is written last,
and a shard without one does not count. Writers share nothing, so any number can fill one cache at once.
"""

import contextlib
import hashlib
import json
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.media.damage import CONCEALED
from mtk_assets.media.limits import Limits
from mtk_assets.media.versions import decoder_version
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import DIGEST, FORMAT_VERSION, Outcome, Recipe, Stored, from_parquet, to_parquet

# A shard closes at the first of these, which bounds what a killed run loses.
SHARD_SECONDS = 60
SHARD_IDS = 8_000_000
FULL_BYTES = 16 << 20  # about the size of a shard with that many

DAMAGED = "cache/damaged.json"  # the files that the last verification found damaged
FAILED_CHECK = "failed-check"  # in a recipe's folder: the time of its last failed check. It is never removed.

Rows = list[dict[str, Any]]


class CommitConflict(Exception):
    """The table is not as it was when this run made its plan."""


class ShardMetadata(BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION
    created: float
    decoder: str
    stored: Stored  # the Parquet file
    sampled: bool = False  # whether another path than the reference made the rows
    # By digest: what the check found in that source. Older shards have one entry, for all that their writer checked.
    agreements: dict[str, Agreement]
    outcomes: list[Outcome]
    sha256: str | None = None  # of the JSON before this field

    def model_post_init(self, _: Any) -> None:
        self.sampled |= any(agreement.items for agreement in self.agreements.values())

    def agreements_of(self, digests: Container[str]) -> dict[str, Agreement]:
        """Those that are known to be about these sources."""
        if not self.agreements:
            return {}
        whole = all(outcome.digest in digests for outcome in self.outcomes if outcome.rows)
        return {key: agreement for key, agreement in self.agreements.items() if whole or key in digests}


class ShardPart(NamedTuple):
    """Some of a shard's outcomes."""

    name: str
    metadata: ShardMetadata
    outcomes: list[Outcome]


def new_name(time_ns: int | None = None) -> str:
    """For a run or a writer. Names sort by time."""
    return f"{time_ns or time.time_ns():020d}-{uuid.uuid4().hex[:8]}"


def last_failure(store: Store, folder: str) -> int:
    """When a check of this folder's recipe last failed, in nanoseconds. 0 if none ever has."""
    try:
        return int(store.read(f"{folder}/{FAILED_CHECK}"))
    except FileNotFoundError:
        return 0
    except ValueError:
        cause = "is damaged, so no row beside it can be trusted. Remove its whole folder."
        raise InputError(store.where(f"{folder}/{FAILED_CHECK}"), cause) from None


def _began(shard: str) -> int:
    """When the run that wrote a shard began."""
    return int(shard.rpartition("/")[2].partition("-")[0])


def known_damage(store: Store) -> set[str]:
    try:
        return set(json.loads(store.read(DAMAGED)))
    except (FileNotFoundError, ValueError):
        return set()


def write_shard(store: Store, shard: str, rows: pa.Table, **fields: Any) -> None:
    data = to_parquet(rows)
    store.write(f"{shard}.parquet", data)
    body = ShardMetadata(stored=Stored.of(data), **fields).model_dump_json(exclude={"sha256"}).encode()[:-1]
    store.write(f"{shard}.json", _with_checksum(body))


def _with_checksum(body: bytes) -> bytes:
    return b'%b,"sha256":"%b"}' % (body, hashlib.sha256(body).hexdigest().encode())


def read_metadata(store: Store, shard: str) -> ShardMetadata | None:
    """None if it is gone or damaged."""
    try:
        metadata = ShardMetadata.model_validate_json(data := store.read(f"{shard}.json"))
    except (FileNotFoundError, ValueError):
        return None
    intact = metadata.sha256 is None or data == _with_checksum(data.rpartition(b',"sha256":')[0])
    return metadata if intact else None


def read_rows(store: Store, shard: str, metadata: ShardMetadata) -> pa.Table | None:
    """None if they are gone or damaged, or are not the rows that the metadata counts."""
    with contextlib.suppress(FileNotFoundError):
        if Stored.of(data := store.read(f"{shard}.parquet")) == metadata.stored:
            rows = from_parquet(data)
            counted = {outcome.digest: outcome.rows for outcome in metadata.outcomes if outcome.rows}
            ids = pc.sum(pc.list_value_length(rows["ids"])).as_py() or 0 if "ids" in rows.column_names else 0
            if Counter(rows["digest"].to_pylist()) == counted and ids == sum(o.ids for o in metadata.outcomes):
                return rows
    return None


def remove_shard(store: Store, shard: str) -> None:
    store.remove(f"{shard}.json")
    store.remove(f"{shard}.parquet")


def rewrite_shards(store: Store, parts: list[ShardPart]) -> str | None:
    """Replace shards by one that holds these outcomes. It is whole before they go. A damaged one is dropped.

    Returns its name, which has the time of the oldest, so that rows from before a failed check never look newer.
    """
    tables, whole, name = [], [], None
    for part in parts:
        if part.outcomes and (rows := read_rows(store, part.name, part.metadata)) is not None:
            digests = pa.array([outcome.digest for outcome in part.outcomes if outcome.rows], pa.string())
            tables.append(rows.filter(pc.field("digest").isin(digests)))
            whole.append(part)
    if whole:
        name = f"{whole[0].name.rpartition('/')[0]}/{new_name(min(_began(part.name) for part in whole))}"
        write_shard(
            store,
            name,
            pa.concat_tables(tables),
            created=max(part.metadata.created for part in whole),
            decoder=whole[0].metadata.decoder,
            sampled=any(part.metadata.sampled for part in whole),
            agreements=_latest(part.metadata.agreements_of({o.digest for o in part.outcomes}) for part in whole),
            outcomes=[outcome for part in whole for outcome in part.outcomes],
        )
    for part in parts:
        remove_shard(store, part.name)
    return name


def _latest(agreements: Iterable[dict[str, Agreement]]) -> dict[str, Agreement]:
    """A writer's entry grows from shard to shard."""
    return dict(sorted((entry for some in agreements for entry in some.items()), key=lambda entry: entry[1].items))


class Cache:
    """One recipe's shards."""

    def __init__(
        self, store: Store, recipe: Recipe, columns: Sequence[pa.Field], limits: Limits, for_reference: bool = False
    ) -> None:
        self.store, self.recipe, self.folder = store, recipe, f"cache/{recipe.digest}"
        self.schema, self.decoder = pa.schema([DIGEST, *columns]), decoder_version(limits)
        self.conceals = limits.conceals
        self.shards: dict[str, ShardMetadata] = {}  # by shard
        self.outcomes: dict[str, Outcome] = {}
        self.shard_of: dict[str, str] = {}
        self.to_retry: dict[str, Outcome] = {}  # the last try of each digest that met a fault not its own
        self.failure = last_failure(store, self.folder)
        # The clock that timed the failure may be ahead of this one, and a run must be able to use its own rows.
        self._suspect_before = math.inf if self.failure and for_reference else min(self.failure, time.time_ns())
        self.published: set[str] = set()  # shards that are known to hold published rows alone

    def is_suspect(self, shard: str, metadata: ShardMetadata) -> bool:
        """Whether a failed check casts doubt on a shard: it was only sampled, and may hold unpublished rows.

        Its run must have begun before the failure, unless the reference path asks, which trusts no later one either.
        """
        return metadata.sampled and shard not in self.published and _began(shard) < self._suspect_before

    def listing(self, known: Container[str] = ()) -> dict[str, ShardMetadata]:
        """The whole shards that are in the store now, oldest first, but for the `known` ones."""
        sizes = self.store.sizes(self.folder)
        names = sorted(name.removesuffix(".json") for name in sizes if name.endswith(".json"))
        found = ((name, read_metadata(self.store, name)) for name in names if name not in known)
        return {name: shard for name, shard in found if shard and sizes.get(f"{name}.parquet") == shard.stored.size}

    def refresh(self) -> None:
        """Take in the shards that are new. The sources of a damaged one will be encoded again."""
        for name in known_damage(self.store):
            if name.startswith("cache/"):
                remove_shard(self.store, name.removesuffix(".parquet"))
        for shard, metadata in self.listing(self.shards).items():
            if not self.is_suspect(shard, metadata):
                self._admit(shard, metadata)

    def forget_rejects(self) -> None:
        """So that this run tries them again."""
        self.outcomes = {digest: outcome for digest, outcome in self.outcomes.items() if outcome.status != "rejected"}

    def rows(self, shard: str) -> pa.Table:
        if (rows := read_rows(self.store, shard, self.shards[shard])) is None:
            remove_shard(self.store, shard)
            raise CommitConflict(f"{self.store.where(shard)}.parquet was gone or damaged")
        return rows.cast(self.schema)

    def checks_of(self, digests: set[str]) -> tuple[Agreement, bool]:
        """What the checks found in these sources, and whether another path than the reference made any of them."""
        held = defaultdict(set)
        for digest in digests:
            held[self.shard_of[digest]].add(digest)
        agreements = _latest(self.shards[shard].agreements_of(held[shard]) for shard in sorted(held))
        return sum(agreements.values(), Agreement()), any(self.shards[shard].sampled for shard in held)

    def _admit(self, shard: str, metadata: ShardMetadata) -> None:
        """A digest's first rows stand. Until it has rows, its last outcome does."""
        self.shards[shard] = metadata
        for outcome in metadata.outcomes:
            if CONCEALED in outcome.notes and outcome.rows and not self.conceals:
                continue
            if outcome.retry:
                self.to_retry[outcome.digest] = outcome
            elif (earlier := self.outcomes.get(outcome.digest)) and earlier.status == "ok":
                continue
            elif outcome.status == "ok" or metadata.decoder == self.decoder:  # another decoder may read the file
                self.outcomes[outcome.digest], self.shard_of[outcome.digest] = outcome, shard


class ShardWriter:
    """One worker's part in a run. `checked` is what its check has found by digest, or None on the reference path."""

    def __init__(self, cache: Cache, run: str, checked: Mapping[str, Agreement] | None = None) -> None:
        self.cache, self.name, self.checked = cache, f"{run}-{uuid.uuid4().hex[:8]}", checked
        self.shards = 0
        self._open: list[tuple[Outcome, pa.Table]] = []
        self._open_ids, self._opened = 0, time.monotonic()

    def write(self, results: Iterable[tuple[Outcome, Rows]]) -> int:
        """Returns the number of rows. Ctrl-C keeps the sources that were finished."""
        count = 0
        try:
            for outcome, rows in results:
                self._add(outcome, rows)
                count += outcome.rows
        except KeyboardInterrupt:
            self._close_shard()
            raise
        self._close_shard()
        return count

    def _add(self, outcome: Outcome, rows: Rows) -> None:
        rows = rows if outcome.status == "ok" else []
        outcome.rows, outcome.ids = len(rows), sum(len(row.get("ids", ())) for row in rows)
        stamped = [{"digest": outcome.digest, "index": index, **row} for index, row in enumerate(rows)]
        self._open.append((outcome, pa.Table.from_pylist(stamped, self.cache.schema)))
        self._open_ids += outcome.ids
        if self._open_ids >= SHARD_IDS or time.monotonic() - self._opened >= SHARD_SECONDS:
            self._close_shard()

    def _close_shard(self) -> None:
        if self._open:
            outcomes, tables = zip(*self._open, strict=True)
            checked = self.checked or {}
            write_shard(
                self.cache.store,
                f"{self.cache.folder}/{self.name}-{self.shards:06d}",
                pa.concat_tables(tables),
                created=time.time(),
                decoder=self.cache.decoder,
                sampled=self.checked is not None,
                agreements={o.digest: checked[o.digest] for o in outcomes if o.rows and o.digest in checked},
                outcomes=outcomes,
            )
            self.shards += 1
        self._open, self._open_ids, self._opened = [], 0, time.monotonic()
