"""Read a CSV or TSV file, however a spreadsheet, an editor or a script saved it."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.fields import END_COLUMNS, PATH_COLUMNS, START_COLUMNS
from mtk_assets.sources.names import MEDIA, split
from mtk_assets.sources.source import ReadOptions
from mtk_assets.sources.texts import MAX_LINE_BYTES, may_be_text, plain_name

HEADER_WITHIN = 20  # rows, since a spreadsheet may have a title above it
LJSPEECH = ["id", "text", "normalized"]
# It has no leading zero and at most 18 digits, so that an id such as 007 stays text.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_QUOTED_QUOTE = re.compile(r'"[^"]*(?:""[^"]*)+"')  # a cell as a CSV writer gives it, with a quotation mark inside
_MISSING = ("na", "n/a", "nan", "null")  # as R, NumPy and databases write a number that is not there

Cells = Iterator[tuple[int, list[str]]]  # each row with its line number

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def read_delimited(file: str, lines: list[str], options: ReadOptions) -> list[tuple[int, dict[str, Any]]]:
    """Each row with its line number. A column that holds only numbers gives numbers."""
    if not any(map(str.strip, lines)):
        return []
    separator, above, header, media = _find_header(file, lines, options.media_column)
    names = [plain_name(name) for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(file, f"has two columns named {twice[0]}.")
    width, rows = max(place for place, name in enumerate(header, 1) if name), list[tuple[int, dict[str, Any]]]()
    for line, cells in _cells(file, lines, above, separator, header, media):
        if "".join(cells[width:]).strip():
            raise InputError(file, f"line {line} has more cells than the header. Quote text that has {separator!r}.")
        is_header = plain_name(cells[0] if cells else "") == names[0] and list(map(plain_name, cells)) == names
        if "".join(cells).strip() and not is_header:
            row = dict.fromkeys(header) | {
                name: cell.strip() or None for name, cell in zip(header, cells, strict=False)
            }
            rows.append((line, {name: cell for name, cell in row.items() if name}))
    for name in filter(None, header):
        if name != header[media] and not may_be_text(name, options.text_column):
            _make_numbers([row for _, row in rows if row[name]], name, decimal_comma=separator == ";")
    return rows


def _make_numbers(rows: list[dict[str, Any]], name: str, decimal_comma: bool) -> None:
    """A missing time stays as it is, and rejects its row: as an empty cell it would mean the file's start or end."""
    missing = () if plain_name(name) in START_COLUMNS + END_COLUMNS else _MISSING
    numbers = {row[name]: row[name] for row in rows if row[name].lower() not in missing}  # by cell
    # 1,250 could be either kind of number, so another cell must show that the comma is a decimal one.
    if decimal_comma and any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in numbers):
        numbers = {cell: cell.translate(str.maketrans(",.", ".,")) for cell in numbers}
    if numbers and all(map(_NUMBER.fullmatch, numbers.values())):
        parsed = {cell: int(text) if text.lstrip("-").isdecimal() else float(text) for cell, text in numbers.items()}
        for row in rows:
            row[name] = parsed.get(row[name])


def _find_header(file: str, lines: list[str], media_column: str | None) -> tuple[str, int, list[str], int]:
    """The separator is the one that sets the media's column apart.

    Returns it, the number of lines before the first row, the columns' names, and the place of the media's.
    """
    for wanted in [[plain_name(media_column)]] if media_column else [PATH_COLUMNS[:1], PATH_COLUMNS]:
        for number, line in enumerate(lines[:HEADER_WITHIN], 1):
            for separator in ",;\t|":
                header = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                if places := [place for place, name in enumerate(header) if plain_name(name) in wanted]:
                    return separator, number, header, places[0]
    first = next(filter(str.strip, lines))
    if re.match(r"[^,;\t|]+\|", first) and not media_column:
        return "|", 0, LJSPEECH, 0
    way_out = f"Name the column of the media's paths with --media-column. The first line is {first.strip()!r:.200}."
    raise InputError(file, f"has no header row with a {media_column or 'file_name'} column. {way_out}")


def _cells(file: str, lines: list[str], above: int, separator: str, header: list[str], media: int) -> Cells:
    """Scripts join cells with no quoting, so that a quotation in the text can seem to open a cell of many lines."""

    def is_row(line: str) -> bool:
        cells = line.split(separator)
        return len(cells) == len(header) and split(cells[media].strip())[1] in MEDIA

    unquoted = ((number, line.rstrip("\n").split(separator)) for number, line in enumerate(lines[above:], above + 1))
    is_common_voice = separator == "\t" and "client_id" in header
    if header is LJSPEECH or (is_common_voice and not _is_quoted(lines[above - 1 :])):
        return unquoted
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], above + 1
    try:
        for cells in reader:
            if any(map(is_row, lines[line : above + reader.line_num])):
                raise csv.Error("a quoted cell runs over other rows")
            rows.append((line, cells))
            line = above + reader.line_num + 1
    except csv.Error as error:
        if all(is_row(text) for text in lines[above:] if text.strip()):
            return unquoted
        raise InputError(file, f"line {line} is not valid CSV: {brief(error)}. Check its quotes.") from None
    return iter(rows)


def _is_quoted(lines: list[str]) -> bool:
    """Whether a TSV file, from its header on, has been saved again by pandas or a spreadsheet."""
    cells = (cell for line in lines if '""' in line for cell in line.rstrip("\n").split("\t"))
    return lines[0].startswith('"') or any(map(_QUOTED_QUOTE.fullmatch, cells))
