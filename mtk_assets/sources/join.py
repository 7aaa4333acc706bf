"""Give media the texts, columns and segments of the manifests that name them, by a path or by an id.

This is the one join. It serves loose files and a tar's members alike, and a manifest may lie beside them, above them,
in a parallel tree, in the tar, or beside the tar.
"""

import os
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from mtk_assets.core.files import is_url, parent
from mtk_assets.errors import InputError
from mtk_assets.sources.findings import Findings
from mtk_assets.sources.layouts.fields import locations
from mtk_assets.sources.names import TARS, normalized, split_in, with_channel, with_span
from mtk_assets.sources.source import Modality, ReadOptions, Row, Source
from mtk_assets.sources.splits import more_held_out
from mtk_assets.sources.texts import add_text, doubt_text, text_columns, without_suffix

_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)|wav\.scp", re.IGNORECASE)
_NEMO_SEGMENT = re.compile(r"-sub[0-9]+(?=\.\w+$)")  # its tarred sets number the segments of one member
_ABSOLUTE = re.compile("/|[A-Za-z]:/")


def is_metadata(location: str) -> bool:
    """Such a file is meant to describe the media around it. Other manifests are merely found, by their content."""
    return bool(_METADATA.fullmatch(posixpath.basename(location)))


@dataclass
class Manifest:
    name: str  # for messages
    location: str
    rows: list[Row]
    is_shared: bool = False  # by several tars, so that most of its rows name no member of any one

    @property
    def rank(self) -> tuple[int, bool]:
        """The lowest gives a source its text: the deepest, and in one folder the metadata."""
        return -self.location.count("/"), not is_metadata(self.location)

    @cached_property
    def by_stem(self) -> dict[str, list[Row]]:
        rows = defaultdict(list)
        for row in self.rows:
            for stem in dict.fromkeys(_stem(key) for key in _keys(row)):
                rows[stem].append(row)
        return rows

    def has_text(self, row: Row, text_column: str | None) -> bool:
        return any(row.columns[name] for name in text_columns(tuple(row.columns), text_column))


class Media:
    """Some media's locations, to be looked up by a manifest's rows."""

    def __init__(self, root: str, places: Iterable[str]) -> None:
        self.root, self.places = normalized(root), {normalized(place): place for place in places}
        self._ordered, self._stems = sorted(self.places), set(map(_stem, self.places))
        self._tails: dict[tuple[str, int], dict[str, list[str]]] = {}

    def match(self, manifest: Manifest) -> list[tuple[Row, list[str]]]:
        """In order, each row that fits any of the media, with all that it fits.

        Paths start from the manifest's folder, or else from the working folder. Only a manifest that names none of the
        media in those ways is taken to have keys, so that a file which is missing is not mistaken for its namesake.
        """
        stems = manifest.by_stem.keys() & self._stems if len(self._stems) < len(manifest.by_stem) else manifest.by_stem
        named = {id(row): row for stem in stems for row in manifest.by_stem[stem]}
        rows, folder = sorted(named.values(), key=lambda row: row.line or 0), parent(manifest.location)
        for base in (folder, os.getcwd()):
            found = [(row, next(filter(None, self._at(locations(row, base))), None)) for row in rows]
            if matches := [(row, [place]) for row, place in found if place]:
                return matches
        scope = self.scope(folder)
        return [(row, fits) for row in rows if (fits := self._fitting(row, scope))]

    def scope(self, folder: str) -> str:
        """The nearest folder at or above a manifest's that has media in it. Keys name no media outside that."""
        folder = normalized(folder)
        while folder.startswith(f"{self.root}/") and not next(self._under(folder), None):
            folder = parent(folder)
        return folder

    def _at(self, places: Iterable[str]) -> Iterator[str | None]:
        return (self.places.get(normalized(place)) for place in places)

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
                if moved := next(filter(None, self._at(tails)), None):
                    return [moved]
            fits = [
                place
                for place in self._by_tail(scope, len(parts)).get("/".join(parts), ())
                if self._may_fit(row, place)
            ]
            if fits:
                same_suffix = [place for place in fits if place.endswith(normalized(key))]
                return [self.places[place] for place in same_suffix or fits]
        return []

    def _may_fit(self, row: Row, place: str) -> bool:
        """Splits and shards number their files alike, so a row of one names no file of another."""
        folder = parent(place).removeprefix(self.root)
        own, other = _split_kind(str(row.columns.get("split"))), _split_kind(folder)
        if own and other and own != other:
            return False
        shard = row.columns.get("shard_id")
        return not (type(shard) is int and folder.endswith(TARS) and shard_number(folder) not in (None, shard))

    def _by_tail(self, scope: str, depth: int) -> dict[str, list[str]]:
        if (scope, depth) not in self._tails:
            tails = self._tails[scope, depth] = defaultdict(list)
            for place in self._under(scope):
                tails["/".join(without_suffix(place).split("/")[-depth:])].append(place)
        return self._tails[scope, depth]


