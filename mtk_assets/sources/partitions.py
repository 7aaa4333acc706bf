"""Partitions: the units in which a corpus is read, hashed, encoded and recorded.

A partition is one shard, or a group of loose files or manifest rows. It can be sent to a worker, which opens its files.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

from mtk_assets.core.digests import DigestMemo, digest_of
from mtk_assets.core.files import File
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.media.limits import Limits
from mtk_assets.sources.expressions import choose
from mtk_assets.sources.findings import require_texts
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.names import COLUMNAR, split_channel, whole_file, with_channel
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.segments import SLACK, audio_seconds, channel_count
from mtk_assets.sources.shards import INDEX_VERSION, index_shard, shard_sources
from mtk_assets.sources.sidecars import read_sidecars
from mtk_assets.sources.source import MEASURED, Modality, ReadOptions, Source

GROUP_SOURCES, GROUP_BYTES = 1000, 1 << 30  # A group ends at one of these sizes, on average.
LARGEST_GROUP = 4 * GROUP_SOURCES
NAMED_COLUMNS = 30  # in a message


class Share(NamedTuple):
    """One of several jobs. Shards and loose files go to them by a hash of the name, so a new one moves no other."""

    number: int  # from 0
    of: int

    def has(self, name: str) -> bool:
        return _hash(whole_file(name)) % self.of == self.number


WHOLE = Share(0, 1)


@dataclass
class Scanned:
    """The result of reading a partition."""

    sources: list[Source]  # by name
    warnings: list[str] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)  # the columns that --where names and none of its sources has
    may_change: bool = False  # A shard that names other files can change while its stamp stays the same.
    unused: str = ""  # a message about a file whose transcripts could not be used


@dataclass(frozen=True)
class Partition:
    name: str  # of its shard or its first source. The first group is always "", whichever file sorts first.
    base: str  # the folder that names start from
    modality: Modality
    options: ReadOptions
    shard: File | None = None
    listed: tuple[Source, ...] = ()  # a group's sources, before they are hashed and their sidecars are read
    manifests: tuple[File, ...] = ()  # beside its shard, which may name the members
    unused: str = ""  # a message about a file of the corpus whose transcripts could not be used
    share: Share = WHOLE  # the job's part of a group's sources
    piece: Share = WHOLE  # a range of its sources, where there are more workers than partitions
    limit: int | None = None
    is_first: bool = False  # in its job. A typo in --where is looked for here.

    @property
    def title(self) -> str:
        """Its name in messages."""
        if self.shard:
            return self.name
        first = self.piece.number * len(self.listed) // self.piece.of
        return f"the sources from {self.listed[first].name} on"

    @property
    def count(self) -> int | None:
        """The number of its sources before any filter, or None for a shard, which would have to be opened."""
        return None if self.shard else len(self.listed)

    @cached_property
    def files(self) -> list[File]:
        own = (file for source in self.listed for file in (*source.files, *(file for _, file in source.sidecars)))
        return [self.shard, *self.manifests] if self.shard else list(dict.fromkeys(own))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) // (self.piece.of * self.share.of)

    @property
    def changed_ns(self) -> int:
        return max((file.changed_ns for file in self.files), default=0)

    @cached_property
    def stamp(self) -> str:
        """Changes when one of its files or manifest rows does, but not when a row only moves to another line."""
        facts = [(s.name, s.files, s.sidecars, s.span, s.channel, s.text, s.cues, s.columns) for s in self.listed]
        faults = [(s.name, s.error, s.text_fault) for s in self.listed if s.error or s.text_fault]
        own = [self.name, self.shard, self.manifests, self.unused, self.limit]
        return hashlib.sha256(ascii([own, facts, faults]).encode()).hexdigest()

    @property
    def memo(self) -> str:
        """The folder in a table that remembers its shard's rows and its files' digests."""
        key = [INDEX_VERSION, self.modality, self.options.media_column, self.base, self.name]
        return f"cache/index/{digest_of(key)[:16]}"

    def scan(self, store: Store | None = None) -> Scanned:
        """The sources that the options choose, with their digests and texts. `store` is the table that remembers."""
        memo = DigestMemo(store, self.memo)
        found = self.read(memo)
        files = [file for source in found.sources for file in source.files]
        if self.options.where:
            self._apply_where(found, self.options.where)
        place = self.shard.location if self.shard else self.base
        found.warnings += require_texts(found.sources, found.unused or self.unused, place, self.modality, self.options)
        sources, (number, of) = found.sources[: self.limit], self.piece
        sources = sources[number * len(sources) // of : (number + 1) * len(sources) // of]
        for source in sources:
            if source.channel is None and self.options.channel != "each":
                source.channel = self.options.channel
        add_digests(sources, memo)
        found.sources = _each_channel(sources, memo) if self.options.channel == "each" else sources
        if (self.share, self.piece, self.limit) == (WHOLE, WHOLE, None):
            memo.keep_only([*files, *self.files, *(File(source.content) for source in sources)])
        return found

    def read(self, memo: DigestMemo) -> Scanned:
        """All its sources with their texts, before any filter. Loose files are not hashed yet."""
        if not self.shard:
            sources = [copy(source) for source in self.listed if self.share.has(source.name)]
            self._take_cut_clips_whole(sources)
            _take_split_channels_whole(sources)
            found, names_files = read_sidecars(sources, self.options), False
        else:
            read = partial(index_shard, self.modality, self.options.media_column)
            if not isinstance(index := memo.digests([self.shard], read)[self.shard], str):
                return Scanned([Source(self.name, self.shard.location, error=index)])
            sources, found = shard_sources(self.shard, index, self.manifests, self.base, self.modality, self.options)
            self._take_cut_clips_whole(sources)
            _take_split_channels_whole(sources)
            names_files = self.shard.has_suffix(COLUMNAR) and any(source.entry for source in sources)
        return Scanned(sorted(sources, key=lambda s: s.name), found.warnings, [], names_files, found.unused)

    def _apply_where(self, found: Scanned, where: str) -> None:
        """Drop the sources that do not match. A reject with no columns stays, so that it is reported.

        A column that the first partition lacks is taken for a typo, unless its name is in double quotes.
        """
        records = {source.name: source.record for source in found.sources if source.columns or not source.error}
        verdicts, lacks = choose(records, where)
        dropped = {name for name, verdict in zip(records, verdicts, strict=True) if not verdict}
        found.sources, found.lacks = [source for source in found.sources if source.name not in dropped], sorted(lacks)
        columns = ["source", "text", *dict.fromkeys(name for record in records.values() for name in record.columns)]
        for name in found.lacks if records else ():
            cause = f"{self.name or self.base} has no column {name}. It has {', '.join(columns[:NAMED_COLUMNS])}."
            if self.is_first and f'"{name}"' not in where.lower():
                way_out = f'If only other sources have it, write it in double quotes: "{name}".'
                if name in MEASURED and self.modality == "audio":
                    way_out = "mtk measures it while it tokenizes, so give it to the --where of an export."
                raise InputError("--where", f"{cause} {way_out}")
            found.warnings.append(f"--where: {cause} The missing column counts as null there.")

    def _take_cut_clips_whole(self, sources: list[Source]) -> None:
        """Read a file whole if it is as long as its only segment: its times are those of the recording it came from.

        Once one file is longer than its segment, the times are meant for cutting, and no more files are opened.
        """
        counts = Counter(source.location for source in sources)
        alone = {s.name: s for s in sources if s.span and s.span.offset > SLACK and counts[s.location] == 1}
        for source in Reader((s for s in alone.values() if not s.error and self.modality == "audio"), "audio"):
            if not (span := source.span) or not span.duration:
                return
            try:
                (seconds,) = decode(audio_seconds, source, Limits(max_seconds=math.inf), span.duration + 1)
            except InputError:  # it will be rejected
                continue
            except OSError as error:
                alone[source.name].error = error
                continue
            if abs(seconds - span.duration) <= SLACK and seconds < span.end - SLACK:
                clip, (name, channel) = alone[source.name], split_channel(source.name)
                clip.name = whole_file(name) if channel is None else with_channel(whole_file(name), channel)
                clip.span = None
            elif seconds >= min(span.duration + 1, span.end - SLACK):
                return


def _take_split_channels_whole(sources: list[Source]) -> None:
    """Read a mono file as it is, if its only row names a later channel: that is of the recording it came from."""
    counts = Counter(source.location for source in sources)
    alone = {s.name: s for s in sources if s.channel not in (None, 0, "mix") and counts[s.location] == 1}
    for source in Reader((s for s in alone.values() if not s.error and not s.span), "audio"):
        try:
            (count,) = decode(channel_count, source, Limits(max_seconds=math.inf))
        except InputError:  # it will be rejected
            continue
        except OSError as error:
            alone[source.name].error = error
            continue
        if count == 1:
            clip = alone[source.name]
            clip.name, clip.channel = whole_file(clip.name), 0


def groups(sources: Iterable[Source]) -> Iterator[tuple[str, tuple[Source, ...]]]:
    """Cut sources that are sorted by name into groups, each with its name. A file's segments stay together.

    A hash of a file's name says whether a group starts there, so a new file changes one group and moves no other.
    """
    name, group = "", list[Source]()
    for file, run in groupby(sources, lambda source: whole_file(source.name)):
        parts = list(run)
        chance = max(len(parts) / GROUP_SOURCES, parts[0].size / GROUP_BYTES)
        if group and (len(group) >= LARGEST_GROUP or _hash(file) < chance * 2**32):
            yield name, tuple(group)
            name, group = parts[0].name, []
        group += parts
    if group:
        yield name, tuple(group)


def _hash(name: str) -> int:
    """A number below 2**32."""
    return int(digest_of(name)[:8], 16)


def add_digests(sources: list[Source], memo: DigestMemo) -> None:
    """A folder's digest is that of its frames in order, so renaming them changes nothing."""
    found = memo.digests(list(dict.fromkeys(file for source in sources if not source.member for file in source.files)))
    for source in sources:
        digests = [source.member.digest] if source.member else [found[file] for file in source.files]
        source.error = source.error or next((fault for fault in digests if not isinstance(fault, str)), None)
        if not source.error:
            source.set_content(digest_of(digests) if source.is_folder else str(digests[0]))


def _each_channel(sources: list[Source], memo: DigestMemo) -> list[Source]:
    """Make a source of each channel. A file that cannot be decoded stays as it is, to be rejected later."""
    # The memo remembers each count by the file's digest, which takes the place of a location in its key.
    unsplit = {File(source.content): source for source in sources if source.channel is None and not source.error}
    counted, faults = dict[File, str](), dict[str, OSError]()
    for source in Reader((source for key, source in unsplit.items() if key not in memo.known), "audio"):
        try:
            (count,) = decode(channel_count, source, Limits(max_seconds=math.inf))
            source.require_unchanged()
            counted[File(source.content)] = str(count)
        except InputError:
            continue
        except OSError as error:
            faults[source.content] = error
    memo.remember(counted)
    parts = []
    for source in sources:
        if source.channel is not None or not (count := int(memo.known.get(File(source.content), 0))):
            parts.append(replace(source, error=faults.get(source.content, source.error)))
            continue
        for channel in range(count):
            parts.append(replace(source, name=with_channel(source.name, channel), channel=channel))
            parts[-1].set_content(source.content)
    return sorted(parts, key=lambda source: source.name)
