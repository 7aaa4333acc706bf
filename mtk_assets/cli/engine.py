"""`mtk engine profile`, `compare` and `sweep`."""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.config import load_config
from mtk_assets.engine.backends.tools import device_lock_for, open_tools
from mtk_assets.engine.layout import PLOT, PROFILE, local_root
from mtk_assets.engine.settings import EngineSettings, parse_size
from mtk_assets.errors import CheckFailed, InputError

if TYPE_CHECKING:
    from mtk_assets.engine.profile import Profile

log = logging.getLogger(__name__)

SAMPLE_VIDEO = "/opt/nvidia/deepstream/deepstream/samples/streams/sample_720p.mp4"
VARIABLES = {"input_name": "INPUT_NAME", "height": "H", "width": "W"}
OF_ONE_MODEL = (*VARIABLES, "constants", "dynamic_engine", "trtexec_args", "template", "parser", "labels")


def register(commands: Any) -> None:
    group = commands.add_parser("engine", help="find how many video streams a model can serve")
    engine = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    sweep = engine.add_parser(
        "sweep",
        help="find how many streams your own TensorRT engine serves in DeepStream",
        description="Find bs_opt, the most streams that a dynamic TensorRT engine serves. Prints it last.",
        epilog="The variable DS_ERR_LOG moves the pipelines' stderr from ENGINES_DIR/ds_sweep_gst_errors.log.",
    )
    sweep.add_argument("dynamic_engine", metavar="ENGINE", help="a TensorRT engine that takes batches from 1 up")
    sweep.add_argument("model", metavar="ONNX", help="its ONNX file, which gives the input's name and size")
    sweep.add_argument("template", metavar="TEMPLATE", help="an nvinfer config")
    sweep.add_argument("parser", metavar="PARSER", help='the parser library, or "" to keep the template\'s')
    sweep.add_argument("labels", metavar="LABELS", help='the label file, or "" to keep the template\'s')
    sweep.add_argument("engines_dir", metavar="ENGINES_DIR", help="the folder for bs_opt.txt, the profile and logs")
    sweep.add_argument("configs_dir", metavar="CONFIGS_DIR", help="the folder for each run's nvinfer config")
    sweep.add_argument("video", metavar="VIDEO", nargs="?", help="the clip to play (default: DeepStream's sample)")
    sweep.set_defaults(run=_sweep, backend="nvidia")

    profile = engine.add_parser(
        "profile",
        help="find how many streams an ONNX model serves, then build and check an engine for that many",
        description="Find bs_opt, the most video streams that a model serves at the target frame rate. "
        "Then build an engine with that batch size, and check it. Prints one line of JSON.",
    )
    profile.add_argument("model", metavar="ONNX", help='the model, or "stand-in"')
    profile.add_argument("video", metavar="VIDEO", help="the clip that every stream plays")
    profile.add_argument("--out", metavar="DIR", help="the folder for the results (default: <model's name>-profile)")
    profile.add_argument(
        "--engine",
        dest="dynamic_engine",
        metavar="FILE",
        help="measure this dynamic TensorRT engine instead of building one",
    )
    profile.add_argument("--template", metavar="FILE", help="an nvinfer config, so that parsing is measured too")
    profile.add_argument("--parser", metavar="FILE", help="the template's parser library")
    profile.add_argument("--labels", metavar="FILE", help="the template's label file")
    profile.set_defaults(run=_profile)

    compare = engine.add_parser(
        "compare",
        help="compare how many streams several models or input sizes serve",
        description="Find bs_opt for each model at each size, and print a table. Builds no production engine.",
    )
    compare.add_argument("models", metavar="ONNX", nargs="+", help='the models, or "stand-in"')
    compare.add_argument("video", metavar="VIDEO", help="the clip that every stream plays")
    compare.add_argument(
        "--size",
        metavar="WxH",
        action="append",
        help="an input size to try where a model's is dynamic, such as 640 or 640x384; repeat it for several",
    )
    compare.add_argument(
        "--out", metavar="DIR", default="comparison", help="the folder for the results (default: comparison)"
    )
    compare.set_defaults(run=_compare)

    for command in (profile, compare):
        command.add_argument(
            "--backend",
            choices=["auto", "nvidia", "cpu"],
            help="DeepStream or ONNX Runtime (default: nvidia if its tools are present)",
        )
        command.add_argument(
            "--precision", choices=["fp16", "fp32"], help="the precision of TensorRT's engines (default: fp16)"
        )
    for command in (sweep, profile, compare):
        command.add_argument(
            "--target-fps", metavar="FPS", help="the frame rate that each stream must hold (default: 30)"
        )
        command.add_argument(
            "--headroom",
            metavar="SHARE",
            help="require each stream to beat the target by this much, such as 0.2 or 20%%",
        )
        command.add_argument("--streams", metavar="N", help="ask whether N streams fit, and exit 1 if they do not")
        command.add_argument("--max-streams", metavar="N", help="try no more streams than this (default: 1024)")
        command.add_argument(
            "--input-name", metavar="NAME", help="the name of the model's image input (or set INPUT_NAME)"
        )
        command.add_argument(
            "--constant",
            dest="constants",
            metavar="NAME=1,2",
            action="append",
            help="the values of another input of the model; repeat it for several",
        )
        command.add_argument(
            "--trtexec-args",
            metavar="ARGS",
            help='more arguments for trtexec, as in --trtexec-args="--int8 --calib=FILE"',
        )
        command.add_argument(
            "--muxer-size", metavar="WxH", help="the size that nvstreammux scales frames to (default: 1280x720)"
        )
    for command in (sweep, profile):
        command.add_argument("--height", metavar="H", help="the input's height, if it is dynamic (or set H)")
        command.add_argument("--width", metavar="W", help="the input's width, if it is dynamic (or set W)")


