"""The NVIDIA back end: trtexec builds and probes engines, and DeepStream runs the pipeline."""

import re
from pathlib import Path
from typing import NoReturn

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.engine.backends import deepstream
from mtk_assets.engine.backends.base import UNKNOWN, RunFolders, Timing
from mtk_assets.engine.backends.deepstream import Template
from mtk_assets.engine.backends.tools import DeepStream
from mtk_assets.engine.backends.trtexec import Trtexec
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.layout import ordinary_file
from mtk_assets.engine.model import Model, Tensors
from mtk_assets.engine.search import CLOSE, Measurement
from mtk_assets.engine.settings import FILE_OPTIONS, PLUGIN_OPTIONS, BackendName, EngineSettings, parse_size
from mtk_assets.errors import InputError, MtkError

MUXER_CONFIG = "config_streammux.txt"
INPUT_HOOK = "NvDsInferInitializeInputLayers"
LOW_PRECISIONS = ("int4", "int8", "fp8")  # that a quantized model needs switched on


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
    noise = CLOSE
    shared_cores = False
    memory_scope = "on the GPU, for the engine without the decoders"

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
        self.muxer_size = parse_size(settings.muxer_size) if settings.muxer_size else None
        self.nvinfer_keys = _nvinfer_keys(model, settings, self.template)
        _require_supported(model, settings, self.template)
        files = [file_digest(ordinary_file(Path(name))) for name in settings.trtexec_values(*FILE_OPTIONS)]
        self.pipeline = {
            "source": " ! ".join(deepstream.source_elements(clip)),
            "muxer": " ".join(deepstream.muxer(self.muxer_size, Path(MUXER_CONFIG))),
            "nvinfer": self.template.digest,
            "trtexec": digest_of([trtexec.extra, files]),
        }
        clip.require_frames(deepstream.MIN_FRAMES)
        self.tools = tool_versions(trtexec, launcher)
        self.hardware = {"gpu": trtexec.gpu, **host}
        self.precision, self.flags = _precision(model, settings, trtexec)
        self.builder = {
            "tensorrt": trtexec.version,
            "gpu": trtexec.gpu,
            "system": host["system"],
            "precision": self.precision,
        }
        if trtexec.extra or self.precision in LOW_PRECISIONS:
            self.builder["arguments"] = digest_of([self.flags, trtexec.extra, files])

    def start(self, folders: RunFolders) -> list[str]:
        frames, notes = self.clip.frames, self.template.notes
        if frames < deepstream.GOOD_FRAMES:
            notes.append(f"The clip has {frames} frames. With fewer than {deepstream.GOOD_FRAMES}, rates read high.")
        if not self.trtexec.takes_precision and self.precision != UNKNOWN:
            notes.append(f"TensorRT 11 takes precision from the ONNX file, whose weights are {self.precision}.")
        if deepstream.uses_new_muxer():
            (folders.configs / MUXER_CONFIG).write_text(deepstream.NEW_MUXER_CONFIG)
        folders.error_log.write_text("")
        return notes

    def build(self, engine: Path, smallest: int, largest: int, caches: Path, log: Path) -> None:
        cache = caches / f"timing-{digest_of(self.builder)[:12]}.cache"
        self.trtexec.build(self.model, engine, (smallest, largest), self.flags, cache, log)

    def largest_batch(self, engine: Path) -> int:
        return self.trtexec.largest_batch(self.model, engine)

    def probe(self, engine: Path, batch: int, folders: RunFolders) -> Timing:
        return self.trtexec.probe(self.model, engine, batch, folders.logs / f"probe_bs{batch}.log")

    def run(self, engine: Path | None, streams: int, folders: RunFolders) -> Measurement:
        # nvinfer splits the muxer's batch if its own is smaller, and pads what is left.
        name, batch = f"config_infer_{folders.stage}_b{streams}", self.model.batch_for(streams)
        config = engine and self.template.write(folders.configs, name, engine, batch, self.nvinfer_keys)
        muxer = deepstream.muxer(self.muxer_size, folders.configs / MUXER_CONFIG)
        done = self.launcher.launch(deepstream.command(self.clip, streams, muxer, config), self.trtexec.idle_timeout)
        if done.err or done.code != 0:
            with folders.error_log.open("a") as log:
                log.write(f"# {streams} streams: {done.ending}\n{done.err}")
        try:
            return deepstream.judge(done, streams, self.clip.frames)
        except MtkError as error:
            files = f"config is {config}, and the log" if config else "log is"
            raise MtkError(f"{error} The {files} {folders.error_log}.") from None

    def peak_memory(self, engine: Path, streams: int) -> float | None:
        return self.trtexec.memory(self.model, engine, self.model.batch_for(streams))

    def infer(self, engine: Path, inputs: Tensors) -> Tensors:
        return self.trtexec.infer(self.model, engine, inputs)


