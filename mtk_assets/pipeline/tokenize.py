"""Tokenize a corpus. The command, the Python API and the assets all call this."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import Mismatch
from mtk_assets.pipeline.executors import Executor, executor_for
from mtk_assets.pipeline.model import NOT_FINITE, Model
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec
from mtk_assets.sources.inputs import find_inputs
from mtk_assets.sources.partitions import Partition, Share
from mtk_assets.tables.build import Builder, Built, RowProducer
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import Update, fill_share, update_table


def tokenize(
    spec: TokenizerSpec,
    settings: TokenizerSettings,
    gpu: GpuSettings,
    hub: HubClient,
    table: Table,
    *,
    commit: bool = False,
) -> Update:
    """Bring a table up to date with `settings.sources`. It takes the device lock, if it has anything to encode.

    With `commit`, it publishes what `tokenize_share` made, and encodes nothing.
    """
    model = _open(spec, settings, gpu, hub, needs_device=not commit)
    return update_table(
        table,
        str(settings.sources),
        token_producer(model, executor_for(gpu, hub)),
        settings.allow_shrink,
        only_commit=commit,
        retry_rejects=settings.retry_rejects,
    )


def tokenize_share(
    spec: TokenizerSpec, settings: TokenizerSettings, gpu: GpuSettings, hub: HubClient, table: Table, share: Share
) -> dict[str, Any]:
    """Encode one job's part of the corpus, and publish nothing. Such jobs run side by side, so they take no lock."""
    model = _open(spec, settings, gpu, hub)
    producer = token_producer(model, executor_for(gpu, hub, locks_devices=False))
    counts = fill_share(table, str(settings.sources), producer, share, settings.retry_rejects)
    labels = {"weights": producer.weights, "stand_in": model.recipe.stand_in, "recipe": model.recipe.digest}
    return {**counts, "shard": f"{share.number}/{share.of}", **labels}


def _open(
    spec: TokenizerSpec, settings: TokenizerSettings, gpu: GpuSettings, hub: HubClient, needs_device: bool = True
) -> Model:
    find_inputs(str(settings.sources))  # before a checkpoint is downloaded for nothing
    model = spec.open(settings, gpu, hub)
    if needs_device and gpu.device not in ("auto", "cpu") and not gpu.ray_address:
        _ = model.device  # one that is absent is an error even when there is nothing to encode
    return model


def token_producer(model: Model, executor: Executor) -> RowProducer:
    return RowProducer(
        recipe=model.recipe,
        modality=model.spec.modality,
        columns=model.columns,
        limits=model.settings.limits,
        build=partial(_build, model, executor),
        options=model.settings.read_options,
        weights=model.checkpoint.label,
        weights_from=model.checkpoint.settings,
        upstream_check=model.upstream_check(executor.lock),
        is_reference=model.is_reference,
        measures=model.measures,
    )


def _build(
    model: Model, executor: Executor, builder: Builder, partitions: list[Partition]
) -> Generator[Built, None, None]:
    """Sources are rejected for an overflow only once the recipe has given finite values for some other."""
    overflows: list[str] = []
    with closing(executor.build(model, builder, partitions)) as results:
        for built in results:
            overflows += [f"{name}: {each.cause}" for name, each in built.examples if NOT_FINITE in each.cause]
            yield built
    if overflows and not builder.cache.has_rows():
        raise Mismatch(f"{overflows[0]} No source gave any ids, so nothing was published.")
