"""Collect the problems in a corpus's manifests, and stop a run that would lose its transcripts."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from mtk_assets.errors import InputError
from mtk_assets.sources.layouts.fields import END_COLUMNS, START_COLUMNS, is_date
from mtk_assets.sources.names import is_metadata
from mtk_assets.sources.source import Modality, ReadOptions, Row, Source
from mtk_assets.sources.texts import (
    GO_ON,
    JSON_TEXT,
    SENTENCE,
    TEXT_COLUMNS,
    UNNAMED_COLUMN,
    choose_text,
    plain_name,
    text_columns,
)

_NAMED_FOR_TEXT = re.compile("(?!.*_id$)(.*_)?(text|transcript|transcription|sentence)s?(_.*)?")
_NEVER_TEXT = re.compile("title|descr|licen|path|url|comment|name|artist|album|note|source|genre|tag")


@dataclass
class Findings:
    faults: list[InputError] = field(default_factory=list)  # these stop an export, but not tokenizing
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the rows of metadata whose files are not there
    matched: dict[str, int] = field(default_factory=dict)  # for each manifest, how many of its rows name some media
    unused: str = ""  # a message about a file whose transcripts could not be used


def require_texts(
    sources: list[Source], unused: str, place: str, modality: Modality, options: ReadOptions
) -> list[str]:
    """Stop if a partition's sources have no text although the corpus holds transcripts.

    An unused file of transcripts may cost a tenth of the recordings, since an export leaves so few out.
    """
    sources = [source for source in sources if not source.error]
    textless = [source for source in sources if not source.text]
    if options.allow_missing_text or not textless:
        return []
    count = f"{len(textless):,} of {len(sources):,} sources, such as {textless[0].name},"
    if len(textless) <= len(sources) / (10 if unused and modality == "audio" else 2):
        return [f"{count} have no text. {unused}"] if unused else []
    faults = [source.text_fault for source in textless if source.text_fault]
    cause = str(faults[0]) if 2 * len(faults) > len(textless) else unused
    if cause := cause or _unused_column(textless, place, modality, options):
        subject, _, cause = cause.partition(": ")
        raise InputError(subject, f"{cause} {count} would have no text. {GO_ON}")
    return []


def _unused_column(textless: list[Source], place: str, modality: Modality, options: ReadOptions) -> str:
    """A message if most of the sources have a column that may hold their text, or else ""."""

    def may_hold_text(name: str, value: object) -> bool:
        if UNNAMED_COLUMN.fullmatch(name):
            return value is not None
        if not value or _NEVER_TEXT.search(plain_name(name)):
            return False
        if not isinstance(value, str):
            return modality == "audio" and bool(JSON_TEXT.search(json.dumps(value)))
        return bool(
            _NAMED_FOR_TEXT.fullmatch(plain_name(name)) or (modality == "audio" and SENTENCE.search(value[:1000]))
        )

    rows = [source.columns or {} for source in textless[:100]]
    if any(text_columns(tuple(row), options.text_column) for row in rows):
        return ""
    counts = Counter(name for row in rows for name, value in row.items() if may_hold_text(name, value))
    if not (found := [name for name, count in counts.items() if 2 * count > len(rows)]):
        return ""
    if all(isinstance(rows[0].get(name), list | dict) for name in found):
        return f"{place}: has its texts nested in the column {found[0]}. Make a manifest with a row for each text."
    way_out = choose_text(dict.fromkeys([*found, *rows[0]]))
    return f"{place}: has no column named {options.text_column or 'text'}. {way_out}"


def check_found_manifest(file: str, rows: list[Row], text_column: str | None, findings: Findings) -> None:
    """Add the problems of a manifest that lies among the media. Metadata is expected to have a text column."""
    first = rows[0].columns if rows else {}
    if any(map(UNNAMED_COLUMN.fullmatch, filter(first.get, first))) and not text_columns(tuple(first), text_column):
        findings.unused = findings.unused or f"{file}: does not show which cell is the text. {choose_text(first)}"
    if not is_metadata(file):
        if bad := [row for row in rows if row.fault]:
            count = f"{len(bad)} of {len(rows)} rows"
            findings.warnings.append(warning := f"{file}: {count} are not used. {bad[0].name} {bad[0].fault}")
            findings.unused = findings.unused or (warning if 2 * len(bad) > len(rows) else "")
    elif not file.endswith(".scp"):
        columns = tuple(dict.fromkeys(name for row in rows for name in row.columns))
        found = text_columns(columns, text_column)
        if any(not row.fault for row in rows) and len({name.casefold() for name in found}) != 1:
            wanted = text_column or " or ".join(TEXT_COLUMNS)
            cause = "several columns that could be the text" if found else f"no column named {wanted}"
            findings.faults.append(InputError(file, f"has {cause}. {choose_text(columns)}"))
        elif not any(row.columns.get(name) for row in rows for name in found):
            findings.warnings.append(f"{file} holds no text.")
    findings.warnings += row_warnings(file, rows, text_column)


def row_warnings(file: str, rows: list[Row], text_column: str | None) -> list[str]:
    """Warn of rows that lack the text key that others have, and of rows whose start time is unused or empty."""
    usable, problems = [row for row in rows if not row.fault], defaultdict[str, list[str]](list)
    lacking = [row.name for row in usable if not text_columns(tuple(row.columns), text_column)]
    for row in usable:
        starts = {name: value for name, value in row.columns.items() if plain_name(name) in START_COLUMNS}
        if times := [name for name, value in starts.items() if value not in (None, "")]:
            if (not row.span or row.span.rounded) and any(starts.values()) and not is_date(starts[times[0]]):
                problems[f"a {times[0]} but no end, so their files are read whole"].append(row.name)
        elif starts and any(value for name, value in row.columns.items() if plain_name(name) in END_COLUMNS):
            problems[f"an empty {next(iter(starts))}, so their files are read from the beginning"].append(row.name)
    advice = "A segment needs offset and duration, or start and end."
    warnings = [
        f"{file}: {len(names)} of {len(rows)} rows have {problem}, such as {names[0]}. {advice}"
        for problem, names in problems.items()
    ]
    if 0 < len(lacking) < len(usable):
        warnings.append(f"{file}: {len(lacking)} of {len(rows)} rows have no text key, such as {lacking[0]}.")
    return warnings
