"""The reference model on Daft's native runner: list the files, decode, encode, and write Parquet.

Decoding is a stage of its own, so Daft overlaps it with the model. It uses mtk's functions, since Daft's own readers
choose and scale frames in other ways, and the ids would differ.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

os.environ |= {"DO_NOT_TRACK": "1", "DAFT_PROGRESS_BAR": "0"}  # Daft reports its own import

import daft
import numpy as np
from daft import DataType

from benchmarks.contenders import Setup, Timing, model_for
from mtk_assets.core.devices import exact_inference
from mtk_assets.media.audio import read_audio
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.models.cosmos.chunks import chunk_pixels
from mtk_assets.models.whispervq.config import SAMPLE_RATE
from mtk_assets.pipeline.audio import window_items
from mtk_assets.sources.listing import source_at

daft.set_runner_native()

_model_calls: list[tuple[float, float]] = []  # start and end. Daft may run several at once.


def _rows_of(dtype: DataType) -> dict:
    row = DataType.struct({"start": DataType.float64(), "data": DataType.tensor(dtype)})
    return {"return_dtype": row, "use_process": False}


@daft.func(**_rows_of(DataType.uint8()))
def chunks(path: str, convention: str) -> Iterator[dict]:
    for pixels, columns, _ in chunk_pixels(source_at(*os.path.split(path)), DEFAULT_LIMITS, convention):
        yield {"start": columns["start"], "data": pixels}


@daft.func(**_rows_of(DataType.float32()))
def windows(path: str) -> Iterator[dict]:
    for item in window_items(read_audio(Path(path)), SAMPLE_RATE):
        yield {"start": item.columns["start"], "data": item.data}


def encode(setup: Setup, data: np.ndarray) -> np.ndarray:
    """The model stays in this process. A daft.cls would load it again for each query."""
    began = time.perf_counter()
    (result,) = model_for(setup).reference().encode([data])
    _model_calls.append((began, time.perf_counter()))
    return result.ids.ravel()


def tokenize(setup: Setup, media: Path, out: Path) -> Timing:
    model_for(setup).reference()  # before Daft's threads ask for it
    _model_calls.clear()
    began = time.perf_counter()

    model = daft.func(lambda data: encode(setup, data), return_dtype=DataType.list(DataType.int32()), use_process=False)
    source, item = daft.col("source"), daft.col("item")
    files = daft.from_glob_path(f"{media}/*").select(source=daft.col("path").replace("file://", "")).into_batches(1)
    is_video = model_for(setup).spec.modality == "video"
    items = files.select(source, item=chunks(source, setup.case) if is_video else windows(source))
    with exact_inference():  # its switches are global, so one thread's end must not turn TF32 on for another
        items.select(source, start=item["start"], ids=model(item["data"])).write_parquet(str(out))
    seconds = time.perf_counter() - began

    waited, busy_until = 0.0, began
    for start, end in sorted(_model_calls):
        waited, busy_until = waited + max(start - busy_until, 0), max(busy_until, end)
    return Timing(out, seconds, waited)
