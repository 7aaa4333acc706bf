"""`mtk doctor`: what this machine offers mtk. It downloads nothing and builds nothing."""

import argparse
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtk_assets.cli.engine import open_tools
from mtk_assets.config import Config, config_file
from mtk_assets.demo.settings import config_or_demo
from mtk_assets.errors import CheckFailed, MtkError
from mtk_assets.settings import STAND_IN

if TYPE_CHECKING:
    from mtk_assets.checkpoints.checkpoint import Checkpoint

PACKAGES = "mtk dagster torch torchaudio transformers av soundfile onnx onnxruntime".split()
STAND_IN_FACT = "stand-in, built on first use"


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="report the device, tools, versions and checkpoints that mtk finds")
    parser.set_defaults(run=_doctor)


class Report:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def heading(self, text: str) -> None:
        print(f"\n{text}")

    def fact(self, name: str, value: object) -> None:
        print(f"  {name:<17}  {value}", flush=True)

    def finding(self, name: str, find: Callable[[], object]) -> None:
        """A fact that the settings rely on, so that a failure to find it is a problem."""
        try:
            self.fact(name, find())
        except MtkError as error:
            self.fact(name, f"PROBLEM: {error}")
            self.problems.append(name)


def _doctor(args: argparse.Namespace) -> None:
    config, report = config_or_demo(), Report()
    print(f"Settings: {config_file() or 'the demo, since there is no mtk.toml'}")
    for section in (_versions, _device, _nvidia, _checkpoints, _engine):
        section(config, report)
    if report.problems:
        raise CheckFailed(f"The settings ask for what cannot be used: {', '.join(report.problems)}.")


def _versions(config: Config, report: Report) -> None:
    report.heading("Versions")
    report.fact("python", platform.python_version())
    for name in PACKAGES:
        report.fact(name, next((found.version for found in metadata.distributions(name=name)), "not installed"))


def _device(config: Config, report: Report) -> None:
    import torch

    from mtk_assets.devices import resolve_device
    from mtk_assets.engine.backend import processor

    report.heading("Hardware")
    for name, value in processor(open_tools(config.engine).onnx_runtime.cores()).items():
        report.fact(name, value)
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        report.fact(f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
    report.finding("device", lambda: f"{resolve_device(config.gpu.device)} (gpu.device is {config.gpu.device})")


def _nvidia(config: Config, report: Report) -> None:
    from mtk_assets.engine.nvidia import tool_versions
    from mtk_assets.engine.trtexec import Trtexec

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
    from mtk_assets.codec.checkpoint import codec_checkpoint
    from mtk_assets.cosmos.checkpoint import find_cosmos
    from mtk_assets.whispervq.checkpoint import find_whispervq
    from mtk_resources import Hub

    hub = Hub(cache_dir=config.hub.cache_dir, offline=True)
    report.heading("Checkpoints")
    for group, switch, find in (
        ("video", "sources", partial(find_cosmos, config.video, hub)),
        ("speech", "sources", partial(find_whispervq, config.speech, hub)),
        ("parity", "has_codec", partial(codec_checkpoint, config.parity.checkpoint, config.parity.revision, hub)),
    ):
        settings = getattr(config, group)
        report.finding(f"{group}.checkpoint", partial(_checkpoint, settings.checkpoint, find))
        if not getattr(settings, switch):
            name, key = ("codec parity", "captures") if group == "parity" else (f"{group} group", switch)
            report.fact(name, f"off: set {key} under [{group}]")


def _checkpoint(name: str, find: Callable[[], "Checkpoint"]) -> str:
    if name == STAND_IN:
        return STAND_IN_FACT
    try:
        found = find()
    except MtkError:
        if name.count("/") == 1 and not Path(name).is_absolute():  # the settings make a local path absolute
            return f"{name}, not downloaded yet"
        raise
    return f"{found.label}, digest {found.digest[:12]}"


def _engine(config: Config, report: Report) -> None:
    from mtk_assets.engine.choose import backend_name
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
