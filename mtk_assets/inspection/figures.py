"""The figures of a token table, counted exactly, a part at a time."""

import hashlib
import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table

# In seconds. They widen, so that one long recording does not squeeze all the others into one bar.
LENGTH_EDGES = (0, 1, 2, 3, 5, 7, 10, 15, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, np.inf)


class LengthBin(NamedTuple):
    low: float
    high: float
    sources: int


class CodebookUse(NamedTuple):
    used: int
    perplexity: float  # the number of equally common codes that would have the same entropy
    top_share: float  # of the ids that are the commonest code


class Chosen(NamedTuple):
    """A source that was picked as a sample."""

    name: str
    seconds: float
    ids: int
    rows: list[dict[str, Any]]  # those that the sample needs


class Figures:
    """Memory holds one part, a count for each code, and the first `sample_seconds` of `samples` sources."""

    def __init__(self, table: Table, manifest: Manifest, samples: int, sample_seconds: float) -> None:
        self.seconds = 0.0
        self.chosen: list[Chosen] = []
        self._lengths = np.zeros(len(LENGTH_EDGES) - 1, np.int64)
        self._codes = np.zeros((manifest.recipe.codebooks, manifest.recipe.codebook_size or 0), np.int64)
        for part in table.parts(manifest):
            self._count(part)
            self._choose(part, samples, sample_seconds)

    @property
    def lengths(self) -> list[LengthBin]:
        """From the first bin that has a source to the last."""
        filled = np.flatnonzero(self._lengths)
        places = range(filled[0], filled[-1] + 1) if len(filled) else ()
        return [LengthBin(LENGTH_EDGES[i], LENGTH_EDGES[i + 1], int(self._lengths[i])) for i in places]

    @property
    def codebooks(self) -> Iterator[CodebookUse]:
        for counts in self._codes:
            shares = counts[counts > 0] / counts.sum()
            yield CodebookUse(len(shares), float(np.exp(-shares @ np.log(shares))), float(shares.max(initial=0)))

    def _count(self, part: pa.Table) -> None:
        lengths = part.group_by("source").aggregate([("duration", "sum")])["duration_sum"].to_numpy()
        self.seconds += float(lengths.sum())
        self._lengths += np.histogram(lengths.round(6), LENGTH_EDGES)[0]  # chunks of 8/30 s do not add up exactly
        frames = pc.list_flatten(part["ids"]).to_numpy().reshape(-1, len(self._codes))
        for counts, ids in zip(self._codes, frames.T, strict=True):
            counts += np.bincount(ids, minlength=len(counts))

    def _choose(self, part: pa.Table, count: int, seconds: float) -> None:
        """The names with the lowest hashes: a fair draw, which stays much the same as the table grows."""
        held = {source.name: source for source in self.chosen}
        names = itertools.chain(held, pc.unique(part["source"]).to_pylist())
        lowest = heapq.nsmallest(count, names, key=lambda name: hashlib.sha256(name.encode()).digest())
        self.chosen = [held.get(name) or _chosen(part, name, seconds) for name in sorted(lowest)]


def _chosen(part: pa.Table, name: str, seconds: float) -> Chosen:
    rows = part.filter(pc.field("source") == name)
    first = rows.filter(pc.field("start") < rows["start"][0].as_py() + seconds).to_pylist()
    return Chosen(name, pc.sum(rows["duration"]).as_py(), pc.sum(pc.list_value_length(rows["ids"])).as_py(), first)
