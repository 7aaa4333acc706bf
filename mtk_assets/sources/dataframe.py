"""Take a DataFrame or a Hugging Face Dataset as a corpus, by saving it where workers can read it."""

import contextlib
import os
import re
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from mtk_assets.core.files import set_credentials_aside
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.parquet import BASE

if TYPE_CHECKING:
    import pandas as pd

SAVED = "cache/dataframe.parquet"
SAVED_SHARDS = "cache/dataset"
SHARD_BYTES = 64 << 20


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
    _write_if_changed(store, SAVED, sink.getvalue().to_pybytes())
    return store.where(SAVED)


def save_dataset(dataset: Any, store: Store) -> str:
    """Returns the folder of its Parquet shards. Its audio is copied as it is stored, and none is decoded."""
    names, pending = list[str](), list[pa.Table]()

    def save() -> None:
        rows = pa.concat_tables(pending, promote_options="default")
        if dataset.split and "split" not in rows.column_names:
            rows = rows.append_column("split", pa.repeat(re.split(r"[\[+]", str(dataset.split))[0], len(rows)))
        pq.write_table(rows.replace_schema_metadata({BASE: os.getcwd()}), sink := pa.BufferOutputStream(), 32)
        names.append(f"part-{len(names):06d}.parquet")
        _write_if_changed(store, f"{SAVED_SHARDS}/{names[-1]}", sink.getvalue().to_pybytes())
        pending.clear()

    size = 0
    for batch in dataset.with_format("arrow").iter(batch_size=32):
        pending.append(batch)
        if (size := size + batch.nbytes) >= SHARD_BYTES:
            save()
            size = 0
    if pending:
        save()
    if not names:
        raise InputError("the Dataset", "has no rows.")
    for name in set(store.names(SAVED_SHARDS)) - set(names):
        store.remove(f"{SAVED_SHARDS}/{name}")
    return store.where(SAVED_SHARDS)


def _write_if_changed(store: Store, name: str, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        if store.read(name) == data:
            return
    store.write(name, data)
