"""What an export must know of its tables as a whole: which sources belong together, their splits, and the columns.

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
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.dataset.export.clips import as_group, file_of_segment, group_of, no_such_column, stems
from mtk_assets.dataset.export.splits import CLAIM, CLAIMS_TABLE, Splits, claims_of, listed_split
from mtk_assets.dataset.export.tables import Entry, Partition, stable_hash
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.errors import InputError
from mtk_assets.sources.columns import MAX_COLUMNS, Kind, common_kind, kind_of, printable
from mtk_assets.sources.expressions import GROUP_BY, WHERE, evaluate, words_of
from mtk_assets.sources.source import MEASURED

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
    claims: np.ndarray  # of CLAIM
    columns: list[tuple[str, str, int]]  # as in COLUMNS
    groups: list[tuple[str, str]]  # as in GROUPS: the splits that the corpus gives to each group of --group-by
    counts: dict[str, int]  # of the sources that --where keeps

    def to_bytes(self) -> bytes:
        data = json.dumps([len(self.links), self.columns, self.groups, self.counts]).encode() + b"\n"
        data += self.links.tobytes() + self.claims.tobytes()
        return hashlib.sha256(data).digest() + data

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Summary | None":
        """None if it is damaged."""
        if hashlib.sha256(data := stored[32:]).digest() != stored[:32]:
            return None
        header, _, arrays = data.partition(b"\n")
        length, *others = json.loads(header)
        links = np.frombuffer(arrays, np.uint64, 2 * length).reshape(-1, 2)
        return cls(links, np.frombuffer(arrays[links.nbytes :], CLAIM), *others)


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
        in_use = self._load(kept, with_columns=False)
        self.kinds, self.has_rare_columns = self._common_columns()
        self.columns = self.kinds | self._named_columns()
        if settings.split_column and not self._is_column(settings.split_column):
            raise no_such_column("--split-column", settings.split_column, self.columns)
        if settings.where or settings.group_by:  # an expression needs the types that the columns have everywhere
            in_use |= self._load(kept, with_columns=True)
        for name in set(kept.names(FOLDER)) - in_use:
            kept.remove(f"{FOLDER}/{name}")
        self._require_whole_groups()
        self._find_homes()
        self.splits = Splits(database, settings)

    @property
    def named_kinds(self) -> dict[str, Kind]:
        """Those that --where and --group-by may depend on."""
        words = words_of(self.settings.where or "") | words_of(self.settings.group_by or "")
        return {name: kind for name, kind in self.columns.items() if name.lower() in words}

    def inputs(self, home: int) -> list[Any]:
        """All that decides which entries a partition is home to, and what they hold."""
        arrivals = [(self._identity(origin), which) for origin, which in self._arrivals[home].items()]
        return [self._identity(home), self._departures.get(home), arrivals]

    def sources_in(self, split: str, home: int) -> int | None:
        """About how many sources of a held-out split a partition is home to. None if it can have none."""
        sources = self.splits.sources[split]
        if any(origin in sources for origin in (home, *self._arrivals[home])):
            return sources.get(home, 0)
        return None

    def entries(self, home: int) -> list[Entry]:
        """The sources whose home is this partition, wherever they lie, with their splits."""
        entries = self.splits.assign(home, self.partitions[home].entries())
        if home in self._departures:
            gone = self._moved("partition = ?", home)
            entries = [entry for entry in entries if _number(entry) not in gone]
        for origin in self._arrivals[home]:
            come = self._moved("partition = ? AND home = ?", origin, home)
            entries += self.splits.assign(origin, [e for e in self.partitions[origin].entries() if _number(e) in come])
        return entries

    def _identity(self, number: int) -> list[Any]:
        return [self.partitions[number].identity, self.splits.identity(number)]

    def _is_column(self, name: str) -> bool:
        return name in ("source", "text") or name.lower() in map(str.lower, self.columns)

    def _query(self, sql: str, *values: Any) -> list[Any]:
        return self.database.execute(sql, values).fetchall()

    def _moved(self, condition: str, *values: int) -> set[int]:
        return {media for (media,) in self._query(f"SELECT media FROM moves WHERE {condition}", *values)}

    def _load(self, kept: Store, with_columns: bool) -> set[str]:
        """Fill the database from the summaries, making those that are missing. Returns their names.

        Only `with_columns` do they take --where and --group-by into account.
        """
        settings = self.settings
        asked: list[Any] = [CODE_VERSION, self._pairs and [settings.pair], settings.media]
        asked += [not settings.corpus_splits, settings.split_column, settings.group_by == "source"]
        asked += [settings.where, settings.group_by, self.named_kinds] if with_columns else []
        names = [digest_of([asked, partition.identity])[:32] for partition in self.partitions]
        self._query("CREATE OR REPLACE TABLE links (partition INTEGER, media UBIGINT, link UBIGINT)")
        self._query("CREATE OR REPLACE TABLE columns (name VARCHAR, kind VARCHAR, sources BIGINT)")
        self._query("CREATE OR REPLACE TABLE groups (name VARCHAR, split VARCHAR)")
        self._query(f"CREATE OR REPLACE TABLE claims ({CLAIMS_TABLE})")
        self.counts = Counter[str]()
        waiting: dict[int, Summary] = {}
        for number, name in enumerate(tqdm(names, "reading", unit=" partitions", disable=None, delay=1, leave=False)):
            summary = None
            with contextlib.suppress(FileNotFoundError):
                summary = Summary.from_bytes(kept.read(f"{FOLDER}/{name}"))
            if summary is None:
                summary = self._summarize(self.partitions[number].entries(), with_columns)
                kept.write(f"{FOLDER}/{name}", summary.to_bytes())
            waiting[number] = summary
            self.counts.update(summary.counts)
            if len(waiting) == PARTITIONS_AT_ONCE or number == len(names) - 1:
                self._insert(waiting)
                waiting = {}
        return set(names)

    def _insert(self, summaries: dict[int, Summary]) -> None:
        links = np.concatenate([summary.links for summary in summaries.values()])
        claims = np.concatenate([summary.claims for summary in summaries.values()])
        fields = {name: claims[name].copy() for name in CLAIM.names or ()}
        for name, rows in (("links", {"media": links[:, 0], "link": links[:, 1]}), ("claims", fields)):
            numbers = np.repeat(list(summaries), [len(getattr(summary, name)) for summary in summaries.values()])
            self.database.from_arrow(pa.table({"partition": numbers, **rows})).insert_into(name)
        for name, schema in (("columns", COLUMNS), ("groups", GROUPS)):
            if found := [row for summary in summaries.values() for row in getattr(summary, name)]:
                self.database.from_arrow(pa.table(list(zip(*found, strict=True)), schema=schema)).insert_into(name)

    def _summarize(self, entries: list[Entry], with_columns: bool) -> Summary:
        settings = self.settings
        where, group_by = (settings.where, settings.group_by) if with_columns else (None, None)
        verdicts = self._evaluate(entries, where, WHERE) if where else ["true"] * len(entries)
        groups = self._groups(entries, group_by) if group_by else [None] * len(entries)
        links, claims, listed_groups = [], [], set()
        kinds, sources, counts = dict[str, Kind](), Counter[str](), Counter[str]()
        for entry, verdict, group in zip(entries, verdicts, groups, strict=True):
            pairs = (
                [stable_hash("link", stem.name) for stem in stems(entry, bool(settings.pair))] if self._pairs else []
            )
            file = [stable_hash("link", name)] if (name := file_of_segment(entry)) else []
            links += [(_number(entry), link) for link in pairs + (file if settings.media else []) or [0]]
            # A table of mtk 0.2 has no digest of a segment's file, so its name ties them.
            by_name = entry.table.manifest.format_version < 3 and settings.group_by != "source"
            claims += claims_of(entry, settings, verdict == "true", group, pairs + (file if by_name else []))
            if verdict == "true":
                counts["recordings"] += not entry.table.is_video
                counts["transcribed"] += not entry.table.is_video and bool(entry.record.text)
                counts["sources_without_group"] += bool(group_by and not group)
                if group and (split := listed_split(entry, settings)):
                    listed_groups.add((printable(group), split))
            for name, value in entry.record.columns.items():
                kinds[name] = common_kind(kinds.get(name), kind_of(value))
                sources[name] += 1
        columns = [(printable(name), json.dumps(kind), sources[name]) for name, kind in kinds.items()]
        arrays = np.array(links, np.uint64).reshape(-1, 2), np.array(claims, CLAIM)
        return Summary(*arrays, columns, sorted(listed_groups), counts)

    def _groups(self, entries: list[Entry], group_by: str) -> list[str | None]:
        if self._is_column(group_by):  # its name may be no SQL, as with a space in it
            return [group_of(entry.name, entry.record, group_by) for entry in entries]
        return list(map(as_group, self._evaluate(entries, group_by, GROUP_BY)))

    def _evaluate(self, entries: list[Entry], expression: str, flag: str) -> list[str | None]:
        values, lacking = evaluate({entry.name: entry.record for entry in entries}, expression, self.columns, flag)
        if unknown := [name for name in lacking if name.removeprefix("measured_") not in MEASURED]:
            raise no_such_column(flag, min(unknown), self.columns)
        return values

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
        for group, one, other in self._query(f"{query} ORDER BY name LIMIT 1"):
            cause = f"puts the {self.settings.group_by} {group!r} in both {one} and {other}"
            if self.settings.split_column:
                raise InputError("--split-column", f"{cause}. Leave out this flag or --group-by.")
            raise InputError("--group-by", f"the corpus {cause}. Leave out this flag, or pass --no-corpus-splits.")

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
