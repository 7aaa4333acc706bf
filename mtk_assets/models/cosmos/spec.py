"""Cosmos for the registry: the [video] section of mtk.toml, the checkpoint's files, and the spec."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName, Digest
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.pipeline.spec import DecoderSpec, TokenizerSettings, TokenizerSpec, TokenSpelling

if TYPE_CHECKING:
    import numpy as np

ConventionName = Literal["square", "aspect"]


class VideoSettings(TokenizerSettings):
    checkpoint: CheckpointName = "nvidia/Cosmos-0.1-Tokenizer-DV8x16x16"
    decoder_digest: Digest | None = Field(default=None, description="Refuse a decoder.jit with any other digest.")
    convention: ConventionName = Field(
        default="square", description="How frames are resized: to 160x160, or keeping their aspect ratio."
    )
    max_pixels: int = Field(default=DEFAULT_LIMITS.max_pixels, ge=1, description="A larger frame rejects its source.")
    allow_unrelated_frames: bool = Field(default=False, description="Take images that look unrelated as a clip.")


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.cosmos.stand_in import build_stand_in

    return build_stand_in(folder)


def _read_text(text: str, origin: object) -> "list[np.ndarray] | None":
    from mtk_assets.models.cosmos.ids import from_text  # imports numpy

    return from_text(text, origin) if re.search(r"<cosmos[_>]| cosmos tokens:", text) else None


ENCODER_LAYOUT = Layout(files=("encoder.jit",), stand_in="cosmos-2", build_stand_in=_build_stand_in)
DECODER_LAYOUT = replace(ENCODER_LAYOUT, files=("decoder.jit",))

COSMOS = TokenizerSpec(
    name="cosmos",
    title="Cosmos DV8x16x16",
    section="video",
    modality="video",
    settings=VideoSettings,
    layout=ENCODER_LAYOUT,
    spelling=TokenSpelling("<cosmos_{}>", "<cosmos>", "</cosmos>"),
    code_version=2,
    model="mtk_assets.models.cosmos.tokenizer:CosmosModel",
    sources_asset="video_sources",
    row="chunk of eight frames",
    options=("convention",),
    extra_asset="frame_sets",
    decodes=True,
    decoder=DecoderSpec(DECODER_LAYOUT, "mtk_assets.models.cosmos.decoder:Decoder"),
    video_seconds="mtk_assets.models.cosmos.chunks:seconds_of",
    read_text=_read_text,
)
