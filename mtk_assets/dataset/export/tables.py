"""Read an export's token tables, a partition at a time."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import is_url
from mtk_assets.dataset.format import TableVersion
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.dataset.spelling import Spelling, in_order
from mtk_assets.dataset.versions import table_location
from mtk_assets.errors import InputError
from mtk_assets.models.registry import spec_named
from mtk_assets.sources.columns import MAX_DEPTH
from mtk_assets.sources.names import whole_file
from mtk_assets.sources.source import MEASURED, Record, with_pace
from mtk_assets.sources.splits import split_in_path
from mtk_assets.sources.texts import NO_TEXT, plain_name, text_columns, text_in
from mtk_assets.tables.build import EXAMPLES
from mtk_assets.tables.format import Recipe, StoredPartition
from mtk_assets.tables.originals import TableSources
from mtk_assets.tables.table import Table, record_of, table_and_version

MAX_NESTING = 500  # levels in a source's columns. Python's recursion limit is about 1,000.
SHARED_FACTS = {"checkpoint": "checkpoint", "codebook_size": "codebook size", "codebooks": "number of codebooks"}
# A path has at least three names, or ends in a suffix. So "/ðə/" and "/r/audio" are not paths.
ABSOLUTE_PATH = re.compile(r"(?:file://)?(?:/|[A-Za-z]:[\\/])(?:.*\.\w{2,5}(?:#.*)?|[\w.-]+(?:[\\/][^\\/]+){2,}/?)")


def stable_hash(purpose: str, name: str) -> int:
    """A 64-bit hash of a name. Different purposes give unrelated hashes."""
    return int.from_bytes(hashlib.sha256(f"{purpose} {name}".encode(errors="surrogatepass")).digest()[:8])


class TableRef(NamedTuple):
    table: Table
    version: int | None = None  # the newest, if None

    @classmethod
    def parse(cls, given: str | Path) -> "TableRef":
        """From TABLE or TABLE@VERSION."""
        return cls(*table_and_version(given))


@dataclass(frozen=True)
class Track:
    """One source's ids in one stream. A frame is a video chunk or one step of audio, and is never split."""

    ids: np.ndarray  # video: (chunks, *grid). audio: (frames,) or (frames, codebooks)
    row_starts: np.ndarray  # seconds
    row_frames: np.ndarray
    step: float  # seconds from one frame of a row to the next. It is 0 for video, where a row is one frame.
    end: float

    @property
    def is_video(self) -> bool:
        return not self.step

    @cached_property
    def starts(self) -> np.ndarray:
        """The start of each frame, in seconds."""
        firsts = np.cumsum(self.row_frames) - self.row_frames
        places = np.arange(len(self.ids)) - np.repeat(firsts, self.row_frames)
        return np.repeat(self.row_starts, self.row_frames) + self.step * places


class InputTable:
    """One version of a token table, as an export with these settings reads it."""

    def __init__(self, ref: TableRef, settings: TrainingSettings) -> None:
        self.table, self.location = ref.table, ref.table.store.location
        self.manifest = ref.table.manifest(ref.version)
        self.recipe = self._first_codebooks(settings.codebooks)
        self.spec = spec_named(self.recipe.name, self.location)
        self.stream, self.is_video = self.spec.section, self.spec.modality == "video"
        self.codebook_size = self.recipe.codebook_size or 0
        self.exports_text = settings.text
        self.root_split: str | None = None  # the split that the corpus's own folder names, as in dev-clean/
        # `text_column` is None if the table's texts already come from that column.
        is_other = settings.text and settings.text_column != self.manifest.options.get("text_column")
        self.text_column = settings.text_column if is_other else None
        if settings.text and not self.manifest.keeps_texts:
            cause = "was made by mtk 0.1, which kept no texts. Tokenize its corpus again to add them."
            raise InputError(self.location, f"{cause} {NO_TEXT}")
        # A fault in the corpus's metadata may have cost any source its text. A table lists only the first few.
        faults = self.manifest.text_faults if settings.text else []
        self.metadata_fault = min(faults, key=self.settles, default="")
        if self.metadata_fault and (not self.settles(self.metadata_fault) or len(faults) >= EXAMPLES):
            raise self.text_error(self.metadata_fault)
        reading = [self.exports_text, self.text_column, self.metadata_fault]
        self.identity = digest_of([CODE_VERSION, self.recipe.digest, self.manifest.base, reading])

    def _first_codebooks(self, count: int | None) -> Recipe:
        """The recipe of the exported ids. Each codebook refines those before it, so the first few stand alone."""
        recipe = self.manifest.recipe
        if count is None or "codebooks" not in recipe.preprocessing:
            return recipe
        if count > recipe.codebooks:
            cause = f"has {recipe.codebooks} codebooks, but the export asks for {count}."
            raise InputError(self.location, f"{cause} Tokenize with --codebooks {count}.")
        return recipe.model_copy(update={"preprocessing": recipe.preprocessing | {"codebooks": count}})

    @property
    def version(self) -> TableVersion:
        manifest = self.manifest
        return TableVersion(location=table_location(self.table.store), version=manifest.version, digest=manifest.digest)

    @cached_property
    def originals(self) -> TableSources:
        """The corpus's own files, which only --media opens."""
        return TableSources(self.table, self.manifest, self.spec.modality)

    def place(self, name: str) -> str:
        """A source's full path or URL, which is the same in every table that has it."""
        return os.path.normpath(name if is_url(name) else os.path.join(self.manifest.base, name))

    def portable(self, value: Any, depth: int = 0) -> Any:
        """Make the absolute paths in a value relative. One outside the corpus keeps only its last folder and name."""
        if isinstance(value, str):
            if value.startswith(base := self.manifest.base.rstrip("/") + "/") and base != "/":
                return value.removeprefix(base)
            if ABSOLUTE_PATH.fullmatch(value):
                return "/".join(re.split(r"[\\/]+", value.rstrip("/"))[1:][-2:])
        if isinstance(value, list) and depth < MAX_DEPTH:
            return [self.portable(item, depth + 1) for item in value]
        if isinstance(value, dict) and depth < MAX_DEPTH:
            return {key: self.portable(item, depth + 1) for key, item in value.items()}
        return value

    def settles(self, fault: str) -> bool:
        """Whether a text fault only asked which column to take, and the export has chosen one."""
        return bool(self.text_column) and "--text-column" in fault

    def text_error(self, fault: str) -> InputError:
        return InputError(self.location, f"lacks a text. {fault} After a fix, tokenize again. {NO_TEXT}")


