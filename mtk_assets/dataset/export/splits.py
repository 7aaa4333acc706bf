"""Choose each source's split, so that nothing is in two.

Sources are tied together by their recording, by a group of --group-by, and by the name that pairs a video with its
audio. Each source makes a claim: the split that the corpus gives it, or else a number drawn from a hash. The lowest
claim among the sources that are tied together decides for them all, and a held-out split is lower than any other.
"""

import math
import posixpath
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from mtk_assets.dataset.export.tables import Entry, stable_hash
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.sources.columns import column_value
from mtk_assets.sources.names import whole_file
from mtk_assets.sources.splits import SPLIT_COLUMN, split_in_path, split_in_value

if TYPE_CHECKING:
    import duckdb

LISTED = ("test", "val", "train", None)  # the corpus's splits, by their claims
TEST, VAL, TRAIN, UNLISTED = range(4)
DRAWS = 2**32

# A row for each source and tie. `tie` is 0 for none, and `kept` is set on one row of a source that --where keeps.
CLAIM = np.dtype([("recording", "<u8"), ("tie", "<u8"), ("draw", "<u8"), ("listed", "u1"), ("kept", "?")])
CLAIMS_TABLE = "partition INTEGER, recording UBIGINT, tie UBIGINT, draw UBIGINT, listed UTINYINT, kept BOOLEAN"

# One step of finding the lowest claim: each recording takes the lowest among those that share a tie with it.
FOLLOW_TIES = """
    UPDATE lowest SET claim = tied.claim FROM (
        SELECT recording, min(least) AS claim FROM (
            SELECT recording, min(claim) OVER (PARTITION BY tie) AS least
            FROM claims JOIN lowest USING (recording) WHERE tie > 0
        ) GROUP BY recording
    ) AS tied WHERE lowest.recording = tied.recording AND tied.claim < lowest.claim
"""


def split_value(entry: Entry, settings: TrainingSettings) -> Any:
    """What a source has in the column of splits, or None."""
    if (column := settings.split_column) in ("source", "text"):
        return entry.name if column == "source" else entry.record.text
    if not column and not settings.corpus_splits:
        return None
    value = column_value(entry.record.columns, column or SPLIT_COLUMN)
    return None if value == "" else value


def listed_split(entry: Entry, settings: TrainingSettings) -> str | None:
    """The split that the corpus gives a source. A column wins over a name."""
    if (value := split_value(entry, settings)) is not None:
        return split_in_value(value)
    if settings.split_column or not settings.corpus_splits:
        return None
    name = whole_file(entry.name)
    if name.startswith("/") or "://" in name:  # the folders that it shares with the corpus say nothing of it
        name = posixpath.relpath(f"/{name}", f"/{entry.table.manifest.base}")
    return split_in_path(name) or entry.table.root_split


def recording_of(entry: Entry, settings: TrainingSettings) -> int:
    """The same for a file's copies, streams, channels and segments. `--group-by source` sets segments apart."""
    return stable_hash("split", entry.media if settings.group_by == "source" else entry.content)


def claims_of(
    entry: Entry, settings: TrainingSettings, kept: bool, group: str | None, ties: list[int]
) -> list[tuple[int, int, int, int, bool]]:
    """A source's rows of CLAIM. One that --where leaves out still holds out its recording, but is in no group."""
    recording = number = recording_of(entry, settings)
    rank = 2 if entry.table.is_video else 3
    if group and kept:
        number, rank = stable_hash("group", group), 1
        ties = [*ties, number]
    # A group's draw wins over a video's, and that over a recording's. The bits that order draws of one rank are not
    # those that are compared with val_share, or large sets would tend to fall in val.
    draw = rank << 62 | number % 2**30 << 32 | number >> 32
    listed = LISTED.index(listed_split(entry, settings))
    return [(recording, tie, draw, listed, kept and not place) for place, tie in enumerate(ties or [0])]


class Splits:
    """The splits of all sources, from the database's table of `claims`."""

    def __init__(self, database: "duckdb.DuckDBPyConnection", settings: TrainingSettings) -> None:
        self.database, self.settings = database, settings
        ((has_val, has_ties),) = self._query(f"SELECT bool_or(listed = {VAL} AND kept), max(tie) > 0 FROM claims")
        # A corpus that has no val of its own gives up a share of its train.
        last = TRAIN if has_val or settings.split_column else VAL
        claim = f"CASE WHEN listed <= {last} THEN listed ELSE draw END"
        self._query(f"CREATE TABLE lowest AS SELECT recording, min({claim}) AS claim FROM claims GROUP BY recording")
        while has_ties and self._query(FOLLOW_TIES) != [(0,)]:
            pass
        drawn = f"CASE WHEN claim % {DRAWS} < {math.ceil(settings.val_share * DRAWS)} THEN {VAL} ELSE {TRAIN} END"
        self._query(
            f"CREATE TABLE held_out AS SELECT * FROM (SELECT partition, recording, listed, kept, claim, CASE WHEN "
            f"claim < {UNLISTED} THEN claim ELSE {drawn} END AS split FROM claims JOIN lowest USING (recording)) "
            f"WHERE split < {TRAIN} ORDER BY partition"
        )
        self.sources: dict[str, dict[int, int]] = defaultdict(dict)  # by held-out split, and then by partition
        self._identities: dict[int, list[Any]] = defaultdict(list)
        self.listed = self.moved = 0  # sources that the corpus holds out, and those that followed them
        for partition, split, which, sources, listed, moved in self._query(
            "SELECT partition, split, bit_xor(DISTINCT recording), count(*) FILTER (kept), "
            f"count(*) FILTER (kept AND claim < {TRAIN}), "
            f"count(*) FILTER (kept AND claim < {TRAIN} AND listed > claim) "
            "FROM held_out GROUP BY partition, split ORDER BY partition, split"
        ):
            self.sources[str(LISTED[split])][partition] = sources
            self._identities[partition].append((split, which))
            self.listed, self.moved = self.listed + listed, self.moved + moved

    def identity(self, partition: int) -> list[Any]:
        """Changes when one of a partition's sources moves to another split."""
        return self._identities.get(partition, [])

    def assign(self, partition: int, entries: list[Entry]) -> list[Entry]:
        """A partition's entries, with their splits."""
        held_out = dict(self._query(f"SELECT recording, split FROM held_out WHERE partition = {partition}"))
        splits = (held_out.get(recording_of(entry, self.settings), TRAIN) for entry in entries)
        return [entry._replace(split=str(LISTED[split])) for entry, split in zip(entries, splits, strict=True)]

    def how_to_fill_val(self) -> str:
        ((count, least),) = self._query(
            f"SELECT count(DISTINCT claim), min(claim % {DRAWS}) FROM claims JOIN lowest USING (recording) "
            f"WHERE kept AND claim >= {UNLISTED}"
        )
        if count > 1 and self.settings.val_share < (share := (1000 * least // DRAWS + 1) / 1000) < 1:
            unit = "groups" if self.settings.group_by else "recordings"
            return f"--val-share {share:g} would give it one of the {count:,} {unit}."
        if count > 1:
            return "Raise --val-share."
        if not count:
            return "The corpus gives every source another split. --no-corpus-splits draws val from all of them."
        if self.settings.group_by not in (None, "source"):
            return "All sources share a group or a recording. Give a finer --group-by."
        return "There is one recording. Add more, or set its segments apart with --group-by source."

    def _query(self, sql: str) -> list[Any]:
        return self.database.execute(sql).fetchall()
