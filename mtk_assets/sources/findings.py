"""What is wrong or doubtful in a corpus's texts and manifests, apart from any one source."""

from collections import defaultdict
from dataclasses import dataclass, field

from mtk_assets.errors import InputError
from mtk_assets.sources.layouts.fields import END_COLUMNS, START_COLUMNS, is_date
from mtk_assets.sources.source import Row
from mtk_assets.sources.texts import plain_name, text_columns


@dataclass
class Findings:
    faults: list[InputError] = field(default_factory=list)  # they stop an export, and not the tokenizing
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # each row of metadata whose file is not there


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
