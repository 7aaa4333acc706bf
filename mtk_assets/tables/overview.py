"""What a page shows of a table: a preview, the share of its codes in use, and its rejects by cause."""

import re
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table

# The preview must fit some 50 characters of the page.
PREVIEW_COLUMNS = ("source", "start", "ids", "frame_times")
PREVIEW_ROWS, PREVIEW_VALUES, PREVIEW_LETTERS = 5, 2, 20
COUNTED_IDS = 10_000_000  # hundreds for each code, so a larger table would hardly show more in use


@dataclass(frozen=True)
class Overview:
    schema: pa.Schema
    preview: list[dict[str, Any]]
    codebook_share: float | None

    @property
    def preview_types(self) -> dict[str, str]:
        return {field.name: str(field.type) for field in self.schema if field.name in PREVIEW_COLUMNS}


def overview(table: Table, manifest: Manifest) -> Overview:
    first = next(parts := table.parts(manifest))
    rows = islice((row for part in chain([first], parts) for row in part[:PREVIEW_ROWS].to_pylist()), PREVIEW_ROWS)
    preview = [{name: _short(value) for name, value in row.items() if name in PREVIEW_COLUMNS} for row in rows]
    if not (size := manifest.recipe.codebook_size):
        return Overview(first.schema, preview, None)
    used, counted = np.zeros((manifest.recipe.codebooks, size), bool), 0
    for part in table.parts(manifest, ["ids"]):
        ids = pc.list_flatten(part["ids"]).to_numpy()
        used[np.arange(len(used)), ids.reshape(-1, len(used))] = True
        if (counted := counted + len(ids)) >= COUNTED_IDS:
            break
    return Overview(first.schema, preview, float(used.mean()))


def _short(value: Any) -> Any:
    if isinstance(value, list):
        rest = f" … ({len(value)})" if len(value) > PREVIEW_VALUES else ""
        return ", ".join(str(_short(item)) for item in value[:PREVIEW_VALUES]) + rest
    if isinstance(value, str) and len(value) > PREVIEW_LETTERS:
        return f"…{value[1 - PREVIEW_LETTERS :]}"
    return round(value, 3) + 0.0 if isinstance(value, float) else value


SHOWN_SOURCES = 3


@dataclass
class Cause:
    text: str
    count: int = 0
    sources: list[str] = field(default_factory=list)  # the first few


def rejects_by_cause(rejects: pa.Table) -> list[Cause]:
    """The commonest first. Causes that differ only in their numbers are one, with N for each number."""
    causes: dict[str, Cause] = {}
    for batch in rejects.select(["source", "cause"]).to_batches(10_000):
        for row in batch.to_pylist():
            pattern = re.sub(r"\b[0-9]+([.,x][0-9]+)*", "N", row["cause"])
            cause = causes.setdefault(pattern, Cause(row["cause"]))
            if cause.text != row["cause"]:
                cause.text = pattern
            cause.count += 1
            if cause.count <= SHOWN_SOURCES:
                cause.sources.append(row["source"])
    return sorted(causes.values(), key=lambda cause: -cause.count)
