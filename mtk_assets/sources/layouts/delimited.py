"""Read a CSV or TSV file, however a spreadsheet, an editor or a script saved it, or a list with no header."""

import csv
import re
from collections import Counter
from difflib import SequenceMatcher
from itertools import dropwhile, pairwise, zip_longest
from typing import Any, NamedTuple

from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.fields import END_COLUMNS, KEY_COLUMNS, PATH_COLUMNS, START_COLUMNS, parse_time
from mtk_assets.sources.names import MEDIA, MEDIA_SUFFIX, split
from mtk_assets.sources.source import ReadOptions
from mtk_assets.sources.splits import split_word
from mtk_assets.sources.texts import MAX_LINE_BYTES, SENTENCE, may_be_text, plain_name, text_columns

HEADER_WITHIN = 20  # lines, since a spreadsheet may have a title above its header
SAMPLE_ROWS = 200  # rows that are looked at to find the text in a list with no header
_LABEL = re.compile(r"(.*_)?(label|class|category|id|code|version|speaker|chapter|section|verse|name|tag)s?")
# A number has no leading zero and at most 18 digits, so that an id such as 007 stays text.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_QUOTED_QUOTE = re.compile(r'"[^"]*(?:""[^"]*)+"')  # a cell as a CSV writer gives it, with a quotation mark inside
# ID:TEXT or ID - TEXT. A colon with more of a name after it, as in C:/a.wav or 10:30.wav, is a part of the key.
_MARKED = re.compile(rf"(.*?{MEDIA_SUFFIX}|[\w./\\-]+)(?:\s*:(?![!-~]+(?:\s|$))|\s+[-=]\s)(.*)")
_MISSING = ("na", "n/a", "nan", "null")  # as R, NumPy and databases write a number that is not there

Cells = list[tuple[int, list[str]]]  # each row with its line number
Entry = tuple[int, dict[str, Any], dict[str, str]]  # a row's line number, its cells, and its numbers as written

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class Header(NamedTuple):
    names: list[str]
    media: int  # the index of the media's column
    separator: str
    line: int = 0  # 0 for a list with no header, whose names mtk has chosen


def read_delimited(file: str, lines: list[str], options: ReadOptions) -> list[Entry]:
    """Cells are text, except in a column that holds only numbers."""
    if not any(map(str.strip, lines)):
        return []
    header = find_header(lines, options)
    header, all_cells = (header, _cells(file, lines, header)) if header else _without_header(file, lines, options)
    names, separator = [plain_name(name) for name in header.names], header.separator
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(file, f"has two columns named {twice[0]}.")
    width, rows = max(place for place, name in enumerate(names, 1) if name), list[Entry]()
    advice = (
        f"the header. Quote text that has {separator!r}" if header.line else f"the others. Remove its {separator!r}"
    )
    for line, cells in all_cells:
        if "".join(cells[width:]).strip():
            raise InputError(file, f"line {line} has more cells than {advice}.")
        is_header = plain_name(cells[0] if cells else "") == names[0] and list(map(plain_name, cells)) == names
        if "".join(cells).strip() and not is_header:
            rows.append(
                (
                    line,
                    {
                        name: cell.strip() or None
                        for name, cell in zip_longest(header.names, cells, fillvalue="")
                        if name
                    },
                    {},
                )
            )
    for place, name in enumerate(header.names):
        if name and place != header.media and not may_be_text(name, options.text_column):
            _make_numbers([row for row in rows if row[1][name]], name, decimal_comma=separator == ";")
    return rows


def find_header(lines: list[str], options: ReadOptions) -> Header | None:
    """The first line that names the media's column, with any of the usual separators."""
    chosen = options.media_column
    for wanted in [(plain_name(chosen),)] if chosen else [PATH_COLUMNS[:1], PATH_COLUMNS, KEY_COLUMNS]:
        for number, line in enumerate(lines[:HEADER_WITHIN], 1):
            for separator in ",;\t|":
                header = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                places = [place for place, name in enumerate(header) if plain_name(name) in wanted]
                if any(split(name)[1] in MEDIA for name in header):  # a row, whose text is a word such as "file"
                    continue
                if places and (wanted is not KEY_COLUMNS or text_columns(tuple(header), options.text_column)):
                    return Header(header, places[0], separator, number)
    return None


