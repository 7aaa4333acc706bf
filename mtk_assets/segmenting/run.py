"""Cut a corpus's new recordings into clips, transcribe them, and add them to a manifest.

A recording is decoded twice: once to choose its clips, and once to transcribe them. So none is held in memory, and a
damaged one is rejected before Whisper has spent any time on it.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.files import absolute, file_at, is_url
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.wording import counted, percent
from mtk_assets.errors import CheckFailed, InputError, Unsuitable, brief
from mtk_assets.media.blocks import AudioBlock
from mtk_assets.segmenting.manifest import PATH, Manifest, Row, open_manifest
from mtk_assets.segmenting.settings import NO_ASR, WHISPER_SECONDS, SegmentSettings
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.discovery import preview_file
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.layouts.fields import END_COLUMNS, PATH_COLUMNS, START_COLUMNS
from mtk_assets.sources.names import SOURCES, spelled, split, with_channel, with_span
from mtk_assets.sources.partitions import Partition
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.segments import source_audio
from mtk_assets.sources.source import Source, Span, is_missing
from mtk_assets.sources.texts import TEXT_COLUMNS, plain_name

if TYPE_CHECKING:
    from mtk_assets.segmenting.whisper import Whisper

log = logging.getLogger(__name__)

LOG_EVERY_SECONDS = 30
# A recording's other columns, such as its speaker, are true of its clips too.
NOT_FOR_CLIPS = {*PATH_COLUMNS, *START_COLUMNS, *END_COLUMNS, *TEXT_COLUMNS, "left_out"}

clock = tqdm.format_interval  # seconds as [H:]MM:SS


@dataclass
class Summary:
    """Of all the recordings that were given, whichever run cut them."""

    manifest: Path
    new: int = 0
    reused: int = 0
    skipped: int = 0  # videos with no sound
    rejects: dict[str, str] = field(default_factory=dict)  # the cause, by source
    rows: int = 0  # that the manifest has now
    seconds: float = 0
    clip_seconds: float = 0
    left_out: Counter[str] = field(default_factory=Counter)  # clips, by cause

    def add(self, counts: Row) -> None:
        self.seconds += counts.get("seconds", 0)
        self.clip_seconds += counts.get("clip_seconds", 0)
        self.left_out.update(counts.get("left_out", {}))

    @property
    def report(self) -> dict[str, Any]:
        return {
            "manifest": str(self.manifest),
            "clips": self.rows,
            "new": self.new,
            "reused": self.reused,
            "rejected": len(self.rejects),
            "skipped": self.skipped,
            "seconds": round(self.seconds, 1),
            "clip_seconds": round(self.clip_seconds, 1),
            "left_out": dict(self.left_out),
        }

    def require_few_rejects(self, allowed: float) -> None:
        if (share := len(self.rejects) / max(1, self.new + self.reused + len(self.rejects))) > allowed:
            name, cause = next(iter(self.rejects.items()))
            raise CheckFailed(
                f"{percent(share, 1)} of the recordings were rejected, and max_rejected_share allows "
                f"{percent(allowed, 1)}. The others are in {self.manifest}. The first reject is {name}: {cause}"
            )


def segment(settings: SegmentSettings, out: str | Path, gpu: GpuSettings, hub: HubClient) -> Summary:
    """Bring the manifest `out` up to date with `settings.sources`. It takes the device lock only to transcribe."""
    if is_url(out) or not str(out).lower().endswith(".jsonl"):
        raise InputError(out, "cannot be the manifest. Give a file on this machine whose name ends in .jsonl.")
    path = Path(os.path.normpath(absolute(out)))
    partitions = _partitions(settings, path)
    with open_manifest(path) as manifest, ExitStack() as stack:
        total = sum(partition.size for partition in partitions)
        bar = stack.enter_context(tqdm(total=total, desc="segment", unit="B", unit_scale=True, disable=None))
        run = _Run(settings, gpu, hub, manifest, stack, bar)
        for partition in partitions:
            run.cut_partition(partition)
        run.summary.rows = manifest.row_counts.total()
    if not run.summary.rows and not run.summary.rejects:
        log.warning("%s: no clip was found in it.", settings.sources)
    return run.summary


def _partitions(settings: SegmentSettings, out: Path) -> list[Partition]:
    root = absolute(str(settings.sources))
    if split(root)[1] in SOURCES["audio"] and os.path.isfile(root):
        file = file_at(root)
        return [Partition("", file.folder, "audio", settings.read_options, listed=(Source(file.name, root, (file,)),))]
    corpus = Corpus(root, "audio", settings.read_options)
    if corpus.shards:
        cause = "is a shard, and a manifest cannot point into one. Unpack its recordings into a folder, and give that."
        raise InputError(next(iter(corpus.shards.values())).location, cause)
    for folder in corpus.folders:  # earlier clips may lie among the recordings, and are not segments to cut
        for name in [name for name in folder.others if name.lower().endswith(".jsonl")]:
            if '"asr":' in preview_file(folder.others, name):
                del folder.others[name]
    if any(out.resolve() == Path(file.location).resolve() for file, _ in corpus.manifests):
        raise InputError(out, "is also the list of recordings. Choose another name for the clips.")
    return corpus.chosen_partitions()


class _Run:
    def __init__(
        self,
        settings: SegmentSettings,
        gpu: GpuSettings,
        hub: HubClient,
        manifest: Manifest,
        stack: ExitStack,
        bar: tqdm,
    ) -> None:
        self.settings, self.gpu, self.hub, self.manifest = settings, gpu, hub, manifest
        self.stack, self.bar = stack, bar
        self.summary, self.logged_at = Summary(manifest.path), time.monotonic()

    @cached_property
    def whisper(self) -> "Whisper":
        from mtk_assets.segmenting.whisper import Whisper  # a run with nothing new imports no torch

        found = self.settings.find_asr(self.hub)  # no other step should wait for a download
        self.stack.enter_context(device_lock(self.gpu.device))
        return Whisper(found, self.settings.language, self.gpu)

    def cut_partition(self, partition: Partition) -> None:
        scanned, end = partition.scan(self.manifest.store), self.bar.n + partition.size
        for warning in scanned.warnings:
            log.warning("%s", warning)
        new = self._new_recordings(scanned.sources)
        if new and self.settings.asr != NO_ASR:
            _ = self.whisper  # a fault of the model's ends the run, and rejects no recording
        parts_of = Counter(source.location for source in scanned.sources)
        self.bar.update(max(0, partition.size - sum(each.size // parts_of[each.location] for each in new)))
        for source in Reader(new, "audio"):
            self._cut(source, source.size // parts_of[source.location])
        self.bar.update(max(0, end - self.bar.n))

    def _new_recordings(self, sources: list[Source]) -> list[Source]:
        """Those that are still to be cut. The others are counted in the summary."""
        usable, new = [], []
        for source in sources:
            file, _ = self._names(source)
            if source.error:
                self._reject(source, source.error)
            elif file != spelled(file) or "\\" in file:
                self._reject(source, InputError(file, "has a name that a manifest cannot hold. Rename it."))
            else:
                usable.append(source)
        self.manifest.begin({self._names(source)[0]: source.content for source in usable}, self.settings.recipe)
        for source in usable:
            file, recording = self._names(source)
            if self.manifest.needs(file, recording):
                new.append(source)
            else:
                self.summary.reused += 1
                self.summary.add(self.manifest.files[file].finished.get(recording, {}))
        return new

    def _cut(self, source: Source, size: int) -> None:
        """Only a fault in reading the recording rejects it. One in writing the manifest ends the run."""
        (file, recording), began = self._names(source), self.bar.n
        work = self._rows(source, done=list(self.manifest.files[file].unfinished[recording]))
        while True:
            try:
                rows, reached, seconds = next(work)
            except StopIteration:
                break
            except (InputError, OSError) as error:
                self._reject(source, error)
                return
            self.manifest.add_clips(file, recording, rows)
            self.bar.update(max(0, began + int(size * reached / seconds) - self.bar.n))
        self.manifest.finish(file, recording, seconds)
        self.summary.new += 1
        self.summary.add(self.manifest.files[file].finished[recording])

    def _rows(self, source: Source, done: list[Row]) -> Iterator[tuple[list[Row], float, float]]:
        """The rows that follow `done`, a batch at a time, with the seconds that are now cut and those in all."""
        rows, seconds = self._find_clips(source)
        rows = [row for row in rows if not done or row["offset"] > done[-1]["offset"]]
        if self.settings.asr != NO_ASR:
            language = next((row["language"] for row in reversed(done) if row["asr"]), None)
            for batch in self._transcribed(source, rows, language):
                reached = batch[-1]["offset"] + batch[-1]["duration"] - _origin(source)
                self._log_progress(f"Transcribing {source.name}, at {clock(reached)} of {clock(seconds)}")
                yield batch, reached, seconds
            rows = []
        source.require_unchanged()
        yield rows, seconds, seconds

    def _find_clips(self, source: Source) -> tuple[list[Row], float]:
        """A row with no text for each of a recording's clips, and its length in seconds."""
        from mtk_assets.segmenting.cutting import choose_clips, listen, remove_crosstalk

        activity, leaked = listen(self._audio(source)), []
        file = self.manifest.name_of(source.location)
        columns = {
            name: value
            for name, value in (source.columns or {}).items()
            if plain_name(name) not in NOT_FOR_CLIPS and not is_missing(value)
        }
        if self.settings.channel == "each":
            columns["speaker"] = with_channel(file, int(source.channel or 0))
            leaked = remove_crosstalk(activity, self._audio(replace(source, channel="mix")))
        rows = []
        for clip in sorted(leaked + choose_clips(activity, self.settings.min_seconds, self.settings.max_seconds)):
            offset, duration = round(_origin(source) + clip.start_ms / 1000, 6), (clip.end_ms - clip.start_ms) / 1000
            row = {PATH: file, "offset": offset, "duration": duration, "channel": source.channel, "asr": None}
            rows.append(row | {name: columns[name] for name in columns if name not in row} | _left_out(clip.left_out))
        return rows, max(activity.length_ms, 1) / 1000

    def _transcribed(self, source: Source, rows: list[Row], language: str | None) -> Iterator[list[Row]]:
        """The rows in batches, each with a transcript unless it is left out. `language` is that of the clip before."""
        batch, clips = list[Row](), dict[int, np.ndarray]()
        for number, row in enumerate(rows, 1):
            if "left_out" not in row:
                # As `tokenize` will read it. The decoder keeps the file open for the next clip.
                end = row["offset"] + row["duration"]
                clip = replace(source, span=Span(row["offset"], row["duration"]), next_offset=end)
                clips[len(batch)] = self._samples(clip)
            batch.append(row)
            if len(clips) < self.whisper.batch_size and number < len(rows):
                continue
            transcripts = self.whisper.transcribe(list(clips.values()), language) if clips else []
            for index, said in zip(clips, transcripts, strict=True):
                language = said.language
                place = {key: batch[index][key] for key in (PATH, "offset", "duration")}
                model = {"language": language, "asr": self.whisper.name, "asr_confidence": round(said.confidence, 3)}
                batch[index] = place | {"text": said.text} | batch[index] | model | _left_out(said.left_out)
            yield batch
            batch, clips = [], {}

    def _audio(self, source: Source) -> Iterator[AudioBlock]:
        """At the end, a source whose channel was "auto" is given the one that was chosen for the whole recording."""
        notes, seconds = set[str](), 0.0
        for block in decode(source_audio, source, self.settings.limits):
            seconds += len(block.samples) / block.rate
            self._log_progress(f"Finding speech in {source.name}, at {clock(seconds)}")
            notes.update(block.notes)
            if block.measured and block.measured.auto is not None:
                source.set_channel(block.measured.auto)
            yield block
        for note in sorted(notes):
            log.warning("%s: %s.", source.name, note)

    def _samples(self, clip: Source) -> np.ndarray:
        from mtk_assets.media.resample import windows
        from mtk_assets.segmenting.cutting import RATE

        blocks = decode(source_audio, clip, self.settings.limits)
        return np.concatenate([window.samples for window in windows(blocks, RATE, WHISPER_SECONDS)])

    def _names(self, source: Source) -> tuple[str, str]:
        """Its file's name in the manifest, and its own among that file's channels and segments."""
        return self.manifest.name_of(source.location), f"{with_span('', source.span)}&channel={source.channel}"

    def _reject(self, source: Source, error: InputError | OSError) -> None:
        if isinstance(error, Unsuitable):
            self.summary.skipped += 1
            return
        cause = error.cause if isinstance(error, InputError) else f"cannot be read: {brief(error)}."
        self.summary.rejects[source.name] = cause
        log.warning("Rejected %s: %s", spelled(source.name), cause)

    def _log_progress(self, doing: str) -> None:
        if time.monotonic() - self.logged_at > LOG_EVERY_SECONDS:
            self.logged_at = time.monotonic()
            log.info("segment: %s done. %s.", counted(self.summary.new + self.summary.reused, "recording"), doing)


def _origin(source: Source) -> float:
    """Where a recording starts in its file, in seconds."""
    return source.span.offset if source.span else 0


def _left_out(cause: str) -> Row:
    return {"left_out": cause} if cause else {}
