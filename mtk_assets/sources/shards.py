"""Shards, whatever their format: the sources of each, and its members' bytes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from mtk_assets.core.digests import Fault, read_digest
from mtk_assets.core.files import File, parent
from mtk_assets.sources.discovery import preview_file
from mtk_assets.sources.findings import Findings
from mtk_assets.sources.inputs import name_under
from mtk_assets.sources.join import Manifest, Media, has_text, join, read_found
from mtk_assets.sources.layouts import parquet, tar
from mtk_assets.sources.names import COLUMNAR, is_other_media, shard_number
from mtk_assets.sources.rows import sources_of_rows
from mtk_assets.sources.sidecars import add_sidecar_row
from mtk_assets.sources.source import Cue, Member, Modality, ReadOptions, Row, Source, Span
from mtk_assets.sources.splits import SPLIT_COLUMN, split_word
from mtk_assets.sources.texts import ONE_TEXT, is_txt

INDEX_VERSION = 8  # raised when the same shard gives other rows


def index_shard(modality: Modality, media_column: str | None, file: File) -> str | Fault:
    """Read a shard once, and return its index as JSON for the table to remember."""
    if file.version is None:
        return read_digest(file)  # which gives the same fault as for a loose file
    try:  # an InputError from here on, such as for an unclear media column, stops the run
        if file.has_suffix(COLUMNAR):
            index = tar.Index(parquet.index(file, modality, media_column))
        else:
            index = tar.index(file, modality, media_column)
        file.require_unchanged()
    except OSError as error:
        return error
    return json.dumps(vars(index), default=lambda row: [getattr(row, name) for name in Row.__slots__])


def shard_sources(
    file: File, index: str, beside: Sequence[File], base: str, modality: Modality, options: ReadOptions
) -> tuple[list[Source], Findings]:
    """A shard's sources, from its index and from the manifests that lie in it or `beside` it."""
    stored = json.loads(index)
    rows, findings = list(map(_row, stored["rows"])), Findings(unused=stored["unused"])
    if not (beside or stored["manifests"]):
        return list(sources_of_rows(file, rows, base, modality, options)), findings
    name = name_under(base, file.location)
    manifests = [
        Manifest(f"{name}/{own}", f"{file.location}/{own}", list(map(_row, listed)))
        for own, listed in stored["manifests"].items()
    ]
    for other in beside:
        manifest, found = _read_beside(other, name_under(base, other.location), modality, options)
        manifests.append(manifest)
        findings.unused = findings.unused or found.unused
    members = {f"{file.location}/{row.name}": row for row in rows if row.member}
    media_only = [Row(row.name, member=row.member, fault=row.fault) for row in rows]
    sources = list(sources_of_rows(file, media_only, base, modality, options))
    sources = join(sources, manifests, Media(base, members), modality, options, findings)
    for source in sources:
        if source.member:
            add_sidecar_row(source, members[source.location], options, source.location)
    if members and not any(findings.matched.values()) and not findings.unused:
        rows_of = ((each, row) for each in manifests for row in each.rows if not is_other_media(row.written, modality))
        meant = (each for each, row in rows_of if SPLIT_COLUMN not in row.columns or has_text(row, options.text_column))
        if unmatched := next(meant, None):  # A list of one split's files need not name any here.
            way_out = f" {ONE_TEXT}" if is_txt(unmatched.name) else ""
            findings.unused = f"{unmatched.location}: names none of the media in {name}.{way_out}"
    return sources, findings


@lru_cache(8)
def _read_beside(file: File, name: str, modality: Modality, options: ReadOptions) -> tuple[Manifest, Findings]:
    """A worker reads a manifest once for all its tars. --media-column chooses among members, so it does not apply."""
    findings, preview = Findings(), partial(preview_file, {name: file})
    manifest = read_found(name, file, modality, replace(options, media_column=None), findings, preview)
    return replace(manifest, is_shared=True), findings


def manifests_by_tar(tars: list[File], manifests: list[File], root: str) -> dict[File, list[File]]:
    """The manifests that may name each tar's members.

    A manifest serves the tars under the nearest folder that has any. If each tar has a manifest with its own name or
    number, it takes only that one and the lists of splits, so that a new pair changes nothing for the others. A list
    with a number, such as test-1.txt, belongs to one tar only if every tar has such a list.
    """

    def folders_up(folder: str) -> Iterator[str]:
        yield folder
        while folder.startswith(f"{root}/"):
            yield (folder := parent(folder))

    def stem(file: File) -> str:
        return re.sub(r"(\.[a-z]+|\.bz2)+$", "", file.name)

    tars_under, by_folder = defaultdict(list), defaultdict(list)
    for file in tars:
        for folder in folders_up(file.folder):
            tars_under[folder].append(file)
    for file in manifests:
        by_folder[file.folder].append(file)
    own, shared = dict[File, list[File]](), defaultdict[File, list[File]](list)
    stems = set(map(stem, tars))
    lists = {each for each in manifests if split_word(each.name) or "split" in each.name.lower()}
    for_all = {each for each in lists if stem(each) not in stems}
    for folder, files in by_folder.items():
        served = next((tars_under[each] for each in folders_up(folder) if each in tars_under), [])
        by_key = defaultdict[str | int | None, list[File]](list)
        for file in files:
            by_key[stem(file)].append(file)
            by_key[shard_number(file.name)].append(file)
        by_key.pop(None, None)
        pairs = {file: by_key[stem(file)] or by_key[shard_number(file.name)] for file in served}
        are_paired = all(pairs.values())
        if all(map(lists.intersection, pairs.values())):
            for_all.difference_update(*pairs.values())
        for file, paired in pairs.items():
            if not are_paired:
                shared[file] += files
                continue
            # Lhotse Shar's other tars have other audio under the same ids.
            is_other_audio = paired[0].name.startswith("cuts.") and not file.name.startswith("recording.")
            own.setdefault(file, []).extend([] if is_other_audio else paired)
            if split_word(paired[0].name) and shard_number(paired[0].name) is None:  # test.txt may have no texts
                near = {folder, *folders_up(file.folder)}
                own[file] += [each for each in manifests if not split_word(each.name) and each.folder in near]
    for each in sorted(for_all):
        for file in next((tars_under[folder] for folder in folders_up(each.folder) if folder in tars_under), []):
            if file in own and each not in own[file]:
                own[file].append(each)
    return {file: own.get(file, shared[file]) for file in tars}


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """The bytes of members that are in order. Finish with each before asking for the next."""
    return parquet.extract(file, members) if file.has_suffix(COLUMNAR) else tar.extract(file, members)


def _row(fields: list[Any]) -> Row:
    row = Row(*fields)
    row.member = row.member and Member(*row.member)
    row.span = row.span and Span(*row.span)
    row.subtitles = row.subtitles and {name: [Cue(*cue) for cue in cues] for name, cues in row.subtitles.items()}
    return row
