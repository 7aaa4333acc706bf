"""`mtk engine sweep`: measure the user's engine, with the original script's files and result lines."""

import math
from pathlib import Path

from mtk_assets.core.digests import file_digest
from mtk_assets.core.store import Store
from mtk_assets.engine.backends.base import UNKNOWN, RunFolders
from mtk_assets.engine.backends.tools import Tools
from mtk_assets.engine.chain import open_backend
from mtk_assets.engine.engines import supplied_engine
from mtk_assets.engine.model import Model, read_model
from mtk_assets.engine.profile import Profile, explain, measure
from mtk_assets.engine.settings import EngineSettings


def sweep(settings: EngineSettings, tools: Tools, folders: RunFolders) -> Profile:
    assert settings.dynamic_engine
    backend = open_backend(_model(settings), settings, tools)
    engine = supplied_engine(settings.dynamic_engine, backend)
    notes = backend.start(folders.prepare())
    profile = explain(measure(backend, engine, settings, folders), backend, folders, notes)
    store = Store(folders.logs)
    store.write("profile.json", profile.model_dump_json(indent=2).encode())
    store.write("bs_opt.txt", "".join(f"{key}={value}\n" for key, value in _results(profile).items()).encode())
    return profile


def closing_lines(profile: Profile) -> str:
    results, rule = _results(profile), "=" * 54
    return "\n".join(
        [
            rule,
            "SWEEP COMPLETE",
            f"  BS_OPT         = {profile.bs_opt}",
            f"  DS fps/stream  = {results['DS_FPS_PER_STREAM']} (threshold: {profile.needed_fps:g})",
            f"  DS imgs/sec    = {results['DS_IPS']}",
            f"  trtexec alpha  = {results['TRT_ALPHA']} (curve steepness)",
            f"  BS_pred was    = {results['BS_PRED']}",
            f"  Back end       = {profile.backend}",
            f"  Stopped by     = {profile.stopped_by}",
            rule,
            "",
            "Phase 1 trtexec probe summary:",
            "batch,qps,imgs_per_sec",
            *(f"{probe.batch},{probe.qps:g},{probe.images_per_second:.10g}" for probe in profile.probes),
            str(profile.bs_opt),
        ]
    )


def _model(settings: EngineSettings) -> Model:
    """The engine is what runs. So with its input fully described, the ONNX file need not be read, or even be there."""
    assert settings.model
    path = Path(settings.model)
    if settings.input_name and settings.height and settings.width:
        digest = file_digest(path) if path.is_file() else UNKNOWN
        return Model(path, digest, settings.input_name, settings.height, settings.width)
    return read_model(path, settings)


def _results(profile: Profile) -> dict[str, object]:
    return {
        "BS_OPT": profile.bs_opt,
        "DS_FPS_PER_STREAM": math.floor(10 * profile.fps_per_stream) / 10,
        "DS_IPS": int(profile.images_per_second),
        "TRT_ALPHA": f"{profile.fit.alpha:.4f}",
        "TRT_A_COEFF": f"{profile.fit.a:.4f}",
        "BS_PRED": profile.fit.predicted,
    }
