"""Divide the tables' partitions among shards, and write the shards.

In each split, a shard holds the clips of a group of partitions. A partition of about 1,000 sources is a group of its
own in train. Small ones are grouped, and so are many for val, which takes few sources from each. A group that is too
large for one shard gets several. The groups depend on the tables alone, and a new partition changes one in each split.
"""

import math
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mtk_assets.core.digests import digest_of
from mtk_assets.dataset.export.clips import Clip, make_clips
from mtk_assets.dataset.export.survey import Survey
from mtk_assets.dataset.export.tables import InputPartition, Track, stable_hash
from mtk_assets.dataset.export.windows import Template, cues_of, windows
from mtk_assets.dataset.export.writer import Expected, Ids, Sample, Writer, check
from mtk_assets.dataset.format import FORMAT_VERSION, SPLITS, TEXT, Window
from mtk_assets.dataset.spelling import Stream
from mtk_assets.dataset.verify import BuiltGroup

GROUP_SOURCES = 1024  # small partitions are grouped up to this many sources in a split
LEAST_SHARE = 1 / 32  # so that writing one val shard reads at most about 32,000 sources
SHARD_BYTES, SHARD_SAMPLES = 256 * 2**20, 8192  # a shard is closed once it has either
BYTES_PER_ID = 8
BYTES_PER_SAMPLE = 4096  # a sample's tar headers, padding and json
# These settings change no shard, or are already part of a partition's or the writer's identity.
OTHER_SETTINGS = {"out", "weight", "index", "tokenizer", "ref_audio", "text_column"}


class Group(NamedTuple):
    split: str
    name: str  # of its first shard, without the suffix
    partitions: list[int]  # as the survey numbers them, in the order of their hashes
    inputs: str  # the digest of all that decides its shards' bytes


def plan_groups(survey: Survey, writer: Writer) -> list[Group]:
    settings, partitions = survey.settings, survey.partitions
    shared = [FORMAT_VERSION, writer.spelling.model_dump(), writer.identity, survey.named_kinds, survey.needs_text]
    shared_digest = digest_of([shared, settings.model_dump(mode="json", exclude=OTHER_SETTINGS)])

    def divide(members: list[int], shares: dict[int, float], bit: int = 63) -> Iterator[list[int]]:
        """Halve a group by the next bit of its partitions' hashes, until it is small enough."""
        sources = sum(partitions[member].stored.sources * shares[member] for member in members)
        ids = sum(partitions[member].stored.ids * shares[member] for member in members)
        fits = sources <= GROUP_SOURCES and ids * BYTES_PER_ID <= SHARD_BYTES
        if fits or len(members) == 1 or bit < 0:
            yield members
            return
        for side in (0, 1):
            if half := [member for member in members if partitions[member].position >> bit & 1 == side]:
                yield from divide(half, shares, bit - 1)

    def group(split: str, name: str, members: list[int]) -> Group:
        return Group(split, name, members, digest_of([shared_digest, name, list(map(survey.inputs, members))]))

    everything = sorted(range(len(partitions)), key=lambda member: partitions[member].position)
    groups = []
    for split in SPLITS:
        shares = {member: share for member in everything if (share := _share(survey, split, member))}
        if shares and not writer.sharded:
            groups.append(group(split, split, list(shares)))
        elif shares:
            for members in divide(list(shares), shares):
                label = "00000" if len(members) == len(shares) else f"{partitions[members[0]].position:016x}"
                groups.append(group(split, f"{split}-{label}", members))
    return groups


def _share(survey: Survey, split: str, number: int) -> float:
    """How much of a partition counts toward a split's group. It is 0 if the partition need not be read for it."""
    held = {name: survey.sources_in(name, number) for name in SPLITS if name != "train"}
    whole = survey.partitions[number].stored.sources
    sources = whole - sum(filter(None, held.values())) if split == "train" else held[split]
    return 0 if sources is None else max(sources / whole, LEAST_SHARE)


