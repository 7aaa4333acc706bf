"""The NVIDIA back end: trtexec builds and probes engines, and DeepStream runs the pipeline."""

import re
from pathlib import Path

import numpy as np

from mtk_assets.core.digests import digest_of
from mtk_assets.engine.backends import deepstream
from mtk_assets.engine.backends.base import UNKNOWN, RunFolders
from mtk_assets.engine.backends.nvinfer import Template
from mtk_assets.engine.backends.tools import DeepStream
from mtk_assets.engine.backends.trtexec import Trtexec
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.model import Model, Outputs
from mtk_assets.engine.search import Measurement
from mtk_assets.engine.settings import BackendName, EngineSettings
from mtk_assets.errors import MtkError


def tool_versions(trtexec: Trtexec, launcher: DeepStream) -> dict[str, str]:
    printed = launcher.versions()

    def version(name: str) -> str:
        found = re.search(rf"^{name} (\d\S*)", printed, re.MULTILINE)
        return found[1] if found else UNKNOWN

    return {
        "tensorrt": trtexec.version,
        "deepstream": version("DeepStreamSDK"),
        "gstreamer": version("GStreamer"),
        "driver": trtexec.tensorrt.query_gpus("driver_version").partition("\n")[0] or UNKNOWN,
    }


class NvidiaBackend:
    name: BackendName = "nvidia"
    suffix = ".engine"
    fps_allowance = 0.05
    output_tolerance = 0.02

    def __init__(
        self,
        model: Model,
        clip: Clip,
        settings: EngineSettings,
        trtexec: Trtexec,
        launcher: DeepStream,
        host: dict[str, str],
    ) -> None:
        self.model, self.clip, self.trtexec, self.launcher = model, clip, trtexec, launcher
        self.template = Template(settings.template, settings.parser, settings.labels)
        self.pipeline = {
            "source": " ! ".join(deepstream.source_elements(clip)),
            "muxer": " ".join(deepstream.muxer()),
            "nvinfer": self.template.digest,
        }
        clip.require_frames(deepstream.MIN_FRAMES)
        self.tools = tool_versions(trtexec, launcher)
        self.hardware = {"gpu": trtexec.gpu, **host}
        self.precision = settings.precision if trtexec.takes_precision else model.weight_type
        self.builder = {
            "tensorrt": trtexec.version,
            "gpu": trtexec.gpu,
            "system": host["system"],
            "precision": self.precision,
        }

    def start(self, folders: RunFolders) -> list[str]:
        frames, notes = self.clip.frames, self.template.notes
        if frames < deepstream.GOOD_FRAMES:
            notes.append(f"The clip has {frames} frames. With fewer than {deepstream.GOOD_FRAMES}, rates read high.")
        if not self.trtexec.takes_precision and self.precision != UNKNOWN:
            notes.append(f"TensorRT 11 takes precision from the ONNX file, whose weights are {self.precision}.")
        folders.error_log.write_text("")
        return notes

    def build(self, engine: Path, smallest: int, largest: int, caches: Path, log: Path) -> None:
        fp16 = self.trtexec.takes_precision and self.precision == "fp16"
        cache = caches / f"timing-{digest_of(self.builder)[:12]}.cache"
        self.trtexec.build(self.model, engine, (smallest, largest), fp16, cache, log)

    def largest_batch(self, engine: Path) -> int:
        return self.trtexec.largest_batch(self.model, engine)

    def probe(self, engine: Path, batch: int, folders: RunFolders) -> float:
        return self.trtexec.probe(self.model, engine, batch, folders.logs / f"probe_bs{batch}.log")

    def run(self, engine: Path, streams: int, folders: RunFolders) -> Measurement:
        config = self.template.write(folders.configs, f"config_infer_{folders.stage}_b{streams}", engine, streams)
        done = self.launcher.launch(deepstream.command(self.clip, streams, config), self.trtexec.idle_timeout)
        with folders.error_log.open("a") as log:
            log.write(f"# {streams} streams: {done.ending}\n{done.err}" if done.err or done.code != 0 else "")
        try:
            return deepstream.judge(done, streams, self.clip.frames)
        except MtkError as error:
            raise MtkError(f"{error} The config is {config}, and the log {folders.error_log}.") from None

    def infer(self, engine: Path, inputs: np.ndarray) -> Outputs:
        return self.trtexec.infer(self.model, engine, inputs)
