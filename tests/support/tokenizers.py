"""Tokenizers for tests, and ways to disturb them and to compare their tables."""

import numpy as np
import pyarrow as pa

from mtk_assets import read_table
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import GpuSettings
from mtk_assets.models.whispervq.settings import SpeechSettings
from mtk_assets.models.whispervq.tokenizer import WhisperVQTokenizer


def speech_tokenizer(kind=WhisperVQTokenizer, **options):
    gpu = {key: options.pop(key) for key in list(options) if key in GpuSettings.model_fields}
    return kind(SpeechSettings(**options), GpuSettings(**{"device": "cpu", "batch_size": 1} | gpu), HubClient())


def counts(encoded=0, reused=0, skipped=0, rejected=0):
    return {"encoded": encoded, "reused": reused, "skipped": skipped, "rejected": rejected}


def ids_by_source(rows):
    return {source: np.concatenate(group.ids.tolist()).tolist() for source, group in rows.groupby("source")}


def content(table):
    """All of a table's newest rows, in a form that `==` compares."""
    return pa.Table.from_pandas(read_table(table)).to_pylist()


def before_reading(tokenizer, name, action):
    """Have something happen just before one source is decoded."""
    items = tokenizer.items

    def interrupted(source):
        if source.name == name:
            action()
        return items(source)

    tokenizer.items = interrupted
    return tokenizer


def fail(error):
    raise error
