"""Sidecars: the text, JSON and subtitle files that belong to one source, in a folder or in a tar."""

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
from mtk_assets.sources.findings import Findings
from mtk_assets.sources.layouts.fields import parse_time
from mtk_assets.sources.names import MEDIA, SIDECARS, composed, split, whole_file, without_suffix
from mtk_assets.sources.source import Cue, ReadOptions, Row, Source
from mtk_assets.sources.subtitles import read_cues, sliced_cue
from mtk_assets.sources.texts import (
    JSON_TEXT,
    MAX_LINE_BYTES,
    MAX_TEXT_BYTES,
    add_text,
    columns_of,
    doubt_text,
    float_literals,
    is_txt,
    without_nul,
)

_LANGUAGE = re.compile(r"(.*)\.([A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*)")
_TEXT_FOLDER = re.compile(
    r"(?:.*[-_])?(?:txt|text|trans|transcript|transcription|sentence|subtitle|sub|caption)s?", re.I
)
_MICROPHONE = re.compile(r"_mic[0-9]$")  # VCTK has each utterance from two microphones
_SECONDS = r"(?:[0-9]{1,5}:){0,2}[0-9]{1,9}[.,][0-9]+"
_TIMED_LINE = re.compile(rf"\[?({_SECONDS})(?:\t| --> )({_SECONDS})\]?(?:\s+(.*))?")
_SAMPLE_NUMBERS = re.compile(r"\s*[0-9]+ [0-9]+ ")  # before TIMIT's text
_WHOLE_CLIP = re.compile("0 [1-9][0-9]{3,6} [^0-9]")  # No word is said in under 1,000 samples.
# A .lab file of HTK, Festival or HTS has a line for each phone or word, which may start with its times.
_LABELS = re.compile(r"[0-9.]+\s+[0-9.]+\s+\S+$|.*[\n^]")


class Sidecars:
    """Says which source each text file belongs to, by their names alone."""

    def __init__(self, names: Iterable[str], sources: Iterable[str]) -> None:
        self._names = sorted(names, reverse=True)  # so that a.txt comes before a.TXT and a.normalized.txt
        self._sources = list(sources)
        taken = {composed(without_suffix(source)) for source in self._sources}
        self._owned: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by stem: each file's kind and name
        self._chapters: dict[str, list[str]] = defaultdict(list)  # LibriSpeech's transcripts, by folder
        timed = {stem for stem, suffix in map(split, self._names) if suffix in (".phn", ".wrd")}
        for name in self._names:
            stem, suffix = split(composed(name))
            if suffix not in SIDECARS:
                continue
            owner, second = split(stem)
            if (second, suffix) == (".trans", ".txt"):
                self._chapters[posixpath.dirname(stem)].append(name)
            self._owned[stem].append(("timit" if suffix == ".txt" and stem in timed else suffix, name))
            if stem in taken:  # a.old.srt belongs to a.old.mp4, and is no language of a.mp4
                continue
            if (second, suffix) == (".normalized", ".txt"):
                self._owned[owner].append((suffix, name))
            elif suffix in (".srt", ".vtt") and second not in MEDIA and (match := _LANGUAGE.fullmatch(stem)):
                self._owned[match[1]].append((match[2], name))
        self._part = _common_part(self._sources)
        self._parallel = self._parallel_stems(taken)

    def of(self, name: str, part: str = "") -> list[tuple[str, str]]:
        """A source's files, each as its kind (a suffix, a language, "timit", "chapter" or "shared") and its name.

        `part` is the end of its name that the user chose, as `.target.wav` is of a WebDataset's `KEY.target.wav`.
        """
        name = composed(name)
        stem = without_suffix(name)
        stems = dict.fromkeys([stem, name, name[: -len(part)] if part else stem.removesuffix(self._part)])
        chapters = [("chapter", file) for file in self._chapters.get(posixpath.dirname(name), ())]
        beside = [file for stem in stems for file in self._owned.get(stem, ())] + chapters
        others = self._parallel.get(stem, ())
        if len(others) > 1:
            return [*beside, ("shared", self._owned[others[0]][0][1])]
        return beside + [file for other in others for file in self._owned[other]]

    def unclaimed(self, part: str = "") -> list[str]:
        claimed = {name for source in self._sources for _, name in self.of(source, part)}
        return [name for name in reversed(self._names) if name not in claimed]

    def _parallel_stems(self, taken: set[str]) -> dict[str, list[str]]:
        """Map each source with no text beside it, such as `wav/p1/a`, to its stem in a tree of texts, `txt/p1/a`.

        The list is longer than one if the source fits several texts, or its text fits sources in several folders.
        """
        texts = defaultdict(list)  # by the folder that holds the tree, and the path in it
        for stem, files in self._owned.items():
            parts = stem.split("/")
            if stem not in taken and any(kind != ".json" for kind, _ in files):
                for at in (at for at, folder in enumerate(parts[:-1]) if _TEXT_FOLDER.fullmatch(folder)):
                    texts[*parts[:at], "", *parts[at + 1 :]].append(stem)
        found, trees = dict[str, list[str]](), defaultdict(set)
        for stem in sorted(taken) if texts else ():
            parts = _MICROPHONE.sub("", stem).split("/")
            keys = [(*parts[:at], "", *parts[at + n :]) for n in (1, 0) for at in range(len(parts) - n)]
            has_text = any(kind not in (".json", ".lab") for kind, _ in self._owned.get(stem, ()))
            if not has_text and (own := [text for key in keys for text in texts.get(key, ())]):
                found[stem] = own
                trees[own[0]].add(posixpath.dirname(stem))
        return {stem: own * len(trees[own[0]]) for stem, own in found.items()}


