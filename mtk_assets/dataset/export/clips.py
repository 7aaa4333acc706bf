"""Make clips of sources: merge copies, join a video and its audio, apply --where, and choose each one's split."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

from mtk_assets.dataset.export.tables import Entry, InputTable, stable_hash
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Stream
from mtk_assets.errors import InputError
from mtk_assets.sources.columns import Kind, choose
from mtk_assets.sources.names import whole_file
from mtk_assets.sources.source import MEASURED, Record, is_missing, with_pace
from mtk_assets.sources.texts import without_suffix

SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing|eval|evaluation"}


@dataclass(eq=False)
class Clip:
    """A video, a recording, or the two together."""

    copies: dict[Stream, list[Entry]]  # the video streams come first. The first copy's ids are used.
    separate_audio: Stream | None = None  # a stream of the audio file that joined a video by its name
    across_folders: bool = False
    split: str = ""
    media_key: str | None = None  # the sample that holds its file

    @property
    def lead(self) -> Stream:
        return next(iter(self.copies))

    @property
    def first(self) -> Entry:
        return self.copies[self.lead][0]

    @property
    def entries(self) -> list[Entry]:
        return [entry for copies in self.copies.values() for entry in copies]

    @cached_property
    def record(self) -> Record:
        """The first text, and the first value of each column."""
        records = [entry.record for entry in self.entries]
        if len(records) == 1:
            return records[0]
        columns: dict[str, Any] = {}
        for record in records:
            columns |= {name: value for name, value in record.columns.items() if columns.get(name) is None}
        first = next((record for record in records if record.text), Record())
        measured = min(self.entries, key=lambda entry: entry.table.is_video).record.measured
        return Record(first.text, first.cues, columns, measured=measured and with_pace(measured, first.text))

    def name(self, stream: Stream) -> str:
        return self.copies[stream][0].name

    def key(self, window: int) -> str:
        return f"{self.first.digest[:32]}-{window:05d}"

    def stored_files(self) -> Iterator[tuple[str, Entry]]:
        """With --media, each file that this clip stores, after the name of its part."""
        for part, stream in (("media", self.lead), ("sound", self.separate_audio)):
            if stream and self.media_key == self.key(0):
                yield part, self.copies[stream][0]


def make_clips(
    entries: list[Entry], settings: TrainingSettings, columns: Mapping[str, Kind], counts: Counter[str]
) -> list[Clip]:
    """The clips that --where keeps. `entries` hold all that are related to any of them, and `columns` are the corpus's.

    It adds to `counts` what it merged or left out.
    """
    found = _by_content(entries)
    if settings.pair is not False:
        found = _join_by_name(found, across_folders=bool(settings.pair))
    clips = _kept(found, settings.where, columns) if settings.where else found
    key_of_file: dict[str, str] = {}
    for clip in clips:
        clip.split = _split(clip, settings)
        if settings.media:  # a file is stored once, however many segments and channels it has
            file = file_of_segment(clip.first)
            clip.media_key = key_of_file.setdefault(file, clip.key(0)) if file else clip.key(0)
    _count(found, clips, settings, counts)
    return clips


def _by_content(entries: list[Entry]) -> list[Clip]:
    """The streams of one file are one clip, even where they took different channels. Further channels stand alone."""
    by_digest: dict[str, dict[Stream, list[Entry]]] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: (not entry.table.is_video, entry.name)):
        copies = by_digest[entry.digest].setdefault(entry.table.stream, [])
        copies.append(entry)
        if (first := copies[0].table) is not entry.table and first.recipe != entry.table.recipe:
            cause = f"has {entry.name} with another recipe than {first.location} has"
            raise InputError(entry.table.location, f"{cause}, and a dataset holds a source once. Export them apart.")
    by_media: dict[str, list[Clip]] = defaultdict(list)
    for streams in by_digest.values():
        clips = by_media[(new := Clip(streams)).first.media]
        if clip := next((clip for clip in clips if clip.copies.keys().isdisjoint(streams)), None):
            clip.copies |= streams
        else:
            clips.append(new)
    return [clip for clips in by_media.values() for clip in clips]


class Stem(NamedTuple):
    """A file's name without its suffix."""

    is_place: bool  # on the disk, or else it is the name under its table's own folder
    name: str


def stems(entry: Entry, across_folders: bool) -> list[Stem]:
    """The names by which a video and an audio file find each other. A segment or a channel has none."""
    if whole_file(entry.name) != entry.name:
        return []
    place = Stem(True, without_suffix(entry.table.place(entry.name)))
    return [place, Stem(False, without_suffix(entry.name))] if across_folders else [place]


def file_of_segment(entry: Entry) -> str | None:
    """The file that a segment or a channel is part of."""
    return entry.table.place(file) if (file := whole_file(entry.name)) != entry.name else None


