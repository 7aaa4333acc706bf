"""Answer the questions that need all the sources at once: their columns, their splits, and which belong together.

Copies of a file, or a video and its audio, may lie in different partitions. They all move to the first of those, which
is their home. Each partition can then be exported by itself.

The answers are DuckDB queries over a short summary of each partition. The summaries are kept beside the dataset's
versions, so that a later export opens only the partitions that are new.
"""

import contextlib
import hashlib
import json
from collections import Counter, defaultdict
from functools import cached_property, reduce
from itertools import zip_longest
from string import Formatter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.dataset.export.clips import as_group, group_of, no_such_column, stems
from mtk_assets.dataset.export.splits import LISTED, Splits, draw_of, listed_split, recording_of, spread_lowest
from mtk_assets.dataset.export.tables import Entry, InputPartition, stable_hash
from mtk_assets.dataset.format import TEXT
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.errors import InputError
from mtk_assets.sources.columns import MAX_COLUMNS, Kind, common_kind, kind_of, printable
from mtk_assets.sources.expressions import GROUP_BY, WHERE, evaluate, words_of
from mtk_assets.sources.source import MEASURED
from mtk_assets.sources.texts import NO_TEXT

if TYPE_CHECKING:
    import duckdb

FOLDER = ".survey"
PARTITIONS_AT_ONCE = 100
TRANSCRIBED_SHARE = 0.9  # a corpus counts as transcribed if this share of its recordings have a text

# A source has one row, or more if it has several links or ties. Those are hashes of names, or 0 for none.
SOURCE = np.dtype(
    [
        ("media", "<u8"),  # sources with the same media or the same link share a home
        ("link", "<u8"),
        ("recording", "<u8"),  # sources with the same recording or the same tie share a split
        ("tie", "<u8"),
        ("draw", "<u8"),
        ("listed", "u1"),  # the corpus's own split, as an index into LISTED
        ("kept", "?"),  # set on the first row of each source that --where keeps
    ]
)
FIELDS = SOURCE.names or ()
SCHEMAS = {
    "sources": pa.schema({"partition": pa.int32(), **{name: pa.from_numpy_dtype(SOURCE[name]) for name in FIELDS}}),
    "columns": pa.schema({"name": pa.string(), "kind": pa.string(), "sources": pa.int64()}),
    "groups": pa.schema({"name": pa.string(), "split": pa.string()}),  # the corpus's splits of each --group-by value
}


class Summary(NamedTuple):
    """One partition's rows of each of the SCHEMAS, and counts of the sources that --where keeps."""

    sources: np.ndarray
    columns: list[tuple[str, str, int]]
    groups: list[tuple[str, str]]
    counts: dict[str, int]

    def to_bytes(self) -> bytes:
        data = json.dumps(self[1:]).encode() + b"\n" + self.sources.tobytes()
        return hashlib.sha256(data).digest() + data

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Summary | None":
        """None if it is damaged."""
        if hashlib.sha256(data := stored[32:]).digest() != stored[:32]:
            return None
        header, _, sources = data.partition(b"\n")
        return cls(np.frombuffer(sources, SOURCE), *json.loads(header))


