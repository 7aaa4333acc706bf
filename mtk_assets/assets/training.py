"""The `training` group."""

from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable
from mtk_assets.assets.watch import Watch
from mtk_assets.core.locks import device_lock
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.errors import CheckFailed
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.dataset.spelling import Stream
    from mtk_assets.tables.table import Table


def training_inputs(settings: TrainingSettings, tables: list[TokenTable], watch: Watch) -> dict[str, object]:
    roots = sorted({tokens.root for tokens in tables}) if settings.text else []
    texts = [watch.matching(root, r".*\.(txt|TXT)|metadata\.(csv|jsonl)") for root in roots]
    return {"energon_dataset": [settings.model_dump(mode="json"), texts]}


def training_assets(settings: TrainingSettings, tables: list[TokenTable]) -> list[dg.AssetsDefinition]:
    if not tables:
        return []

    loads = dg.AssetCheckSpec(
        "loads_through_data_module",
        asset="energon_dataset",
        blocking=True,
        description="AVLMDataModule yields each id of the tables once, in order. If not, nothing is published.",
    )

    @dg.asset(
        group_name="training",
        deps=[tokens.name for tokens in tables],
        kinds={"pytorch", "file"},
        code_version=str(CODE_VERSION),
        pool="gpu",
        check_specs=[loads],
    )
    def energon_dataset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        """WebDataset shards for Megatron-Energon: each source's text, then its ids in every stream, by time."""
        from mtk_assets.dataset.export import export, usable_link

        with reported(context):
            link = usable_link(settings.out or storage.location("energon_dataset"))  # before hours of tokenizing
            streams: dict[Stream, Table] = {}
            for tokens in tables:
                yield from tokens.upstream(context, storage, gpu, hub)
                streams[tokens.spec.section] = storage.table(tokens.name)
            try:
                with device_lock("cpu"):
                    made = export(streams, link, settings)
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

    return [energon_dataset]
