"""List a corpus, whatever its layout, and divide it into partitions. No media file and no shard's member is read."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from mtk_assets.core.files import File, absolute
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.sources.findings import Findings, rows_without_text, unclear_starts
from mtk_assets.sources.inputs import find_inputs, name_under
from mtk_assets.sources.layouts import parquet
from mtk_assets.sources.layouts.manifest import read_manifest
from mtk_assets.sources.listing import Folder, list_folder
from mtk_assets.sources.metadata import with_metadata
from mtk_assets.sources.names import IMAGES, MANIFESTS, SHARDS, SOURCES
from mtk_assets.sources.partitions import WHOLE, Partition, Share, groups
from mtk_assets.sources.rows import sources_of_rows
from mtk_assets.sources.sidecars import find_sidecars
from mtk_assets.sources.source import DEFAULT_OPTIONS, Modality, ReadOptions, Source

log = logging.getLogger(__name__)

FEWEST_FRAMES = 8  # in a clip


class Corpus:
    """The constructor only lists folders. `partitions` also reads the manifests."""

    def __init__(self, root: str | Path, modality: Modality, options: ReadOptions = DEFAULT_OPTIONS) -> None:
        self.root, self.modality, self.options = absolute(root), modality, options
        self.listed_ns = time.time_ns()
        inputs, self.findings = find_inputs(root), Findings()
        self.base = inputs.base  # the folder that sources' names start from
        self.folders: list[Folder] = []  # of loose media
        self.manifests = [(file, file.folder) for file in inputs.files if file.has_suffix(MANIFESTS)]
        shards = [file for file in inputs.files if file.has_suffix(SHARDS)]
        for location in inputs.folders:
            shards += self._add_folder(location)
        tables = sorted(file for file in shards if file.has_suffix(".parquet") and file.version)
        # Parquet files hold either media or paths, and the first says which.
        if tables and (base := parquet.manifest_base(tables[0], modality, options.media_column)):
            shards = sorted(set(shards) - set(tables))
            self.manifests += [(tables[0], base), *((file, file.folder) for file in tables[1:])]
            self.base = base if inputs.files == tables[:1] else self.base
        self.shards = {name_under(self.base, file.location): file for file in sorted(shards)}

    def partitions(self, share: Share = WHOLE) -> list[Partition]:
        """The groups of loose files and manifest rows, and then the shards. `share` is one of several jobs."""
        if not (self.shards or self.manifests or any(folder.sources for folder in self.folders)):
            raise InputError(self.root, self._nothing_found())
        new = partial(Partition, base=self.base, modality=self.modality, options=self.options)
        loose = [new(name, listed=group, share=share) for name, group in groups(_without_repeats(self._loose()))]
        return loose + [new(name, shard=file) for name, file in self.shards.items() if share.has(name)]

    def chosen_partitions(self, store: Store | None = None, share: Share = WHOLE) -> list[Partition]:
        """Those of a run. For a trial with a limit, it scans as many as that takes. It logs what the listing found."""
        if self.options.limit and share != WHOLE:
            raise InputError("--limit", "is for a trial in one job. Leave it out, or leave --shard out.")
        partitions = self.partitions(share)
        self._log_findings()
        if not (left := self.options.limit):
            return partitions
        chosen = []
        for partition in partitions:
            chosen.append(replace(partition, limit=left))
            if (left := left - len(chosen[-1].scan(store).sources)) <= 0:
                break
        return chosen

    def _loose(self) -> Iterator[Source]:
        for folder in self.folders:
            prefix = name_under(self.base, folder.location)
            sources = with_metadata(folder, self.modality, self.options, self.findings)
            find_sidecars(sources, folder)
            yield from sources if prefix == "." else (replace(s, name=_under(prefix, s.name)) for s in sources)
        for file, paths_from in self.manifests:
            if file.has_suffix(SHARDS):
                rows = parquet.index(file, self.modality, self.options.media_column)
            else:
                rows = read_manifest(file, self.modality, self.options)
            self.findings.warnings += rows_without_text(file.location, rows, self.options.text_column)
            self.findings.warnings += unclear_starts(file.location, rows)
            yield from sources_of_rows(file, rows, self.base, self.modality, self.options.text_column, paths_from)

    def _add_folder(self, location: str) -> list[File]:
        """Returns its shards, which are read only if it has no loose media."""
        self.folders.append(folder := list_folder(location, self.modality))
        if not (shards := [file for file in folder.others.values() if file.has_suffix(SHARDS)]):
            return []
        if any(map(_is_media, folder.sources)):
            advice = f"To read {min(shards).name} and any others, give a glob such as 'FOLDER/*.tar'."
            self.findings.warnings.append(f"{location} has loose media, so its shards are not read. {advice}")
            return []
        folder.sources = [source for source in folder.sources if isinstance(source.error, OSError)]
        return shards

    def _nothing_found(self) -> str:
        wanted = "video files or folders of frames" if self.modality == "video" else "audio or video files"
        suffixes = " ".join(sorted(SOURCES[self.modality] | (IMAGES if self.modality == "video" else set())))
        found = sorted(name for folder in self.folders for name in folder.others if name.lower().endswith(MANIFESTS))
        hint = f"If {found[0]} is a manifest, give that." if found else f"Give a folder with any of: {suffixes}"
        return f"holds no {wanted}, and no tar or Parquet shards. {hint}"

    def _log_findings(self) -> None:
        for folder in self.folders:
            if counts := folder.unknown_suffixes.most_common(8):
                kinds = ", ".join(f"{count} {suffix or 'with no suffix'}" for suffix, count in counts)
                log.info("%s: not read as media: %s.", self.root, kinds)
        for warning in dict.fromkeys(self.findings.warnings):
            log.warning("%s", warning)
        if missing := self.findings.missing:
            log.warning("%d metadata rows name a file that is not there: %s.", len(missing), missing[0])


def _without_repeats(sources: Iterable[Source]) -> list[Source]:
    """By name. Manifests may name a source twice, as Common Voice's do, but not with two texts."""
    kept: dict[str, Source] = {}
    for source in sources:
        first = kept.setdefault(source.name, source)
        if first is not source and (first.text, first.span, first.files) != (source.text, source.span, source.files):
            cause = f"names {source.name} again, with another text, duration or content than {first.origin}. Keep one."
            name = source.entry or f"{source.name}#again"
            kept[name] = Source(name, source.location, error=InputError(name, cause), origin=source.origin)
    return sorted(kept.values(), key=lambda source: source.name)


def _is_media(source: Source) -> bool:
    """A few images, such as a dataset's banner, do not count as media."""
    return not source.error and (not source.is_folder or len(source.files) >= FEWEST_FRAMES)


def _under(prefix: str, name: str) -> str:
    return name if prefix == "." else prefix if name == "." else f"{prefix}/{name}"
