"""One contender's process in benchmarks/tokenizers.py, which keeps its model from one request to the next."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks import measure
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CodePath, GpuSettings
from mtk_assets.models.benchmark import CASES
from mtk_assets.models.registry import spec_named
from mtk_assets.pipeline import executors
from mtk_assets.pipeline.loop import Loop
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.tokenize import token_producer
from mtk_assets.sources.listing import source_at
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table


class Setup(NamedTuple):
    case: str
    checkpoint: Path
    path: CodePath
    device: str
    batch_size: int


class Timing(NamedTuple):
    parquet: Path
    seconds: float  # without the check
    wait_seconds: float
    check_seconds: float = 0.0


@functools.cache
def model_for(setup: Setup) -> Model:
    gpu = GpuSettings(device=setup.device, batch_size=setup.batch_size if setup.path == "fast" else 1)
    spec = spec_named(CASES[setup.case].model)
    own = {"convention": setup.case} if spec.modality == "video" else {}
    model = spec.open(spec.settings(checkpoint=setup.checkpoint, path=setup.path, **own), gpu, HubClient())
    model.load = functools.cache(model.load)  # a run would drop its encoders at its end
    return model


def flops_per_id(setup: Setup, file: Path) -> Iterator[float]:
    """Counted on the file's first item, once the model is warm."""
    model = model_for(setup).with_kernel("plain")  # torch counts only its own operators
    del model.load
    (first, *_), encoder = model.items(source_at(file.parent, file.name)), model.encoder()
    with measure.flop_counter() as counter:
        (result,) = encoder.encode([first.data])
    yield counter.get_total_flops() / result.ids.size


def timed_run(model: Model, media: Path, out: Path) -> Timing:
    """The product's own run, with an eye on its loop."""
    loops: list[Loop] = []
    producer = token_producer(model, executors.LocalExecutor(hub=HubClient()))
    with mock.patch.object(executors, "Loop", lambda *args: loops.append(Loop(*args)) or loops[-1]):
        update = update_table(Table(out), media, producer)
    (loop,) = loops
    return Timing(
        out / "current", update.seconds - loop.verifier.seconds, loop.feeder.wait_seconds, loop.verifier.seconds
    )


def run_mtk(setup: Setup, media: Path, out: Path) -> Iterator[Timing]:
    yield timed_run(model_for(setup), media, out)


def run_daft(setup: Setup, media: Path, out: Path) -> Iterator[Timing]:
    from benchmarks.daft_pipeline import tokenize  # only this contender's process has Daft

    yield tokenize(setup, media, out)
