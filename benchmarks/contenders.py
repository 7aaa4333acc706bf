"""One contender's process in benchmarks/tokenizers.py, which keeps its model from one request to the next."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CodePath, GpuSettings
from mtk_assets.models.cosmos.settings import VideoSettings
from mtk_assets.models.cosmos.tokenizer import CosmosTokenizer
from mtk_assets.models.whispervq.settings import SpeechSettings
from mtk_assets.models.whispervq.tokenizer import WhisperVQTokenizer
from mtk_assets.pipeline.model import Tokenizer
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
def tokenizer_for(setup: Setup) -> Tokenizer:
    gpu = GpuSettings(device=setup.device, batch_size=setup.batch_size if setup.path == "fast" else 1)
    given = {"checkpoint": setup.checkpoint, "path": setup.path}
    if measure.CASES[setup.case].model == "cosmos":
        tokenizer = CosmosTokenizer(VideoSettings(**given, convention=setup.case), gpu, HubClient())
    else:
        tokenizer = WhisperVQTokenizer(SpeechSettings(**given), gpu, HubClient())
    tokenizer.takes_turns = False  # the end of a turn would unload a GPU's models
    return tokenizer


def flops_per_id(setup: Setup, file: Path) -> Iterator[float]:
    """Counted on the file's first item, once the model is warm."""
    tokenizer = tokenizer_for(setup)
    first, *_ = tokenizer.items(source_at(file.parent, file.name))
    with measure.flop_counter() as counter:
        (result,) = tokenizer.encode([first.data])
    yield counter.get_total_flops() / result.ids.size


def run_mtk(setup: Setup, media: Path, out: Path) -> Iterator[Timing]:
    tokenizer = tokenizer_for(setup)
    run = update_table(Table(out), media, tokenizer)
    check = tokenizer.loop.check.seconds
    yield Timing(out / "current", run.seconds - check, tokenizer.loop.wait_seconds, check)


def run_daft(setup: Setup, media: Path, out: Path) -> Iterator[Timing]:
    from benchmarks.daft_pipeline import tokenize  # only this contender's process has Daft

    yield tokenize(setup, media, out)
