"""Read ids to compare: a version of a token table, or a file that another implementation wrote."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.core.files import decode_text, is_url
from mtk_assets.errors import InputError, brief
from mtk_assets.models.cosmos.text import from_text
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table

MAX_FILE_BYTES = 64 << 20


class Row(NamedTuple):
    number: int  # the table's `index`
    start: float | None  # seconds
    ids: np.ndarray


@dataclass(frozen=True)
class Entry:
    digest: str
    part: str
    offset: int
    rows: int


class TableIds:
    """A version's ids by source. It holds only a few parts in memory."""

    def __init__(self, table: Table, manifest: Manifest) -> None:
        if manifest.recipe.codebook_size is None:
            raise InputError(table.store.location, f"is a {manifest.recipe.name} table, which has no ids.")
        self.table, self.manifest = table, manifest
        self.sources: dict[str, Entry] = {}
        for part, rows in zip(manifest.parts, table.parts(manifest, ["source", "digest"]), strict=True):
            offset = 0
            counted = rows.group_by(["source", "digest"], use_threads=False).aggregate([([], "count_all")])
            for source, digest, count in zip(*counted.to_pydict().values(), strict=True):
                self.sources[source] = Entry(digest, part, offset, count)
                offset += count
        self._part = lru_cache(maxsize=4)(self._read_part)

    @property
    def label(self) -> str:
        return f"{self.table.store.location}@{self.manifest.version}"

    def rows(self, source: str, codebooks: int | None = None) -> list[Row]:
        """With `codebooks`, only that many ids of each frame."""
        entry = self.sources[source]
        rows = self._part(entry.part).slice(entry.offset, entry.rows)
        ends = np.cumsum(pc.list_value_length(rows["ids"]).to_numpy())
        ids = np.split(pc.list_flatten(rows["ids"]).to_numpy(), ends[:-1])
        ids = [row.reshape(-1, self.manifest.recipe.codebooks)[:, :codebooks].ravel() for row in ids]
        return list(map(Row, rows["index"].to_pylist(), rows["start"].to_pylist(), ids))

    def _read_part(self, part: str) -> pa.Table:
        return next(self.table.parts(self.manifest.model_copy(update={"parts": [part]}), ["index", "start", "ids"]))


def open_ids(name: str) -> TableIds | list[Row]:
    """A file of ids, a table, or TABLE@VERSION."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return read_id_file(path)
    match = None if path.exists() else re.fullmatch(r"(.+)@([0-9]{1,9})", name)
    location, version = (match[1], int(match[2])) if match else (name, None)
    if not is_url(location) and not Path(location).expanduser().exists():
        raise InputError(location, "no such file or table.")
    table = Table(location)
    return TableIds(table, table.manifest(version))


def read_id_file(file: Path) -> list[Row]:
    """JSON as an audio tokenizer's command prints it, a JSON list, or text as `mtk cosmos encode` writes."""
    text = _read(file)
    chunks = [_from_json(file, text).ravel()] if text.startswith(("{", "[")) else from_text(text, file)
    return [Row(number, None, ids) for number, ids in enumerate(chunks)]


def read_frames(file: Path, codebooks: int | None) -> np.ndarray:
    """A JSON file's ids as (frames, codebooks). `codebooks` is for a flat list that has no grid."""
    ids = _from_json(file, _read(file))
    if ids.ndim == 2:
        return ids
    if not codebooks:
        raise InputError(file, 'has no "grid" that says how many ids make a frame. Give --codebooks.')
    if len(ids) % codebooks:
        raise InputError(file, f"has {len(ids)} ids, which do not fill frames of {codebooks}.")
    return ids.reshape(-1, codebooks)


def _read(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(file, f"is over {MAX_FILE_BYTES >> 20} MiB. Give so many ids as a table.")
    return decode_text(data, file).strip()


def _from_json(file: Path, text: str) -> np.ndarray:
    """Flat, or (frames, codebooks) where the file has a grid or a list for each frame."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(file, f"is not valid JSON: {brief(error)}.") from None
    fields = value if isinstance(value, dict) else {"ids": value}
    ids, grid = fields.get("ids"), fields.get("grid")
    if isinstance(ids, list) and ids and all(isinstance(frame, list) for frame in ids):
        if len(set(map(len, ids))) > 1:
            raise InputError(file, "has frames of unequal length.")
        ids, grid = [one for frame in ids for one in frame], [len(ids), len(ids[0])]
    if not isinstance(ids, list) or not ids:
        raise InputError(file, 'holds no ids. It should read {"count": N, "ids": [...]}.')
    for position, one in enumerate(ids):
        if type(one) not in (int, float) or not 0 <= one < 2**31 or one % 1:
            raise InputError(file, f"has {json.dumps(one)[:40]} at position {position}, which is not an id.")
    if fields.get("count", len(ids)) != len(ids):
        raise InputError(file, f"says that its count is {json.dumps(fields['count'])[:40]}, but holds {len(ids)} ids.")
    match grid:
        case [int(frames), int(codebooks)] if frames > 0 and frames * codebooks == len(ids):
            return np.array(ids, np.int64).reshape(frames, codebooks)
        case [_, _]:
            raise InputError(file, f"says that its grid is {json.dumps(grid)[:40]}, but holds {len(ids)} ids.")
    return np.array(ids, np.int64)
