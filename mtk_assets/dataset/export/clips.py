"""Make clips of sources: merge copies, join a video and its audio, apply --where, and choose each one's split."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

from mtk_assets.dataset.export.splits import split_value
from mtk_assets.dataset.export.tables import Entry, InputTable
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Stream
from mtk_assets.errors import InputError
from mtk_assets.sources.columns import Kind, column_value
from mtk_assets.sources.expressions import choose, words_of
from mtk_assets.sources.names import without_suffix
from mtk_assets.sources.source import MEASURED, Record, Source, with_pace
from mtk_assets.sources.splits import SPLIT_COLUMN, most_held_out, split_in_value
from mtk_assets.sources.texts import plain_name

TRANSCRIPT_COLUMNS = ("transcript", "transcription", "sentence")


@dataclass(eq=False)
class Clip:
    """A video, a recording, or the two together."""

    copies: dict[Stream, list[Entry]]  # the video streams come first. The first copy's ids are used.
    separate_audio: Stream | None = None  # set if the audio is a file of its own, which has the video's name
    across_folders: bool = False
    split: str = ""
    files: dict[str, Source] = field(default_factory=dict)  # what --media stores with its first sample, by part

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
        """The copies' records, merged: the first text, and the first value of each column."""
        records = [entry.record for entry in self.entries]
        if len(records) == 1:
            return records[0]
        columns: dict[str, Any] = {}
        for record in records:
            columns |= {name: value for name, value in record.columns.items() if columns.get(name) is None}
        # Copies of a video may have other texts. The one beside the audio that joined it goes with that audio.
        heard = {entry.record.text for entry in self.copies.get(self.separate_audio or "", ())}
        shown = [entry.record for entry in self.copies[self.lead] if entry.record.text in heard]
        first = next((record for record in [*shown, *records] if record.text), Record())
        measured = min(self.entries, key=lambda entry: entry.table.is_video).record.measured
        return Record(first.text, first.cues, columns, measured=measured and with_pace(measured, first.text))

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The record's columns, with no absolute paths."""
        return self.first.table.portable(self.record.columns)

    @property
    def has_transcript(self) -> bool:
        """Whether its text is a transcript, which fits only the whole clip, and not a caption, which fits any part."""
        if not (text := self.record.text):
            return False
        if not self.first.table.is_video:
            return True
        if self.separate_audio and any(entry.record.text == text for entry in self.copies[self.separate_audio]):
            return True
        spoken = (value for name, value in self.record.columns.items() if plain_name(name) in TRANSCRIPT_COLUMNS)
        return any(str(value).strip() == text for value in spoken)

    @property
    def has_rival_transcripts(self) -> bool:
        """Whether copies of its audio have other words, so that one at least is wrong. Captions may differ."""
        texts = {entry.record.text for entry in self.entries if not entry.table.is_video}
        return len({re.sub(r"\W", "", text.casefold()) for text in texts} - {""}) > 1 and self.has_transcript

    def name(self, stream: Stream) -> str:
        """The source's name, with no absolute path."""
        first = self.copies[stream][0]
        return first.table.portable(first.name)

    def key(self, window: int) -> str:
        return f"{self.first.digest[:32]}-{window:05d}"


def make_clips(
    entries: list[Entry], settings: TrainingSettings, columns: Mapping[str, Kind], counts: Counter[str]
) -> list[Clip]:
    """Make the clips that --where keeps, and add what was merged or left out to `counts`.

    `entries` must include every copy and partner of each source. `columns` has the types of the corpus's columns.
    """
    found = _merge_copies(entries)
    if settings.pair is not False:
        found = _join_by_name(found, across_folders=bool(settings.pair))
    clips = _apply_where(found, settings.where, columns) if settings.where else found
    for clip in clips:
        clip.split = _split(clip, settings)
    _count(found, clips, settings, counts)
    clear = [clip for clip in clips if not (settings.text and clip.has_rival_transcripts)]
    counts["texts_in_conflict"] += len(clips) - len(clear)
    return clear


