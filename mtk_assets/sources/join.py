"""Give media the texts, columns and segments of the manifests that name them, by a path or by an id.

The media are loose files or a tar's members. A manifest may lie beside them, above them, in a parallel tree, in the
tar, or beside the tar.
"""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mtk_assets.core.files import File, is_url, parent
from mtk_assets.errors import InputError
from mtk_assets.sources.discovery import Preview
from mtk_assets.sources.findings import Findings, check_found_manifest
from mtk_assets.sources.layouts.fields import locations
from mtk_assets.sources.layouts.manifest import Opener, give_split, open_regular, read_manifest
from mtk_assets.sources.names import (
    TARS,
    is_metadata,
    normalized,
    shard_number,
    with_channel,
    with_span,
    without_suffix,
)
from mtk_assets.sources.source import Modality, ReadOptions, Row, Source
from mtk_assets.sources.splits import SPLIT_BY_WORD, SPLIT_COLUMN, more_held_out, split_in_path, split_word
from mtk_assets.sources.texts import UNNAMED_COLUMN, add_text, doubt_text, plain_name, text_columns

_NEMO_SEGMENT = re.compile(r"-sub[0-9]+(?=\.\w+$)")  # NeMo's tarred sets call the second segment of a.wav a-sub1.wav
_ABSOLUTE = re.compile("/|[A-Za-z]:/")
_SEGMENT_COLUMN = re.compile(r"\b(offset|end|end_time)\b", re.IGNORECASE)


@dataclass
class Manifest:
    name: str  # for messages
    location: str
    rows: list[Row]
    is_shared: bool = False  # by several tars, so that most of its rows name no member of any one

    @property
    def rank(self) -> int:
        """The highest rank gives a source its text: the nearest metadata, and after all metadata any other manifest."""
        return self.location.count("/") if is_metadata(self.location) else 0

    @cached_property
    def by_stem(self) -> dict[str, list[Row]]:
        rows = defaultdict(list)
        for row in self.rows:
            for stem in dict.fromkeys(_stem(key) for key in _keys(row)):
                rows[stem].append(row)
        return rows


def read_found(
    name: str,
    file: File,
    modality: Modality,
    options: ReadOptions,
    findings: Findings,
    preview: Preview,
    opener: Opener = open_regular,
) -> Manifest:
    """Read a manifest that was found among the media. If it is broken, it has no rows and `findings` says why.

    Broken metadata that lists segments stops the run, since whole files would be tokenized in their place.
    """
    rows = []
    try:
        rows = read_manifest(file, modality, options, opener)
        if not is_metadata(name) and (split := split_in_path(name.rpartition("/")[0] + "/")) in ("val", "test"):
            give_split(rows, split)  # as in test-clean/manifest.json, whose media may lie elsewhere
        check_found_manifest(file.location, rows, options.text_column, findings)
    except (InputError, PermissionError) as error:
        fault = (
            error if isinstance(error, InputError) else InputError(file.location, f"cannot be read: {error.strerror}.")
        )
        findings.unused = findings.unused or str(fault)
        if not is_metadata(name):
            findings.warnings.append(str(fault))
        elif _SEGMENT_COLUMN.search(preview(name).partition("\n")[0]):
            raise InputError(fault.subject, f"{fault.cause} Its segments cannot be read without it.") from None
        else:
            findings.faults.append(fault)
    return Manifest(name, file.location, rows)


def has_text(row: Row, text_column: str | None) -> bool:
    """A cell with no name counts too, since it may be the text."""
    names = text_columns(tuple(row.columns), text_column) or filter(UNNAMED_COLUMN.fullmatch, row.columns)
    return any(row.columns[name] for name in names)


