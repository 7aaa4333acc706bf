"""The text, JSON and subtitle files beside a source, in a folder or a tar alike."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from mtk_assets.core.digests import READERS, Fault
from mtk_assets.core.files import File, decode_text, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.listing import Folder
from mtk_assets.sources.names import MEDIA, SIDECARS, composed, split, whole_file
from mtk_assets.sources.source import Row, Source
from mtk_assets.sources.subtitles import read_cues
from mtk_assets.sources.texts import (
    MAX_LINE_BYTES,
    MAX_TEXT_BYTES,
    add_text,
    columns_of,
    float_literals,
    is_txt,
    without_nul,
    without_suffix,
)

_LANGUAGE = re.compile(r"(.*)\.([A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*)")


class Sidecars:
    """The text files among some names, by the source that each belongs to."""

    def __init__(self, names: Iterable[str], sources: Iterable[str]) -> None:
        taken = {composed(without_suffix(source)) for source in sources}
        self._owned: dict[str, list[tuple[str, str]]] = defaultdict(list)  # each file's kind and name
        self._chapters: dict[str, list[str]] = defaultdict(list)  # LibriSpeech's transcripts, by folder
        for name in sorted(names, reverse=True):  # so a.txt is before a.TXT and a.normalized.txt
            stem, suffix = split(composed(name))
            owner, second = split(stem)
            if (second, suffix) == (".trans", ".txt"):
                self._chapters[posixpath.dirname(stem)].append(name)
            self._owned[stem].append((suffix, name))
            if stem in taken:  # a.old.srt belongs to a.old.mp4, and is no language of a.mp4
                continue
            if (second, suffix) == (".normalized", ".txt"):
                self._owned[owner].append((suffix, name))
            elif suffix in (".srt", ".vtt") and second not in MEDIA and (match := _LANGUAGE.fullmatch(stem)):
                self._owned[match[1]].append((match[2], name))

    def of(self, name: str, key: str = "") -> list[tuple[str, str]]:
        """The kind (a suffix, a language or "chapter") and name of a source's files. `key` is a stem to try last."""
        name = composed(name)
        stems = dict.fromkeys([without_suffix(name), name, composed(key)])
        chapters = [("chapter", file) for file in self._chapters.get(posixpath.dirname(name), ())]
        return [file for stem in stems for file in self._owned.get(stem, ())] + chapters


def sidecar_row(
    name: str, files: Iterable[tuple[str, str]], contents: Mapping[str, str | Fault], prefix: str = ""
) -> Row:
    """What its files say of one source. In messages, `prefix` goes before a file's name."""
    row = Row()
    for kind, file in files:
        try:
            if not isinstance(content := contents[file], str):
                raise content
            if kind == ".txt":
                row.text = row.text or content.strip()
            elif kind == ".json":
                new = {key: value for key, value in _json_object(file, content).items() if key not in row.columns}
                row.columns = new | row.columns
                row.literals |= float_literals(content, new)
            elif kind == "chapter":
                stem = without_suffix(posixpath.basename(name))
                row.text = row.text or _transcripts(content).get(stem, "")
                if match := re.fullmatch("([0-9]+)-([0-9]+)-[0-9]+", stem):
                    row.columns = {"speaker": match[1], "chapter": match[2]} | row.columns
            else:
                row.subtitles.setdefault("" if kind.startswith(".") else kind, read_cues(file, content))
        except (InputError, OSError) as error:
            cause = error.cause if isinstance(error, InputError) else f"cannot be read: {brief(error)}."
            if not row.text_fault or is_txt(file):
                row.text_fault = (prefix + file, cause)
    return row


def find_sidecars(sources: list[Source], folder: Folder) -> None:
    """Give each of a folder's sources the files beside it. None is opened."""
    names = [name for name in folder.others if split(name)[1] in SIDECARS]
    sidecars = Sidecars(names, (source.name for source in folder.sources))
    for source in sources if names else ():
        source.sidecars = tuple((kind, folder.others[name]) for kind, name in sidecars.of(_media_name(source)))


def read_sidecars(sources: list[Source], text_column: str | None) -> tuple[list[str], bool]:
    """A .txt wins over metadata, and that over JSON. A segment takes only columns and subtitles.

    JSON and subtitles may lie there for another purpose, so their faults are only a warning.
    Returns the warnings, and whether any file met an I/O error.
    """
    files, faults = {file.location: file for source in sources for _, file in source.sidecars}, []
    with ThreadPoolExecutor(READERS) as pool:
        contents = dict(zip(files, pool.map(_read, files.values()), strict=True))
    for media, run in groupby((source for source in sources if source.sidecars), _media_name):
        parts = list(run)
        row = sidecar_row(media, [(kind, file.location) for kind, file in parts[0].sidecars], contents)
        for source in parts:
            columns = columns_of(row, text_column) | (source.columns or {})
            own = Row(subtitles={} if source.text else row.subtitles) if source.span else row
            add_text(source, replace(own, text=own.text or source.text), text_column, f"{without_suffix(media)}.json")
            source.columns = columns
            if source.text_fault and not is_txt(source.text_fault.subject):
                faults.append(source.text_fault)
                source.text_fault = None
    count = f"{len(faults)} of {len(sources)}"
    warnings = [f"{count} sources get no text from their JSON or subtitles. {fault}" for fault in faults[:1]]
    return warnings, any(isinstance(content, OSError) for content in contents.values())


def _media_name(source: Source) -> str:
    return whole_file(source.name) if source.span else source.name


def require_small(file: str, size: int) -> None:
    is_one_text = is_txt(file) and not file.lower().endswith(".trans.txt")
    if size > (limit := MAX_TEXT_BYTES if is_one_text else MAX_LINE_BYTES):
        raise InputError(file, f"has {size:,} bytes of text, over the limit of {limit:,}.")


def text_of(data: bytes, file: str) -> str:
    return without_nul(decode_text(data, file), file)


def _read(file: File) -> str | Fault:
    try:
        file.require_regular()
        require_small(file.location, file.size)
        with open_file(file.location) as opened:
            return text_of(opened.read(), file.location)
    except (InputError, OSError) as error:
        return error


@lru_cache(8)
def _transcripts(content: str) -> dict[str, str]:
    lines = (line.strip().split(maxsplit=1) for line in content.split("\n"))
    return {line[0]: line[1] for line in lines if len(line) == 2}


def _json_object(file: str, content: str) -> dict[str, Any]:
    try:
        value = json.loads(content) if content.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(file, f"is not JSON: {getattr(error, 'msg', brief(error))}.") from None
    return value if isinstance(value, dict) else {}