class Entry(NamedTuple):
    """A source that has ids, under one of its names."""

    partition: "InputPartition"
    name: str
    digest: str
    record: Record
    content: str  # the digest of its file, which a recording's segments and channels share
    split: str = ""  # once the survey has chosen it

    @property
    def table(self) -> InputTable:
        return self.partition.table

    @property
    def file(self) -> str:
        """Its name without a segment or a channel: `talk.wav` for `talk.wav#t=1,4`."""
        return whole_file(self.name)

    @property
    def is_whole(self) -> bool:
        return self.file == self.name

    @property
    def media(self) -> str:
        """The digest that a video shares with its own audio, and a recording's channels with each other."""
        return self.record.media or self.digest


class InputPartition:
    def __init__(self, table: InputTable, table_name: str, stored: StoredPartition) -> None:
        self.table, self.stored = table, stored
        self.position = stable_hash(table_name, stored.name)  # its place among the shards, which shuffles them
        self.identity = digest_of([table.identity, table.root_split, table_name, stored.digest])

    def entries(self) -> list[Entry]:
        entries = []
        for row in self.table.table.sources_of(self.table.manifest, self.stored).to_pylist():
            if not row["ids"]:
                continue
            if _is_too_deep(row["columns"]):
                cause = f"has a column that is nested over {MAX_NESTING} levels deep. Flatten it, and tokenize again."
                raise InputError(row["source"], cause)
            record = self._with_text(row["source"], record_of(row), row["text_fault"])
            entries.append(Entry(self, row["source"], row["digest"], record, row["content"]))
        return entries

    def _with_text(self, name: str, record: Record, fault: str) -> Record:
        """The record with the text that the settings choose. Raises InputError if the table does not have it."""
        if not self.table.exports_text:
            return record
        columns = {"text" if key == "corpus_text" else key: value for key, value in record.columns.items()}
        if self.table.is_video:  # so that a filter may name the measured columns beside a video with no sound
            record = replace(record, measured=dict.fromkeys(MEASURED))
        if column := self.table.text_column:
            if fault and not self.table.settles(fault):
                raise self.table.text_error(fault)
            if text_columns(tuple(columns), column):
                text = text_in(columns, column, name)
                measured = record.measured and with_pace(record.measured, text)
                return replace(record, text=text, cues=(), measured=measured)
            if record.text and plain_name(column) != "text":  # a table drops the column that merely holds the text
                cause = f"has no column {column} in {self.table.location}, but it has another text."
                raise InputError(name, f"{cause} Leave out --text-column, or give it to tokenize.")
        if fault := fault or self.table.metadata_fault:
            raise self.table.text_error(fault)
        if not record.text:  # a table of mtk 0.2 stored no faults, but its columns still show theirs
            text_in(columns, self.table.manifest.options.get("text_column"), name)
        return record

    def tracks(self, names: Collection[str]) -> Iterator[tuple[str, Track]]:
        """The track of each of these sources, holding one file of rows at a time."""
        table = self.table
        preprocessing, codebooks = table.recipe.preprocessing, table.manifest.recipe.codebooks
        step = 0.0 if table.is_video else int(preprocessing["samples_per_id"]) / int(preprocessing["sample_rate"])
        for rows in table.table.rows_of(table.manifest, self.stored):
            lists = rows["ids"].combine_chunks()
            flat, lengths = lists.flatten().to_numpy(), lists.value_lengths().to_numpy()
            if len(flat) and not 0 <= flat.min() <= flat.max() < table.codebook_size:
                raise InputError(table.location, f"has ids outside its codebook of {table.codebook_size:,}.")
            if (lengths % codebooks).any():
                raise InputError(table.location, f"has rows that are not whole frames of {codebooks} ids.")
            flat = flat.astype(np.uint16 if table.codebook_size <= 2**16 else np.uint32)
            offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
            frames = np.ones_like(lengths) if table.is_video else lengths // codebooks
            starts, durations, stop = rows["start"].to_numpy(), rows["duration"].to_numpy(), 0
            for source, run in groupby(rows["source"].to_pylist()):
                first, stop = stop, stop + len(list(run))
                if source not in names:
                    continue
                if table.is_video:
                    shape = rows["grid"][first].as_py() if "grid" in rows.column_names else [lengths[first]]
                else:
                    shape = [codebooks] if "codebooks" in preprocessing else []
                ids = flat[offsets[first] : offsets[stop]].reshape(-1, *shape)
                if table.recipe.codebooks < codebooks:
                    ids = ids[:, : table.recipe.codebooks].copy()
                end = float(starts[stop - 1] + durations[stop - 1])
                yield source, Track(ids, starts[first:stop], frames[first:stop], step, end)


