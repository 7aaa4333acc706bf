"""List a corpus, whatever its layout, and divide it into partitions. No media file and no shard's member is read."""

import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from mtk_assets.core.files import File, absolute, walk
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.sources.discovery import find_manifests, head_of, manifests_by_shard, read_found, unused_transcripts
from mtk_assets.sources.findings import Findings, rows_without_text, unclear_starts
from mtk_assets.sources.inputs import find_inputs, name_under
from mtk_assets.sources.join import Manifest, Media, join, merged_columns
from mtk_assets.sources.layouts import parquet
from mtk_assets.sources.layouts.manifest import read_manifest
from mtk_assets.sources.listing import Folder, list_folder
from mtk_assets.sources.names import COLUMNAR, IMAGES, LISTS, MANIFESTS, SHARDS, SOURCES, TARS, whole_file
from mtk_assets.sources.partitions import WHOLE, Partition, Share, groups
from mtk_assets.sources.rows import sources_of_rows
from mtk_assets.sources.sidecars import Sidecars
from mtk_assets.sources.source import DEFAULT_OPTIONS, Modality, ReadOptions, Source
from mtk_assets.sources.texts import without_suffix

log = logging.getLogger(__name__)

FEWEST_FRAMES = 8  # in a clip
EXPORT_MARK = ".nv-meta/mtk.json"  # in a folder that mtk has exported, whose shards are no part of a corpus


