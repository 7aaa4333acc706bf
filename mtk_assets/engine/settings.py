"""The [engine] section of mtk.toml."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationInfo, model_validator

from mtk_assets.core.settings import LocalPath, Section

MAX_BATCH = 1024  # nvinfer's limit
MAX_SIDE = 16384

BackendName = Literal["nvidia", "cpu"]

PLUGIN_OPTIONS = ("--plugins", "--staticPlugins", "--dynamicPlugins", "--setPluginsToSerialize")
FILE_OPTIONS = (*PLUGIN_OPTIONS, "--calib")
RESERVED_OPTIONS = (
    "--onnx --saveEngine --loadEngine --timingCacheFile --skipInference --shapes --minShapes --optShapes --maxShapes "
    "--warmUp --duration --iterations --loadInputs --exportOutput --inputIOFormats --device --help"
).split()


def parse_size(text: str) -> tuple[int, int]:
    """Width and height, from "1280x720", or from "640" for a square."""
    found = re.fullmatch(r"\s*(\d{1,5})(?:\s*[xX×]\s*(\d{1,5}))?\s*", text)  # noqa: RUF001
    if not (found and all(1 <= int(side) <= MAX_SIDE for side in found.groups("1"))):
        raise ValueError(f"must be a width and height of up to {MAX_SIDE}, such as 1280x720")
    return int(found[1]), int(found[2] or found[1])


def _share(value: object) -> object:
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _constants(value: Any) -> object:
    """A table from mtk.toml, or NAME=1,2 for each constant, as flags and variables have them."""
    if isinstance(value, str):
        value = re.split(r"(?<!,)\s+", value.strip())
    if isinstance(value, list):
        if not all("=" in str(entry) for entry in value):
            raise ValueError("must be NAME=VALUES, such as sizes=640,480")
        value = {name: numbers.split(",") for name, _, numbers in (str(entry).rpartition("=") for entry in value)}
    if isinstance(value, dict):
        return {name: numbers if isinstance(numbers, list | tuple) else [numbers] for name, numbers in value.items()}
    return value


def _trtexec_argument(argument: str, info: ValidationInfo) -> str:
    option, _, value = argument.partition("=")
    if not option.startswith("--") or re.search(r"\s", option):
        raise ValueError(f"{argument} is not one --option or --option=value")
    if option in RESERVED_OPTIONS:
        raise ValueError(f"mtk decides {option} itself")
    if option not in FILE_OPTIONS:
        return argument
    # As any path in mtk.toml, it starts from that file's folder. trtexec does not always run in the working folder.
    context = info.context if info.context and info.field_name not in info.context["typed"] else None
    return f"{option}={TypeAdapter(LocalPath).validate_python(value, context=context)}"


Share = Annotated[float, BeforeValidator(_share), Field(ge=0, lt=1)]
Size = Annotated[str, AfterValidator(lambda text: "{}x{}".format(*parse_size(text)))]
Constants = Annotated[dict[str, list[float]], BeforeValidator(_constants)]
Arguments = Annotated[list[Annotated[str, AfterValidator(_trtexec_argument)]], BeforeValidator(_words)]


class EngineSettings(Section):
    model: Literal["stand-in"] | LocalPath | None = Field(
        default=None, description='An ONNX file, or "stand-in". Setting it adds the assets.'
    )
    video: LocalPath | None = Field(default=None, description="The clip that every stream plays.")
    folder: LocalPath | None = Field(
        default=None, description="Where engines and profiles go, in place of storage.root. Needed if that is a URL."
    )
    backend: Literal["auto", "nvidia", "cpu"] = Field(
        default="auto", description='"auto" is "nvidia" where its tools are present.'
    )
    target_fps: float = Field(default=30, gt=0, description="The rate that each stream must hold.")
    headroom: Share = Field(default=0, description="With 0.2, each stream must run 20% faster than the target.")
    streams: int | None = Field(
        default=None, ge=1, le=MAX_BATCH, description="The streams that must fit. No more are tried."
    )
    max_streams: int = Field(
        default=MAX_BATCH, ge=1, le=MAX_BATCH, description="The most streams to try, and the largest batch to build."
    )

    input_name: str | None = Field(default=None, description="The name of the model's image input, if mtk cannot tell.")
    height: int | None = Field(default=None, ge=1, le=MAX_SIDE, description="The input's height, if it is dynamic.")
    width: int | None = Field(default=None, ge=1, le=MAX_SIDE, description="The input's width, if it is dynamic.")
    constants: Constants | None = Field(
        default=None, description="Values for the model's other inputs, such as {threshold = 0.25}."
    )

    fps_allowance: float | None = Field(
        default=None, ge=0, lt=1, description="The share of the target that noise may cost: 0.05, or 0.1 on a CPU."
    )
    output_tolerance: float | None = Field(
        default=None,
        ge=0,
        description="The error allowed, as a share of an output's largest value: 0.02, or 0.001 on a CPU.",
    )
    hang_seconds: float = Field(
        default=120,
        gt=0,
        le=86400,
        description="A pipeline that is silent for this long has hung. A build gets four hours.",
    )

    dynamic_engine: LocalPath | None = Field(default=None, description="Your own TensorRT engine, to measure as it is.")
    precision: Literal["fp16", "fp32"] = Field(
        default="fp16", description="The precision of TensorRT's engines. TensorRT 11 takes it from the model."
    )
    trtexec_args: Arguments | None = Field(
        default=None, description='More arguments for trtexec, such as ["--int8", "--calib=model.cache"].'
    )
    muxer_size: Size | None = Field(default=None, description='What nvstreammux scales frames to, if not "1280x720".')
    template: LocalPath | None = Field(
        default=None, description="An nvinfer config. With it, parsing the outputs is measured too."
    )
    parser: LocalPath | None = Field(default=None, description="The library for the template's custom-lib-path.")
    labels: LocalPath | None = Field(default=None, description="The file for the template's labelfile-path.")
    trtexec: LocalPath | None = Field(
        default=None, description="The path of trtexec, if it is not on PATH or in its usual place."
    )
    gst_launch: LocalPath | None = Field(default=None, description="The path of gst-launch-1.0, if it is not on PATH.")

    @property
    def needed_fps(self) -> float:
        return self.target_fps * (1 + self.headroom)

    @property
    def most_streams(self) -> int:
        return self.streams or self.max_streams

    def trtexec_values(self, *options: str) -> list[str]:
        pairs = (argument.partition("=") for argument in self.trtexec_args or ())
        return [value for option, _, value in pairs if option in options]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.model and not self.video:
            raise ValueError("engine.model needs engine.video, the clip to measure with")
        if self.most_streams > self.max_streams:
            raise ValueError(f"engine.streams is {self.streams}, but engine.max_streams is only {self.max_streams}")
        return self