def shard_number(location: str) -> int | None:
    """The last number in a file's name, apart from a total as in `00003-of-00010`."""
    numbers = re.findall("[0-9]{1,18}", re.sub(r"-of-[0-9]+|\.bz2$", "", posixpath.basename(location)))
    return int(numbers[-1]) if numbers else None


def join(
    sources: list[Source],
    manifests: Iterable[Manifest],
    media: Media,
    modality: Modality,
    options: ReadOptions,
    findings: Findings,
) -> list[Source]:
    """A file for which a manifest gives segments becomes those. `media` has the locations of the `sources`."""
    claims: dict[str, list[tuple[Manifest, Row, list[str]]]] = defaultdict(list)
    rejects: list[Source] = []
    for manifest in sorted(manifests, key=lambda manifest: (manifest.rank, manifest.name)):
        matches, is_meant = media.match(manifest), is_metadata(manifest.location)
        findings.matched[manifest.location] = len(matches)
        for row, places in matches:
            if row.span and not row.span.rounded and not (is_meant or manifest.has_text(row, options.text_column)):
                advice = "Give it as SOURCE, in place of the folder."
                findings.warnings.append(f"{manifest.location} lists segments, but whole files are read. {advice}")
            elif is_meant or not row.fault or row.span:
                for place in places:
                    claims[place].append((manifest, row, places))
        if is_meant and not manifest.is_shared:
            rejects += _unmatched(manifest, {id(row) for row, _ in matches}, findings)
    return [
        part for source in sources for part in _parts(source, claims.get(source.location, []), modality, options)
    ] + rejects


def _parts(
    source: Source, claims: list[tuple[Manifest, Row, list[str]]], modality: Modality, options: ReadOptions
) -> list[Source]:
    """What the rows that name one file make of it."""
    parts: dict[str, Source] = {}
    texts: dict[str, tuple[Manifest, str]] = {}  # where each part's text is from
    doubts: dict[str, str] = {}
    for manifest, row, places in claims:
        origin, span = f"{manifest.name} {row.name}", None if row.span and row.span.rounded else row.span
        if row.fault:
            parts[f"{manifest.name}:{row.line}"] = _reject(manifest, row)
            continue
        new = replace(source, name=with_span(source.name, span), span=span, origin=origin if span else "")
        take_channel(new, row, modality)
        add_text(new, row, options.text_column, f"{manifest.location}: {row.name}")
        part = parts.setdefault(new.name, new)
        if part is not new:
            part.columns = merged_columns(part.columns or {}, new.columns or {})
        if not new.text and not row.doubt:
            continue
        first, first_origin = texts.setdefault(part.name, (manifest, origin))
        if first.rank != manifest.rank:
            continue
        if not part.text:
            part.text, part.cues, part.text_fault = new.text, new.cues, None
        if row.doubt:
            doubts[part.name] = row.doubt if part.origin else f"{origin} {row.doubt}"
        elif places[1:]:
            doubts[part.name] = f"{origin} names {row.written}, which fits both {places[0]} and {places[1]}."
        elif part.text != new.text:
            doubts[part.name] = f"{origin} gives it a second text, which differs from that of {first_origin}. Keep one."
    for name, cause in doubts.items():
        doubt_text(parts[name], cause, options)
    if source.name in parts and source.name not in texts and any(part.span for part in parts.values()):
        del parts[source.name]  # a list of the recordings that the segments are from
    return list(parts.values()) or [source]


def take_channel(source: Source, row: Row, modality: Modality) -> None:
    """Give a source the channel that its row names, if it names one."""
    if row.channel is not None and modality == "audio":
        source.channel = row.channel
        # A column that names the first channel is common in manifests of mono files, and adds nothing.
        if row.channel != "mix" and (row.channel or "channel" not in row.columns):
            source.name = with_channel(source.name, row.channel)


def merged_columns(first: dict[str, object], second: dict[str, object]) -> dict[str, object]:
    """Of a source that two rows name. The first's values win, but one that is in two splits is held out."""
    return second | first | more_held_out(first, second)


def _unmatched(manifest: Manifest, matched: set[int], findings: Findings) -> Iterator[Source]:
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
    return without_suffix(normalized(path).rpartition("/")[2])


def _split_kind(name: str) -> str | None:
    """One word for all the spellings of a split."""
    word = split_in(name)
    return word and {"eva": "tes", "dev": "val"}.get(word[:3], word[:3])
