"""What the UI shows of a table, at a cost that does not grow with it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table

PREVIEW_ROWS, PREVIEW_VALUES = 5, 6
COUNTED_IDS = 10_000_000  # hundreds for each code, so a larger table would hardly show more in use


@dataclass(frozen=True)
class Overview:
    schema: pa.Schema
    preview: list[dict[str, Any]]
    codebook_share: float | None


def overview(table: Table, manifest: Manifest) -> Overview:
    first = next(table.parts(manifest))
    preview = [{name: _short(value) for name, value in row.items()} for row in first.slice(0, PREVIEW_ROWS).to_pylist()]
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
    return round(value, 3) if isinstance(value, float) else value
