"""What the columns of a manifest mean: which has the media, and which give a segment."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from mtk_assets.core.files import is_url, joined
from mtk_assets.errors import InputError
from mtk_assets.sources.names import AUDIO, MEDIA, split
from mtk_assets.sources.source import Modality, Row, Span
from mtk_assets.sources.texts import plain_name, text_columns

SURE_COLUMNS = ("file_name", "audio_filepath")  # Hugging Face's and NeMo's
PATH_COLUMNS = (
    *SURE_COLUMNS,
    *"audio audio_file audio_path file file_path filepath path video video_file video_filepath video_path wav".split(),
    *"wav_file wav_filename wav_path".split(),
)
KEY_COLUMNS = ("id", "key", "utt", "utt_id", "utterance_id", "audio_id", "clip_id", "file_id", "video_id", "name")
START_COLUMNS = ("offset", "start", "start_time", "begin_time")
END_COLUMNS = ("duration", "end", "end_time", "stop")
_TIME_COLUMN = re.compile(r"(start|begin|end|stop|duration)(?:_?time)?(?:_[(\[]?(s|secs?|seconds|ms)[)\]]?)?")
RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
LONGEST = 1e9  # seconds
MAX_MEMBER_BYTES = 2 << 30


class BadRow(Exception):
    """Why one row cannot be used."""


def media_column(
    file: str, columns: Collection[str], likely: Iterable[str], modality: Modality, chosen: str | None
) -> str:
    """The `chosen` column, or else the one among the `likely` that suits the modality."""
    if chosen:
        found = [name for name in columns if plain_name(name) == plain_name(chosen)]
    else:
        found = [name for name in likely if modality == "audio" or not _is_audio(plain_name(name))]
        found = [name for name in found if plain_name(name) in SURE_COLUMNS] or found
    if len(found) == 1:
        return found[0]
    cause = "several columns that could be the media" if found else f"no column of {chosen or modality + ' files'}"
    raise InputError(file, f"has {cause}. Choose one of {', '.join(found or columns)} with --media-column.")


def likely_media(columns: Collection[str], text_column: str | None) -> list[str]:
    """The columns that may name the media: those of paths, or else, in a table of texts, the id."""
    names = {plain_name(name): name for name in columns}
    ids = [names[name] for name in KEY_COLUMNS if name in names] if text_columns(tuple(columns), text_column) else []
    return [name for name in columns if plain_name(name) in PATH_COLUMNS] or ids[:1]


def path_row(name: str, line: int, values: Mapping[str, Any], column: str) -> Row:
    """Make a Row from a manifest's cells. `column` has its media's path."""
    row = Row(name, line, columns={key: value for key, value in values.items() if key != column})
    path = str(values[column]) if type(values.get(column)) is int else values.get(column)
    if not isinstance(path, str) or not (path := path.strip().replace("\\", "/")):
        row.fault = f"has no {column}."
        return row
    try:
        row.key, row.paths = path, paths_of(path, plain_name(column))
        plain = {plain_name(key): value for key, value in values.items()}
        row.span, row.channel = _span(plain, plain_name(column)), _channel(plain.get("channel"))
    except BadRow as error:
        row.fault = str(error)
    return row


def paths_of(path: str, column: str) -> tuple[str, ...]:
    """The paths that a cell may mean. The column's name tells which toolkit wrote it, and so where to look."""
    if path.endswith("|"):
        raise BadRow("names a command, and mtk runs none. Write its output to a file.")
    if re.search("[\0\ud800-\udfff]", path) or (is_url(path) and "::" in path):
        raise BadRow(f"has a {column} that is no plain path or URL: {path!r:.200}.")
    if is_url(path):
        return (path,)
    if column in ("audio_filepath", "source"):  # NeMo and Lhotse start from the working folder
        return path, os.path.abspath(path)
    if column == "id" and split(path)[1] not in MEDIA:  # LJSpeech
        return f"wavs/{path}.wav", f"{path}.wav"
    return (path, f"clips/{path}") if column == "path" else (path,)  # Common Voice


def locations(row: Row, base: str) -> list[str]:
    """Where to look for a row's file, in order."""
    return [joined(base, path) for path in row.paths]


