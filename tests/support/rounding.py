"""A tokenizer whose ids are its input, rounded, so that a test can choose every id and its distance from a boundary."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.core.settings import GpuSettings
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Item, Model
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec
from mtk_assets.sources.isolated import local_copy
from mtk_assets.tables.agreement import Gate
from mtk_assets.tables.format import IDS, TIME_COLUMNS
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table
from tests.support.tokenizers import producer_of

ROW = 100


class Rounder:
    def __init__(self, offset, fault=None):
        self.offset, self.fault = offset, fault

    def encode(self, batch):
        batch = self.fault(batch) if self.fault else batch
        return [Encoded(np.round(data + self.offset).astype(np.int32), data + self.offset) for data in batch]

    def distances(self, expected, ids):
        return (np.abs(expected.latents - ids) - 0.5).clip(min=0)


class Rounding(Model):
    """`offset` is added before rounding on both paths. A table made with another one is what a bug would leave.

    `fault` changes each batch of inputs on the fast path alone.
    """

    columns = (*TIME_COLUMNS, IDS)
    codebook_size = 1000
    exact_gate = Gate(distance=1e-3, latent_error=0, equal_share=0.99)
    lossy_gate = Gate(distance=0.2, latent_error=0, equal_share=0.8)

    def __init__(self, offset=0.0, version=1, precision="fp32", path="fast", fault=None):
        spec, gpu = (
            replace(ROUNDING, code_version=version),
            GpuSettings(device="cpu", precision=precision, batch_size=1),
        )
        checkpoint = Checkpoint("nowhere", Path(), {}, "digest", stand_in=True)
        super().__init__(spec, TokenizerSettings(checkpoint="nowhere", path=path), gpu, checkpoint)
        self.offset, self.fault = offset, fault

    @property
    def preprocessing(self):
        return {}

    def items(self, source):
        values = np.fromfile(local_copy(source).location)
        for index, start in enumerate(range(0, len(values), ROW)):
            yield Item(values[start : start + ROW], {"start": 2.0 * index, "duration": 2.0})

    def load(self, path, dtype):
        return Rounder(self.offset, self.fault if path == "fast" else None)

    def latent_error(self, expected, actual):
        return 0.0


class _Spec(TokenizerSpec):
    def open(self, settings, gpu, hub):
        return Rounding()


ROUNDING = _Spec(**vars(WHISPERVQ) | {"name": "rounding", "settings": TokenizerSettings})


def draw_ids(count, seed=0):
    return np.random.default_rng(seed).integers(1000, size=count)


def write_values(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.asarray(values, float).tofile(path)


def wrong_above(limit):
    """A fast-path fault, in each row that holds a value over `limit`."""
    return lambda batch: [data + (data.max() > limit) for data in batch]


def make_table(location, sources, model=None):
    """`sources` gives each file's values. They are written to the folder beside the table, named `<table>-sources`."""
    root = Path(f"{location}-sources")
    root.mkdir(parents=True, exist_ok=True)
    for name, values in sources.items():
        write_values(root / name, values)
    update_table(Table(location), root, producer_of(model or Rounding()))
    return location
