"""`mtk doctor`: what this machine offers mtk. With no flag, it downloads and builds nothing."""

import argparse
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import NotDownloaded
from mtk_assets.cli.fetch import checkpoints_in_use, finders
from mtk_assets.cli.report import Report, describe_checkpoint
from mtk_assets.config import Config, config_file
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import STAND_IN
from mtk_assets.demo import config_or_demo
from mtk_assets.engine.backends.tools import backend_name, open_tools
from mtk_assets.errors import CheckFailed, OutOfMemory
from mtk_assets.models.registry import BENCHMARKED

PACKAGES = "mtk dagster torch torchaudio transformers huggingface_hub av soundfile onnx onnxruntime".split()
STAND_IN_FACT = "stand-in, built on first use"


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="report the device, tools, versions and checkpoints that mtk finds")
    trial = parser.add_mutually_exclusive_group()
    trial.add_argument(
        "--published", action="store_true", help="download the published checkpoints, and try them on the sample media"
    )
    trial.add_argument(
        "--benchmark",
        nargs="*",
        choices=[spec.name for spec in BENCHMARKED],
        help="time these models (default: all) against the reference and ONNX Runtime. "
        "On a CPU it takes 5 to 10 minutes and 9 GiB of memory",
    )
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> None:
    config, report = config_or_demo(), Report()
    if args.benchmark is not None:
        return _benchmark(config, args.benchmark)
    if not args.published:
        print(f"Settings: {config_file() or 'the demo, since there is no mtk.toml'}")
    for section in (_versions, _device, *([_published] if args.published else [_nvidia, _checkpoints, _engine])):
        section(config, report)
    if report.problems:
        lead = "These failed" if args.published else "The settings ask for what cannot be used"
        raise CheckFailed(f"{lead}: {', '.join(report.problems)}.")


def _benchmark(config: Config, models: list[str]) -> None:
    import torch

    from mtk_assets.core.devices import resolve_device
    from mtk_assets.models.benchmark import CASES, USUAL_CASES, Race

    sizes = [config.gpu.batch_size] if config.gpu.batch_size else []
    race = Race(resolve_device(config.gpu.device), batch_sizes=sizes, precisions=[config.gpu.precision])
    try:
        with device_lock(str(race.device)):
            race.run([name for name in USUAL_CASES if not models or CASES[name].model in models])
    except torch.OutOfMemoryError:
        way_out = "Free some, or set a smaller batch_size under [gpu], as with MTK_GPU_BATCH_SIZE=4."
        raise OutOfMemory(f"The benchmark ran out of memory on {race.device}. {way_out}") from None


def _published(config: Config, report: Report) -> None:
    from mtk_assets.cli.published import try_published

    if not report.problems:  # with no device, each checkpoint would be downloaded only to fail for that
        try_published(config, report)


def _versions(config: Config, report: Report) -> None:
    report.heading("Versions")
    report.fact("python", f"{platform.python_version()} on {platform.platform()}")
    for name in PACKAGES:
        report.fact(name, next((found.version for found in metadata.distributions(name=name)), "not installed"))


def _device(config: Config, report: Report) -> None:
    import torch

    from mtk_assets.core.devices import cuda_fault, resolve_device, usable_gpus
    from mtk_assets.engine.backends.base import processor

    report.heading("Hardware")
    for name, value in processor(open_tools(config.engine).onnx_runtime.cores()).items():
        report.fact(name, value)
    if fault := cuda_fault():
        report.fact("CUDA", fault)
    for index in range(usable_gpus()):
        gpu = torch.cuda.get_device_properties(index)
        report.fact(f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    report.finding("device", lambda: f"{resolve_device(config.gpu.device)} (gpu.device is {config.gpu.device})")


def _nvidia(config: Config, report: Report) -> None:
    from mtk_assets.engine.backends.nvidia import tool_versions
    from mtk_assets.engine.backends.trtexec import Trtexec

    tools = open_tools(config.engine)
    trtexec = Trtexec(tools.tensorrt, config.engine.hang_seconds)
    report.heading("NVIDIA tools")
    report.fact("trtexec", tools.tensorrt.program() or "not found")
    report.fact("gst-launch-1.0", tools.deepstream.program() or "not found")
    if tools.deepstream.lacks("nvinfer"):
        report.fact("nvinfer", "not found")
    for name, version in tool_versions(trtexec, tools.deepstream).items():
        report.fact(name, version)
    if tools.tensorrt.program():
        report.fact("trtexec's GPU", trtexec.gpu)


def _checkpoints(config: Config, report: Report) -> None:
    report.heading("Checkpoints")
    hub, used = config.hub.with_offline(True), checkpoints_in_use(config)
    on = {group for _, group in used.values()}
    for section, (settings, group) in ({group: (config, group) for group in finders(config, hub)} | used).items():
        find = finders(settings, hub)[group]
        report.finding(f"{section}.checkpoint", partial(_checkpoint, getattr(settings, group).checkpoint, find))
        if group not in on:
            name, key = ("codec parity", "captures") if group == "parity" else (f"{group} group", "sources")
            report.fact(name, f"off: set {key} under [{group}]")


def _checkpoint(name: str, find: Callable[[], Checkpoint]) -> str:
    if name == STAND_IN:
        return STAND_IN_FACT
    try:
        return describe_checkpoint(find())
    except NotDownloaded:
        return f"{name}, not downloaded yet"


def _engine(config: Config, report: Report) -> None:
    from mtk_assets.engine.clip import open_clip
    from mtk_assets.engine.model import read_model

    settings = config.engine
    report.heading("Engine sizing")
    report.finding("engine.backend", partial(backend_name, settings, open_tools(settings)))
    if not (settings.model and settings.video):
        report.fact("engine group", "off: set model and video under [engine]")
        return
    path, video = settings.model, settings.video
    report.finding("engine.model", lambda: STAND_IN_FACT if isinstance(path, str) else read_model(path, settings).label)
    report.finding("engine.video", lambda: "{0.path}, {0.codec} {0.width}x{0.height}".format(open_clip(video)))
