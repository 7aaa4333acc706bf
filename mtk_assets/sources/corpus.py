"""List a corpus, whatever its layout, and divide it into partitions. No media file and no shard's member is read."""

import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from mtk_assets.core.files import File, absolute, walk
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.sources.discovery import find_manifests, find_unused_transcripts, preview_file
from mtk_assets.sources.findings import Findings, row_warnings
from mtk_assets.sources.inputs import find_inputs, name_under
from mtk_assets.sources.join import Manifest, Media, has_text, join, merged_columns, read_found
from mtk_assets.sources.layouts import parquet
from mtk_assets.sources.layouts.manifest import read_manifest
from mtk_assets.sources.listing import FEWEST_FRAMES, Folder, list_folder
from mtk_assets.sources.names import COLUMNAR, IMAGES, MANIFESTS, SHARDS, SOURCES, TARS, is_other_media, split
from mtk_assets.sources.partitions import WHOLE, Partition, Share, groups
from mtk_assets.sources.rows import sources_of_rows
from mtk_assets.sources.shards import manifests_by_tar
from mtk_assets.sources.sidecars import Sidecars, media_name
from mtk_assets.sources.source import DEFAULT_OPTIONS, Modality, ReadOptions, Source
from mtk_assets.sources.texts import ONE_TEXT, is_txt

log = logging.getLogger(__name__)

NOT_MEDIA = frozenset(".arrow .csv .gz .json .jsonl .lab .md .parquet .py .pyc .srt .tar .tsv .txt .vtt".split())
EXPORT_MARK = ".nv-meta/mtk.json"  # marks a folder that mtk has exported, whose shards are not sources


