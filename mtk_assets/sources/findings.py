"""What is wrong or doubtful in a corpus's texts and manifests, and the stop where its transcripts would be lost."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from mtk_assets.errors import InputError
from mtk_assets.sources.layouts.fields import END_COLUMNS, START_COLUMNS, is_date
from mtk_assets.sources.source import Modality, ReadOptions, Row, Source
from mtk_assets.sources.texts import GO_ON, PROSE, TEXT_COLUMNS, choose_text, plain_name, text_columns

_NAMED_FOR_TEXT = re.compile("(?!.*_id$)(.*_)?(text|transcript|transcription|sentence)s?(_.*)?")
_NEVER_TEXT = re.compile("title|descr|licen|path|url|comment|name|artist|album|note|source|genre|tag")


@dataclass
class Findings:
    faults: list[InputError] = field(default_factory=list)  # they stop an export, and not the tokenizing
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # each row of metadata whose file is not there
    matched: dict[str, int] = field(default_factory=dict)  # how many of each manifest's rows name some media
    unused: str = ""  # a file that holds transcripts, and why they were not used


def require_texts(sources: list[Source], unused: str, place: str, modality: Modality, options: ReadOptions) -> None:
    """Stop if most of a partition's sources have no text, although the corpus plainly holds transcripts."""
    sources = [source for source in sources if not source.error]
    bare = [source for source in sources if not source.text]
    if options.allow_missing_text or 2 * len(bare) <= len(sources):
        return
    faults = [source.text_fault for source in bare if source.text_fault]
    cause = str(faults[0]) if 2 * len(faults) > len(bare) else unused or _unused_column(bare, place, modality, options)
    if cause:
        subject, _, cause = cause.partition(": ")
        count = f"{len(bare):,} of {len(sources):,} sources, such as {bare[0].name}, would have no text."
        raise InputError(subject, f"{cause} {count} {GO_ON}")


def _unused_column(bare: list[Source], place: str, modality: Modality, options: ReadOptions) -> str:
    rows = [source.columns or {} for source in bare[:100]]
    if any(text_columns(tuple(row), options.text_column) for row in rows):
        return ""
    likely = Counter(
        name
        for row in rows
        for name, value in row.items()
        if value and isinstance(value, str) and not _NEVER_TEXT.search(plain := plain_name(name))
        if _NAMED_FOR_TEXT.fullmatch(plain) or (modality == "audio" and PROSE.search(value[:1000]))
    )
    if not (found := [name for name, count in likely.items() if 2 * count > len(rows)]):
        return ""
    way_out = choose_text(dict.fromkeys([*found, *rows[0]]))
    return f"{place}: has no column named {options.text_column or 'text'}. {way_out}"


def check_rows(file: str, rows: list[Row], is_metadata: bool, text_column: str | None, findings: Findings) -> None:
    """Of a manifest that lies among the media. Metadata is there to give them text."""
    findings.warnings += rows_without_text(file, rows, text_column)
    if not is_metadata and (bad := [row for row in rows if row.fault]):
        findings.warnings.append(f"{file}: {len(bad)} of {len(rows)} rows are not used. {bad[0].name} {bad[0].fault}")
    if not is_metadata or file.endswith(".scp"):
        return
    findings.warnings += unclear_starts(file, rows)
    columns = tuple(dict.fromkeys(name for row in rows for name in row.columns))
    found = text_columns(columns, text_column)
    if any(not row.fault for row in rows) and len({name.casefold() for name in found}) != 1:
        wanted = text_column or " or ".join(TEXT_COLUMNS)
        cause = "several columns that could be the text" if found else f"no column named {wanted}"
        findings.faults.append(InputError(file, f"has {cause}. {choose_text(columns)}"))
    elif not any(row.columns.get(name) for row in rows for name in found):
        findings.warnings.append(f"{file} holds no text.")


def rows_without_text(file: str, rows: list[Row], text_column: str | None) -> list[str]:
    """A warning, if some rows lack the key that gives the others their text."""
    lacking = [row.name for row in rows if not row.fault and not text_columns(tuple(row.columns), text_column)]
    if 0 < len(lacking) < sum(not row.fault for row in rows):
        return [f"{file}: {len(lacking)} of {len(rows)} rows have no text key, such as {lacking[0]}."]
    return []


def unclear_starts(file: str, rows: list[Row]) -> list[str]:
    """Warnings for rows that may be meant as segments, but whose start is not used or is empty."""
    found: dict[str, list[str]] = defaultdict(list)  # the rows, by what is said of them
    for row in rows:
        starts = {name: value for name, value in row.columns.items() if plain_name(name) in START_COLUMNS}
        if row.fault or not starts:
            continue
        if times := [name for name, value in starts.items() if value not in (None, "")]:
            if (not row.span or row.span.rounded) and any(starts.values()) and not is_date(starts[times[0]]):
                found[f"have a {times[0]} but no end, so their files are read whole"].append(row.name)
        elif any(value for name, value in row.columns.items() if plain_name(name) in END_COLUMNS):
            found[f"have an empty {next(iter(starts))}, so their files are read from the beginning"].append(row.name)
    advice = "A segment needs offset and duration, or start and end."
    return [
        f"{file}: {len(names)} of {len(rows)} rows {what}, such as {names[0]}. {advice}"
        for what, names in found.items()
    ]
