"""The files of the cache.

A shard is a Parquet file of rows and its metadata, which says what came of each digest. The metadata is written last,
and a shard without it does not count. A third file has the first 8 bytes of each digest, by which it is found.
"""

import contextlib
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from mtk_assets.core.store import Store
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import Outcome, Stored, from_parquet, to_parquet
from mtk_assets.tables.layout import new_name

FULL_BYTES = 16 << 20  # about the size of a full shard
SHARD_SOURCES = 4096  # the most in one shard, since its metadata is read whole
DAMAGED = "cache/damaged.json"  # the files that the last verification found damaged


class ShardMetadata(BaseModel, extra="forbid"):
    format_version: int = 1
    created: float
    decoder: str
    stored: Stored  # the Parquet file
    sampled: bool = False  # whether another path than the reference made the rows
    failure: str = ""  # the mark of the last failed check, as its run saw it
    # By digest: what the check found in that source. Older shards have one entry, for all that their writer checked.
    agreements: dict[str, Agreement]
    outcomes: list[Outcome]
    sha256: str | None = None  # of the JSON before this field

    def model_post_init(self, _: Any) -> None:
        self.sampled |= any(agreement.items for agreement in self.agreements.values())

    def agreements_of(self, digests: Container[str]) -> dict[str, Agreement]:
        """The agreements that are known to be about these sources alone."""
        if not self.agreements:
            return {}
        whole = all(outcome.digest in digests for outcome in self.outcomes if outcome.rows)
        return {key: agreement for key, agreement in self.agreements.items() if whole or key in digests}


class ShardPart(NamedTuple):
    """Some of a shard's outcomes."""

    name: str
    metadata: ShardMetadata
    outcomes: list[Outcome]


def cached_shards(files: dict[str, int]) -> list[str]:
    """The shards of every recipe, from a listing of the cache."""
    shards = (name for name in files if name.endswith(".json") and name.count("/") == 2)
    return sorted(name.removesuffix(".json") for name in shards if not name.startswith("cache/digests/"))


def keys_of(digests: Iterable[str]) -> np.ndarray:
    return np.array([int(digest[:16], 16) for digest in digests], "<u8")


def read_keys(store: Store, shard: str) -> np.ndarray:
    """A shard's keys. If their file is missing, as in a cache of mtk 0.2, it is made from the metadata."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        data = store.read(f"{shard}.keys")
        if data[-4:] == zlib.crc32(data[:-4]).to_bytes(4):
            return np.frombuffer(data[:-4], "<u8")
    metadata = read_metadata(store, shard)
    return _write_keys(store, shard, metadata) if metadata else keys_of([])


def _write_keys(store: Store, shard: str, metadata: ShardMetadata) -> np.ndarray:
    keys = keys_of(outcome.digest for outcome in metadata.outcomes)
    store.write(f"{shard}.keys", (data := keys.tobytes()) + zlib.crc32(data).to_bytes(4))
    return keys


def known_damage(store: Store) -> set[str]:
    try:
        return set(json.loads(store.read(DAMAGED)))
    except (FileNotFoundError, ValueError):
        return set()


def write_shard(store: Store, shard: str, rows: pa.Table, **fields: Any) -> ShardMetadata:
    data = to_parquet(rows)
    store.write(f"{shard}.parquet", data)
    metadata = ShardMetadata(stored=Stored.of(data), **fields)
    _write_keys(store, shard, metadata)
    store.write(f"{shard}.json", _with_checksum(metadata.model_dump_json(exclude={"sha256"}).encode()[:-1]))
    return metadata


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
            ids = len(pc.list_flatten(rows["ids"])) if "ids" in rows.column_names else 0
            if Counter(rows["digest"].to_pylist()) == counted and ids == sum(o.ids for o in metadata.outcomes):
                return rows
    return None


def remove_shard(store: Store, shard: str) -> None:
    for suffix in ("json", "parquet", "keys"):
        store.remove(f"{shard}.{suffix}")


def rewrite_shards(store: Store, parts: list[ShardPart]) -> str | None:
    """Write one shard with these outcomes, and then remove the old shards. Damaged ones are dropped.

    Returns its name, which has the time of the oldest. Their runs must all have seen the same failed check.
    """
    tables, whole, name, with_rows = [], [], None, set[str]()
    for part in parts:
        # Two jobs may have encoded the same source, and its first rows stand.
        part = part._replace(outcomes=[o for o in part.outcomes if o.decode_only or o.digest not in with_rows])
        if part.outcomes and (rows := read_rows(store, part.name, part.metadata)) is not None:
            digests = pa.array([outcome.digest for outcome in part.outcomes if outcome.rows], pa.string())
            tables.append(rows.filter(pc.field("digest").isin(digests)))
            whole.append(part)
            with_rows.update(digests.to_pylist())
    if whole:
        folder, _, oldest = min(part.name for part in whole).rpartition("/")
        name = f"{folder}/{new_name(int(oldest.partition('-')[0]))}"
        write_shard(
            store,
            name,
            pa.concat_tables(tables),
            created=max(part.metadata.created for part in whole),
            decoder=whole[0].metadata.decoder,
            sampled=any(part.metadata.sampled for part in whole),
            failure=whole[0].metadata.failure,
            agreements=latest_agreements(
                part.metadata.agreements_of({o.digest for o in part.outcomes}) for part in whole
            ),
            outcomes=[outcome for part in whole for outcome in part.outcomes],
        )
    for part in parts:
        remove_shard(store, part.name)
    return name


def latest_agreements(agreements: Iterable[dict[str, Agreement]]) -> dict[str, Agreement]:
    """The largest entry for each key. In older shards a key is a writer, whose entry grows from shard to shard."""
    return dict(sorted((entry for some in agreements for entry in some.items()), key=lambda entry: entry[1].items))