def _is_too_deep(columns: str) -> bool:
    """Whether this JSON is nested over MAX_NESTING levels deep. Parsing it to find out could overflow the stack."""
    if columns.count("[") + columns.count("{") <= MAX_NESTING:
        return False
    brackets = re.findall(r'"[^"\\]*(?:\\.[^"\\]*)*"|([][{}])', columns)
    return max(accumulate(1 if each in "[{" else -1 for each in brackets if each)) > MAX_NESTING


def open_tables(refs: Sequence[TableRef], settings: TrainingSettings) -> dict[str, InputTable]:
    """Open the tables, under the names that mtk.json gives them: STREAM, STREAM.2 and so on."""
    if not refs:
        raise InputError("dataset export", "needs at least one --table TABLE.")
    opened = [InputTable(ref, settings) for ref in refs]
    # Tables of train-clean-100/ and dev-clean/ are two splits. A table of dev-clean/ alone is just a corpus.
    roots = [split_in_path(f"{os.path.basename(table.manifest.base.rstrip('/'))}/") for table in opened]
    for table, split in zip(opened, roots, strict=True):
        table.root_split = split if len(set(roots)) > 1 else None
    return {
        f"{stream}.{number}" if number > 1 else stream: table
        for stream in in_order(table.stream for table in opened)
        for number, table in enumerate((table for table in opened if table.stream == stream), 1)
    }


def spelling_of(tables: dict[str, InputTable], settings: TrainingSettings) -> Spelling:
    spelling = Spelling.of(settings)
    for table in tables.values():
        first, recipe = tables[table.stream], table.recipe
        for fact, words in SHARED_FACTS.items():
            if getattr(recipe, fact) != getattr(first.recipe, fact):
                cause = f"has another {words} than {first.location}, so their vocabularies clash"
                raise InputError(table.location, f"{cause}. Tokenize both alike, or export them apart.")
        pattern, *markers = table.spec.spelling
        new_tokens = [] if table.stream in spelling.sizes else [pattern.format(0), *markers]
        if clash := next(filter(spelling.lookalike.fullmatch, new_tokens), None):
            raise InputError(table.location, f"spells a token as {clash}, and so does another stream.")
        size = table.codebook_size * recipe.codebooks
        spelling = spelling.with_stream(table.stream, size, recipe.codebooks, pattern, markers)
    return spelling


def partitions_of(tables: dict[str, InputTable]) -> list[InputPartition]:
    """The partitions that have ids, with those of video tables first."""
    partitions = [
        InputPartition(table, name, stored)
        for name, table in sorted(tables.items(), key=lambda named: not named[1].is_video)
        for stored in table.manifest.partitions
        if stored.ids
    ]
    if not partitions:
        raise InputError(" and ".join(table.location for table in tables.values()), "no ids to export.")
    return partitions
