"""What an export must know of its tables as a whole: which sources belong together, and what columns there are.

Copies of a file, a video and its audio, and with --media the segments of a file may lie in different partitions. Such
sources all get one home, the first partition that holds any of them, so that each partition can be exported by itself.

The answers are DuckDB queries over a short summary of each partition. The summaries are kept beside the dataset's
versions, so that a later export opens only the partitions that are new.
"""

import contextlib
import hashlib
import json
from collections import Counter, defaultdict
from functools import reduce
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.dataset.export.clips import file_of_segment, group_of, no_such_column, split_named, stems, value_of
from mtk_assets.dataset.export.tables import Entry, Partition, stable_hash
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.errors import InputError
from mtk_assets.sources.columns import MAX_COLUMNS, Kind, choose, common_kind, kind_of, printable

if TYPE_CHECKING:
    import duckdb

FOLDER = ".survey"
PARTITIONS_AT_ONCE = 100
COLUMNS = pa.schema({"name": pa.string(), "kind": pa.string(), "sources": pa.int64()})
GROUPS = pa.schema({"name": pa.string(), "split": pa.string()})

# One step of finding connected sources: each takes the first home among those that share a link with it.
FOLLOW_LINKS = """
    UPDATE homes SET home = linked.home FROM (
        SELECT media, min(first) AS home FROM (
            SELECT media, min(home) OVER (PARTITION BY link) AS first FROM links JOIN homes USING (media) WHERE link > 0
        ) GROUP BY media
    ) AS linked WHERE homes.media = linked.media AND linked.home < homes.home
"""


class Summary(NamedTuple):
    links: np.ndarray  # (n, 2) uint64: a source's media, and the hash of a name that may tie it to others, or 0
    columns: list[tuple[str, str, int]]  # as in COLUMNS
    groups: list[tuple[str, str]]  # as in GROUPS, if the corpus's own splits are to be checked against its groups

    def to_bytes(self) -> bytes:
        data = json.dumps([self.columns, self.groups]).encode() + b"\n" + self.links.tobytes()
        return hashlib.sha256(data).digest() + data

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Summary | None":
        """None if it is damaged."""
        if hashlib.sha256(data := stored[32:]).digest() != stored[:32]:
            return None
        lists, _, links = data.partition(b"\n")
        return cls(np.frombuffer(links, np.uint64).reshape(-1, 2), *json.loads(lists))