def span_of(offset: float, duration: float | None, rounded: bool = False) -> Span | None:
    if duration is not None and (duration := round(duration, 9)) <= 0:
        raise BadRow(f"has a segment of {duration:g} s, which holds nothing.")
    return Span(round(offset, 9), duration, rounded) if offset or duration else None


def seconds(name: str, value: Any) -> float | None:
    """The time in a cell, or None if the cell is empty."""
    if value is None or value == "":
        return None
    number = parse_time(value.strip()) if isinstance(value, str) else value
    if not isinstance(number, int | float) or isinstance(number, bool) or not 0 <= number < LONGEST:
        raise BadRow(f"has the {name} {value!r:.40}, which is not a number of seconds from 0 up, such as 1.5.")
    return float(number)


def parse_time(text: str) -> float | None:
    """Parse seconds or [H:]M:S, such as 62.5, 1:02.5 or a subtitle's 0:01:02,500. Returns None for anything else."""
    text = text.replace(",", ".") if ":" in text else text
    if not re.fullmatch(r"([0-9]{1,9}:){0,2}([0-9]{1,9}(\.[0-9]*)?|\.[0-9]+)", text):
        return None
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def _span(values: Mapping[str, Any], column: str) -> Span | None:
    """The segment that a row gives, if any. A duration with no start cuts the file only in a NeMo manifest."""
    if {"start", "stop", "duration"} <= values.keys():
        return _speechbrain_span(values)
    if not {"offset", "duration"} <= values.keys():
        values = {**_times(values), **values}
    if is_date(values.get("start")):  # when it was recorded
        return None
    has_end = "end" in values or "duration" in values
    start_name = "offset" if "offset" in values else "start" if has_end else ""
    offset = seconds(start_name, values.get(start_name))
    if offset is None and column != "audio_filepath" and "end" not in values:
        return None
    if start_name and (end := seconds("end", values.get("end"))) is not None:
        return span_of(offset or 0.0, end - (offset or 0))
    duration = seconds("duration", values.get("duration"))
    return span_of(offset or 0.0, duration, rounded=offset is None)


def _times(values: Mapping[str, Any]) -> dict[str, Any]:
    """The start, end and duration in columns such as `begin`, `end_ms` or `Start Time (s)`."""
    times = {}
    for match in filter(None, map(_TIME_COLUMN.fullmatch, values)):
        value = values[match[0]]
        ms = match[2] == "ms" and not is_date(value) and parse_time(str(value))
        times[{"begin": "start", "stop": "end"}.get(match[1], match[1])] = ms / 1000 if ms else value
    return times


def _channel(value: Any) -> int | Literal["mix"] | None:
    """A number under 100, or "mix". Anything else, such as the name of a YouTube channel, is not an audio channel."""
    if match := re.fullmatch(r"([0-9]{1,2})(\.0)?", str(value)):  # pandas makes floats of a column with gaps
        return int(match[1])
    return "mix" if value == "mix" else None


def _speechbrain_span(values: Mapping[str, Any]) -> Span | None:
    """SpeechBrain counts start and stop in samples. Their rate follows from the duration, which is in seconds."""
    start, stop, duration = (seconds(name, values[name]) or 0.0 for name in ("start", "stop", "duration"))
    if not stop:
        return None
    rates = [rate for rate in (1, *RATES) if abs((stop - start) / rate - duration) <= 0.011]
    if len(rates) != 1:
        raise BadRow(f"has a start and a stop whose sample rate cannot be told from its duration of {duration:g} s.")
    return span_of(start / rates[0], (stop - start) / rates[0])


def is_date(value: Any) -> bool:
    """As in 2021-03-04, 3/4/2021 or a Unix time."""
    return bool(re.match(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]|1[0-9]{9}", str(value)))


def _is_audio(column: str) -> bool:
    return (column.startswith("audio") and column not in SURE_COLUMNS) or f".{column}" in AUDIO


def too_large(size: int) -> str:
    return f"has {size:,} bytes, over the limit of {MAX_MEMBER_BYTES:,} for a shard's member. Give it as a loose file."
