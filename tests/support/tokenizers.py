"""Models for tests, and ways to disturb them and to compare their tables."""

import functools
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mtk_assets import read_table
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import GpuSettings
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline.executors import executor_for
from mtk_assets.pipeline.tokenize import token_producer


def open_model(spec, kind=None, **options):
    """Each option is a key of the spec's section, or of [gpu]. `kind` is a class to use in place of its model."""
    gpu = {key: options.pop(key) for key in list(options) if key in GpuSettings.model_fields}
    spec = replace(spec, model=f"{kind.__module__}:{kind.__name__}") if kind else spec
    return spec.open(spec.settings(**options), GpuSettings(**{"device": "cpu", "batch_size": 1} | gpu), HubClient())


speech_model = functools.partial(open_model, WHISPERVQ)


def producer_of(model, locks_devices=True):
    return token_producer(model, executor_for(model.gpu, HubClient(), locks_devices))


def network(model):
    """The encoder that the model's runs will use from now on, so that a test can damage it."""
    model.load = functools.cache(model.load)
    return model.encoder().network


def counts(encoded=0, reused=0, skipped=0, rejected=0):
    return {"encoded": encoded, "reused": reused, "skipped": skipped, "rejected": rejected}


def ids_by_source(rows):
    return {source: np.concatenate(group.ids.tolist()).tolist() for source, group in rows.groupby("source")}


def content(table):
    """All of a table's newest rows, in a form that `==` compares."""
    return pa.Table.from_pandas(read_table(table)).to_pylist()


def before_reading(model, name, action):
    """Have something happen just before one source is decoded."""
    items = model.items

    def interrupted(source):
        if source.name == name:
            action()
        return items(source)

    model.items = interrupted
    return model


def fail(error):
    raise error
