"""Read a manifest: a table with a row for each source, as CSV, TSV, JSON, a list with no header, or Kaldi's files."""

import codecs
import gzip
import io
import json
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import Any, BinaryIO

from mtk_assets.core.files import File, file_at, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts import lhotse, parquet
from mtk_assets.sources.layouts.delimited import read_delimited
from mtk_assets.sources.layouts.fields import likely_media, media_column, path_row
from mtk_assets.sources.layouts.kaldi import read_kaldi
from mtk_assets.sources.names import COLUMNAR, MEDIA, split
from mtk_assets.sources.source import Modality, ReadOptions, Row
from mtk_assets.sources.splits import LIKE_SPLIT_COLUMN, SPLIT_BY_WORD, SPLIT_COLUMN, split_in_value, split_word
from mtk_assets.sources.texts import (
    MAX_LINE_BYTES,
    float_literals,
    may_be_text,
    plain_name,
    require_little_text,
    without_nul,
)

MOST_BLANK_LINES = 2_000_000  # a spreadsheet has about half as many rows
BY_RECIPE = (
    "If Lhotse has a recipe for this corpus, run `lhotse prepare NAME` and give the supervisions' manifest as CORPUS."
)

Opener = Callable[[str], AbstractContextManager[BinaryIO]]  # opens a location, or raises FileNotFoundError
Entry = tuple[int, Any, dict[str, str]]  # a line's number, its values or why it has none, and its numbers as written


def open_regular(location: str) -> AbstractContextManager[BinaryIO]:
    file_at(location).require_regular()
    return open_file(location, buffered=True)


def read_manifest(file: File, modality: Modality, options: ReadOptions, opener: Opener = open_regular) -> list[Row]:
    """Some layouts have several files, so `opener` may be asked for others in the same folder."""
    if file.has_suffix(COLUMNAR):
        rows = parquet.index(file, modality, options.media_column)
    else:
        rows = _text_rows(file.location, modality, options, opener)
    # The folder's name counts if it is just a split, or if the manifest's name is fixed, as in dev_clean/wav.scp.
    folder = posixpath.basename(file.folder).lower()
    use_folder = folder in SPLIT_BY_WORD or file.name in ("wav.scp", "data.list")
    give_split(rows, split_word(file.name) or (split_word(folder) if use_folder else ""))
    return rows


def give_split(rows: list[Row], word: str) -> None:
    """Give rows the column `split`, from a column such as `subset` or else as `word`. A row's own split wins."""
    names = {name: plain_name(name) for row in rows for name in row.columns}
    own = [name for name, plain in names.items() if plain == SPLIT_COLUMN]
    alike = [name for name, plain in names.items() if plain in LIKE_SPLIT_COLUMN]
    for row in rows if word or alike else ():
        value = next(filter(split_in_value, map(row.columns.get, alike)), word)
        if value and row.columns.keys().isdisjoint(own):
            row.columns[SPLIT_COLUMN] = value


def _text_rows(where: str, modality: Modality, options: ReadOptions, opener: Opener) -> list[Row]:
    folder, _, name = where.rpartition("/")

    def beside(other: str) -> list[str]:
        with suppress(FileNotFoundError):
            return list(_lines(f"{folder}/{other}", opener))
        return []

    lines = _lines(where, opener)
    top = [next(lines, "")]
    while top[-1].isspace() and (line := next(lines, "")):
        top.append(line)
    lines, kind = chain(top, lines), split(name.lower().removesuffix(".gz"))[1]
    if kind == ".scp":
        return read_kaldi(lines, beside)
    if kind in (".json", ".jsonl") or top[-1].lstrip().startswith('{"'):
        return _json_rows(where, _json_entries(where, lines, options), modality, options, beside)
    listed = list(lines)
    return _rows(where, _fairseq(name, listed, beside) or read_delimited(where, listed, options), modality, options, {})


def _rows(
    where: str, entries: list[Entry], modality: Modality, options: ReadOptions, recordings: dict[str, Any]
) -> list[Row]:
    plain = (values for _, values, _ in entries if isinstance(values, dict) and not lhotse.kind_of(values))
    columns, media = list(dict.fromkeys(column for values in plain for column in values)), ""
    if columns:
        likely = likely_media(columns, options.text_column) or [name for name in columns if name == "id"]
        media = media_column(where, columns, likely, modality, options.media_column)
    rows = []
    for line, values, literals in entries:
        place = f"line {line}"
        if isinstance(values, str):
            rows.append(Row(place, line, fault=values))
        elif lhotse.kind_of(values):
            rows += lhotse.rows_of(place, line, values, recordings, options)
        else:
            rows.append(row := path_row(place, line, values, media))
            row.literals = literals
    return rows


