"""The `video` group."""

from functools import partial
from typing import TYPE_CHECKING

import dagster as dg

from mtk_assets.assets import reported
from mtk_assets.checkpoints.assets import checkpoint_asset
from mtk_assets.cosmos.checkpoint import find_cosmos
from mtk_assets.cosmos.settings import CODE_VERSION, VideoSettings
from mtk_assets.settings import GpuSettings
from mtk_assets.tables.assets import sources_asset, table_metadata, tokens_asset
from mtk_resources import Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.tables.tokenizer import Tokenizer

GROUP = "video"


def video_assets(settings: VideoSettings) -> list[dg.AssetsDefinition]:
    if (root := settings.sources) is None:
        return []

    @dg.asset(group_name=GROUP, deps=["video_sources"], kinds={"parquet"}, code_version=str(CODE_VERSION))
    def frame_sets(context: dg.AssetExecutionContext, storage: Storage) -> dg.MaterializeResult:
        """The times and size of each chunk's eight frames. It stores no pixels."""
        from mtk_assets.cosmos.frame_sets import FrameSets
        from mtk_assets.tables.table import Table
        from mtk_assets.tables.update import update_table

        with reported(context):
            table = Table(storage.location("frame_sets"))
            run = update_table(table, root, FrameSets(settings.convention), settings.allow_shrink)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(run.manifest.digest), metadata=table_metadata(table, run)
        )

    def tokenizer(gpu: GpuSettings, hub: Hub) -> "Tokenizer":
        from mtk_assets.cosmos.tokenizer import cosmos_tokenizer

        return cosmos_tokenizer(settings, gpu, hub)

    return [
        checkpoint_asset(
            "cosmos_checkpoint", GROUP, "The Cosmos DV8x16x16 encoder, by its digest.", partial(find_cosmos, settings)
        ),
        sources_asset(
            "video_sources", GROUP, "The video files and folders of frames.", root, "video", table="cosmos_tokens"
        ),
        frame_sets,
        tokens_asset(
            "cosmos_tokens",
            GROUP,
            "Cosmos ids, one row for each chunk of eight frames.",
            deps=["frame_sets", "cosmos_checkpoint"],
            root=root,
            settings=settings,
            tokenizer=tokenizer,
            code_version=CODE_VERSION,
        ),
    ]
