"""What the `video` group has beyond any tokenizer's assets: `frame_sets`, and images on the pages."""

from functools import partial
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable, table_metadata, tokenizer_assets, tokenizer_inputs
from mtk_assets.assets.watch import Watch
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import MtkError
from mtk_assets.models.cosmos.checkpoint import find_decoder
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Update


def video_inputs(tokens: TokenTable, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    settings = tokens.settings
    frame_sets = [settings.convention, settings.allow_shrink, vars(settings.limits)]
    return tokenizer_inputs(tokens, gpu, watch) | {"frame_sets": frame_sets}


def video_assets(tokens: TokenTable) -> list[dg.AssetsDefinition]:
    spec, settings = tokens.spec, tokens.settings

    @dg.asset(
        group_name=spec.section, deps=[spec.sources_asset], kinds={"parquet"}, code_version=str(spec.code_version)
    )
    def frame_sets(context: dg.AssetExecutionContext, storage: Storage) -> dg.MaterializeResult:
        """The times and size of each chunk's eight frames. It stores no pixels."""
        from mtk_assets.models.cosmos.frame_sets import frame_set_producer
        from mtk_assets.models.cosmos.previews import contact_sheet
        from mtk_assets.tables.update import update_table

        with reported(context):
            table = storage.table("frame_sets")
            scanner = partial(tokens.sources, storage)  # so that the two tables hash each file once between them
            run = update_table(table, tokens.root, frame_set_producer(settings), settings.allow_shrink, scanner=scanner)
            metadata = table_metadata(table, run)
            if sheet := contact_sheet(table, run.manifest, settings):
                metadata["contact_sheet"] = dg.MetadataValue.md(sheet)
        return dg.MaterializeResult(data_version=dg.DataVersion(run.manifest.digest), metadata=metadata)

    def reconstruct(table: "Table", run: "Update", gpu: Gpu, hub: Hub) -> dict[str, Any]:
        from mtk_assets.models.cosmos.previews import reconstruction

        try:  # tokenizing never downloads the decoder, and never fails for want of it
            decoder = find_decoder(settings, hub.client().with_offline(True))
            made = reconstruction(table, run.manifest, settings, decoder, gpu.device)
        except MtkError as error:
            return {"reconstruction": f"None, for want of a decoder.jit that runs. {error}"}
        return {"reconstruction": dg.MetadataValue.md(made[0]), "psnr_db": round(made[1], 2)} if made else {}

    return [*tokenizer_assets(tokens, after="frame_sets", illustrate=reconstruct), frame_sets]
