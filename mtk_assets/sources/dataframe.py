"""Take a DataFrame as a manifest, by saving it as one. Then workers and later exports can read it too."""

import contextlib
import os
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from mtk_assets.core.files import set_credentials_aside
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.parquet import BASE

if TYPE_CHECKING:
    import pandas as pd

SAVED = "cache/dataframe.parquet"


def save_manifest(frame: "pd.DataFrame", store: Store) -> str:
    """Returns where it is. Its relative paths start from the working folder."""
    plain = frame.rename(columns=str).map(lambda cell: os.fspath(cell) if isinstance(cell, os.PathLike) else cell)
    plain = plain.map(lambda cell: set_credentials_aside(cell) if isinstance(cell, str) else cell)
    try:
        rows = pa.Table.from_pandas(plain, preserve_index=any(frame.index.names))
        pq.write_table(rows.replace_schema_metadata({BASE: os.getcwd()}), sink := pa.BufferOutputStream())
    except (pa.ArrowException, ValueError) as error:
        cause = brief(Exception("; ".join(map(str, error.args))))  # Arrow names the column in its second argument
        raise InputError("the DataFrame", f"cannot be a manifest: {cause}. Give each column one type.") from None
    data = sink.getvalue().to_pybytes()
    with contextlib.suppress(FileNotFoundError):
        if store.read(SAVED) == data:
            return store.where(SAVED)
    store.write(SAVED, data)
    return store.where(SAVED)
