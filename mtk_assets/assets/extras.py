"""The assets that only one tokenizer has: Cosmos's `frame_sets`, and `whispervq_reference_ids`."""

import dagster as dg

from mtk_assets.assets.metadata import SEE_EVENTS, last_shown, place, short_digest, table_metadata
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable
from mtk_assets.assets.watch import Watch
from mtk_assets.core.locks import device_lock
from mtk_assets.core.store import Store
from mtk_resources import Gpu, Hub, Storage


def extra_assets(tokens: TokenTable) -> list[dg.AssetsDefinition]:
    builders = {"frame_sets": _frame_sets_asset, "whispervq_reference_ids": _reference_ids_asset}
    return [builders[name](tokens)] if (name := tokens.spec.extra_asset) else []


def with_extra_inputs(tokens: TokenTable, inputs: dict[str, object], watch: Watch) -> dict[str, object]:
    """Add what the extra asset reads outside Dagster to the `inputs` of the tokenizer's other assets."""
    settings, name = tokens.settings, tokens.spec.extra_asset
    if name == "frame_sets":
        return inputs | {
            name: [settings.convention, settings.allow_shrink, settings.retry_rejects, vars(settings.limits)]
        }
    if name == "whispervq_reference_ids":  # its table is also checked against upstream's checkout
        table = [inputs[tokens.name], str(settings.reference_dir), watch.files(settings.outside_files)]
        return inputs | {tokens.name: table, name: [settings.reference_sample, tokens.checkpoint_key.path]}
    return inputs


def _frame_sets_asset(tokens: TokenTable) -> dg.AssetsDefinition:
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
                table, tokens.root, producer, settings.allow_shrink, retry_rejects=settings.retry_rejects
            )
            metadata = table_metadata(table, run, storage, last_shown(context, scope.key("frame_sets")))
            if sheet := contact_sheet(table, run.manifest, spec, settings):
                metadata["contact_sheet"] = dg.MetadataValue.md(sheet)
        return dg.MaterializeResult(data_version=dg.DataVersion(run.manifest.digest), metadata=metadata)

    return frame_sets


def _reference_ids_asset(tokens: TokenTable) -> dg.AssetsDefinition:
    spec, scope = tokens.spec, tokens.scope

    @scope.asset(
        "whispervq_reference_ids",
        spec.section,
        deps=[scope.key(spec.sources_asset), tokens.checkpoint_key],
        kinds={"pytorch", "json"},
        code_version=str(spec.code_version),
        pool="gpu",
    )
    def whispervq_reference_ids(
        context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub
    ) -> dg.MaterializeResult:
        """The reference path's `{"count", "ids"}`, in fp32, for the first 30 s of a stable sample of the sources."""
        from mtk_assets.pipeline.reference_ids import in_sampling_order, update_reference_ids

        with reported(context, scope):
            store = Store(storage.location(scope.folder("whispervq_reference_ids")))
            exact = tokens.model(Gpu(device=gpu.device, precision="fp32"), hub)
            memos = tokens.table(storage).store
            memos.require_no_collision()
            sources = in_sampling_order(tokens.corpus(), memos)
            with device_lock(gpu.device):
                index = update_reference_ids(store, sources, exact, tokens.settings.reference_sample)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(index["digest"]),
            metadata={
                "output": place(storage, store.where("ids")),
                "weights_digest": short_digest(exact.checkpoint.digest, exact.checkpoint.stand_in),
                "dagster/uri": store.where("ids"),
                "weights": index["weights"],
                "sources": dg.MetadataValue.json(list(index["sources"])),
            },
        )

    return whispervq_reference_ids