def _sweep(args: argparse.Namespace) -> None:
    from mtk_assets.engine.backends.base import RunFolders
    from mtk_assets.engine.sweep import closing_lines, sweep

    args.video, args.parser, args.labels = args.video or SAMPLE_VIDEO, args.parser or None, args.labels or None
    settings, errors = _settings(args), os.environ.get("DS_ERR_LOG")
    folders = RunFolders(
        local_root(args.engines_dir), local_root(args.configs_dir), errors=Path(errors) if errors else None
    )
    with device_lock_for(settings, tools := open_tools(settings)):
        profile = sweep(settings, tools, folders)
    _announce(profile)
    print(closing_lines(profile))
    if not profile.fits:
        raise CheckFailed(profile.verdict)


def _profile(args: argparse.Namespace) -> None:
    from mtk_assets.engine.chain import open_chain

    settings = _settings(args)
    root = local_root(args.out or f"{Path(args.model).stem}-profile")
    with open_chain(settings, open_tools(settings), HubClient(offline=True), root) as chain:
        profile = chain.measure_profile()
        _announce(profile)
        result = profile.model_dump(include={"backend", "bs_opt", "fps_per_stream", "stopped_by"})
        result |= {"fits": profile.fits, "steady": not profile.unsteady, "bottleneck": profile.stage}
        result |= {"kept_profile": str(root / chain.kept_name(profile))}
        result |= {"model": chain.backend.model.label, "profile": str(root / PROFILE), "plot": str(root / PLOT)}
        if not profile.fits:
            print(json.dumps(result | {"engine": None, "passed": False}))
            raise CheckFailed(profile.verdict)
        production = chain.production(profile)
    checks = (production.frame_rate, production.outputs)
    for check in checks:
        if check.passed:
            log.info("The production engine passed a check. %s", check.summary)
    print(json.dumps(result | {"engine": str(production.engine.path), "passed": production.passed}))
    if failures := [check.summary for check in checks if not check.passed]:
        raise CheckFailed(f"{production.engine.path}: failed a check. {' '.join(failures)}")


def _compare(args: argparse.Namespace) -> None:
    from mtk_assets.engine.chain import compare_models, comparison_table

    try:
        sizes = [parse_size(text) for text in args.size or ()]
    except ValueError as error:
        raise InputError("--size", f"{error}.") from None
    candidates = [_settings(args, model=model) for model in args.models]
    profiles = compare_models(candidates, sizes, open_tools(candidates[0]), local_root(args.out))
    for note in (note for profile in profiles for note in profile.notes):
        log.warning("%s", note)
    print(comparison_table(profiles))
    if not any(profile.fits for profile in profiles):
        raise CheckFailed(f"None of them holds the frame rate with a stream count of {candidates[0].streams or 1}.")


def _announce(profile: "Profile") -> None:
    for note in profile.notes:
        log.warning("%s", note)
    if profile.fits:
        doubtful = profile.unsteady or (profile.is_lower_bound and not profile.streams)
        log.log(logging.WARNING if doubtful else logging.INFO, "%s", profile.verdict)


def _settings(args: argparse.Namespace, **more: str) -> EngineSettings:
    given = {key: os.environ[name] for key, name in VARIABLES.items() if os.environ.get(name)}
    for key in (key for key in given if getattr(args, key, None) is None):
        log.info("Taking the %s from the variable %s: %s.", key.replace("_", " "), VARIABLES[key], given[key])
    given |= {
        key: value for key, value in vars(args).items() if key in EngineSettings.model_fields and value is not None
    }
    settings = load_config(engine=given | more).engine
    if load_config().engine.model in (None, settings.model):
        return settings
    # What mtk.toml says of its own model does not hold for another.
    return settings.model_copy(update={key: None for key in OF_ONE_MODEL if key not in given})
