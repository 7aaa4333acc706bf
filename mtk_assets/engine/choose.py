"""From settings and tools to a model and a back end."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path

from mtk_assets.checkpoints.find import find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import STAND_IN
from mtk_assets.engine.backends.base import Backend, processor
from mtk_assets.engine.backends.cpu import CpuBackend
from mtk_assets.engine.backends.nvidia import NvidiaBackend
from mtk_assets.engine.backends.tools import Tools
from mtk_assets.engine.backends.trtexec import Trtexec
from mtk_assets.engine.clip import open_clip
from mtk_assets.engine.model import Model, read_model
from mtk_assets.engine.reference import Reference, UnknownOperator
from mtk_assets.engine.settings import BackendName, EngineSettings
from mtk_assets.engine.stand_in import SHUFFLENET
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)

NVIDIA_ONLY = ("dynamic_engine", "template", "parser", "labels", "trtexec_args", "muxer_size")


def backend_name(settings: EngineSettings, tools: Tools) -> BackendName:
    """A setting that only the NVIDIA back end can honour asks for that back end."""
    given = [name for name in NVIDIA_ONLY if getattr(settings, name)]
    if settings.backend == "cpu":
        if given:
            raise InputError(f"engine.{given[0]}", "is for the NVIDIA back end, but the back end is cpu.")
        return "cpu"
    if not (missing := " or ".join(tools.missing_for_nvidia())):
        return "nvidia"
    if settings.backend == "nvidia" or given or tools.tensorrt.trtexec or tools.deepstream.gst_launch:
        raise InputError(
            "the NVIDIA back end",
            f"cannot find {missing}. Install TensorRT and DeepStream, or set engine.trtexec and engine.gst_launch. "
            "`mtk engine profile --backend cpu` needs neither.",
        )
    log.info("Using the CPU back end: cannot find %s.", missing)
    return "cpu"


def device_lock_for(settings: EngineSettings, tools: Tools) -> AbstractContextManager[None]:
    """NVIDIA's tools use the first GPU that they can see."""
    on_cpu = settings.backend == "cpu" or tools.missing_for_nvidia()
    return device_lock("cpu" if on_cpu else "cuda:0")


def find_model(settings: EngineSettings, hub: HubClient, size: tuple[int, int] | None = None) -> Model:
    assert settings.model
    if settings.model == STAND_IN:
        return read_model(find_checkpoint(STAND_IN, None, SHUFFLENET, hub).files[0], settings, size)
    return read_model(Path(settings.model), settings, size)


def try_model(backend: Backend, tools: Tools) -> None:
    """Run the ONNX file on a few frames, and refuse what this back end's pipeline could not run."""
    try:
        irregular = Reference(backend.model, tools.onnx_runtime).irregular_outputs(backend.clip)
    except UnknownOperator as error:
        if backend.name == "cpu":
            raise
        log.warning("%s TensorRT may, but there will be no outputs to compare its own with.", error)
        return
    if irregular and backend.name == "nvidia":
        raise InputError(
            backend.model.path,
            f"its output {irregular[0]} is not one row of a fixed size for each image, which nvinfer needs for its "
            "buffers. If it has a row for each detection, export the model without NMS, or with the detections "
            "padded to batch x limit x values. The cpu back end takes it as it is.",
        )


def open_backend(model: Model, settings: EngineSettings, tools: Tools) -> Backend:
    assert settings.video
    clip = open_clip(settings.video)
    if backend_name(settings, tools) == "cpu":
        return CpuBackend(model, clip, tools.onnx_runtime, settings.hang_seconds)
    trtexec = Trtexec(tools.tensorrt, settings.hang_seconds, settings.trtexec_args or ())
    host = processor(tools.onnx_runtime.cores())
    return NvidiaBackend(model, clip, settings, trtexec, tools.deepstream, host)