def _precision(model: Model, settings: EngineSettings, trtexec: Trtexec) -> tuple[str, list[str]]:
    """The lowest precision that the builder may use, and the flags that mtk adds for it."""
    if not trtexec.takes_precision or "--stronglyTyped" in trtexec.extra:
        return model.weight_type, []
    flags = ["--fp16"] if settings.precision == "fp16" else []
    if model.weight_type in LOW_PRECISIONS:
        flags.append(f"--{model.weight_type}")
    allowed = {"--int8" if flag == "--best" else flag for flag in (*flags, *trtexec.extra)}
    return next((kind for kind in (*LOW_PRECISIONS, "bf16", "fp16") if f"--{kind}" in allowed), "fp32"), flags


def _nvinfer_keys(model: Model, settings: EngineSettings, template: Template) -> dict[str, str]:
    """What the model and the engine need of the config, whatever the template says."""
    keys = {}
    if model.channels == 1:
        keys["model-color-format"] = "2"
    if model.channels_last:  # without infer-dims, nvinfer takes the height for the channels
        keys |= {"network-input-order": "1", "infer-dims": f"{model.channels};{model.height};{model.width}"}
    if cores := settings.trtexec_values("--useDLACore"):
        keys |= {"enable-dla": "1", "use-dla-core": cores[0]}
    if (plugins := settings.trtexec_values(*PLUGIN_OPTIONS)) and "custom-lib-path" not in template.paths:
        keys["custom-lib-path"] = plugins[0]
    return keys


def _require_supported(model: Model, settings: EngineSettings, template: Template) -> None:
    def refuse(cause: str, advice: str) -> NoReturn:
        raise InputError(model.path, f"{cause}. {advice}. The cpu back end takes it as it is.")

    for name in model.shapes(1):
        if re.search("[,']", name):
            refuse(f"trtexec cannot be given the input name {name!r}", "Rename the input")
    if model.input_type != "float32":
        refuse(
            f"its input {model.input_name} is {model.input_type}, but nvinfer writes float32 whatever the input's type",
            "Export it with a float32 input (half=False in Ultralytics, keep_io_types=True in ONNX's FP16 converters)",
        )
    if names := ", ".join(constant.name for constant in model.constants):
        fold = f"Export it with {names} as constants in the graph"
        if not model.image_is_first or any(each.shape[:1] != (model.fixed_batch,) for each in model.constants):
            refuse("nvinfer needs the image as the first input, and a batch axis on each of the others", fold)
        library = template.paths.get("custom-lib-path")
        if not (library and INPUT_HOOK.encode() in library.read_bytes()):
            refuse(f"nvinfer feeds only the image, not {names}", f"{fold}, or give a --parser that has {INPUT_HOOK}")
    if settings.trtexec_values("--useDLACore") and not (model.fixed_batch or settings.dynamic_engine):
        refuse("its batch is dynamic, but a DLA takes only fixed shapes", "Export it with a fixed batch")
    if settings.muxer_size and deepstream.uses_new_muxer():
        raise InputError("engine.muxer_size", "cannot be used with USE_NEW_NVSTREAMMUX=yes: that muxer does not scale.")
