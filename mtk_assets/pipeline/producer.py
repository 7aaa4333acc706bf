"""A model and an executor, as the producer of a token table's rows."""

from functools import partial

from mtk_assets.pipeline.executors import Executor
from mtk_assets.pipeline.model import Model
from mtk_assets.tables.producer import RowProducer


def token_producer(model: Model, executor: Executor) -> RowProducer:
    return RowProducer(
        recipe=model.recipe,
        modality=model.spec.modality,
        columns=model.columns,
        limits=model.settings.limits,
        fill=partial(executor.fill, model),
        weights=model.checkpoint.label,
        upstream_check=model.upstream_check(executor),
        is_reference=model.is_reference,
    )