def _common_part(sources: list[str]) -> str:
    """The middle part that every source's name has, as `.audio` in `KEY.audio.flac`. Then KEY.txt is its text."""
    parts = {split(without_suffix(source))[1] for source in sources}
    is_common = len(parts) == 1 and min(parts)[1:].isalpha() and (sources[1:] or parts <= {".audio", ".video"})
    return min(parts) if is_common else ""


def sidecar_row(
    name: str, files: Iterable[tuple[str, str]], contents: Mapping[str, str | Fault], prefix: str = ""
) -> Row:
    """The text, subtitles and columns in a source's sidecars. In messages, `prefix` goes before a file's name."""
    row = Row()
    for kind, file in files:
        try:
            if kind == "shared":
                row.doubt = (
                    f"cannot be matched to {posixpath.basename(file)} in a parallel tree: several files have that name."
                )
                continue
            if not isinstance(content := contents[file], str):
                raise content
            if kind == ".txt" and (cues := _timed_lines(content)):
                row.subtitles.setdefault("", cues)
            elif kind == ".lab" and (_LABELS.match(content.strip()) or len(content) > MAX_TEXT_BYTES):
                raise InputError(file, "holds labels, and not one line of text. Put the words in a .txt of its name.")
            elif kind in (".txt", ".lab", "timit"):
                numbers = _SAMPLE_NUMBERS.match(content)
                if numbers and (kind == "timit" or _WHOLE_CLIP.match(content)):
                    content = content[numbers.end() :]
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


def read_sidecars(sources: list[Source], options: ReadOptions) -> Findings:
    """Give loose sources the texts and columns in their sidecars.

    An I/O error in a sidecar counts as the source's own, so that it keeps its earlier rows and is tried again.
    """
    files = {file.location: file for source in sources for _, file in source.sidecars}
    with ThreadPoolExecutor(READERS) as pool:
        contents = dict(zip(files, pool.map(_read, files.values()), strict=True))
    faults = []
    for media, run in groupby((source for source in sources if source.sidecars), media_name):
        parts = list(run)
        if unread := [(f, error) for _, f in parts[0].sidecars if isinstance(error := contents[f.location], OSError)]:
            file, error = unread[0]
            for source in parts:  # With no columns, --where does not judge it.
                source.error, source.columns = OSError(f"{brief(error)}, in {file.name}"), None
            continue
        own = [(kind, file.location) for kind, file in parts[0].sidecars]
        row = sidecar_row(media, own, contents)
        for source in parts:
            add_sidecar_row(source, row, options, f"{without_suffix(media)}.json")
            # JSON may be there for another purpose, so its fault is only a warning unless it has a transcript.
            if (fault := source.text_fault) and fault.subject.lower().endswith(".json"):
                faults.append((str(fault), any(JSON_TEXT.search(str(contents[file])) for _, file in own)))
                source.text_fault = None
    count = f"{len(faults)} of {len(sources)}"
    warnings = [f"{count} sources get no text from their JSON. {fault}" for fault, _ in faults[:1]]
    return Findings(warnings=warnings, unused=next((fault for fault, has_text in faults if has_text), ""))


def add_sidecar_row(source: Source, row: Row, options: ReadOptions, origin: str) -> None:
    """A .txt wins over a manifest's text, and that over JSON. A segment takes only columns and subtitles."""
    columns = columns_of(row, options.text_column) | (source.columns or {})
    own = Row(subtitles={} if source.text else row.subtitles) if source.span else row
    if own.text:
        source.cues, source.text_fault = (), None
    add_text(source, replace(own, text=own.text or source.text), options.text_column, origin)
    source.columns = columns
    if source.span and own.subtitles and (cue := sliced_cue(source.cues, source.span)):
        doubt_text(source, f"has a segment that cuts through the cue {cue.text!r:.60}. Cut it between cues.", options)
    if own.doubt and not source.text:
        doubt_text(source, own.doubt, options)


def media_name(source: Source) -> str:
    """The name of the file that a segment or a channel is from."""
    return whole_file(source.name) if source.span or source.channel is not None else source.name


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


def _timed_lines(content: str) -> list[Cue]:
    """The cues of a text whose lines all start with two times, as Audacity's labels and Whisper's printout do."""
    cues = []
    for line in filter(None, map(str.strip, content.split("\n"))):
        if not (match := _TIMED_LINE.fullmatch(line)):
            return []
        start, end = (parse_time(time.replace(",", ".")) or 0.0 for time in match.groups()[:2])
        cues += [Cue(start, end, match[3])] if match[3] else []
    return sorted(cues)


@lru_cache(8)
def _transcripts(content: str) -> dict[str, str]:
    lines = (line.strip().split(maxsplit=1) for line in content.split("\n"))
    return {line[0]: line[1] for line in lines if len(line) == 2}


def _json_object(file: str, content: str) -> dict[str, Any]:
    try:
        value = json.loads(content) if content.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(file, f"is not JSON: {getattr(error, 'msg', brief(error))}.") from None
    if isinstance(value, dict):
        return value
    return {"items": value} if JSON_TEXT.search(content) else {}  # so that the texts in a list are not overlooked
