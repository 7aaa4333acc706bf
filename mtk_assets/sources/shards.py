"""Shards, whatever their format: the rows of each, and its members' bytes."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from mtk_assets.core.digests import Fault
from mtk_assets.core.files import File
from mtk_assets.errors import InputError
from mtk_assets.sources.layouts import parquet, tar
from mtk_assets.sources.source import Cue, Member, Modality, Row, Span

INDEX_VERSION = 5  # raised when the same shard gives other rows


def index_shard(modality: Modality, media_column: str | None, file: File) -> str | Fault:
    """Its rows as JSON, for a memo."""
    try:
        file.require_regular()
    except InputError as error:
        return error
    try:  # an InputError from here on, such as for an unclear media column, stops the run
        rows = _layout(file).index(file, modality, media_column)
        file.require_unchanged()
    except OSError as error:
        return error
    return json.dumps([[getattr(row, name) for name in Row.__slots__] for row in rows])


def shard_rows(index: str) -> Iterator[Row]:
    for fields in json.loads(index):
        row = Row(*fields)
        row.member = row.member and Member(*row.member)
        row.span = row.span and Span(*row.span)
        row.subtitles = row.subtitles and {name: [Cue(*cue) for cue in cues] for name, cues in row.subtitles.items()}
        yield row


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """The bytes of members that are in order. Finish with each before asking for the next."""
    return _layout(file).extract(file, members)


def _layout(file: File) -> Any:
    return parquet if file.has_suffix(".parquet") else tar
