"""The parity group's report on a folder of captured streams."""

from pathlib import Path

import dagster as dg

from mtk_assets.assets.metadata import place, report_metadata, rounded, run_id, short_digest
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.scope import TOP_LEVEL, Scope
from mtk_assets.assets.tokens import checkpoint_asset
from mtk_assets.assets.watch import Watch
from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.core.digests import digest_of
from mtk_assets.core.locks import device_lock
from mtk_assets.core.store import Store
from mtk_assets.parity.settings import CODE_VERSION, CODEC_LAYOUT, ParitySettings, codec_criteria
from mtk_resources import Gpu, Hub, Storage

GROUP = "parity"


def codec_inputs(settings: ParitySettings, watch: Watch) -> dict[str, object]:
    if not settings.has_codec:
        return {}
    return {
        "codec_checkpoint": watch.checkpoint(settings.checkpoint, settings.revision, CODEC_LAYOUT),
        "codec_captures": settings.captures and watch.matching(settings.captures, "(client|full)_.*"),
        "codec_parity_report": codec_criteria(settings),
    }


def codec_assets(settings: ParitySettings, scope: Scope = TOP_LEVEL) -> list[dg.AssetsDefinition]:
    if not settings.has_codec:
        return []

    @scope.asset("codec_captures", GROUP, kinds={"file"}, code_version="1")
    def codec_captures(context: dg.AssetExecutionContext, storage: Storage, hub: Hub) -> dg.MaterializeResult:
        """Captured streams: the codes that a client received, its audio, and a server's audio for the same prompt."""
        from mtk_assets.parity.audio.captures import list_captures

        with reported(context, scope):
            folder = settings.captures or _own_captures(settings.find_checkpoint(hub.client()))
            digests = [capture.digest() for capture in list_captures(folder, settings.max_capture_seconds)]
        return dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of(digests)),
            metadata={"folder": place(storage, folder), "dagster/row_count": len(digests)},
        )

    passes = dg.AssetCheckSpec(
        "every_stream_passes",
        asset=scope.key("codec_parity_report"),
        description="Each WAV has the exact decode's rate, length and timing, and clears both SNR floors.",
    )

    @scope.asset(
        "codec_parity_report",
        GROUP,
        deps=[scope.key("codec_checkpoint"), codec_captures],
        kinds={"pytorch", "json"},
        code_version=str(CODE_VERSION),
        pool="gpu",
        check_specs=[passes],
    )
    def codec_parity_report(
        context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub
    ) -> dg.MaterializeResult:
        """Each stream's audio against the exact decode of its codes, with the side, kind and place of each fault."""
        from mtk_assets.parity.audio.codec_report import CodecReport, report_codec
        from mtk_assets.parity.plots import codec_plot

        with reported(context, scope), device_lock(gpu.device):
            codec = settings.open_codec(hub.client(), gpu.device)
            out = Store(storage.location("codec_parity_report"))
            folder = settings.captures or _own_captures(codec.checkpoint)
            report = report_codec(folder, codec, settings, out, CodecReport.stored(out), run_id=run_id(context))
            metadata = report_metadata(context, storage, out, report, report.summary, codec_plot(report))
        metadata |= {
            "weights_digest": short_digest(codec.checkpoint.digest, report.stand_in),
            "weights": report.weights,
        }
        faults = [
            {"stream": stream.i, "side": name, "fault": found.fault, "detail": found.detail}
            for stream in report.streams
            for name, side in stream.sides.items()
            for found in side.faults
        ]
        return dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of([stream.inputs for stream in report.streams])),
            metadata=metadata | rounded(report.figures),
            check_results=[
                dg.AssetCheckResult(
                    passed=report.passed,
                    description=report.summary,
                    metadata={"weights": report.weights, "first_faults": dg.MetadataValue.json(faults[:20])},
                )
            ],
        )

    description = "The Qwen3-TTS 12 Hz speech tokenizer, of which the decoder is used."
    return [
        checkpoint_asset(scope, "codec_checkpoint", GROUP, description, settings.find_checkpoint),
        codec_captures,
        codec_parity_report,
    ]


def _own_captures(stand_in: Checkpoint) -> Path:
    return stand_in.folder / "captures"
