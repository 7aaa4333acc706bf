"""What each engine asset reads outside Dagster, for the sensor. No model is opened."""

import glob
from importlib.metadata import version
from pathlib import Path

from mtk_assets.digests import stamp
from mtk_assets.engine.choose import Tools
from mtk_assets.engine.settings import EngineSettings
from mtk_assets.watch import Watch


def inputs(settings: EngineSettings, tools: Tools, root: Path, watch: Watch) -> dict[str, object]:
    def values(*names: str) -> object:
        return settings.model_dump(mode="json", include=set(names))

    model = settings.model
    # Exporters put a large model's weights beside it, as model.onnx.data or model.onnx_data.
    model_files = sorted(model.parent.glob(f"{glob.escape(model.name)}*")) if isinstance(model, Path) else []
    versions = [version("onnxruntime"), version("av")]
    if settings.backend != "cpu":
        versions += [tools.tensorrt.help(), tools.deepstream.versions(), tools.tensorrt.query_gpus("driver_version")]
    return {
        "onnx_model": [values("model", "input_name", "height", "width"), watch.files(model_files)],
        "dynamic_engine": [
            values("backend", "precision", "max_streams"),
            versions,
            watch.files([settings.dynamic_engine, *_replaced(root / "dynamic_engine")]),
        ],
        "bs_opt": [
            values("target_fps", "hang_seconds"),
            watch.files([settings.video, settings.template, settings.parser, settings.labels]),
        ],
        "production_engine": [
            values("fps_allowance", "output_tolerance"),
            watch.files(_replaced(root / "production_engine")),
        ],
    }


def _replaced(folder: Path) -> list[Path]:
    """Engines that changed after their note did. Watching those that a run builds would start a second run."""
    notes = {note.with_suffix(""): note for note in sorted(folder.glob("*.json"))}
    return [engine for engine, note in notes.items() if engine.exists() and stamp(engine)[2] > stamp(note)[2]]
