"""The [engine] section of mtk.toml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mtk_assets.core.settings import LocalPath, Section

MAX_BATCH = 1024  # nvinfer's limit

BackendName = Literal["nvidia", "cpu"]


class EngineSettings(Section):
    model: Literal["stand-in"] | LocalPath | None = Field(
        default=None, description='An ONNX file, or "stand-in". Without it the group is off.'
    )
    video: LocalPath | None = Field(default=None, description="The clip that every stream plays.")
    folder: LocalPath | None = Field(
        default=None, description="Where the group writes, in place of storage.root. Needed if that is a URL."
    )
    backend: Literal["auto", "nvidia", "cpu"] = Field(
        default="auto", description='"auto" is "nvidia" where its tools are present.'
    )
    target_fps: float = Field(default=30, gt=0, description="The rate that each stream must hold.")
    max_streams: int = Field(default=MAX_BATCH, ge=1, le=MAX_BATCH, description="Nothing larger is built or tried.")

    input_name: str | None = Field(default=None, description="The model's input, which is read from the file.")
    height: int | None = Field(default=None, ge=1, le=16384, description="Needed if the model leaves it dynamic.")
    width: int | None = Field(default=None, ge=1, le=16384, description="Needed if the model leaves it dynamic.")

    fps_allowance: float | None = Field(
        default=None, ge=0, lt=1, description="The share of the target that noise may cost: 0.05, or 0.1 on a CPU."
    )
    output_tolerance: float | None = Field(
        default=None, ge=0, description="The error allowed, over an output's largest value: 0.02, or 0.001 on a CPU."
    )
    hang_seconds: float = Field(
        default=120, gt=0, le=86400, description="A pipeline that is silent for this long has hung."
    )

    dynamic_engine: LocalPath | None = Field(default=None, description="Your own TensorRT engine, to measure as it is.")
    precision: Literal["fp16", "fp32"] = Field(default="fp16", description="TensorRT 11 takes it from the model.")
    template: LocalPath | None = Field(default=None, description="An nvinfer config. Without it nothing is parsed.")
    parser: LocalPath | None = Field(default=None, description="The library for the template's custom-lib-path.")
    labels: LocalPath | None = Field(default=None, description="The file for the template's labelfile-path.")
    trtexec: LocalPath | None = Field(
        default=None, description="The program, if it is not on PATH or in its usual place."
    )
    gst_launch: LocalPath | None = Field(default=None, description="The program, if it is not on PATH.")

    @model_validator(mode="after")
    def _has_a_video(self) -> Self:
        if self.model and not self.video:
            raise ValueError("engine.model needs engine.video, the clip to measure with")
        return self
