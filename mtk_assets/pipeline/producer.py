"""A model and an executor, as the producer of a token table's rows."""

from functools import partial

from mtk_assets.errors import Mismatch
from mtk_assets.pipeline.executors import Executor
from mtk_assets.pipeline.model import NOT_FINITE, Model
from mtk_assets.sources.source import Source
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.producer import RowProducer


def token_producer(model: Model, executor: Executor) -> RowProducer:
    return RowProducer(
        recipe=model.recipe,
        modality=model.spec.modality,
        columns=model.columns,
        limits=model.settings.limits,
        fill=partial(_fill, model, executor),
        options=model.settings.read_options,
        weights=model.checkpoint.label,
        upstream_check=model.upstream_check(executor.lock),
        is_reference=model.is_reference,
    )


def _fill(model: Model, executor: Executor, cache: Cache, run: str, sources: list[Source]) -> None:
    """Sources are rejected for an overflow only once the recipe has given finite values for some other."""
    executor.fill(model, cache, run, sources)
    cache.refresh()
    if not any(outcome.rows for outcome in cache.outcomes.values()):
        for source in sources:
            if (outcome := cache.outcomes.get(source.digest)) and NOT_FINITE in (outcome.cause or ""):
                raise Mismatch(f"{source.name}: {outcome.cause} No source gave any ids, so nothing was published.")
