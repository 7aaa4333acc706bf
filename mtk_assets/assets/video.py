"""What the `video` group has beyond any tokenizer's assets: `frame_sets`, and images on the pages."""

from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.metadata import SEE_EVENTS, last_shown, table_metadata
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable, tokenizer_assets, tokenizer_inputs
from mtk_assets.assets.watch import Watch
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import MtkError
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.tables.format import Manifest
    from mtk_assets.tables.table import Table


def video_inputs(tokens: TokenTable, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    settings = tokens.settings
    frame_sets = [settings.convention, settings.allow_shrink, settings.retry_rejects, vars(settings.limits)]
    return tokenizer_inputs(tokens, gpu, watch) | {"frame_sets": frame_sets}


def video_assets(tokens: TokenTable) -> list[dg.AssetsDefinition]:
    spec, settings, scope = tokens.spec, tokens.settings, tokens.scope

    @scope.asset(
        "frame_sets",
        spec.section,
        description=f"The times and size of each chunk's eight frames. It stores no pixels. {SEE_EVENTS}",
        deps=[scope.key(spec.sources_asset)],
        kinds={"parquet"},
        code_version=str(spec.code_version),
    )
    def frame_sets(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu) -> dg.MaterializeResult:
        from mtk_assets.inspection.previews import contact_sheet
        from mtk_assets.models.cosmos.frame_sets import frame_set_producer
        from mtk_assets.tables.update import update_table

        with reported(context, scope):
            table = storage.table(scope.folder("frame_sets"))
            producer = frame_set_producer(settings, gpu.decoders)
            run = update_table(
                table,
                tokens.root,
                producer,
                settings.allow_shrink,
                retry_rejects=settings.retry_rejects,
            )
            metadata = table_metadata(table, run, storage, last_shown(context, scope.key("frame_sets")))
            if sheet := contact_sheet(table, run.manifest, spec, settings):
                metadata["contact_sheet"] = dg.MetadataValue.md(sheet)
        return dg.MaterializeResult(data_version=dg.DataVersion(run.manifest.digest), metadata=metadata)

    return [*tokenizer_assets(tokens), frame_sets]


def reconstruction_metadata(
    tokens: TokenTable, table: "Table", manifest: "Manifest", gpu: Gpu, hub: Hub
) -> dict[str, Any]:
    from mtk_assets.inspection.previews import reconstruction

    try:  # tokenizing never downloads the decoder, and never fails without it
        decoder = tokens.spec.find_decoder(tokens.settings, hub.client().with_offline(True))
        made = reconstruction(table, manifest, tokens.spec, tokens.settings, decoder, gpu.device)
    except MtkError as error:
        return {"reconstruction": f"Skipped: no decoder.jit that runs. {error}"}
    return {"reconstruction": dg.MetadataValue.md(made[0]), "psnr_db": round(made[1], 2)} if made else {}
