"""The outside tools: where each is, and how to start it. The Dagster resources of the same names extend these."""

import contextlib
import logging
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mtk_assets.core.locks import device_lock
from mtk_assets.core.machine import usable_cpus
from mtk_assets.core.process import Finished, ask, locate, run
from mtk_assets.engine.settings import BackendName, EngineSettings
from mtk_assets.errors import InputError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

log = logging.getLogger(__name__)

DEFAULT_TRTEXEC = "/usr/src/tensorrt/bin/trtexec"  # NVIDIA's packages leave it off PATH

NVIDIA_ONLY = ("dynamic_engine", "template", "parser", "labels", "trtexec_args", "muxer_size")


class TensorRT:
    def __init__(self, trtexec: str | None = None) -> None:
        self.trtexec = trtexec

    def program(self) -> str | None:
        return locate(self.trtexec) if self.trtexec else locate("trtexec", DEFAULT_TRTEXEC)

    def run(self, arguments: list[str], idle_timeout: float, cwd: Path | None = None) -> Finished:
        return run([self.program() or "trtexec", *arguments], idle_timeout, cwd)

    def help(self) -> str:
        """trtexec has no --version, but its help begins with one. Nothing if it is absent or cannot start."""
        return ask(self.program() or "trtexec", "--help")

    def query_gpus(self, field: str) -> str:
        """One of nvidia-smi's fields, a line for each GPU. Nothing where that tool is absent."""
        return ask("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")


class DeepStream:
    def __init__(self, gst_launch: str | None = None) -> None:
        self.gst_launch = gst_launch

    def program(self) -> str | None:
        return locate(self.gst_launch or "gst-launch-1.0")

    def launch(self, arguments: list[str], idle_timeout: float) -> Finished:
        # Each stream holds several files open, and the usual soft limit is 1024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return run([self.program() or "gst-launch-1.0", *arguments], idle_timeout)

    def lacks(self, element: str) -> bool:
        """Whether this GStreamer is known not to have an element. A slim install may have no gst-inspect to ask."""
        launcher = self.program()
        inspector = launcher and locate(str(Path(launcher).with_name("gst-inspect-1.0")))
        # Not --exists, which on GStreamer 1.22 denies a plugin whose version has two parts, as nvinfer's has.
        return bool(inspector and "No such element" in run([inspector, element], idle_timeout=120).err)

    def versions(self) -> str:
        """What GStreamer and DeepStream print about their versions."""
        return f"{ask(self.program() or 'gst-launch-1.0', '--version')}\n{ask('deepstream-app', '--version-all')}"


class OnnxRuntime:
    def cores(self) -> int:
        return usable_cpus()

    def session(self, model: Path | bytes, optimize: bool = False, save_to: Path | None = None) -> "InferenceSession":
        """Open a graph as it stands, or optimized for this machine. `save_to` keeps the graph that it runs."""
        import onnxruntime

        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(save_to or "")
        options.intra_op_num_threads = self.cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the decoders need those cycles
        options.log_severity_level = 4  # errors are raised as well as logged
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


@dataclass(frozen=True)
class Tools:
    tensorrt: TensorRT
    deepstream: DeepStream
    onnx_runtime: OnnxRuntime

    def missing_for_nvidia(self) -> list[str]:
        absent = {
            self.tensorrt.trtexec or "trtexec": not self.tensorrt.program(),
            self.deepstream.gst_launch or "gst-launch-1.0": not self.deepstream.program(),
        }
        if missing := [name for name, is_absent in absent.items() if is_absent]:
            return missing
        # Asked last, since GStreamer may first scan all its plugins.
        return ["DeepStream's nvinfer plugin"] if self.deepstream.lacks("nvinfer") else []


def open_tools(settings: EngineSettings) -> Tools:
    trtexec, gst_launch = (str(path) if path else None for path in (settings.trtexec, settings.gst_launch))
    return Tools(TensorRT(trtexec), DeepStream(gst_launch), OnnxRuntime())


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


def device_lock_for(settings: EngineSettings, tools: Tools) -> contextlib.AbstractContextManager[None]:
    """NVIDIA's tools use the first GPU that they can see."""
    on_cpu = settings.backend == "cpu" or tools.missing_for_nvidia()
    return device_lock("cpu" if on_cpu else "cuda:0")
