"""Read a Kaldi data folder: wav.scp, and the `text`, `segments` and `utt2spk` beside it."""

from collections.abc import Callable, Iterable

from mtk_assets.sources.layouts.fields import BadRow, paths_of, seconds, span_of
from mtk_assets.sources.source import Row

COLUMNS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}  # by file

Entries = list[tuple[int, str, str]]  # each line's number, its key, and the rest


def read_kaldi(lines: Iterable[str], beside: Callable[[str], Iterable[str]]) -> list[Row]:
    """`lines` are wav.scp's. `beside` gives those of another file by its name, and none if it is not there."""
    recordings, segments = _entries(lines), _entries(beside("segments"))
    paths = _by_key(recordings)
    columns = {column: _by_key(_entries(beside(file))) for file, column in COLUMNS.items()}
    rows = []
    for line, key, rest in segments or recordings:
        found = {column: values[key] for column, values in columns.items() if key in values}
        row = Row(f"utterance {key}", line, columns={"id": key} | {name: own[0] for name, own in found.items()})
        if len(found.get("text", ())) > 1:
            row.doubt = "has two different lines in the file text. Keep one."
        try:
            _add_media(row, rest.split() if segments else [key], paths)
        except BadRow as error:
            row.fault = str(error)
        rows.append(row)
    return rows


def _add_media(row: Row, fields: list[str], paths: dict[str, list[str]]) -> None:
    """`fields` are a recording's key, and then a segment's start and end."""
    if len(fields) not in (1, 3):
        raise BadRow("has a line in segments that is not UTTERANCE RECORDING START END.")
    if len(own := paths.get(fields[0], [])) != 1 or not own[0]:
        raise BadRow(
            f"names the recording {fields[0]}, for which wav.scp has {'several paths' if own[1:] else 'no path'}."
        )
    row.paths = paths_of(own[0].replace("\\", "/"), "wav")
    if fields[1:]:
        start = seconds("start", fields[1]) or 0.0
        end = None if fields[2] in ("-1", "-1.0") else seconds("end", fields[2])
        row.span = span_of(start, None if end is None else end - start)


def _entries(lines: Iterable[str]) -> Entries:
    fields = ((number, line.split(maxsplit=1)) for number, line in enumerate(lines, 1))
    return [(number, own[0], "".join(own[1:]).strip()) for number, own in fields if own]


def _by_key(entries: Entries) -> dict[str, list[str]]:
    """Each key's value. A key that is listed again with another value has two."""
    values: dict[str, list[str]] = {}
    for _, key, rest in entries:
        if len(own := values.setdefault(key, [])) < 2 and rest not in own:
            own.append(rest)
    return values
