"""The `training` group."""

from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable
from mtk_assets.assets.watch import Watch
from mtk_assets.core.locks import device_lock
from mtk_assets.dataset.settings import CODE_VERSION, Format, TrainingSettings
from mtk_assets.errors import CheckFailed
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.dataset.spelling import Stream
    from mtk_assets.tables.table import Table

TEXT_FILES = r"(?is).*\.(txt|srt|vtt|csv|tsv|json|jsonl)(\.gz)?"  # all that may hold a text or a column
DESCRIPTIONS = {
    "energon": "WebDataset shards for Megatron-Energon",
    "megatron": "The .bin and .idx files that Megatron's pretrain_gpt.py reads",
    "parquet": "Parquet shards for Hugging Face datasets",
}


def training_inputs(settings: TrainingSettings, tables: list[TokenTable], watch: Watch) -> dict[str, object]:
    roots = sorted({tokens.root for tokens in tables})
    texts = [watch.matching(root, TEXT_FILES) for root in roots]
    return {f"{format}_dataset": [settings.model_dump(mode="json"), texts] for format in _formats(settings)}


def training_assets(settings: TrainingSettings, tables: list[TokenTable]) -> list[dg.AssetsDefinition]:
    return [_dataset_asset(settings.for_format(format), tables) for format in _formats(settings) if tables]


def _formats(settings: TrainingSettings) -> list[Format]:
    return ["energon"] if settings.format == "energon" else ["energon", settings.format]


def _dataset_asset(settings: TrainingSettings, tables: list[TokenTable]) -> dg.AssetsDefinition:
    name = f"{settings.format}_dataset"
    reads_back = dg.AssetCheckSpec(
        "loads_through_data_module" if settings.format == "energon" else "reads_back",
        asset=name,
        blocking=True,
        description="Read back, the samples hold each id of the tables once, in order. If not, nothing is published.",
    )

    @dg.asset(
        name=name,
        description=f"{DESCRIPTIONS[settings.format]}: each source's text, and its ids in every stream.",
        group_name="training",
        deps=[tokens.name for tokens in tables],
        kinds={"pytorch", "file"},
        code_version=str(CODE_VERSION),
        pool="gpu",
        check_specs=[reads_back],
    )
    def dataset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        from mtk_assets.dataset.export import export, usable_link

        with reported(context):
            link = usable_link(settings.location(settings.format, storage.location))  # before hours of tokenizing
            streams: dict[Stream, Table] = {}
            for tokens in tables:
                yield from tokens.upstream(context, storage, gpu, hub)
                streams[tokens.spec.section] = storage.table(tokens.name)
            try:
                with device_lock("cpu"):
                    made = export(streams, link, settings, hub.client())
            except CheckFailed as error:
                yield dg.AssetCheckResult(passed=False, description=str(error))
                raise
        samples = sum(made.info.samples.values())
        weights = "stand-in" if made.info.stand_in else "as in the tables"
        yield dg.MaterializeResult(
            data_version=dg.DataVersion(made.info.digest),
            metadata={"dagster/uri": str(link), "dagster/row_count": samples, "weights": weights, **made.summary},
            # A version gets its name only once it has passed.
            check_results=[dg.AssetCheckResult(passed=True, description=f"All {samples:,} samples match the tables.")],
        )

    return dataset
