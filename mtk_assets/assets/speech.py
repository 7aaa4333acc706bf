"""The `speech` group."""

from functools import partial

import dagster as dg

from mtk_assets.assets.checkpoints import checkpoint_asset
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.tokens import TokenTable, sources_asset, tokens_asset
from mtk_assets.assets.watch import Watch
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.store import Store
from mtk_assets.models.whispervq.checkpoint import LAYOUT, find_whispervq
from mtk_assets.models.whispervq.settings import CODE_VERSION, MODEL_CODE, SpeechSettings
from mtk_resources import Gpu, Hub, Storage

GROUP = "speech"
UPSTREAM = ["audio_sources", "whispervq_checkpoint"]


def speech_table(settings: SpeechSettings) -> TokenTable | None:
    factory = "mtk_assets.models.whispervq.tokenizer:WhisperVQTokenizer"
    return TokenTable("whispervq_tokens", "audio", settings.sources, settings, factory) if settings.sources else None


def speech_inputs(settings: SpeechSettings, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    if not (tokens := speech_table(settings)):
        return {}
    witness = [settings.reference_python, *(settings.reference_dir.glob(MODEL_CODE) if settings.reference_dir else ())]
    return {
        "whispervq_checkpoint": watch.checkpoint(settings.checkpoint, settings.revision, LAYOUT),
        "audio_sources": watch.sources(tokens.root, tokens.kind),
        "whispervq_tokens": [tokens.inputs(gpu), str(settings.reference_dir), watch.files(witness)],
        "whispervq_reference_ids": settings.reference_sample,
    }


def speech_assets(settings: SpeechSettings) -> list[dg.AssetsDefinition]:
    if not (tokens := speech_table(settings)):
        return []

    @dg.asset(group_name=GROUP, deps=UPSTREAM, kinds={"pytorch", "json"}, code_version=str(CODE_VERSION), pool="gpu")
    def whispervq_reference_ids(
        context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub
    ) -> dg.MaterializeResult:
        """The reference path's `{"count", "ids"}`, in fp32, for the first 30 s of a stable sample of the sources."""
        from mtk_assets.models.whispervq.reference_ids import update_reference_ids

        with reported(context):
            store = Store(storage.location("whispervq_reference_ids"))
            exact = tokens.tokenizer(Gpu(device=gpu.device, precision="fp32"), hub)
            sources = tokens.sources(storage)
            with exact.turn():
                index = update_reference_ids(store, sources, exact, settings.reference_sample)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(index["digest"]),
            metadata={
                "dagster/uri": store.where("ids"),
                "weights": index["weights"],
                "sources": dg.MetadataValue.json(list(index["sources"])),
            },
        )

    return [
        checkpoint_asset(
            "whispervq_checkpoint", GROUP, "The WhisperVQ encoder, by its digest.", partial(find_whispervq, settings)
        ),
        sources_asset("audio_sources", GROUP, "The audio files, and videos for their sound.", tokens),
        tokens_asset(
            tokens,
            GROUP,
            "WhisperVQ ids, one row for each window of up to 30 s.",
            deps=UPSTREAM,
            code_version=CODE_VERSION,
        ),
        whispervq_reference_ids,
    ]
