"""The `training` group."""

from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets import reported
from mtk_assets.cosmos.settings import VideoSettings
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.errors import CheckFailed
from mtk_assets.tables.assets import gpu_settings
from mtk_assets.whispervq.settings import SpeechSettings
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.dataset.format import Stream
    from mtk_assets.tables.table import Table


def training_assets(
    settings: TrainingSettings, video: VideoSettings, speech: SpeechSettings
) -> list[dg.AssetsDefinition]:
    deps = [name for name, group in (("cosmos_tokens", video), ("whispervq_tokens", speech)) if group.sources]
    if not deps:
        return []

    def current_tables(storage: Storage, gpu: Gpu, hub: Hub) -> dict["Stream", "Table"]:
        """Brought up to date as their own assets do it, so that this one can run alone."""
        from mtk_assets.cosmos.tokenizer import cosmos_tokenizer
        from mtk_assets.tables.table import Table
        from mtk_assets.tables.update import update_table
        from mtk_assets.whispervq.tokenizer import whispervq_tokenizer

        tables: dict[Stream, Table] = {}
        if video.sources:
            tables["video"] = table = Table(storage.location("cosmos_tokens"))
            update_table(table, video.sources, cosmos_tokenizer(video, gpu_settings(gpu), hub), video.allow_shrink)
        if speech.sources:
            tables["speech"] = table = Table(storage.location("whispervq_tokens"))
            update_table(
                table, speech.sources, whispervq_tokenizer(speech, gpu_settings(gpu), hub), speech.allow_shrink
            )
        return tables

    loads = dg.AssetCheckSpec(
        "loads_through_data_module",
        asset="energon_dataset",
        blocking=True,
        description="AVLMDataModule yields each id of the tables once, in order. If not, nothing is published.",
    )

    @dg.asset(
        group_name="training",
        deps=deps,
        kinds={"pytorch", "file"},
        code_version=str(CODE_VERSION),
        pool="gpu",
        check_specs=[loads],
    )
    def energon_dataset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        """WebDataset shards for Megatron-Energon: each source's text, then its video and speech ids by time."""
        from mtk_assets.dataset.export import export, usable_link

        with reported(context):
            link = usable_link(settings.out or storage.location("energon_dataset"))  # before hours of tokenizing
            tables = current_tables(storage, gpu, hub)
            try:
                made = export(tables, link, settings)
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
