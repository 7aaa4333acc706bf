"""The [video] section of mtk.toml."""

from typing import Literal

from pydantic import Field

from mtk_assets.core.settings import CheckpointName, Digest
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.pipeline.settings import TokenizerSettings

ConventionName = Literal["square", "aspect"]


class VideoSettings(TokenizerSettings):
    checkpoint: CheckpointName = "nvidia/Cosmos-0.1-Tokenizer-DV8x16x16"
    decoder_digest: Digest | None = Field(default=None, description="Refuse a decoder.jit with any other digest.")
    convention: ConventionName = Field(default="square", description="How frames are sized and chosen.")
    max_pixels: int = Field(default=DEFAULT_LIMITS.max_pixels, ge=1, description="A larger frame rejects its source.")