def _json_rows(
    where: str, entries: list[Entry], modality: Modality, options: ReadOptions, beside: Callable[[str], list[str]]
) -> list[Row]:
    """Lhotse keeps recordings and supervisions in two files. Given either, this reads both."""
    first = next((values for _, values, _ in entries if isinstance(values, dict)), None)
    if first is None:
        if entries:
            raise InputError(where, f"line {entries[0][0]} {entries[0][1]} A manifest has one object on each line.")
        return []
    if (kind := lhotse.kind_of(first)) not in ("recordings", "supervisions"):
        is_nested = any(isinstance(value, list | dict) for value in first.values())
        if is_nested and not (kind or options.media_column or likely_media(first, options.text_column)):
            raise InputError(where, f"lists its media in nested JSON, which mtk does not read. {BY_RECIPE}")
        return _rows(where, entries, modality, options, {})
    other = "recordings" if kind == "supervisions" else "supervisions"
    name = posixpath.basename(where)
    partner = name.replace(kind, other) if kind in name else ""
    both = {kind: entries, other: _json_entries(where, iter(beside(partner) if partner else ()), options)}
    if not both["recordings"]:
        cause = f"has Lhotse's supervisions, but no {partner or 'manifest of their recordings'} lies beside it."
        raise InputError(where, f"{cause} Name the two alike, as in recordings_dev.jsonl and supervisions_dev.jsonl.")
    recordings = {str(values.get("id")): values for _, values, _ in both["recordings"] if isinstance(values, dict)}
    return _rows(where, both["supervisions"] or entries, modality, options, recordings)


def _json_entries(where: str, lines: Iterator[str], options: ReadOptions) -> list[Entry]:
    """Read JSON Lines, a JSON array of objects, or an object of them by id. Items are numbered like lines."""
    filled = ((number, text) for number, text in enumerate(lines, 1) if text.strip())
    if not (first := next(filled, None)):
        return []
    if first[1].strip() != "{" and not re.match(r"\s*\[\s*(\{|$)", first[1]):
        return [(number, *_json_line(text, options.text_column)) for number, text in chain([first], filled)]
    document = io.StringIO()
    for _, text in chain([first], filled):
        require_little_text(where, document.tell(), 1)
        document.write(text)
    try:
        items = json.loads(document.getvalue())
        written = json.loads(document.getvalue(), parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InputError(where, f"is not JSON: {brief(error)}.") from None
    if isinstance(items, dict):
        by_id = all(isinstance(item, dict) for item in items.values())
        items, written = (
            [{"id": key} | item for key, item in each.items()] if by_id else [each] for each in (items, written)
        )
    return [
        (number, item, {name: own[name] for name in item if type(item[name]) is float and own[name] != str(item[name])})
        if isinstance(item, dict)
        else (number, "is not a JSON object.", {})
        for number, (item, own) in enumerate(zip(items, written, strict=True), 1)
    ]


def _json_line(text: str, text_column: str | None) -> tuple[dict[str, Any] | str, dict[str, str]]:
    """A line's object or its error, and its text as written if that is a number such as 1.50."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"is not JSON: {getattr(error, 'msg', brief(error))}.", {}
    if not isinstance(values, dict):
        return "is not a JSON object.", {}
    return values, float_literals(text, {name: values[name] for name in values if may_be_text(name, text_column)})


def _fairseq(name: str, lines: list[str], beside: Callable[[str], list[str]]) -> list[Entry]:
    """fairseq's NAME.tsv has a folder on line 1, then paths and lengths. NAME.wrd has the texts, line by line."""
    if not name.endswith(".tsv") or "\t" in lines[0].strip():
        return []
    root = lines[0].strip().strip('"')
    rows = [[cell.strip().strip('"') for cell in line.strip().split("\t")] for line in lines[1:] if line.strip()]
    if not rows or not all(len(row) == 2 and split(row[0])[1] in MEDIA for row in rows):
        return []
    texts = beside(words := f"{split(name)[0]}.wrd")
    if not texts and not all(length.isdecimal() for _, length in rows):
        return []  # a list of paths and texts, under a title
    if texts and (len(texts) < len(rows) or "".join(texts[len(rows) :]).strip()):
        raise InputError(name, f"lists {len(rows)} files, but {words} has {len(texts)} lines. They go line by line.")
    return [
        (at + 2, {"file_name": posixpath.join(root, path)} | ({"text": texts[at]} if texts else {}), {})
        for at, (path, _) in enumerate(rows)
    ]


def _lines(where: str, opener: Opener) -> Iterator[str]:
    """Decode a file as `decode_text` does, but line by line and within the size limits."""
    with opener(where) as stored:
        content: Any = gzip.open(stored) if where.lower().endswith(".gz") else stored  # noqa: SIM115
        size = blank = 0
        try:
            is_utf_16 = content.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            content.seek(0)
            text = io.TextIOWrapper(content, encoding="utf-16" if is_utf_16 else "utf-8-sig")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(where, f"line {number} is over the limit of {MAX_LINE_BYTES:,} bytes.")
                if (blank := blank + (not line.strip(" \t\n,;|"))) > MOST_BLANK_LINES:
                    raise InputError(where, f"has over {MOST_BLANK_LINES:,} blank lines, which is the limit.")
                require_little_text(where, size := size + len(line), number - blank)
                yield without_nul(line, where)
        except UnicodeError:
            raise InputError(where, "is not UTF-8 text. Save it as UTF-8.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(where, f"is cut off, damaged or not gzip: {brief(error)}.") from None
