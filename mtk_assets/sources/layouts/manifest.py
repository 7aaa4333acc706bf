"""Read a manifest: a CSV, TSV or JSON Lines file with a row for each source."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

from mtk_assets.core.files import File, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.delimited import LJSPEECH, read_delimited
from mtk_assets.sources.layouts.fields import PATH_COLUMNS, media_column, path_row
from mtk_assets.sources.layouts.lhotse import cut_row, is_cut
from mtk_assets.sources.source import Modality, ReadOptions, Row
from mtk_assets.sources.texts import MAX_LINE_BYTES, float_literals, may_be_text, plain_name, without_nul

SPLITS = ("train", "dev", "test", "val", "valid", "validation")


def read_manifest(file: File, modality: Modality, options: ReadOptions) -> list[Row]:
    where, name = file.location, file.name.lower().removesuffix(".gz")
    entries: list[tuple[int, Any]]
    if name.endswith((".csv", ".tsv")):
        entries = read_delimited(where, list(_read_lines(file)), options)
    else:
        lines = enumerate(_read_lines(file), 1)
        entries = [(line, _json(text, options.text_column)) for line, text in lines if text.strip()]
    objects = [values for _, values in entries if isinstance(values, dict)]
    if entries and not objects:
        raise InputError(where, f"line {entries[0][0]} {entries[0][1]} A manifest has one object on each line.")
    columns = list(dict.fromkeys(column for values in objects if not is_cut(values) for column in values))
    likely = LJSPEECH[:1] if columns == LJSPEECH else [name for name in columns if plain_name(name) in PATH_COLUMNS]
    media = media_column(where, columns, likely, modality, options.media_column) if columns else ""
    rows = []
    for line, values in entries:
        place = f"line {line}"
        if isinstance(values, str):
            rows.append(Row(place, line, fault=values))
        else:
            rows.append(cut_row(place, line, values) if is_cut(values) else path_row(place, line, values, media))
        if (split := name.rpartition(".")[0]) in SPLITS:
            rows[-1].columns.setdefault("split", split)
    return rows


def _read_lines(file: File) -> Iterator[str]:
    file.require_regular()
    with open_file(file.location) as stored:
        content: Any = gzip.open(stored) if file.has_suffix(".gz") else stored  # noqa: SIM115
        text = io.TextIOWrapper(content, encoding="utf-8-sig")
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(file.location, f"line {number} is over the limit of {MAX_LINE_BYTES:,} bytes.")
                yield without_nul(line, file.location)
        except UnicodeDecodeError:
            raise InputError(file.location, "is not UTF-8 text. Save it as UTF-8.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(file.location, f"is cut off, damaged or not gzip: {brief(error)}.") from None


def _json(text: str, text_column: str | None) -> dict[str, Any] | str:
    """The line's object, or why it has none."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"is not JSON: {getattr(error, 'msg', brief(error))}."
    if not isinstance(values, dict):
        return "is not a JSON object."
    return values | float_literals(text, {name: values[name] for name in values if may_be_text(name, text_column)})
