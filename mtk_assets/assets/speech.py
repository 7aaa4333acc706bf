"""What the `speech` group has beyond any tokenizer's assets: `whispervq_reference_ids`, and the upstream check."""

import dagster as dg

from mtk_assets.assets.metadata import place, short_digest
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable, tokenizer_assets, tokenizer_inputs
from mtk_assets.assets.watch import Watch
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.store import Store
from mtk_resources import Gpu, Hub, Storage


def speech_inputs(tokens: TokenTable, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    settings, inputs = tokens.settings, tokenizer_inputs(tokens, gpu, watch)
    return inputs | {
        tokens.name: [inputs[tokens.name], str(settings.reference_dir), watch.files(settings.outside_files)],
        "whispervq_reference_ids": [settings.reference_sample, tokens.checkpoint_key.path],
    }


def speech_assets(tokens: TokenTable) -> list[dg.AssetsDefinition]:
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

    return [*tokenizer_assets(tokens), whispervq_reference_ids]