class Corpus:
    """The constructor only lists folders. `partitions` also reads the manifests."""

    def __init__(self, root: str | Path, modality: Modality, options: ReadOptions = DEFAULT_OPTIONS) -> None:
        self.root, self.modality, self.options = absolute(root), modality, options
        self.listed_ns = time.time_ns()
        inputs, self.findings = find_inputs(root), Findings()
        self.base = inputs.base  # the folder that sources' names start from
        self.folders: list[Folder] = []  # of loose media
        self.manifests = [(file, file.folder) for file in inputs.files if not file.has_suffix(SHARDS)]
        self._given = [file for file in inputs.files if file.has_suffix(TARS)]
        self._parquet_manifests: set[File] = set()  # those among loose media
        self._beside: dict[File, tuple[list[File], str]] = {}  # each tar's manifests, and unused transcripts
        shards = [*self._given, *self._columnar([file for file in inputs.files if file.has_suffix(COLUMNAR)], None)]
        for location in inputs.folders:
            shards += self._add_folder(location)
        if saved := [base for file, base in self.manifests if base != file.folder]:  # from a DataFrame or a Dataset
            self.base = self.base if shards else saved[0]
        self.shards = {name_under(self.base, file.location): file for file in sorted(shards)}

    def partitions(self, share: Share = WHOLE) -> list[Partition]:
        """The groups of loose files and manifest rows, and then the shards. `share` is one of several jobs."""
        if not (self.shards or self.manifests or any(folder.sources for folder in self.folders)):
            raise InputError(self.root, self._nothing_found())
        new = partial(Partition, base=self.base, modality=self.modality, options=self.options)
        sources = _without_repeats(self._loose())
        is_bare = 2 * sum(not (s.text or s.sidecars or s.error) for s in sources) > len(sources)
        unused = self.findings.unused if is_bare else ""
        partitions = [new(name, listed=group, share=share, unused=unused) for name, group in groups(sources)]
        self._look_beside_given_tars()
        for name, file in self.shards.items():
            manifests, unused = self._beside.get(file, ([], ""))
            partitions += [new(name, shard=file, manifests=tuple(manifests), unused=unused)] * share.has(name)
        return partitions

    def chosen_partitions(self, store: Store | None = None, share: Share = WHOLE) -> list[Partition]:
        """Those of a run. For a trial with a limit, it scans as many as that takes. It logs what the listing found."""
        if self.options.limit and share != WHOLE:
            raise InputError("--limit", "is for a trial in one job. Leave it out, or leave --shard out.")
        partitions = self.partitions(share)
        partitions[:1] = [replace(first, is_first=True) for first in partitions[:1]]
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
            sources = self._with_texts(folder)
            yield from sources if prefix == "." else (replace(s, name=_under(prefix, s.name)) for s in sources)
        for file, paths_from in self.manifests:
            if file.has_suffix(COLUMNAR):
                rows = parquet.index(file, self.modality, self.options.media_column)
            else:
                rows = read_manifest(file.location, self.modality, self.options)
            self.findings.warnings += rows_without_text(file.location, rows, self.options.text_column)
            self.findings.warnings += unclear_starts(file.location, rows)
            yield from sources_of_rows(file, rows, self.base, self.modality, self.options, paths_from)

    def _with_texts(self, folder: Folder) -> list[Source]:
        """Its loose media, joined to the manifests among them. It also finds the manifests of its tars."""
        others, findings, names = folder.others, self.findings, [source.name for source in folder.sources]
        sidecars = Sidecars(others, names)
        unclaimed = sidecars.unclaimed()
        found = find_manifests(unclaimed, set(map(without_suffix, names)), partial(head_of, others), self.options)
        found = [name for name in found if not others[name].has_suffix(COLUMNAR)]
        found += [name for name in unclaimed if others[name] in self._parquet_manifests]
        tars = [file for file in others.values() if file.has_suffix(TARS)]
        read = (read_found(name, others[name], self.modality, self.options, findings) for name in found if names)
        manifests = list(read)
        media = Media(folder.location, (source.location for source in folder.sources) if manifests else ())
        sources = join(folder.sources, manifests, media, self.modality, self.options, findings)
        for source in sources if others else ():
            own = (
                ()
                if source.error
                else sidecars.of(whole_file(source.name) if source.span or source.channel is not None else source.name)
            )
            source.sidecars = tuple((kind, others[name]) for kind, name in own)
        unused = ""
        if tars or 2 * sum(not (source.text or source.sidecars) for source in sources) > len(sources):
            rest = sorted(set(unclaimed) - set(found))
            unused = unused_transcripts(rest, names, partial(head_of, others), folder.location)
        spent = {each.location for each in manifests if findings.matched[each.location] == len(each.rows) > 0}
        beside = [others[name] for name in found if others[name].location not in spent]
        self._beside |= {tar: (own, unused) for tar, own in manifests_by_shard(tars, beside, folder.location).items()}
        if not tars:
            findings.unused = findings.unused or self._unmatched(manifests) or unused
        return sources

    def _unmatched(self, manifests: list[Manifest]) -> str:
        """Says which manifest's texts have mostly found no media."""
        for manifest in manifests:
            rows = [row for row in manifest.rows if manifest.has_text(row, self.options.text_column)]
            rows = rows or (manifest.rows if manifest.location.endswith(LISTS) else [])  # whose text is unclear
            if (count := self.findings.matched[manifest.location]) < len(rows) / 2:
                example = rows[0].fault or f"names {rows[0].written}."
                cause = f"only {count:,} of its {len(rows):,} rows name a file that is there."
                return f"{manifest.location}: {cause} Its {rows[0].name} {example}"
        return ""

    def _look_beside_given_tars(self) -> None:
        """Only in their own folders, which a web server does not list."""
        by_folder = defaultdict(list)
        for tar in self._given:
            by_folder[tar.folder].append(tar)
        for folder, tars in by_folder.items():
            with suppress(PermissionError):
                listed = [] if folder.startswith("http") else next((own for name, own in walk(folder) if not name), [])
                if isinstance(listed, OSError):
                    raise listed
                files = {file.name: file for file in sorted(listed)}
                found = find_manifests(files, (), partial(head_of, files), self.options)
                beside = manifests_by_shard(tars, [files[name] for name in found], folder)
                self._beside |= {tar: (own, "") for tar, own in beside.items()}

    def _add_folder(self, location: str) -> list[File]:
        """Returns its shards."""
        self.folders.append(folder := list_folder(location, self.modality))
        holders = {file.folder for file in folder.others.values() if file.has_suffix(SHARDS)} - {location}
        exports = {holder for holder in holders if os.path.exists(f"{holder}/{EXPORT_MARK}")}
        folder.others = {name: file for name, file in folder.others.items() if file.folder not in exports}
        has_media = any(map(_is_media, folder.sources))
        # datasets keeps the results of `map` beside its own files.
        columnar = [
            f for f in folder.others.values() if f.has_suffix(COLUMNAR) and not re.match(r"cache-.*\.arrow", f.name)
        ]
        shards = [file for file in folder.others.values() if file.has_suffix(TARS)]
        shards += self._columnar(columnar, self._parquet_manifests if has_media or shards else None)
        if shards and not has_media:
            folder.sources = [source for source in folder.sources if isinstance(source.error, OSError)]
        if not (shards or has_media):  # a Kaldi data folder, whose audio lies elsewhere
            self.manifests += [(file, file.folder) for file in folder.others.values() if file.name == "wav.scp"]
        return shards

    def _columnar(self, files: list[File], joined: set[File] | None) -> list[File]:
        """Returns those that hold media. Those that hold paths are manifests, or are added to `joined`.

        Of files that differ only in their numbers, the first says which they are.
        """
        series, shards = defaultdict(list), []
        for file in sorted(files):
            series[file.folder, re.sub("-[0-9a-f]{16}|[0-9]+", "", file.name)].append(file)
        for own in series.values():
            content = (
                parquet.content_of(own[0], self.modality, self.options.media_column) if own[0].version else "media"
            )
            if isinstance(content, InputError):
                if joined is None:  # among other media, it may be there for another purpose
                    raise content
            elif content == "media":
                shards += own
            elif joined is None:
                self.manifests += [(file, parquet.base_of(file)) for file in own]
            else:
                joined.update(own)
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
        elif first is not source:
            first.columns = merged_columns(first.columns or {}, source.columns or {})
    return sorted(kept.values(), key=lambda source: source.name)


def _is_media(source: Source) -> bool:
    """A few images, such as a dataset's banner, do not count as media."""
    return not source.error and (not source.is_folder or len(source.files) >= FEWEST_FRAMES)


def _under(prefix: str, name: str) -> str:
    return name if prefix == "." else prefix if name == "." else f"{prefix}/{name}"