class Corpus:
    """All that a CORPUS names. The constructor only lists folders, and `partitions` also reads the manifests."""

    def __init__(self, root: str | Path, modality: Modality, options: ReadOptions = DEFAULT_OPTIONS) -> None:
        self.root, self.modality, self.options = absolute(root), modality, options
        self.listed_ns = time.time_ns()
        inputs, self.findings = find_inputs(root), Findings()
        self.base = inputs.base  # the folder that sources' names start from
        self.folders: list[Folder] = []  # of loose media
        # The manifests that are read by themselves, each with the folder that its paths start from.
        self.manifests = [(file, file.folder) for file in inputs.files if not file.has_suffix(SHARDS)]
        self._given_tars = [file for file in inputs.files if file.has_suffix(TARS)]
        self._parquet_manifests: set[File] = set()  # those that lie among other media, and are joined to them
        self._beside: dict[File, tuple[list[File], str]] = {}  # for each tar: its manifests, and unused transcripts
        shards = self._given_tars + self._parquet_shards([file for file in inputs.files if file.has_suffix(COLUMNAR)])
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
        sources = _without_repeats(self._loose_sources())
        unused = "" if all(source.text for source in sources) else self.findings.unused
        partitions = [new(name, listed=group, share=share, unused=unused) for name, group in groups(sources)]
        self._look_beside_given_tars()
        for name, file in self.shards.items():
            manifests, unused = self._beside.get(file, ([], ""))
            if share.has(name):
                partitions.append(new(name, shard=file, manifests=tuple(manifests), unused=unused))
        return partitions

    def chosen_partitions(self, store: Store | None = None, share: Share = WHOLE) -> list[Partition]:
        """The partitions that a run reads, which with --limit are only the first few. Logs the listing's warnings."""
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

    def _loose_sources(self) -> Iterator[Source]:
        for folder in self.folders:
            prefix = name_under(self.base, folder.location)
            sources = self._join_folder(folder)
            yield from sources if prefix == "." else (replace(s, name=_under(prefix, s.name)) for s in sources)
        for file, paths_from in self.manifests:
            rows = read_manifest(file, self.modality, self.options)
            self.findings.warnings += row_warnings(file.location, rows, self.options.text_column)
            yield from sources_of_rows(file, rows, self.base, self.modality, self.options, paths_from)

    def _join_folder(self, folder: Folder) -> list[Source]:
        """Give a folder's loose media their manifests' texts and their sidecars, and give its tars their manifests."""
        others, findings, names = folder.others, self.findings, [source.name for source in folder.sources]
        sidecars, preview = Sidecars(others, names), partial(preview_file, others)
        unclaimed = sidecars.unclaimed()
        found = find_manifests((n for n in unclaimed if not n.endswith(COLUMNAR)), names, preview, self.options)
        found += [name for name in unclaimed if others[name] in self._parquet_manifests]
        manifests = [read_found(n, others[n], self.modality, self.options, findings, preview) for n in found if names]
        media = Media(folder.location, (source.location for source in folder.sources) if manifests else ())
        sources = join(folder.sources, manifests, media, self.modality, self.options, findings)
        for source in sources:
            if others and not source.error:
                source.sidecars = tuple((kind, others[name]) for kind, name in sidecars.of(media_name(source)))
        tars, unused = [file for file in others.values() if file.has_suffix(TARS)], ""
        if tars or not all(source.text for source in sources):
            rest = {name for name in unclaimed if not name.endswith(COLUMNAR)} - set(found)
            unused = find_unused_transcripts(rest, names, preview, folder.location, self.modality)
            findings.unused = (
                findings.unused or ("" if tars else self._unmatched(manifests, folder.other_ids)) or unused
            )
        # A manifest whose rows all name loose files is not meant for the tars.
        used_up = {each.name for each in manifests if findings.matched[each.location] == len(each.rows) > 0}
        beside = manifests_by_tar(tars, [others[name] for name in found if name not in used_up], folder.location)
        self._beside |= {tar: (own, unused) for tar, own in beside.items()}
        return sources

    def _unmatched(self, manifests: list[Manifest], other_ids: set[str]) -> str:
        """A message about the first manifest most of whose texts name no media of any modality, or ""."""
        for manifest in manifests:
            is_named_so = "transcri" in manifest.name.lower()  # even if mtk could not part its keys from its texts
            rows = [row for row in manifest.rows if is_named_so or has_text(row, self.options.text_column)]
            rows = [row for row in rows if not (row.written in other_ids or is_other_media(row.written, self.modality))]
            if (count := self.findings.matched[manifest.location]) < len(rows) / 2:
                if not count and is_txt(manifest.name) and re.fullmatch(r"[^\d_./]+[.,]?", rows[0].written):  # a word
                    return f"{manifest.location}: has no line that starts with a file's name. {ONE_TEXT}"
                example = rows[0].fault or f"names {rows[0].written}."
                cause = f"only {count:,} of its {len(rows):,} rows name a file that is there."
                return f"{manifest.location}: {cause} Its {rows[0].name} {example}"
        return ""

    def _look_beside_given_tars(self) -> None:
        """Find manifests in the folders of the tars that CORPUS names. A web server's folders cannot be listed."""
        by_folder = defaultdict(list)
        for tar in self._given_tars:
            by_folder[tar.folder].append(tar)
        for folder, tars in by_folder.items():
            with suppress(PermissionError):
                listed = [] if folder.startswith("http") else next((own for name, own in walk(folder) if not name), [])
                if isinstance(listed, OSError):
                    raise listed
                files = {file.name: file for file in sorted(listed)}
                found = find_manifests(files, (), partial(preview_file, files), self.options)
                beside = manifests_by_tar(tars, [files[name] for name in found], folder)
                self._beside |= {tar: (own, "") for tar, own in beside.items()}

    def _add_folder(self, location: str) -> list[File]:
        """List a folder, and return the shards in it."""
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
        shards += self._parquet_shards(columnar, among_media=has_media or bool(shards))
        if shards and not has_media:
            folder.sources = [source for source in folder.sources if isinstance(source.error, OSError)]
        if not (shards or has_media):  # a Kaldi data folder, whose audio lies elsewhere
            self.manifests += [(file, file.folder) for file in folder.others.values() if file.name == "wav.scp"]
        return shards

    def _parquet_shards(self, files: list[File], among_media: bool = False) -> list[File]:
        """Return the Parquet and Arrow files that hold media, and keep those that hold paths as manifests.

        Of files whose names differ only in their numbers, only the first is opened.
        """
        series, shards = defaultdict(list), []
        for file in sorted(files):
            series[file.folder, re.sub("-[0-9a-f]{16}|[0-9]+", "", file.name)].append(file)
        for own in series.values():
            content = parquet.content_of(own[0], self.modality, self.options.media_column)
            if content == "media":
                shards += own
            elif isinstance(content, InputError):
                if not among_media:  # Among other media, it may be there for another purpose.
                    raise content
            elif among_media:
                self._parquet_manifests.update(own)
            else:
                self.manifests += [(file, parquet.base_of(file)) for file in own]
        return shards

    def _nothing_found(self) -> str:
        wanted = "video files or folders of frames" if self.modality == "video" else "audio or video files"
        suffixes = " ".join(sorted(SOURCES[self.modality] | (IMAGES if self.modality == "video" else set())))
        found = sorted(name for folder in self.folders for name in folder.others if name.lower().endswith(MANIFESTS))
        hint = f"If {found[0]} is a manifest, give that." if found else f"Give a folder with any of: {suffixes}"
        return f"holds no {wanted}, and no tar or Parquet shards. {hint}"

    def _log_findings(self) -> None:
        for folder in self.folders:
            suffixes = Counter(suffix for name in folder.others if (suffix := split(name)[1]) not in NOT_MEDIA)
            if counts := suffixes.most_common(8):
                kinds = ", ".join(f"{count} {suffix or 'with no suffix'}" for suffix, count in counts)
                log.info("%s: not read as media: %s.", self.root, kinds)
        for warning in dict.fromkeys(self.findings.warnings):
            log.warning("%s", warning)
        if missing := self.findings.missing:
            log.warning("%d metadata rows name a file that is not there: %s.", len(missing), missing[0])


def _without_repeats(sources: Iterable[Source]) -> list[Source]:
    """Sort by name and merge repeats, which Common Voice has. A repeat with another text is a reject."""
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
