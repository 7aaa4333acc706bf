"""Choose a source's text from what its row offers: a file's text, a column, or subtitles."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from mtk_assets.errors import InputError
from mtk_assets.sources.source import Cue, ReadOptions, Row, Source, is_missing
from mtk_assets.sources.subtitles import cues_within

TEXT_COLUMNS = ("text", "transcription", "transcript", "caption", "sentence")
SHORT_TEXT_COLUMNS = ("txt", "wrd")  # WeNet's and SpeechBrain's, used where there is none of the others
MAX_TEXT_BYTES = 100_000
MAX_LINE_BYTES = 16 << 20  # of a manifest. It also holds for a source's JSON or subtitles.
SPARE_BYTES = 256 << 20  # The text of a manifest or a tar may be this large, plus MAX_TEXT_BYTES per record.
NO_TEXT = "To export without text, pass --no-text or set training.text = false."
GO_ON = "To go on without those texts, pass --allow-missing-text or set allow_missing_text = true."
ONE_TEXT = "If it is the text of one recording, put it beside NAME.wav as NAME.txt."

UNNAMED_COLUMN = re.compile("column[0-9]+")  # in a list with no header, where mtk cannot tell which is the text
JSON_TEXT = re.compile(rf'"({"|".join(TEXT_COLUMNS)})"\s*:\s*"[^"]', re.IGNORECASE)
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"  # scripts with no spaces
_WORD = r"[^\s\d\"|/_:=]{1,40}"
SENTENCE = re.compile(rf"(?:{_WORD} ){{3}}{_WORD}|(?:{_UNSPACED} ?){{4}}")  # four words, or four such characters


@lru_cache(1024)
def plain_name(column: str) -> str:
    """A column's name in one spelling, so that "File Name" and "filename" are "file_name"."""
    name = re.sub(r"[\s_-]+", "_", column.strip().casefold())
    return "file_name" if name == "filename" else name


def is_txt(file: str) -> bool:
    return file.lower().endswith(".txt")


def without_nul(text: str, file: str) -> str:
    """Refuse UTF-16 with no byte order mark, which decodes as UTF-8 with NUL characters in it."""
    if "\0" in text:
        raise InputError(file, "is not UTF-8 text: it holds NUL characters. Save it as UTF-8.")
    return text


def require_little_text(file: str, size: int, records: int) -> None:
    """Limit a file's total text, since it is held in memory and a small compressed file can unpack to gigabytes."""
    if size > SPARE_BYTES + records * MAX_TEXT_BYTES:
        limit = f"{SPARE_BYTES >> 20} MiB and {MAX_TEXT_BYTES:,} bytes a record"
        raise InputError(file, f"has {size:,} bytes of text in {records:,} records, over the limit of {limit}.")


def doubt_text(source: Source, cause: str, options: ReadOptions) -> None:
    """Reject a source whose text may be wrong. With --allow-missing-text, keep it without the text."""
    texts = text_columns(tuple(source.columns or ()), options.text_column)
    source.columns = {name: value for name, value in (source.columns or {}).items() if name not in texts}
    source.text, source.cues = "", ()
    if not options.allow_missing_text:
        source.error = InputError(source.location, f"{cause} {GO_ON}")


def add_text(source: Source, row: Row, text_column: str | None, origin: str) -> None:
    """Give a source its text, cues and columns. A file's text wins over a column's. `origin` is for messages."""
    source.columns, source.text = columns_of(row, text_column), row.text
    try:
        source.text = row.text or text_in(source.columns, text_column, origin)
        if row.subtitles and (cues := _chosen_cues(row, text_column, source)):
            source.cues, source.text = tuple(cues), source.text or " ".join(cue.text for cue in cues)
    except InputError as error:
        source.text_fault = error
    # A bad JSON or subtitle file does not matter if the source has other text.
    if row.text_fault and (not source.text or is_txt(row.text_fault[0])):
        source.text_fault = InputError(*row.text_fault)


def text_in(columns: Mapping[str, Any], text_column: str | None, origin: str) -> str:
    if not (found := text_columns(tuple(columns), text_column)):
        return ""
    if len(found) > 1:
        raise InputError(origin, f"has several columns that could be the text. {choose_text(columns)}")
    if is_missing(value := columns[found[0]]):
        return ""
    text = str(value) if type(value) in (int, float) else value
    if not isinstance(text, str) or (not text.isascii() and re.search("[\ud800-\udfff]", text)):
        raise InputError(origin, f"has a {found[0]} that is not text: {value!r:.60}.")
    if (size := len(text.encode())) > MAX_TEXT_BYTES:
        raise InputError(origin, f"has {size:,} bytes of text, over the limit of {MAX_TEXT_BYTES:,}.")
    if "\0" in text:
        raise InputError(origin, f"has a NUL character in its {found[0]}. Remove it.")
    return text.strip()


@lru_cache(1024)
def text_columns(columns: tuple[str, ...], text_column: str | None) -> list[str]:
    for wanted in [[plain_name(text_column)]] if text_column else [TEXT_COLUMNS, SHORT_TEXT_COLUMNS]:
        if found := [column for column in columns if plain_name(column) in wanted]:
            return found
    return []


def may_be_text(column: str, text_column: str | None) -> bool:
    """Such a column is never read as numbers, since a transcript may be a bare 1.50."""
    return plain_name(column) in (*TEXT_COLUMNS, *SHORT_TEXT_COLUMNS, text_column and plain_name(text_column))


def float_literals(content: str, values: Mapping[str, Any]) -> dict[str, str]:
    """The floats among a JSON object's `values` as `content` spells them, where Python would spell them otherwise."""
    if not (floats := [name for name, value in values.items() if type(value) is float]):
        return {}
    written = json.loads(content, parse_float=str)
    return {name: written[name] for name in floats if str(written[name]) != str(values[name])}


def columns_of(row: Row, text_column: str | None) -> dict[str, Any]:
    """A row's columns, with a number that is its text kept as it was written."""
    return row.columns | {name: text for name, text in row.literals.items() if may_be_text(name, text_column)}


def choose_text(columns: Iterable[str]) -> str:
    return f"Choose one of {', '.join(columns)} with --text-column or the setting text_column."


def _chosen_cues(row: Row, language: str | None, source: Source) -> list[Cue]:
    if language in row.subtitles or "" in row.subtitles or (len(row.subtitles) == 1 and not language):
        cues = row.subtitles.get(language or "") or row.subtitles.get("") or next(iter(row.subtitles.values()))
        return cues_within(cues, source.span) if source.span else cues
    if source.text or language:
        return []
    raise InputError(source.location, f"has subtitles in several languages. {choose_text(sorted(row.subtitles))}")