class Survey:
    """Partitions go by their place in `partitions`."""

    def __init__(
        self,
        database: "duckdb.DuckDBPyConnection",
        partitions: list[Partition],
        settings: TrainingSettings,
        kept: Store,
    ) -> None:
        self.database, self.partitions, self.settings = database, partitions, settings
        self._pairs = settings.pair is not False and len({each.table.is_video for each in partitions}) > 1
        self._checks_groups = bool(settings.group_by and settings.split_column)
        self._load(kept)
        self.kinds, self.has_rare_columns = self._common_columns()
        self.columns = self.kinds | self._named_columns()
        for flag, name in (("--group-by", settings.group_by), ("--split-column", settings.split_column)):
            if name and name not in ("source", "text", *self.columns):
                raise no_such_column(flag, name, self.columns)
        self._require_whole_groups()
        self._find_homes()

    def inputs(self, home: int) -> list[Any]:
        """All that decides which entries a partition is home to, and what they hold."""
        arrivals = [(self.partitions[origin].identity, which) for origin, which in self._arrivals[home].items()]
        return [self.partitions[home].identity, self._departures.get(home), arrivals]

    def entries(self, home: int) -> list[Entry]:
        """The sources whose home is this partition, wherever they lie."""
        entries = self.partitions[home].entries()
        if home in self._departures:
            gone = self._moved("partition = ?", home)
            entries = [entry for entry in entries if _number(entry) not in gone]
        for origin in self._arrivals[home]:
            come = self._moved("partition = ? AND home = ?", origin, home)
            entries += [entry for entry in self.partitions[origin].entries() if _number(entry) in come]
        return entries

    def _query(self, sql: str, *values: Any) -> list[Any]:
        return self.database.execute(sql, values).fetchall()

    def _moved(self, condition: str, *values: int) -> set[int]:
        return {media for (media,) in self._query(f"SELECT media FROM moves WHERE {condition}", *values)}

    def _load(self, kept: Store) -> None:
        """Fill the database from the summaries, making those that are missing and removing those out of use."""
        settings = self.settings
        asked: list[Any] = [CODE_VERSION, self._pairs and [settings.pair], settings.media]
        asked += [settings.where, settings.group_by, settings.split_column] if self._checks_groups else []
        names = [digest_of([asked, partition.identity])[:32] for partition in self.partitions]
        self._query("CREATE TABLE links (partition INTEGER, media UBIGINT, link UBIGINT)")
        self.database.from_arrow(COLUMNS.empty_table()).create("columns")
        self.database.from_arrow(GROUPS.empty_table()).create("groups")
        waiting: dict[int, Summary] = {}
        for number, name in enumerate(tqdm(names, "reading", unit=" partitions", disable=None, delay=1, leave=False)):
            summary = None
            with contextlib.suppress(FileNotFoundError):
                summary = Summary.from_bytes(kept.read(f"{FOLDER}/{name}"))
            if summary is None:
                summary = self._summarize(self.partitions[number].entries())
                kept.write(f"{FOLDER}/{name}", summary.to_bytes())
            waiting[number] = summary
            if len(waiting) == PARTITIONS_AT_ONCE or number == len(names) - 1:
                self._insert(waiting)
                waiting = {}
        for name in set(kept.names(FOLDER)).difference(names):
            kept.remove(f"{FOLDER}/{name}")

    def _insert(self, summaries: dict[int, Summary]) -> None:
        links = np.concatenate([summary.links for summary in summaries.values()])
        numbers = np.repeat(list(summaries), [len(summary.links) for summary in summaries.values()])
        rows = pa.table({"partition": numbers, "media": links[:, 0], "link": links[:, 1]})
        self.database.from_arrow(rows).insert_into("links")
        for name, schema in (("columns", COLUMNS), ("groups", GROUPS)):
            if found := [row for summary in summaries.values() for row in getattr(summary, name)]:
                self.database.from_arrow(pa.table(list(zip(*found, strict=True)), schema=schema)).insert_into(name)

    def _summarize(self, entries: list[Entry]) -> Summary:
        links, kinds, sources = [], dict[str, Kind](), Counter[str]()
        for entry in entries:
            names = [stem.name for stem in stems(entry, bool(self.settings.pair))] if self._pairs else []
            if self.settings.media and (file := file_of_segment(entry)):
                names.append(file)
            links += [(_number(entry), link) for link in [stable_hash("link", name) for name in names] or [0]]
            for name, value in entry.record.columns.items():
                kinds[name] = common_kind(kinds.get(name), kind_of(value))
                sources[name] += 1
        columns = [(printable(name), json.dumps(kind), sources[name]) for name, kind in kinds.items()]
        return Summary(np.array(links, np.uint64).reshape(-1, 2), columns, self._groups(entries))

    def _groups(self, entries: list[Entry]) -> list[tuple[str, str]]:
        group_by, split_column, where = self.settings.group_by, self.settings.split_column, self.settings.where
        if not (group_by and split_column):
            return []
        if where:
            entries = list(compress(entries, choose({entry.name: entry.record for entry in entries}, where)[0]))
        found = {
            (group_of(name, record, group_by), split_named(value_of(name, record, split_column)))
            for _, name, _, record in entries
        }
        return sorted((printable(group), split) for group, split in found if group and split)

    def _common_columns(self) -> tuple[dict[str, Kind], bool]:
        """Their kinds, and whether there are others. Of too many columns, those that 1 source in 100 has are common."""
        ((count,),) = self._query("SELECT count(DISTINCT name) FROM columns")
        least = 0 if count <= MAX_COLUMNS else sum(each.stored.sources for each in self.partitions) / 100
        common = "GROUP BY name HAVING sum(sources) >= ? ORDER BY sum(sources) DESC, name LIMIT ?"
        kinds = self._kinds(f"name IN (SELECT name FROM columns {common})", least, MAX_COLUMNS)
        return kinds, len(kinds) < count

    def _named_columns(self) -> dict[str, Kind]:
        """Those that a setting may name, however rare they are."""
        settings = self.settings
        words = filter(None, [settings.where, settings.template, settings.group_by, settings.split_column])
        return self._kinds("contains(lower(?), lower(name))", printable(" ".join(words)))

    def _kinds(self, condition: str, *values: Any) -> dict[str, Kind]:
        query = f"SELECT name, list(DISTINCT kind) FROM columns WHERE {condition} GROUP BY name ORDER BY name"
        return {name: reduce(common_kind, map(json.loads, kinds)) for name, kinds in self._query(query, *values)}

    def _require_whole_groups(self) -> None:
        query = "SELECT name, min(split), max(split) FROM groups GROUP BY name HAVING min(split) < max(split)"
        for group, one, other in self._query(f"{query} ORDER BY name LIMIT 1") if self._checks_groups else []:
            cause = f"puts the {self.settings.group_by} {group!r} in both {one} and {other}"
            raise InputError("--split-column", f"{cause}. Leave out this flag or --group-by.")

    def _find_homes(self) -> None:
        """Two sources whose 64-bit hashes collide share a home for nothing, which does no harm."""
        linked = self._pairs or self.settings.media
        shared = "" if linked else "HAVING min(partition) < max(partition)"
        self._query(f"CREATE TABLE homes AS SELECT media, min(partition) AS home FROM links GROUP BY media {shared}")
        while linked and self._query(FOLLOW_LINKS) != [(0,)]:
            pass
        self._query(
            "CREATE TABLE moves AS SELECT DISTINCT partition, home, media FROM links JOIN homes USING (media) "
            "WHERE partition <> home ORDER BY partition"
        )
        # The XOR of some sources' hashes says which they are.
        self._departures: dict[int, int] = {}
        self._arrivals: dict[int, dict[int, int]] = defaultdict(dict)  # by home, and then by origin
        for origin, home, which in self._query(
            "SELECT partition, home, bit_xor(media) FROM moves GROUP BY partition, home ORDER BY partition"
        ):
            self._departures[origin] = self._departures.get(origin, 0) ^ which
            self._arrivals[home][origin] = which


def _number(entry: Entry) -> int:
    return int(entry.media[:16], 16)