@dataclass
class _OpenGroup:
    """A group that is being written, with the clips that wait for its next shard."""

    group: Group
    shards: Counter[str] = field(default_factory=Counter)  # the number of samples in each
    counts: Counter[str] = field(default_factory=Counter)
    longest: Counter[str] = field(default_factory=Counter)  # by shard
    waiting: list[tuple[Clip, list[Window], Expected]] = field(default_factory=list)
    samples: int = 0
    size: int = 0


class ShardBuilder:
    """Writes groups into a folder, and checks them. It holds one partition's clips and one shard for each split."""

    def __init__(self, survey: Survey, writer: Writer, template: Template, folder: Path, scratch: IO[bytes]) -> None:
        self.survey, self.writer, self.template, self.folder = survey, writer, template, folder
        self.settings = survey.settings
        self._expected = scratch  # what the check will look for, a batch at a time
        self._batches: list[tuple[str, int]] = []  # each batch's shard, and its offset in the scratch file

    def write(self, groups: list[Group], stop_if_interrupted: Callable[[], None]) -> dict[str, BuiltGroup]:
        """Write the groups, reading each partition once for all splits. Returns them by their `inputs`."""
        opened = [_OpenGroup(group) for group in groups]
        targets: dict[int, dict[str, _OpenGroup]] = defaultdict(dict)
        for each in opened:
            for number in each.group.partitions:
                targets[number][each.group.split] = each
        order = sorted(targets, key=lambda number: (self.survey.partitions[number].position, number))
        for number in tqdm(order, "writing", unit=" partitions", disable=None, delay=1, leave=False):
            stop_if_interrupted()
            by_split = targets[number]
            # Every partition is in one group of train, which keeps the counts that belong to no split.
            counts = by_split["train"].counts if "train" in by_split else Counter()
            clips = make_clips(self.survey.entries(number), self.settings, self.survey.columns, counts)
            media_keys: dict[Any, str] = {}
            for clip, tracks in self._with_tracks([clip for clip in clips if clip.split in by_split]):
                self._add(by_split[clip.split], clip, tracks, media_keys)
            for each in by_split.values():
                if number == each.group.partitions[-1]:
                    self._close_shard(each)
        return {
            each.group.inputs: BuiltGroup(
                shards=each.shards, counts=dict(sorted((+each.counts).items())), longest=each.longest
            )
            for each in opened
        }

    def check(self) -> None:
        """Read back all that was written, once the folder is complete."""

        def expected(offset: int) -> list[Expected]:
            self._expected.seek(offset)
            return pickle.load(self._expected)

        if batches := sorted(self._batches):
            samples = self.writer.read_back(self.folder, list(dict.fromkeys(shard for shard, _ in batches)))
            shown = tqdm(batches, "checking", unit=" shards", disable=None, delay=1, leave=False)
            check(samples, (expected(offset) for _, offset in shown))

    def _with_tracks(self, clips: list[Clip]) -> Iterator[tuple[Clip, dict[Stream, Track]]]:
        """Each clip with its tracks, shuffled. Tracks are read in the tables' order, so they wait in a file."""
        needed: dict[InputPartition, set[str]] = defaultdict(set)
        for clip in clips:
            for first, *_ in clip.copies.values():
                needed[first.partition].add(first.name)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            offsets = {}
            for partition, names in needed.items():
                for name, track in partition.tracks(names):
                    offsets[partition, name] = file.tell()
                    pickle.dump(track, file)
            for clip in sorted(clips, key=_order):
                tracks = {}
                for stream, (first, *_) in clip.copies.items():
                    file.seek(offsets[first.partition, first.name])
                    tracks[stream] = pickle.load(file)
                yield clip, tracks

    def _add(self, target: _OpenGroup, clip: Clip, tracks: dict[Stream, Track], media_keys: dict[Any, str]) -> None:
        """Queue a clip's samples for the next shard. `media_keys` says which sample stores each file."""
        settings, spelling = self.settings, self.writer.spelling
        kept, needed = [], {stream: np.ones(len(track.ids), bool) for stream, track in tracks.items()}
        taken, cues = Counter[Stream](), [cue for cue in cues_of(clip, tracks) if cue.text]
        # Subtitles that all start after the media end are on another clock, so the source has lost its text.
        lost_its_text = settings.text and TEXT in self.template.fields and bool(clip.record.cues) and not cues
        for window in windows(clip, tracks, settings, self.template):
            if reason := self._reason_to_leave_out(window, lost_its_text):
                target.counts[reason] += 1
                for stream, held in window.ids.items():
                    needed[stream][taken[stream] : taken[stream] + len(held)] = False
            else:
                kept.append(window)
            taken.update({stream: len(held) for stream, held in window.ids.items()})
        if not kept:
            return
        if settings.media:
            media_key = _find_media(clip, media_keys)
            kept = [replace(window, media_key=media_key) for window in kept]
        ids = {s: Ids.of(clip.name(s), spelling.numbers(s, track.ids[needed[s]])) for s, track in tracks.items()}
        target.waiting.append((clip, kept, Expected(list(map(clip.key, range(len(kept)))), ids)))

        texts = {window.text for window in kept} - {""}
        # A template may put other columns beside the text.
        spans = texts | {str(value) for window in kept for kind, value in window.sequence if kind == TEXT}
        target.counts.update({f"{stream}_ids": each.length for stream, each in ids.items()})
        target.counts.update(
            sources=1,
            with_text=int(bool(texts)),
            samples_with_text=sum(bool(window.text) for window in kept),
            cues_past_the_end=int(settings.text and len(cues) < len(clip.record.cues)),
            texts_like_tokens=int(any(map(spelling.lookalike.search, spans))),
            texts_too_long=int(any(len(text.encode()) > (settings.max_tokens or math.inf) for text in spans)),
        )

        target.samples += len(kept)
        target.size += BYTES_PER_ID * sum(each.length for each in ids.values()) + len(repr(clip.record.columns))
        target.size += sum(BYTES_PER_SAMPLE + 2 * len(window.text) for window in kept)
        target.size += sum(source.size for source in clip.files.values())
        if target.size >= SHARD_BYTES or target.samples >= SHARD_SAMPLES:
            self._close_shard(target)

    def _reason_to_leave_out(self, window: Window, lost_its_text: bool) -> str | None:
        """The name of the count that it goes to, or None if it is exported."""
        modality = "video" if window.chunk_starts else "audio"
        if lost_its_text or (not window.text and modality in self.survey.needs_text):
            return "samples_without_text"
        if window.media_length > (self.settings.max_tokens or math.inf):
            return "transcripts_left_out"
        return None

    def _close_shard(self, target: _OpenGroup) -> None:
        if not target.waiting:
            return
        later = f"-{len(target.shards):04d}" if target.shards and self.writer.sharded else ""
        name = target.group.name + later + self.writer.suffix
        waiting = sorted(target.waiting, key=lambda item: _order(item[0]))
        samples = [
            Sample(key, clip, window)
            for clip, kept, expected in waiting
            for key, window in zip(expected.keys, kept, strict=True)
        ]
        self.writer.write(self.folder / name, samples)
        self._batches.append((name, self._expected.tell()))
        pickle.dump([expected for _, _, expected in waiting], self._expected)
        target.shards[name] += len(samples)
        target.longest[name] = max([target.longest[name], *(sample.window.length for sample in samples)])
        target.waiting, target.samples, target.size = [], 0, 0


def _find_media(clip: Clip, media_keys: dict[Any, str]) -> str:
    """The key of the sample that stores a clip's file. The first of a file's segments stores it for them all."""
    file = clip if clip.first.is_whole else clip.first.table.place(clip.first.file)
    if (key := media_keys.setdefault((clip.split, file), clip.key(0))) == clip.key(0):
        for part, stream in (("media", clip.lead), ("sound", clip.separate_audio)):
            if stream:
                entry = clip.copies[stream][0]
                clip.files[part] = entry.table.originals.source(entry.name)
    return key


def _order(clip: Clip) -> int:
    return stable_hash("order", clip.first.digest)