def _make_numbers(rows: list[Entry], name: str, decimal_comma: bool) -> None:
    """Convert a column whose cells are all numbers. "NA" counts as empty, except in a time, where it is an error."""
    is_time = plain_name(name) in START_COLUMNS + END_COLUMNS
    numbers = {row[name]: row[name] for _, row, _ in rows if is_time or row[name].lower() not in _MISSING}  # by cell
    # 1,250 could be either kind of number, so another cell must show that the comma is a decimal one.
    decimal_comma = decimal_comma and any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in numbers)
    if decimal_comma:
        numbers = {cell: cell.translate(str.maketrans(",.", ".,")) for cell in numbers}
    if not numbers or not all(map(_NUMBER.fullmatch, numbers.values())):
        return
    parsed = {cell: int(text) if text.lstrip("-").isdecimal() else float(text) for cell, text in numbers.items()}
    if is_time or decimal_comma or not _are_labels(name, parsed):
        for _, row, literals in rows:
            cell, row[name] = row[name], parsed.get(row[name])
            if row[name] is not None and str(row[name]) != cell:
                literals[name] = cell


def _are_labels(name: str, parsed: dict[str, int | float]) -> bool:
    """Whether a column holds labels such as 1.10 and 2, which as numbers would become 1.1 and 2.0.

    A program writes measurements either in their shortest form, or all with the same number of decimals.
    """
    if _LABEL.fullmatch(plain_name(name)):
        return any(isinstance(number, float) for number in parsed.values())
    decimals = [cell.partition(".")[2] for cell in parsed if "e" not in cell.lower()]
    return len(set(map(len, decimals))) > 1 and any(digits[1:].endswith("0") for digits in decimals)