class Media:
    """An index of the media's locations, in which a manifest's rows are looked up."""

    def __init__(self, root: str, places: Iterable[str]) -> None:
        self.root, self.places = normalized(root), {normalized(place): place for place in places}
        self._ordered, self._stems = sorted(self.places), set(map(_stem, self.places))
        self._tails: dict[tuple[str, int], dict[str, list[str]]] = {}

    def match(self, manifest: Manifest) -> list[tuple[Row, list[str]]]:
        """Each row that names some media, with the locations of all that it fits.

        Paths start from the manifest's folder, or else from the working folder. Only a manifest that names none of the
        media in those ways is taken to have keys, so that a file which is missing is not mistaken for its namesake.
        """
        stems = manifest.by_stem.keys() & self._stems if len(self._stems) < len(manifest.by_stem) else manifest.by_stem
        named = {id(row): row for stem in stems for row in manifest.by_stem[stem]}
        rows, folder = sorted(named.values(), key=lambda row: row.line or 0), parent(manifest.location)
        for base in (folder, os.getcwd()):
            if matches := [(row, [place]) for row in rows if (place := self._first_of(locations(row, base)))]:
                return matches
        # Keys name only media under the nearest folder, at or above the manifest's, that has any.
        scope = normalized(folder)
        while scope.startswith(f"{self.root}/") and not next(self._under(scope), None):
            scope = parent(scope)
        return [(row, fits) for row in rows if (fits := self._fitting(row, scope))]

    def _first_of(self, places: Iterable[str]) -> str | None:
        """Windows and macOS ignore case, so a manifest from there may have a.wav for A.WAV."""
        keys = list(map(normalized, places))
        exact = next(filter(None, map(self.places.get, keys)), None)
        return exact or next(
            (own[0] for key in keys if len(own := self._by_lower_case.get(key.lower(), [])) == 1), None
        )

    @cached_property
    def _by_lower_case(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for key, place in self.places.items():
            found[key.lower()].append(place)
        return found

    def _under(self, folder: str) -> Iterator[str]:
        prefix = folder.rstrip("/") + "/"
        first, last = (bisect_left(self._ordered, edge) for edge in (prefix, prefix[:-1] + "0"))  # "0" follows "/"
        return (self._ordered[at] for at in range(first, last))

    def _fitting(self, row: Row, scope: str) -> list[str]:
        """The media whose paths end in a row's key, whatever their suffix."""
        for key in _keys(row):
            parts = without_suffix(normalized(key)).strip("/").split("/")
            if _ABSOLUTE.match(key) and not os.path.lexists(key):  # the corpus has been moved
                tails = (f"{scope}/{'/'.join(key.split('/')[at:])}" for at in range(1, key.count("/") + 1))
                if moved := self._first_of(tails):
                    return [moved]
            candidates = self._by_tail(scope, len(parts)).get("/".join(parts), ())
            if fits := [place for place in candidates if self._may_fit(row, place)]:
                same_suffix = [place for place in fits if place.endswith(normalized(key))]
                return [self.places[place] for place in same_suffix or fits]
        return []

    def _may_fit(self, row: Row, place: str) -> bool:
        """A row of one split or shard never names a file of another, since each may have its own 0.wav."""
        folder = parent(place).removeprefix(self.root)
        splits = {SPLIT_BY_WORD.get(split_word(str(name))) for name in (row.columns.get(SPLIT_COLUMN), folder)}
        if len(splits - {None}) > 1:
            return False
        shard = row.columns.get("shard_id")
        return not (type(shard) is int and folder.endswith(TARS) and shard_number(folder) not in (None, shard))

    def _by_tail(self, scope: str, depth: int) -> dict[str, list[str]]:
        if (scope, depth) not in self._tails:
            tails = self._tails[scope, depth] = defaultdict(list)
            for place in self._under(scope):
                tails["/".join(without_suffix(place).split("/")[-depth:])].append(place)
        return self._tails[scope, depth]


class _Claim(NamedTuple):
    """A manifest's row that names a file."""

    manifest: Manifest
    row: Row
    fits: list[str]  # every file that the row may mean

    @property
    def origin(self) -> str:
        return f"{self.manifest.name} {self.row.name}"


def join(
    sources: list[Source],
    manifests: Iterable[Manifest],
    media: Media,
    modality: Modality,
    options: ReadOptions,
    findings: Findings,
) -> list[Source]:
    """The sources with their texts and columns. A file that a manifest cuts up is replaced by its segments."""
    claims, joined = defaultdict[str, list[_Claim]](list), list[Source]()
    for manifest in sorted(manifests, key=lambda manifest: (-manifest.rank, manifest.name)):
        matches, is_standard = media.match(manifest), is_metadata(manifest.location)
        findings.matched[manifest.location] = len(matches)
        for row, places in matches or _splits_by_file_name(manifest, media):
            if row.span and not row.span.rounded and not (is_standard or has_text(row, options.text_column)):
                advice = "Give it as CORPUS, in place of the folder."
                findings.warnings.append(f"{manifest.location} lists segments, but whole files are read. {advice}")
            elif is_standard or not row.fault or row.span:
                for place in places:
                    claims[place].append(_Claim(manifest, row, places))
        if is_standard and not manifest.is_shared:
            joined += _report_unmatched(manifest, {id(row) for row, _ in matches}, findings)
    for source in sources:
        joined += _apply_claims(source, claims.get(source.location, []), modality, options, findings) or [source]
    return joined


def _splits_by_file_name(manifest: Manifest, media: Media) -> list[tuple[Row, list[str]]]:
    """Paths that fit no media, such as Tacotron's DUMMY/a.wav, are too unsure to give a text, but do give a split."""
    rows = [
        Row(row.name, row.line, key=row.written.rpartition("/")[2], columns={SPLIT_COLUMN: row.columns[SPLIT_COLUMN]})
        for row in (() if manifest.is_shared else manifest.rows)
        if SPLIT_COLUMN in row.columns
    ]
    return media.match(replace(manifest, rows=rows))


def _apply_claims(
    source: Source, claims: list[_Claim], modality: Modality, options: ReadOptions, findings: Findings
) -> list[Source]:
    """The sources that one file gives: itself, its segments or its channels, and a reject for each bad row."""
    parts: dict[str, Source] = {}
    text_from: dict[str, _Claim] = {}
    doubts: dict[str, str] = {}
    for claim in claims:
        manifest, row, fits = claim
        if row.fault:
            parts[f"{manifest.name}:{row.line}"] = _reject(manifest, row)
            continue
        span = None if row.span and row.span.rounded else row.span
        new = replace(source, name=with_span(source.name, span), span=span, origin=claim.origin if span else "")
        take_channel(new, row, modality)
        add_text(new, row, options.text_column, f"{manifest.location}: {row.name}")
        part = parts.setdefault(new.name, new)
        if part is not new:
            part.columns = merged_columns(part.columns or {}, new.columns or {})
            part.channel = new.channel if part.channel is None else part.channel
        if not new.text and not row.doubt:
            continue
        first = text_from.setdefault(part.name, claim)
        if not part.text:
            part.text, part.cues, part.text_fault = new.text, new.cues, None
        if first.manifest.rank > manifest.rank:
            if part.text != new.text and not is_metadata(manifest.location):
                findings.warnings.append(f"{manifest.name} gives other texts than {first.manifest.name}, which wins.")
        elif row.doubt:
            doubts[part.name] = row.doubt if part.origin else f"{claim.origin} {row.doubt}"
        elif fits[1:]:
            doubts[part.name] = f"{claim.origin} names {row.written}, which fits both {fits[0]} and {fits[1]}."
        elif part.text != new.text:
            way_out = "Keep one." if first.manifest is manifest else "Give one of the two manifests as CORPUS."
            doubts[part.name] = f"{claim.origin} gives it a second text, unlike that of {first.origin}. {way_out}"
    for name, cause in doubts.items():
        doubt_text(parts[name], cause, options)
    whole = parts.get(source.name)
    if whole and any(part.span or part.channel for part in parts.values() if part is not whole):
        listed = whole.columns or {}
        for part in parts.values() if SPLIT_COLUMN in listed else ():
            part.columns = merged_columns(part.columns or {}, {SPLIT_COLUMN: listed[SPLIT_COLUMN]})
        if source.name not in text_from and whole.channel is None:
            del parts[source.name]  # That row only listed the recording that the parts are from.
    return list(parts.values())


def take_channel(source: Source, row: Row, modality: Modality) -> None:
    """Give a source the channel that its row names, if it names one."""
    if row.channel is not None and modality == "audio":
        source.channel = row.channel
        # A column that names the first channel is common in manifests of mono files, and adds nothing.
        if row.channel != "mix" and (row.channel or "channel" not in map(plain_name, row.columns)):
            source.name = with_channel(source.name, row.channel)


def merged_columns(first: dict[str, object], second: dict[str, object]) -> dict[str, object]:
    """The columns of a source that two rows name. The first row wins, but of two splits the held-out one does."""
    return second | first | more_held_out(first, second)


def _report_unmatched(manifest: Manifest, matched: set[int], findings: Findings) -> Iterator[Source]:
    """Report the rows of metadata that name none of the media. Kaldi's bad rows, such as pipes, are rejects."""
    folder = parent(manifest.location)
    for row in (row for row in manifest.rows if id(row) not in matched):
        if row.fault and manifest.location.endswith(".scp"):
            yield _reject(manifest, row)
        elif row.fault:
            findings.faults.append(InputError(manifest.location, f"{row.name} {row.fault}"))
        elif not is_url(folder) and not any(map(os.path.lexists, locations(row, folder))):
            findings.missing.append(f"{manifest.name} {row.name} names {row.written}")


def _reject(manifest: Manifest, row: Row) -> Source:
    error = InputError(manifest.location, row.fault)
    return Source(f"{manifest.name}:{row.line}", manifest.location, error=error, origin=f"{manifest.name} {row.name}")


def _keys(row: Row) -> list[str]:
    return list(dict.fromkeys(key for key in (row.written, _NEMO_SEGMENT.sub("", row.written)) if key))


def _stem(path: str) -> str:
    return without_suffix(normalized(path).rpartition("/")[2]).lower()
