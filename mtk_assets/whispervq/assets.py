"""The `speech` group."""

from functools import partial
from typing import TYPE_CHECKING

import dagster as dg

from mtk_assets.assets import reported
from mtk_assets.checkpoints.assets import checkpoint_asset
from mtk_assets.settings import GpuSettings
from mtk_assets.tables.assets import sources_asset, tokens_asset
from mtk_assets.whispervq.checkpoint import find_whispervq
from mtk_assets.whispervq.settings import CODE_VERSION, SpeechSettings
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.tables.tokenizer import Tokenizer

GROUP = "speech"
UPSTREAM = ["audio_sources", "whispervq_checkpoint"]


def speech_assets(settings: SpeechSettings) -> list[dg.AssetsDefinition]:
    if (root := settings.sources) is None:
        return []

    def tokenizer(gpu: GpuSettings, hub: Hub) -> "Tokenizer":
        from mtk_assets.whispervq.tokenizer import whispervq_tokenizer

        return whispervq_tokenizer(settings, gpu, hub)

    @dg.asset(group_name=GROUP, deps=UPSTREAM, kinds={"pytorch", "json"}, code_version=str(CODE_VERSION), pool="gpu")
    def whispervq_reference_ids(
        context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub
    ) -> dg.MaterializeResult:
        """The reference path's `{"count", "ids"}`, in fp32, for the first 30 s of a stable sample of the sources."""
        from mtk_assets.store import Store
        from mtk_assets.tables.table import Table
        from mtk_assets.tables.update import scan
        from mtk_assets.whispervq.reference_ids import update_reference_ids

        with reported(context):
            store = Store(storage.location("whispervq_reference_ids"))
            sources = scan(Table(storage.location("whispervq_tokens")), root, "audio")
            exact = tokenizer(GpuSettings(device=gpu.device), hub)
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
        sources_asset(
            "audio_sources", GROUP, "The audio files, and videos for their sound.", root, "audio", "whispervq_tokens"
        ),
        tokens_asset(
            "whispervq_tokens",
            GROUP,
            "WhisperVQ ids, one row for each window of up to 30 s.",
            deps=UPSTREAM,
            root=root,
            settings=settings,
            tokenizer=tokenizer,
            code_version=CODE_VERSION,
        ),
        whispervq_reference_ids,
    ]