def _join_by_name(clips: list[Clip], across_folders: bool) -> list[Clip]:
    """A video with no audio of its own in the tables takes an audio file of its name, first of all one beside it."""
    videos = [clip for clip in clips if clip.first.table.is_video]
    if not (silent := [clip for clip in videos if all(entry.table.is_video for entry in clip.entries)]):
        return clips

    def stems_of(clip: Clip) -> list[Stem]:
        found = [stem for entry in clip.entries for stem in stems(entry, across_folders)]
        return sorted(found, key=lambda stem: not stem.is_place)

    with_video, by_stem = {clip.first.media for clip in videos}, defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.first.digest):
        for stem in [] if clip.first.media in with_video else stems_of(clip):
            by_stem[stem].append(clip)
    taken: set[Clip] = set()
    for video in sorted(silent, key=lambda clip: clip.first.digest):
        matches = ((stem, audio) for stem in stems_of(video) for audio in by_stem[stem] if audio not in taken)
        if match := next(matches, None):
            stem, audio = match
            taken.add(audio)
            video.copies |= audio.copies
            video.separate_audio, video.across_folders = audio.lead, not stem.is_place
    return [clip for clip in clips if clip not in taken]


def _kept(clips: list[Clip], where: str, columns: Mapping[str, Kind]) -> list[Clip]:
    by_table: dict[InputTable, list[Clip]] = defaultdict(list)  # two tables may each have a source of one name
    for clip in clips:
        by_table[clip.first.table].append(clip)
    kept: list[Clip] = []
    for own in by_table.values():
        verdicts, lacking = choose({clip.first.name: clip.record for clip in own}, where, columns)
        if unmeasured := lacking.intersection(MEASURED):
            cause = f"was made before mtk measured {min(unmeasured)}. Tokenize its corpus again to add that column."
            raise InputError(own[0].entries[-1].table.location, cause)
        if lacking:
            raise no_such_column("--where", min(lacking), columns)
        kept += compress(own, verdicts)
    return kept


def no_such_column(flag: str, name: str, columns: Collection[str]) -> InputError:
    return InputError(flag, f"{name} is no column. The columns are {', '.join(['source', 'text', *columns])}.")


def value_of(name: str, record: Record, column: str) -> Any:
    value = {"source": name, "text": record.text}.get(column, record.columns.get(column))
    return None if is_missing(value) else value


def group_of(name: str, record: Record, column: str) -> str | None:
    """19, 19.0 and "19" are one group, since files of metadata may differ in a column's type."""
    value = value_of(name, record, column)
    return None if value is None else re.sub(r"^(-?[0-9]+)\.0$", r"\1", str(value).strip()) or None


def split_named(value: Any) -> str | None:
    """By a word in the value, as in train-clean-100 or dev.other."""
    words = re.findall("[a-z]+", str(value).lower())
    found = [split for split, pattern in SPLIT_WORDS.items() if any(re.fullmatch(pattern, word) for word in words)]
    return found[0] if len(found) == 1 else None


def _split(clip: Clip, settings: TrainingSettings) -> str:
    """The corpus's own, or else by a hash of the clip's group or its content."""
    name = clip.first.name
    if column := settings.split_column:
        if split := split_named(value := value_of(name, clip.record, column)):
            return split
        has = f"has no {column}" if value is None else f"has the {column} {value!r:.60}"
        raise InputError(name, f"{has}, but needs one of train, val, dev and test. Leave it out with --where.")
    group = settings.group_by and group_of(name, clip.record, settings.group_by)
    number = stable_hash("group", group) if group else stable_hash("split", clip.first.media)
    return "val" if number < settings.val_share * 2**64 else "train"


def _count(found: list[Clip], kept: list[Clip], settings: TrainingSettings, counts: Counter[str]) -> None:
    def duplicates(clip: Clip) -> int:
        places = {entry.table.place(entry.name) for entry in clip.entries}
        return max(len(places) - len({entry.digest for entry in clip.entries}), 0)

    def differ_in(clip: Clip, column: str) -> bool:
        values = (entry.record.columns.get(column) for entry in clip.entries)
        return len({str(value) for value in values if value is not None}) > 1

    deciding = [*filter(None, [settings.split_column, settings.group_by]), *re.findall(r"\w+", settings.where or "")]
    for clip in kept:
        if len(entries := clip.entries) > 1:
            counts["duplicates"] += duplicates(clip)
            counts["texts_in_conflict"] += settings.text and len({entry.record.text for entry in entries} - {""}) > 1
            counts["paired_across_folders"] += clip.across_folders
        if settings.group_by:
            counts["sources_without_group"] += not group_of(clip.first.name, clip.record, settings.group_by)
    counts["columns_in_conflict"] += sum(any(differ_in(clip, column) for column in deciding) for clip in found)
    counts["left_out"] += len(found) - len(kept)
