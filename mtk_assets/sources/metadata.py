"""Give a folder's loose media the texts, columns and segments of the manifests that lie among them.

A file named metadata.csv, .tsv or .jsonl is meant for this. Other manifests are merely found, by their content. They
cut no segments, and their faults are only warnings.
"""

import contextlib
import os
import posixpath
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mtk_assets.core.files import File, is_url, read_head
from mtk_assets.errors import InputError
from mtk_assets.sources.findings import Findings, rows_without_text, unclear_starts
from mtk_assets.sources.layouts.fields import locations
from mtk_assets.sources.layouts.manifest import read_manifest
from mtk_assets.sources.listing import Folder
from mtk_assets.sources.names import MANIFESTS, composed, normalized, split, with_span
from mtk_assets.sources.source import Modality, ReadOptions, Row, Source
from mtk_assets.sources.texts import TEXT_COLUMNS, choose_text, text_columns, text_in, without_suffix

MOST_JSON_MANIFESTS = 20  # in one folder. More such files are about single sources, and are not opened.
HEAD_BYTES = 4096

_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl)", re.IGNORECASE)
# NeMo, Lhotse and Common Voice
_MANIFEST_HEAD = re.compile(rb'"audio_filepath"|"supervisions"|\A(\xef\xbb\xbf)?client_id\t')
_SPAN_COLUMNS = re.compile(rb"\b(offset|end|end_time)\b", re.IGNORECASE)


class _Manifest(NamedTuple):
    name: str  # under the folder
    file: File
    is_metadata: bool

    def report(self, cause: str, findings: Findings) -> None:
        fault = InputError(self.file.location, cause)
        if self.is_metadata:
            findings.faults.append(fault)
        else:
            findings.warnings.append(str(fault))


def with_metadata(folder: Folder, modality: Modality, options: ReadOptions, findings: Findings) -> list[Source]:
    """A file for which metadata gives segments becomes those. Nearer metadata wins over that further up."""
    sources = {normalized(source.location): source for source in folder.sources}
    parts: dict[str, dict[str, Source]] = defaultdict(dict)  # by the file's name, then by their own
    for manifest in _manifests(folder):
        location, texts = manifest.file.location, dict[str, str]()
        for row, source in _match(manifest, _read(manifest, modality, options, findings), sources, findings):
            origin, span = f"{manifest.name} {row.name}", None if row.span and row.span.rounded else row.span
            if row.fault:
                name = f"{manifest.name}:{row.line}"
                parts[source.name][name] = Source(name, location, error=InputError(location, row.fault), origin=origin)
                continue
            if span and not manifest.is_metadata:
                advice = "Give it as SOURCE, in place of the folder."
                findings.warnings.append(f"{location} lists segments, but whole files are read. {advice}")
                continue
            part = replace(source, name=with_span(source.name, span), span=span, origin=origin if span else "")
            part = parts[source.name].setdefault(part.name, part)
            part.columns = row.columns | (part.columns or {})
            try:
                text = text_in(row.columns, options.text_column, location)
            except InputError as error:
                manifest.report(f"{row.name} {error.cause}", findings)
                continue
            part.text = part.text or text
            if texts.setdefault(part.name, text) != text:
                manifest.report(f"{row.name} gives {row.paths[0]} a second, different text. Keep one.", findings)
    return [part for source in folder.sources for part in list(parts.get(source.name, {}).values()) or [source]]


def _manifests(folder: Folder) -> Iterator[_Manifest]:
    """The deepest first, and in one folder the metadata first."""
    stems = {composed(without_suffix(source.name)) for source in folder.sources}
    candidates = [
        _Manifest(name, file, is_metadata=bool(_METADATA.fullmatch(file.name)))
        for name, file in folder.others.items()
        if file.has_suffix(MANIFESTS) and composed(split(name)[0]) not in stems
    ]
    json_files = Counter(posixpath.dirname(each.name) for each in candidates if each.file.has_suffix(".json"))
    for each in sorted(candidates, key=lambda each: (-each.name.count("/"), not each.is_metadata, each.name)):
        is_one_of_many = (
            each.file.has_suffix(".json") and json_files[posixpath.dirname(each.name)] > MOST_JSON_MANIFESTS
        )
        if each.is_metadata or (not is_one_of_many and _looks_like_manifest(each.file)):
            yield each


def _looks_like_manifest(file: File) -> bool:
    with contextlib.suppress(zlib.error, PermissionError):
        head = read_head(file.location, HEAD_BYTES) if file.version else b""
        return bool(_MANIFEST_HEAD.search(zlib.decompressobj(31).decompress(head) if file.has_suffix(".gz") else head))
    return False


def _read(manifest: _Manifest, modality: Modality, options: ReadOptions, findings: Findings) -> list[Row]:
    """A fault that may have hidden segments is raised, since whole files would be tokenized in their place."""
    file = manifest.file
    try:
        rows = read_manifest(file, modality, options)
    except PermissionError as error:
        manifest.report(f"cannot be read: {error.strerror}.", findings)
        return []
    except InputError as error:
        header = read_head(file.location, HEAD_BYTES).partition(b"\n")[0] if file.version else b""
        if manifest.is_metadata and _SPAN_COLUMNS.search(header):
            raise InputError(error.subject, f"{error.cause} Its segments cannot be read without it.") from None
        manifest.report(error.cause, findings)
        return []
    if manifest.is_metadata:
        _check_metadata(file.location, rows, options.text_column, findings)
    else:
        findings.warnings += rows_without_text(file.location, rows, options.text_column)
    return rows


def _check_metadata(file: str, rows: list[Row], text_column: str | None, findings: Findings) -> None:
    findings.warnings += unclear_starts(file, rows)
    columns = tuple(dict.fromkeys(name for row in rows for name in row.columns))
    found = text_columns(columns, text_column)
    if any(not row.fault for row in rows) and len({name.casefold() for name in found}) != 1:
        wanted = text_column or " or ".join(TEXT_COLUMNS)
        cause = "several columns that could be the text" if found else f"no column named {wanted}"
        findings.faults.append(InputError(file, f"has {cause}. {choose_text(columns)}"))
    elif not any(row.columns.get(name) for row in rows for name in found):
        findings.warnings.append(f"{file} holds no text.")
    else:
        findings.warnings += rows_without_text(file, rows, text_column)


def _match(
    manifest: _Manifest, rows: list[Row], sources: dict[str, Source], findings: Findings
) -> Iterator[tuple[Row, Source]]:
    """Each row that names one of the sources, with that source. A bad row counts only in metadata."""
    folder = manifest.file.folder
    for row in rows:
        places = [normalized(location) for location in locations(row, folder)]
        source = next(filter(None, map(sources.get, places)), None)
        if source and (manifest.is_metadata or not row.fault):
            yield row, source
        if not manifest.is_metadata:
            continue
        if not source and row.fault:
            manifest.report(f"{row.name} {row.fault}", findings)
        if not source and places and not is_url(folder) and not os.path.lexists(places[0]):
            findings.missing.append(f"{manifest.name} {row.name} names {row.paths[0]}")