def _merge_copies(entries: list[Entry]) -> list[Clip]:
    """Make one clip of a file's streams, even if they read different channels. Each further channel is a clip."""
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


def stems(entry: Entry, across_folders: bool) -> list[str]:
    """The names by which a video and an audio file find each other: the full path, and perhaps the relative one."""
    full_path = without_suffix(entry.table.place(entry.file))
    return [full_path, without_suffix(entry.file)] if across_folders else [full_path]


def _join_by_name(clips: list[Clip], across_folders: bool) -> list[Clip]:
    """Give each video that has no audio in the tables the audio file of its name. One in its own folder wins."""
    videos = [clip for clip in clips if clip.first.table.is_video]
    if not (silent := [clip for clip in videos if all(entry.table.is_video for entry in clip.entries)]):
        return clips

    def stems_of(clip: Clip, across: bool) -> list[str]:
        return [stem for entry in clip.entries if entry.is_whole for stem in stems(entry, across)]

    with_video, by_stem = {clip.first.media for clip in videos}, defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.first.digest):
        for stem in [] if clip.first.media in with_video else stems_of(clip, across_folders):
            by_stem[stem].append(clip)
    taken: set[Clip] = set()
    for across in sorted({False, across_folders}):
        for video in sorted(silent, key=lambda clip: clip.first.digest):
            free = (audio for stem in stems_of(video, across) for audio in by_stem[stem] if audio not in taken)
            if not video.separate_audio and (audio := next(free, None)):
                taken.add(audio)
                video.copies |= audio.copies
                video.separate_audio, video.across_folders = audio.lead, across
    return [clip for clip in clips if clip not in taken]


def _apply_where(clips: list[Clip], where: str, columns: Mapping[str, Kind]) -> list[Clip]:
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


def group_of(name: str, record: Record, column: str) -> str | None:
    return as_group({"source": name, "text": record.text}.get(column, column_value(record.columns, column)))


def as_group(value: Any) -> str | None:
    """19, 19.0 and "19" are one group, since files of metadata may differ in a column's type."""
    return None if value is None else re.sub(r"^(-?[0-9]+)\.0$", r"\1", str(value).strip()) or None


def _split(clip: Clip, settings: TrainingSettings) -> str:
    """The split that the survey chose. Raises InputError if the corpus's split column names no known split."""
    entries, column = clip.entries, settings.split_column
    values = [value for entry in entries if (value := split_value(entry, settings)) is not None]
    if (values or column) and not any(map(split_in_value, values)):
        has = f"has the {column or SPLIT_COLUMN} {values[0]!r:.60}" if values else f"has no {column}"
        way_out = "Leave it out with --where" + ("." if column else ", or pass --no-corpus-splits.")
        raise InputError(clip.first.name, f"{has}, but needs one of train, val, dev and test. {way_out}")
    return most_held_out(entry.split for entry in entries) or "train"


def _count(found: list[Clip], kept: list[Clip], settings: TrainingSettings, counts: Counter[str]) -> None:
    def duplicates(clip: Clip) -> int:
        places = {entry.table.place(entry.name) for entry in clip.entries}
        return max(len(places) - len({entry.digest for entry in clip.entries}), 0)

    def differ_in(clip: Clip, column: str) -> bool:
        values = (column_value(entry.record.columns, column) for entry in clip.entries)
        return len({str(value) for value in values if value is not None}) > 1

    deciding = words_of(settings.where or "")
    for clip in kept:
        if len(clip.entries) > 1:
            counts["duplicates"] += duplicates(clip)
            counts["paired_across_folders"] += clip.across_folders
    counts["columns_in_conflict"] += sum(
        len(clip.entries) > 1 and any(differ_in(clip, column) for column in deciding) for clip in found
    )
    counts["left_out"] += len(found) - len(kept)
