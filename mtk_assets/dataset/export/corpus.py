"""All that goes into a dataset but the ids: its clips, each with its text, its columns and its split."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import pyarrow as pa

from mtk_assets.dataset.export.choosing import kept, splits
from mtk_assets.dataset.export.pairing import Pairing, pair
from mtk_assets.dataset.export.template import DEFAULT, Template
from mtk_assets.dataset.export.tokens import TableRef, Tokens, Track
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import FIRST_PATTERNS, Spelling, Stream, in_order
from mtk_assets.errors import InputError
from mtk_assets.sources.columns import as_table
from mtk_assets.sources.source import Cue, Record
from mtk_assets.tables.records import TableSources


@dataclass(frozen=True)
class Clip:
    """A video, a recording, or the two together."""

    digests: dict[Stream, str]  # the video streams come first
    names: dict[Stream, str]
    separate_audio: Stream | None  # a stream of the audio file that joined a video by its name
    text: str
    cues: tuple[Cue, ...]  # if there are any, they take the text's place
    columns: dict[str, Any]  # those that reach its samples
    split: str
    media_key: str | None  # the sample that holds its file

    @property
    def lead(self) -> Stream:
        return next(iter(self.digests))

    @property
    def digest(self) -> str:
        return self.digests[self.lead]

    def key(self, window: int) -> str:
        return sample_key(self.digest, window)


def sample_key(digest: str, window: int) -> str:
    return f"{digest[:32]}-{window:05d}"


class Corpus:
    def __init__(self, tables: Sequence[TableRef], settings: TrainingSettings) -> None:
        self.settings = settings
        if not tables:
            raise InputError("dataset export", "needs at least one --table TABLE.")
        opened = [Tokens(ref, settings) for ref in tables]
        self.tokens: dict[str, Tokens] = {}  # by the names that mtk.json gives them
        for stream in in_order(tokens.stream for tokens in opened):
            for number, tokens in enumerate((each for each in opened if each.stream == stream), 1):
                self.tokens[f"{stream}.{number}" if number > 1 else stream] = tokens
        self.spelling = self._spelling()
        # For each digest and stream, the tables that have it. The first one's ids are used.
        self.holders: dict[str, dict[Stream, list[Tokens]]] = defaultdict(dict)
        for tokens in sorted(self.tokens.values(), key=lambda tokens: not tokens.is_video):
            for digest in tokens.lengths:
                (holding := self.holders[digest].setdefault(tokens.stream, [])).append(tokens)
                if holding[0].recipe != tokens.recipe:
                    cause = f"has {tokens.names[digest][0]} with another recipe than {holding[0].location} has"
                    raise InputError(tokens.location, f"{cause}, and a dataset holds a source once. Export them apart.")
        if not self.holders:
            raise InputError(" and ".join(tokens.location for tokens in opened), "no ids to export.")
        self.counts: Counter[str] = Counter()

        pairings = pair(self.holders, settings.pair)
        if differing := sum(map(self._copies_differ, pairings)):
            self.counts["columns_in_conflict"] = differing
        records = [self._record(each) for each in pairings]
        rows = as_table({str(place): record for place, record in enumerate(records)})
        rows = rows.set_column(0, "source", pa.array([next(iter(self._names(each).values())) for each in pairings]))
        self.columns = rows.drop_columns(["source", "text"]).schema
        audio = [tokens.stream for tokens in opened if not tokens.is_video]
        self.template = Template(settings.template or DEFAULT, self.spelling, audio, self.columns.names)
        keep = kept(rows, settings.where)
        self.clips = self._clips(list(compress(pairings, keep)), list(compress(records, keep)), rows.filter(keep))
        self._count(list(compress(pairings, keep)), left_out=keep.count(False))

    @property
    def format_version(self) -> int:
        first = all(name in FIRST_PATTERNS and tokens.size <= 2**16 for name, tokens in self.tokens.items())
        return 1 if first and self.settings.format == "energon" and not self.settings.template else 2

    def owner(self, stream: Stream, digest: str) -> Tokens:
        return self.holders[digest][stream][0]

    def tracks(self, clips: Iterable[Clip]) -> Iterator[tuple[Stream, str, Track]]:
        """The tracks of these clips, each with its stream and digest, in the tables' order."""
        wanted: dict[Tokens, set[str]] = defaultdict(set)
        for clip in clips:
            for stream, digest in clip.digests.items():
                wanted[self.owner(stream, digest)].add(digest)
        for tokens, digests in wanted.items():
            yield from ((tokens.stream, digest, track) for digest, track in tokens.tracks(digests))

    def media(self, clip: Clip) -> Iterator[tuple[str, TableSources, str]]:
        """Each file that this clip stores: its part's name, where it is found, and its name there."""
        streams = {"media": clip.lead} | ({"sound": clip.separate_audio} if clip.separate_audio else {})
        for part, stream in streams.items() if clip.media_key == clip.key(0) else ():
            yield part, self.owner(stream, clip.digests[stream]).sources, clip.names[stream]

    def _spelling(self) -> Spelling:
        spelling = Spelling.of(self.settings)
        for tokens in self.tokens.values():
            first, (pattern, *markers) = self.tokens[tokens.stream], tokens.spec.spelling
            for fact, words in (
                ("checkpoint", "checkpoint"),
                ("codebook_size", "codebook size"),
                ("codebooks", "number of codebooks"),
            ):
                if getattr(tokens.recipe, fact) != getattr(first.recipe, fact):
                    cause = f"has another {words} than {first.location}, so their vocabularies clash"
                    raise InputError(tokens.location, f"{cause}. Tokenize both alike, or export them apart.")
            taken = [pattern.format(0), *markers] if tokens.stream not in spelling.sizes else []
            if clash := next(filter(spelling.lookalike.fullmatch, taken), None):
                raise InputError(tokens.location, f"spells a token as {clash}, and so does another stream.")
            codebooks = tokens.recipe.codebooks
            spelling = spelling.with_stream(tokens.stream, tokens.size * codebooks, codebooks, pattern, markers)
        return spelling

    def _names(self, pairing: Pairing) -> dict[Stream, str]:
        return {stream: self.owner(stream, digest).names[digest][0] for stream, digest in pairing.digests.items()}

    def _copies(self, pairing: Pairing) -> list[tuple[Tokens, str]]:
        """Every name that a clip's sources have, in every table."""
        tables = [(t, digest) for stream, digest in pairing.digests.items() for t in self.holders[digest][stream]]
        return [(tokens, name) for tokens, digest in tables for name in tokens.names[digest]]

    def _copies_differ(self, pairing: Pairing) -> bool:
        """In a column that decides whether the clip is kept, or its split."""
        settings = self.settings
        deciding = {settings.split_column, settings.group_by, *re.findall(r"\w+", settings.where or "")}
        copies = [tokens.records[name].columns for tokens, name in self._copies(pairing)]
        return any(len({str(c[name]) for c in copies if c.get(name) is not None}) > 1 for name in deciding if name)

    def _record(self, pairing: Pairing) -> Record:
        """The first text, and the first value of each column, among a clip's copies."""
        records = [tokens.records[name] for tokens, name in self._copies(pairing)]
        first, columns = next((record for record in records if record.text), Record()), dict[str, Any]()
        for record in records:
            columns |= {name: value for name, value in record.columns.items() if columns.get(name) is None}
        return Record(first.text, first.cues, columns)

    def _clips(self, pairings: list[Pairing], records: list[Record], rows: pa.Table) -> list[Clip]:
        settings = self.settings
        found = splits(rows, [each.media for each in pairings], settings, self.counts)
        needed = [name for name in self.columns.names if settings.format == "parquet" or name in self.template.fields]
        values = {name: rows[name].to_pylist() for name in needed}
        clips, stored = [], dict[str, str]()
        for place, (each, record) in enumerate(zip(pairings, records, strict=True)):
            names, (lead, digest) = self._names(each), next(iter(each.digests.items()))
            text, cues = (record.text, record.cues) if settings.text else ("", ())
            media_key = sample_key(digest, 0) if settings.media else None
            if media_key and (tokens := self.owner(lead, digest)).is_part(names[lead]):
                # A file is stored once, however many segments and channels it has.
                media_key = stored.setdefault(tokens.place(tokens.file_of(names[lead])), media_key)
            columns = {name: column[place] for name, column in values.items()}
            clips.append(Clip(each.digests, names, each.separate_audio, text, cues, columns, found[place], media_key))
        return clips

    def _count(self, pairings: list[Pairing], left_out: int) -> None:
        for each in pairings:
            copies = self._copies(each)
            places, texts = {t.place(name) for t, name in copies}, {t.records[name].text for t, name in copies} - {""}
            self.counts["duplicates"] += max(len(places) - len(set(each.digests.values())), 0)
            self.counts["texts_in_conflict"] += self.settings.text and len(texts) > 1
        rare = {"paired_across_folders": sum(each.across_folders for each in pairings), "left_out": left_out}
        self.counts.update({name: count for name, count in rare.items() if count})
        if self.settings.text:
            sources = [tokens.sources for tokens in self.tokens.values()]
            gone = sum(each.counts["sources_missing"] for each in sources)
            self.counts.update(sources_missing=gone, metadata_rows_unused=TableSources.warn_unused(sources))