def _without_header(file: str, lines: list[str], options: ReadOptions) -> tuple[Header, Cells]:
    """Read a list such as `ID|TEXT`, `PATH|SPEAKER|TEXT` or `ID TEXT`."""
    filled = [(number, line.rstrip("\n")) for number, line in enumerate(lines, 1) if line.strip()]
    first, is_sheet = filled[0][1].strip(), file.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    separator = list_separator([line for _, line in filled[:SAMPLE_ROWS]])
    if options.media_column or (is_sheet and not separator):
        way_out = f"Add one, or name the media's column with --media-column. The first line is {first!r:.200}."
        raise InputError(file, f"has no header row with a {options.media_column or 'file_name'} column. {way_out}")
    if not separator:
        key_and_text = re.compile(rf"(.*?{MEDIA_SUFFIX}|\S+)(?:\s+(.*))?", re.DOTALL)
        if all(_MARKED.fullmatch(line.strip()) for _, line in filled):
            key_and_text = _MARKED
        rows = [(n, list(match.groups(""))) for n, line in filled if (match := key_and_text.fullmatch(line.strip()))]
        _require_no_times(file, [cells[1].split()[:4] for _, cells in rows[:SAMPLE_ROWS]])
        number = "label" if split_word(file.rpartition("/")[2]) else "column2"  # as in UCF101's trainlist01.txt
        return Header(["id", "text" if any(_has_letters(cells[1]) for _, cells in rows) else number], 0, " "), rows
    filled = list(dropwhile(lambda each: separator not in each[1] or each[1].startswith("sep="), filled))  # a title
    if odd := next((number for number, line in filled if separator not in line), None):
        raise InputError(file, f"line {odd} has no {separator!r}, as the others do. Keep each text on one line.")
    texts = [line for _, line in filled]
    all_cells = (line.split(separator) for line in texts)
    if texts[0].startswith('"') or (separator == "\t" and _is_quoted(texts)):  # as a spreadsheet saves it
        all_cells = (next(csv.reader([line], delimiter=separator)) for line in texts)
    rows = [(number, cells) for (number, _), cells in zip(filled, all_cells, strict=True)]
    width = max(Counter(len(cells) for _, cells in rows).items(), key=lambda item: item[::-1])[0]
    sample = [cells for _, cells in rows if len(cells) == width]
    sample = sample[:: len(sample) // SAMPLE_ROWS + 1]
    columns = {place: [cell.strip() for cell in cells] for place, cells in enumerate(zip(*sample, strict=True))}
    key = next((place for place, cells in columns.items() if split(cells[0])[1] in MEDIA), 0)
    _require_no_times(file, [cells[:key] + cells[key + 1 :] for cells in sample])
    names = ["id" if place == key else f"column{place + 1}" for place in columns]
    others = {place: cells for place, cells in columns.items() if place != key and any(cells)}
    if options.text_column not in names and (text := _text_place(others, separator)) is not None:
        names[text] = "text"
        if (key, width) == (0, 3):
            is_ljspeech = text == 1 and (_are_similar(columns[1], columns[2]) or any(" " in c for c in columns[2]))
            names[3 - text] = "normalized" if is_ljspeech else "speaker"
    return Header(names, key, separator), rows


def _require_no_times(file: str, rows: list[list[str]]) -> None:
    """Stop at a list such as `a.wav|0.6|1.1|text`, since only a header can say what part of a file a row means."""

    def has_times(cells: list[str]) -> bool:
        for at, pair in enumerate(pairwise(cell.strip().replace(",", ".") for cell in cells)):
            start, end = map(parse_time, pair)
            if start is None or end is None:
                continue
            # Decimals may also be a start and a duration, or follow the text.
            are_decimals = all("." in cell for cell in pair)
            if are_decimals or start < end:
                return any(map(_has_letters, cells if are_decimals else cells[at:]))
        return False

    if 2 * sum(map(has_times, rows)) > len(rows):
        way_out = "Part its cells with | and add a header, such as id|start|end|text for times in seconds."
        raise InputError(file, f"has two numbers in its rows that may be a segment's times. {way_out}")


def list_separator(lines: list[str]) -> str | None:
    """The pipe or tab that follows the key in at least half of some lines."""
    marks = Counter(match[1] for line in lines if (match := re.match(r"(?!sep=)[^;\t|]+([|\t])", line)))
    return next((mark for mark, count in marks.most_common(1) if 2 * count >= len(lines)), None)


def _has_letters(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and "://" not in cell


def _text_place(columns: dict[int, list[str]], separator: str) -> int | None:
    """The index of the text's column in a list with no header, or None if that is not certain.

    The text is the only column beside the key, or the only one that holds mostly sentences that differ. Columns that
    say nearly the same count as one, since LJSpeech has each text again with its numbers spelled out.
    """
    if separator == "\t" and not any(_has_letters(cell) for cells in columns.values() for cell in cells):
        return None  # These may be durations.
    sentences = [  # A Chinese or Japanese name has up to five characters.
        at for at, cells in columns.items() if 2 * len({c for c in cells if c[5:] and SENTENCE.search(c)}) > len(cells)
    ]
    candidates = sentences or list(columns)
    similar = [at for at, cells in columns.items() if _are_similar(cells, columns[candidates[0]])]
    return similar[0] if similar and set(candidates) <= set(similar) else None


def _are_similar(one: list[str], other: list[str]) -> bool:
    """Whether two columns have nearly the same cell in most of their first rows."""
    pairs = [(a[:200].casefold(), b[:200].casefold()) for a, b in zip(one[:20], other, strict=False)]
    return 2 * sum(SequenceMatcher(None, *pair, autojunk=False).ratio() > 0.7 for pair in pairs) > len(pairs)


def _cells(file: str, lines: list[str], header: Header) -> Cells:
    """Parse the rows as CSV. If that fails but every line is a whole row, a script wrote them with no quoting."""
    separator, above = header.separator, header.line

    def is_row(line: str) -> bool:
        cells = line.split(separator)
        return len(cells) == len(header.names) and split(cells[header.media].strip())[1] in MEDIA

    unquoted = ((number, line.rstrip("\n").split(separator)) for number, line in enumerate(lines[above:], above + 1))
    if separator == "\t" and "client_id" in header.names and not _is_quoted(lines[above - 1 :]):  # Common Voice
        return list(unquoted)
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
            return list(unquoted)
        raise InputError(file, f"line {line} is not valid CSV: {brief(error)}. Check its quotes.") from None
    return rows


def _is_quoted(lines: list[str]) -> bool:
    """Whether a TSV file, from its header on, has been saved again by pandas or a spreadsheet."""
    cells = (cell for line in lines if '""' in line for cell in line.rstrip("\n").split("\t"))
    return lines[0].startswith('"') or any(map(_QUOTED_QUOTE.fullmatch, cells))
