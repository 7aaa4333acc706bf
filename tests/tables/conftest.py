from pathlib import Path

import pytest

from mtk_assets.settings import GpuSettings
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table
from mtk_assets.whispervq.settings import SpeechSettings
from mtk_assets.whispervq.tokenizer import whispervq_tokenizer
from mtk_resources import Hub
from tests.clips import write_wav


@pytest.fixture
def speech(whispervq_checkpoint):
    """Make a speech tokenizer."""

    def make(checkpoint=whispervq_checkpoint, path="fast", **gpu):
        settings = SpeechSettings(checkpoint=checkpoint, path=path)
        return whispervq_tokenizer(settings, GpuSettings(device="cpu", **gpu), Hub())

    return make


@pytest.fixture
def update(speech):
    """Tokenize the folder `in`, which starts with three recordings of mixed length, into `out`."""
    for number, name in enumerate("abc"):
        write_wav(f"in/{name}.wav", seconds=0.31 + 0.4 * number, seed=number)

    def run(tokenizer=None, out="out", **options):
        return update_table(Table(out), Path("in"), tokenizer or speech(), **options)

    return run
