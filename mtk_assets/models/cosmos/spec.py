"""Cosmos for the registry: the [video] section of mtk.toml, the checkpoint's files, and the spec."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName, Digest
from mtk_assets.errors import InputError
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec, TokenSpelling

ConventionName = Literal["square", "aspect"]


class VideoSettings(TokenizerSettings):
    checkpoint: CheckpointName = "nvidia/Cosmos-0.1-Tokenizer-DV8x16x16"
    decoder_digest: Digest | None = Field(default=None, description="Refuse a decoder.jit with any other digest.")
    convention: ConventionName = Field(default="square", description="How frames are sized and chosen.")
    max_pixels: int = Field(default=DEFAULT_LIMITS.max_pixels, ge=1, description="A larger frame rejects its source.")


Part = Literal["encoder", "decoder"]


def find_decoder(settings: VideoSettings, hub: HubClient) -> Checkpoint:
    """It is found apart from the encoder, so encoding neither needs nor downloads it."""
    found = find_checkpoint(settings.checkpoint, settings.revision, layout("decoder"), hub, settings.decoder_digest)
    # Whoever pins the encoder does not want unknown code run from the file beside it.
    if settings.digest and not settings.decoder_digest:
        raise InputError(
            found.origin,
            "the encoder is pinned and decoder.jit is not, so it was not loaded. "
            f'If you trust it, set decoder_digest = "{found.digest}" under [video].',
        )
    return found


def layout(part: Part) -> Layout:
    return Layout(files=(f"{part}.jit",), stand_in="cosmos-2", build_stand_in=_build_stand_in)


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.cosmos.stand_in import build_stand_in

    return build_stand_in(folder)


COSMOS = TokenizerSpec(
    name="cosmos",
    title="Cosmos DV8x16x16",
    section="video",
    modality="video",
    settings=VideoSettings,
    layout=layout("encoder"),
    spelling=TokenSpelling("<cosmos_{}>", "<cosmos>", "</cosmos>"),
    code_version=2,
    model="mtk_assets.models.cosmos.tokenizer:CosmosModel",
    sources_asset="video_sources",
    row="chunk of eight frames",
    options=("convention",),
    decodes=True,
)
