"""Choose each source's split, so that nothing is in two.

Sources must share a split if they are of one recording, are in one group of --group-by, or are a video and its audio
file. Each source has a claim: the number of the split that the corpus gives it, or else a larger number drawn from a
hash. The lowest claim among such sources decides for them all, so test wins over val, and val over train.
"""

import math
import posixpath
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from mtk_assets.dataset.export.tables import Entry, stable_hash
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.sources.columns import column_value
from mtk_assets.sources.splits import SPLIT_COLUMN, split_in_path, split_in_value

if TYPE_CHECKING:
    import duckdb

LISTED = ("test", "val", "train", None)  # the split that the corpus gives a source, most held out first
TEST, VAL, TRAIN, UNLISTED = range(4)
DRAWS = 2**32


def spread_lowest(database: "duckdb.DuckDBPyConnection", table: str, key: str, value: str, name: str) -> None:
    """Give each row of `table` the lowest `value` among the rows that are connected with it, however indirectly.

    Two rows are connected if their `key`s have the same `name`, other than 0, in the survey's `sources`.
    """
    step = f"""
        UPDATE {table} SET {value} = connected.least FROM (
            SELECT {key}, min(least) AS least FROM (
                SELECT {key}, min({value}) OVER (PARTITION BY {name}) AS least
                FROM sources JOIN {table} USING ({key}) WHERE {name} > 0
            ) GROUP BY {key}
        ) AS connected WHERE {table}.{key} = connected.{key} AND connected.least < {table}.{value}
    """
    while database.execute(step).fetchall() != [(0,)]:
        pass


def split_value(entry: Entry, settings: TrainingSettings) -> Any:
    """A source's value in the split column, or None."""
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
    name = entry.file
    if name.startswith("/") or "://" in name:  # ignore the folders above the corpus
        name = posixpath.relpath(f"/{name}", f"/{entry.table.manifest.base}")
    return split_in_path(name) or entry.table.root_split


def recording_of(entry: Entry, settings: TrainingSettings) -> int:
    """A hash that a file's copies, streams and channels share, and its segments too unless `--group-by source`."""
    return stable_hash("split", entry.media if settings.group_by == "source" else entry.content)


def draw_of(entry: Entry, settings: TrainingSettings, group: int | None) -> int:
    """The number that decides a source's split if the corpus does not. `group` is the hash of its group.

    The top 2 bits make a group's draw win over a video's, and a video's over a recording's. The bottom 32 are compared
    with val_share. The bits between order draws of one kind: if the bottom ones did, large sets would tend toward val.
    """
    number = group or recording_of(entry, settings)
    rank = 1 if group else 2 if entry.table.is_video else 3
    return rank << 62 | number % 2**30 << 32 | number >> 32


class Splits:
    """The splits of all sources, worked out from the survey's `sources`."""

    def __init__(self, database: "duckdb.DuckDBPyConnection", settings: TrainingSettings) -> None:
        self.database, self.settings = database, settings
        ((has_val,),) = self._query(f"SELECT bool_or(listed = {VAL} AND kept) FROM sources")
        # A corpus that has no val of its own gives up a share of its train.
        last = TRAIN if has_val or settings.split_column else VAL
        claim = f"CASE WHEN listed <= {last} THEN listed ELSE draw END"
        self._query(f"CREATE TABLE lowest AS SELECT recording, min({claim}) AS claim FROM sources GROUP BY recording")
        spread_lowest(database, "lowest", key="recording", value="claim", name="tie")
        drawn = f"CASE WHEN claim % {DRAWS} < {math.ceil(settings.val_share * DRAWS)} THEN {VAL} ELSE {TRAIN} END"
        self._query(
            f"CREATE TABLE held_out AS SELECT * FROM (SELECT partition, recording, listed, kept, claim, CASE WHEN "
            f"claim < {UNLISTED} THEN claim ELSE {drawn} END AS split FROM sources JOIN lowest USING (recording)) "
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
            f"SELECT count(DISTINCT claim), min(claim % {DRAWS}) FROM sources JOIN lowest USING (recording) "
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