class Survey:
    """A partition's number is its index in `partitions`. The summaries are kept in `store`."""

    def __init__(
        self,
        database: "duckdb.DuckDBPyConnection",
        partitions: list[InputPartition],
        settings: TrainingSettings,
        store: Store,
    ) -> None:
        self.database, self.partitions, self.settings = database, partitions, settings
        self._pairs = settings.pair is not False and len({each.table.is_video for each in partitions}) > 1
        self._has_old_table = any(each.table.manifest.format_version < 3 for each in partitions)
        in_use = self._load(store, with_expressions=False)
        self.kinds, self.has_rare_columns = self._common_columns()
        self.columns = self.kinds | self._named_columns()
        if settings.split_column and not self._is_column(settings.split_column):
            raise no_such_column("--split-column", settings.split_column, self.columns)
        if settings.where or settings.group_by:  # these need each column's type, which only the first pass finds
            in_use |= self._load(store, with_expressions=True)
        for name in set(store.names(FOLDER)) - in_use:
            store.remove(f"{FOLDER}/{name}")
        self.sources_without_group = sum(counts["without_group"] for counts in self._counts.values())
        self._require_whole_groups()
        self._require_known_texts()
        self._find_homes()
        self.splits = Splits(database, settings)

    @cached_property
    def needs_text(self) -> list[str]:
        """The modalities whose samples are left out if they have no text.

        That is both if the template names {text}. With no template, it is audio if nearly all of that is transcribed.
        """
        if not self.settings.text:
            return []
        if template := self.settings.template:
            return ["audio", "video"] if TEXT in (name for _, name, _, _ in Formatter().parse(template)) else []
        audio = sum((counts for partition, counts in self._counts.items() if not partition.table.is_video), Counter())
        return ["audio"] if audio["with_text"] >= TRANSCRIBED_SHARE * audio["sources"] > 0 else []

    @property
    def named_kinds(self) -> dict[str, Kind]:
        """The types of the columns that --where and --group-by may name."""
        words = words_of(self.settings.where or "") | words_of(self.settings.group_by or "")
        return {name: kind for name, kind in self.columns.items() if name.lower() in words}

    def inputs(self, home: int) -> list[Any]:
        """A value that changes whenever `entries(home)` would."""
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
            entries = [entry for entry in entries if _media_number(entry) not in gone]
        for origin in self._arrivals[home]:
            come = self._moved("partition = ? AND home = ?", origin, home)
            arrivals = [entry for entry in self.partitions[origin].entries() if _media_number(entry) in come]
            entries += self.splits.assign(origin, arrivals)
        return entries

    def _identity(self, number: int) -> list[Any]:
        return [self.partitions[number].identity, self.splits.identity(number)]

    def _is_column(self, name: str) -> bool:
        return name in ("source", "text") or name.lower() in map(str.lower, self.columns)

    def _query(self, sql: str, *values: Any) -> list[Any]:
        return self.database.execute(sql, values).fetchall()

    def _moved(self, condition: str, *values: int) -> set[int]:
        return {media for (media,) in self._query(f"SELECT media FROM moves WHERE {condition}", *values)}

    def _load(self, store: Store, with_expressions: bool) -> set[str]:
        """Fill the database from the summaries, making those that are missing. Returns their file names.

        --where and --group-by are applied only `with_expressions`.
        """
        settings = self.settings
        key: list[Any] = [CODE_VERSION, self._pairs and [settings.pair], self._has_old_table, settings.media]
        key += [settings.corpus_splits, settings.split_column, settings.group_by == "source"]
        key += [settings.where, settings.group_by, self.named_kinds] if with_expressions else []
        names = [digest_of([key, partition.identity])[:32] for partition in self.partitions]
        for table, schema in SCHEMAS.items():
            self._query(f"DROP TABLE IF EXISTS {table}")
            self.database.from_arrow(schema.empty_table()).create(table)
        self._counts: dict[InputPartition, Counter[str]] = {}
        waiting: dict[int, Summary] = {}
        for number, name in enumerate(tqdm(names, "reading", unit=" partitions", disable=None, delay=1, leave=False)):
            summary = None
            with contextlib.suppress(FileNotFoundError):
                summary = Summary.from_bytes(store.read(f"{FOLDER}/{name}"))
            if summary is None:
                summary = self._summarize(self.partitions[number].entries(), with_expressions)
                store.write(f"{FOLDER}/{name}", summary.to_bytes())
            waiting[number], self._counts[self.partitions[number]] = summary, Counter(summary.counts)
            if len(waiting) == PARTITIONS_AT_ONCE or number == len(names) - 1:
                self._insert(waiting)
                waiting = {}
        return set(names)

    def _insert(self, summaries: dict[int, Summary]) -> None:
        sources = np.concatenate([summary.sources for summary in summaries.values()])
        numbers = np.repeat(list(summaries), [len(summary.sources) for summary in summaries.values()])
        arrays: dict[str, list[Any]] = {"sources": [numbers, *(sources[name].copy() for name in FIELDS)]}
        for table in ("columns", "groups"):
            if rows := [row for summary in summaries.values() for row in getattr(summary, table)]:
                arrays[table] = list(zip(*rows, strict=True))
        for table, columns in arrays.items():
            self.database.from_arrow(pa.table(columns, schema=SCHEMAS[table])).insert_into(table)

    def _summarize(self, entries: list[Entry], with_expressions: bool) -> Summary:
        settings = self.settings
        where, group_by = (settings.where, settings.group_by) if with_expressions else (None, None)
        verdicts = self._evaluate(entries, where, WHERE) if where else ["true"] * len(entries)
        groups = self._groups(entries, group_by) if group_by else [None] * len(entries)
        rows, listed_groups = [], set()
        kinds, sources, counts = dict[str, Kind](), Counter[str](), Counter[str]()
        for entry, verdict, group in zip(entries, verdicts, groups, strict=True):
            # A source that --where leaves out still holds out its recording, but it is in no group.
            is_kept, split = verdict == "true", listed_split(entry, settings)
            rows += self._rows_of(entry, split, group if is_kept else None, is_kept)
            if is_kept:
                counts.update(sources=1, with_text=int(bool(entry.record.text)))
                counts["without_group"] += bool(group_by and not group)
                if group and split:
                    listed_groups.add((printable(group), split))
            for name, value in entry.record.columns.items():
                kinds[name] = common_kind(kinds.get(name), kind_of(value))
                sources[name] += 1
        columns = [(printable(name), json.dumps(kind), sources[name]) for name, kind in kinds.items()]
        return Summary(np.array(rows, SOURCE), columns, sorted(listed_groups), counts)

    def _rows_of(self, entry: Entry, split: str | None, group: str | None, is_kept: bool) -> list[tuple[int, ...]]:
        """A source's rows of SOURCE."""
        settings, is_whole = self.settings, entry.is_whole
        pair_names = stems(entry, bool(settings.pair)) if self._pairs else []
        # --media stores a file once for all its segments, so they need one home.
        links = pair_names if is_whole else [entry.table.place(entry.file)] if settings.media else []
        # mtk 0.2 stored no digest of a segment's file, so only the file's name ties it to the rest of its recording.
        names = [*pair_names, entry.table.place(entry.file)] if self._has_old_table else pair_names
        ties = [stable_hash("link", name) for name in names if is_whole or settings.group_by != "source"]
        if group:
            ties.append(stable_hash("group", group))
        recording, draw = recording_of(entry, settings), draw_of(entry, settings, ties[-1] if group else None)
        hashes = zip_longest([stable_hash("link", name) for name in links] or [0], ties, fillvalue=0)
        return [
            (_media_number(entry), link, recording, tie, draw, LISTED.index(split), is_kept and index == 0)
            for index, (link, tie) in enumerate(hashes)
        ]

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
        """The types of the common columns, and whether any are rare. Past MAX_COLUMNS, rare is under 1 in 100."""
        ((count,),) = self._query("SELECT count(DISTINCT name) FROM columns")
        least = 0 if count <= MAX_COLUMNS else sum(each.stored.sources for each in self.partitions) / 100
        common = "GROUP BY name HAVING sum(sources) >= ? ORDER BY sum(sources) DESC, name LIMIT ?"
        kinds = self._kinds(f"name IN (SELECT name FROM columns {common})", least, MAX_COLUMNS)
        return kinds, len(kinds) < count

    def _named_columns(self) -> dict[str, Kind]:
        """The types of the columns that a setting may name, however rare they are."""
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

    def _require_known_texts(self) -> None:
        """In a table of mtk 0.2, a source whose text could not be read looks like one that has none."""
        if not self.settings.text or self.settings.template:
            return
        for partition, counts in self._counts.items():  # such a table is a single partition
            table, bare = partition.table, counts["sources"] - counts["with_text"]
            is_exported = table.spec.modality not in self.needs_text
            if table.manifest.format_version < 3 and counts["with_text"] and bare and is_exported:
                raise InputError(
                    table.location,
                    f"was made by mtk 0.2, which did not record the texts that it could not read, and {bare:,} of "
                    f"its {counts['sources']:,} sources have none. Tokenize its corpus again, or leave them out "
                    f"with --where \"text <> ''\". {NO_TEXT}",
                )

    def _find_homes(self) -> None:
        """If the 64-bit hashes of two unrelated sources collide, they share a home, which does no harm."""
        linked = self._pairs or self.settings.media
        shared = "" if linked else "HAVING min(partition) < max(partition)"
        self._query(f"CREATE TABLE homes AS SELECT media, min(partition) AS home FROM sources GROUP BY media {shared}")
        spread_lowest(self.database, "homes", key="media", value="home", name="link")
        self._query(
            "CREATE TABLE moves AS SELECT DISTINCT partition, home, media FROM sources JOIN homes USING (media) "
            "WHERE partition <> home ORDER BY partition"
        )
        # A set of sources is identified by the XOR of their hashes.
        self._departures: dict[int, int] = {}
        self._arrivals: dict[int, dict[int, int]] = defaultdict(dict)  # by home, and then by origin
        for origin, home, which in self._query(
            "SELECT partition, home, bit_xor(media) FROM moves GROUP BY partition, home ORDER BY partition"
        ):
            self._departures[origin] = self._departures.get(origin, 0) ^ which
            self._arrivals[home][origin] = which


def _media_number(entry: Entry) -> int:
    return int(entry.media[:16], 16)
