"""The `video` group."""

from functools import partial
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.checkpoints import checkpoint_asset
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable, sources_asset, table_metadata, tokens_asset
from mtk_assets.assets.watch import Watch
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import MtkError
from mtk_assets.models.cosmos.checkpoint import find_cosmos, layout
from mtk_assets.models.cosmos.settings import CODE_VERSION, VideoSettings
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Run

GROUP = "video"


def video_table(settings: VideoSettings) -> TokenTable | None:
    factory = "mtk_assets.models.cosmos.tokenizer:CosmosTokenizer"
    return TokenTable("cosmos_tokens", "video", settings.sources, settings, factory) if settings.sources else None


def video_inputs(settings: VideoSettings, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    if not (tokens := video_table(settings)):
        return {}
    return {
        "cosmos_checkpoint": watch.checkpoint(settings.checkpoint, settings.revision, layout()),
        "video_sources": watch.sources(tokens.root, tokens.kind),
        "frame_sets": [settings.convention, settings.allow_shrink, vars(settings.limits)],
        "cosmos_tokens": tokens.inputs(gpu),
    }


def video_assets(settings: VideoSettings) -> list[dg.AssetsDefinition]:
    if not (tokens := video_table(settings)):
        return []

    @dg.asset(group_name=GROUP, deps=["video_sources"], kinds={"parquet"}, code_version=str(CODE_VERSION))
    def frame_sets(context: dg.AssetExecutionContext, storage: Storage) -> dg.MaterializeResult:
        """The times and size of each chunk's eight frames. It stores no pixels."""
        from mtk_assets.models.cosmos.frame_sets import FrameSets
        from mtk_assets.models.cosmos.previews import contact_sheet
        from mtk_assets.tables.table import Table
        from mtk_assets.tables.update import update_table

        with reported(context):
            table = Table(storage.location("frame_sets"))
            scanner = partial(tokens.sources, storage)  # so that the two tables hash each file once between them
            run = update_table(table, tokens.root, FrameSets(settings), settings.allow_shrink, scanner=scanner)
            metadata = table_metadata(table, run)
            if sheet := contact_sheet(table, run.manifest, settings):
                metadata["contact_sheet"] = dg.MetadataValue.md(sheet)
        return dg.MaterializeResult(data_version=dg.DataVersion(run.manifest.digest), metadata=metadata)

    def reconstruct(table: "Table", run: "Run", gpu: Gpu, hub: Hub) -> dict[str, Any]:
        from mtk_assets.models.cosmos.previews import reconstruction

        try:  # tokenizing never downloads the decoder, and never fails for want of it
            decoder = find_cosmos(settings, hub.client().with_offline(True), "decoder")
            made = reconstruction(table, run.manifest, settings, decoder, gpu.device)
        except MtkError as error:
            return {"reconstruction": f"None, for want of a decoder.jit that runs. {error}"}
        return {"reconstruction": dg.MetadataValue.md(made[0]), "psnr_db": round(made[1], 2)} if made else {}

    return [
        checkpoint_asset(
            "cosmos_checkpoint", GROUP, "The Cosmos DV8x16x16 encoder, by its digest.", partial(find_cosmos, settings)
        ),
        sources_asset("video_sources", GROUP, "The video files and folders of frames.", tokens),
        frame_sets,
        tokens_asset(
            tokens,
            GROUP,
            "Cosmos ids, one row for each chunk of eight frames.",
            deps=["frame_sets", "cosmos_checkpoint"],
            code_version=CODE_VERSION,
            illustrate=reconstruct,
        ),
    ]
