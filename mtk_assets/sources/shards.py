"""Shards, whatever their format: the sources of each, and its members' bytes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mtk_assets.core.digests import Fault, read_digest
from mtk_assets.core.files import File
from mtk_assets.sources.discovery import read_beside
from mtk_assets.sources.findings import Findings
from mtk_assets.sources.inputs import name_under
from mtk_assets.sources.join import Manifest, Media, join
from mtk_assets.sources.layouts import parquet, tar
from mtk_assets.sources.names import COLUMNAR
from mtk_assets.sources.rows import sources_of_rows
from mtk_assets.sources.sidecars import add_sidecar_row
from mtk_assets.sources.source import Cue, Member, Modality, ReadOptions, Row, Source, Span

INDEX_VERSION = 5  # raised when the same shard gives other rows


def index_shard(modality: Modality, media_column: str | None, file: File) -> str | Fault:
    """Its rows as JSON, for a memo."""
    if file.version is None:
        return read_digest(file)  # which gives the same fault as for a loose file
    try:  # an InputError from here on, such as for an unclear media column, stops the run
        is_columnar = file.has_suffix(COLUMNAR)
        index = (
            tar.Index(parquet.index(file, modality, media_column))
            if is_columnar
            else tar.index(file, modality, media_column)
        )
        file.require_unchanged()
    except OSError as error:
        return error
    return json.dumps(vars(index), default=lambda row: [getattr(row, name) for name in Row.__slots__])


def shard_sources(
    file: File, index: str, beside: Sequence[File], base: str, modality: Modality, options: ReadOptions
) -> tuple[list[Source], Findings]:
    """From its index, and from the manifests that lie in it or `beside` it."""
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
        manifest, found = read_beside(
            other, name_under(base, other.location), modality, replace(options, media_column=None)
        )
        manifests.append(manifest)
        findings.unused = findings.unused or found.unused
    members = {f"{file.location}/{row.name}": row for row in rows if row.member}
    bare = sources_of_rows(
        file, [Row(row.name, member=row.member, fault=row.fault) for row in rows], base, modality, options
    )
    sources = join(list(bare), manifests, Media(base, members), modality, options, findings)
    for source in sources:
        if source.member:
            add_sidecar_row(source, members[source.location], options, source.location)
    if members and not any(findings.matched.values()) and not findings.unused:
        findings.unused = f"{manifests[0].location}: names none of the media in {name}."
    return sources, findings


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """The bytes of members that are in order. Finish with each before asking for the next."""
    return parquet.extract(file, members) if file.has_suffix(COLUMNAR) else tar.extract(file, members)


def _row(fields: list[Any]) -> Row:
    row = Row(*fields)
    row.member = row.member and Member(*row.member)
    row.span = row.span and Span(*row.span)
    row.subtitles = row.subtitles and {name: [Cue(*cue) for cue in cues] for name, cues in row.subtitles.items()}
    return row
