"""Read a metadata file, as in Hugging Face's media folders, however a spreadsheet or an editor saved it."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mtk_assets.errors import InputError, brief

log = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "transcription", "transcript", "caption", "sentence")
MAX_TEXT_BYTES = 100_000
HEADER_WITHIN = 20  # rows, since a spreadsheet may have a title above it
NO_TEXT = "To export without text, pass --no-text or set training.text = false."

Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line number


def metadata_rows(file: str, content: str, text_column: str | None) -> Iterator[tuple[int, str, str]]:
    """Each row's line number, file name and text."""
    rows = list((_csv if file.endswith(".csv") else _jsonl)(file, content))
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    column = _text_column(file, columns, text_column) if rows else ""
    if not any(row.get(column) for _, row in rows):
        log.warning("%s holds no text.", file)
    for line, row in rows:
        name, text = row.get("file_name"), row.get(column)
        if not isinstance(name, str) or not name.strip():
            raise InputError(file, f"line {line} has no file_name.")
        if not isinstance(text, str | None) or re.search("[\ud800-\udfff]", text or ""):
            raise InputError(file, f"line {line} has a {column} that is not text: {text!r:.60}.")
        require_short(file, f"line {line} ", len((text or "").encode()))
        yield line, name.strip(), (text or "").strip()


def require_short(file: str, place: str, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(file, f"{place}has {size:,} bytes of text, over the limit of {MAX_TEXT_BYTES:,}. {NO_TEXT}")


def _text_column(file: str, columns: list[str], chosen: str | None) -> str:
    wanted = [_column(chosen)] if chosen else TEXT_COLUMNS
    found = [column for column in columns if column in wanted]
    if len(found) != 1:
        cause = "several columns that could be the text" if found else f"no column named {' or '.join(wanted)}"
        choose = f"Choose one of {', '.join(filter(None, columns))} with --text-column or training.text_column."
        raise InputError(file, f"has {cause}. {choose} {NO_TEXT}")
    return found[0]


def _column(name: str) -> str:
    name = re.sub(r"[\s_-]+", "_", name.strip().casefold())
    return "file_name" if name == "filename" else name


def _jsonl(file: str, content: str) -> Records:
    for line, text in enumerate(content.split("\n"), 1):
        if text.strip():
            try:
                record = json.loads(text, parse_int=str, parse_float=str)  # a transcript may be a bare number
            except (ValueError, RecursionError) as error:
                raise InputError(file, f"line {line} is not JSON: {getattr(error, 'msg', brief(error))}.") from None
            if not isinstance(record, dict):
                raise InputError(file, f"line {line} is not a JSON object.")
            yield line, {_column(name): value for name, value in record.items()}


def _csv(file: str, text: str) -> Records:
    if not text.strip():
        return
    separator, above = _find_header(file, text)
    lines = islice(io.StringIO(text), above, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        header = [_column(cell) for cell in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(file, f"has two columns named {twice[0]}.")
        width = max(place for place, name in enumerate(header, 1) if name)
        line += 1
        for cells in reader:
            if "".join(cells[width:]).strip():
                raise InputError(
                    file, f"line {line} has more cells than the header. Quote text that has {separator!r}."
                )
            if "".join(cells).strip() and [_column(cell) for cell in cells] != header:
                yield line, dict(zip(header, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(file, f"line {line} is not valid CSV: {brief(error)}. Check its quotes.") from None


def _find_header(file: str, text: str) -> tuple[str, int]:
    """The separator is the one that sets file_name apart. Returns it, and the number of lines above the header."""
    for above, line in enumerate(islice(io.StringIO(text), HEADER_WITHIN)):
        for separator in ",;\t|":
            if "file_name" in (_column(cell.strip().strip('"')) for cell in line.split(separator)):
                return separator, above
    raise InputError(file, f"has no header row with a file_name column. {NO_TEXT}")
