"""The rows that mtk reuses, by recipe and content digest.

A shard is a Parquet file of rows and a receipt that says what came of each digest. The receipt is written last,
and a shard without one does not count.
"""

import time
import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from mtk_assets.errors import MtkError, brief
from mtk_assets.store import Store
from mtk_assets.tables.agreement import Agreement
from mtk_assets.tables.format import DIGEST, FORMAT_VERSION, Outcome, Recipe, from_parquet, to_parquet

# A shard closes at the first of these, which bounds what a killed run loses.
SHARD_SECONDS = 60
SHARD_IDS = 8_000_000


class Receipt(BaseModel):
    format_version: int = FORMAT_VERSION
    run: str
    decoder: str
    agreement: Agreement  # the run's, so far
    outcomes: list[Outcome]


class Cache:
    def __init__(self, store: Store, recipe: Recipe, columns: Sequence[pa.Field], decoder: str) -> None:
        self.store, self.folder, self.decoder = store, f"cache/{recipe.digest}", decoder
        self.schema = pa.schema([DIGEST, *columns])
        self.run = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
        self.outcomes: dict[str, Outcome] = {}
        self.shard_of: dict[str, str] = {}
        self._run_of: dict[str, str] = {}  # by shard
        self._agreements: dict[str, Agreement] = {}  # by run
        self._open: list[tuple[Outcome, pa.Table]] = []
        self._open_ids, self._opened = 0, time.monotonic()

        names = set(store.names(self.folder))
        for shard in sorted(name.removesuffix(".json") for name in names if name.endswith(".json")):
            if f"{shard}.parquet" in names:
                try:
                    self._admit(shard, Receipt.model_validate_json(store.read(f"{self.folder}/{shard}.json")))
                except (ValueError, FileNotFoundError):
                    continue  # its sources are encoded again

    def add(self, outcome: Outcome, rows: list[dict[str, Any]], agreement: Agreement) -> None:
        stamped = [{"digest": outcome.digest, "index": index, **row} for index, row in enumerate(rows)]
        self._open.append((outcome, pa.Table.from_pylist(stamped, self.schema)))
        self._open_ids += outcome.ids
        if self._open_ids >= SHARD_IDS or time.monotonic() - self._opened >= SHARD_SECONDS:
            self.close_shard(agreement)

    def close_shard(self, agreement: Agreement) -> None:
        if self._open:
            shard = f"{self.run}-{len(self._run_of):06d}"
            outcomes, tables = zip(*self._open, strict=True)
            receipt = Receipt(run=self.run, decoder=self.decoder, agreement=agreement, outcomes=list(outcomes))
            self.store.write(f"{self.folder}/{shard}.parquet", to_parquet(pa.concat_tables(tables)))
            self.store.write(f"{self.folder}/{shard}.json", receipt.model_dump_json().encode())
            self._admit(shard, receipt)
        self._open, self._open_ids, self._opened = [], 0, time.monotonic()

    def discard_run(self) -> None:
        """Withdraw all that this run wrote: a fault that shows late may have been there from the start."""
        for shard in [shard for shard, run in self._run_of.items() if run == self.run]:
            self._remove(shard)

    def rows(self, shard: str) -> pa.Table:
        name = f"{self.folder}/{shard}.parquet"
        data = self.store.read(name)
        try:
            return from_parquet(data).cast(self.schema)
        except (OSError, pa.ArrowInvalid) as error:
            self._remove(shard)
            cause = f"was damaged ({brief(error)}) and is removed. Run again to encode its sources."
            raise MtkError(f"{self.store.where(name)}: {cause}") from None

    def agreement(self, digests: set[str]) -> Agreement:
        """What the checks found in the runs that encoded these digests."""
        runs = {self._run_of[self.shard_of[digest]] for digest in digests}
        return sum((self._agreements[run] for run in runs), Agreement())

    def _admit(self, shard: str, receipt: Receipt) -> None:
        self._run_of[shard] = receipt.run
        self._agreements[receipt.run] = receipt.agreement
        for outcome in receipt.outcomes:
            # Another decoder may read what this one could not.
            if outcome.digest not in self.outcomes and (outcome.status == "ok" or receipt.decoder == self.decoder):
                self.outcomes[outcome.digest], self.shard_of[outcome.digest] = outcome, shard

    def _remove(self, shard: str) -> None:
        self.store.remove(f"{self.folder}/{shard}.json")
        self.store.remove(f"{self.folder}/{shard}.parquet")
