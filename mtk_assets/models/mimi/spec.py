"""Mimi for the registry: the [mimi] section of mtk.toml, and the spec."""

from pathlib import Path

from pydantic import Field

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName
from mtk_assets.models.mimi.config import MAX_CODEBOOKS, require_mimi
from mtk_assets.pipeline.spec import AudioSettings, TokenizerSpec, TokenSpelling


class MimiSettings(AudioSettings):
    checkpoint: CheckpointName = "kyutai/mimi"
    codebooks: int = Field(
        default=8,
        ge=1,
        le=MAX_CODEBOOKS,
        description=f"Ids in each frame, from 1 to {MAX_CODEBOOKS}. Moshi uses 8, and CSM 32.",
    )


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.mimi.stand_in import build_stand_in

    return build_stand_in(folder)


MIMI = TokenizerSpec(
    name="mimi",
    title="Mimi",
    section="mimi",
    modality="audio",
    settings=MimiSettings,
    layout=Layout(
        files=("config.json", "model.safetensors"),
        stand_in="mimi-1",
        build_stand_in=_build_stand_in,
        check_config=require_mimi,
    ),
    spelling=TokenSpelling("<mimi_{}>", "<mimi>", "</mimi>"),
    code_version=1,
    model="mtk_assets.models.mimi.tokenizer:MimiModel",
    sources_asset="mimi_sources",
    row="window of up to 30 s",
    options=("codebooks",),
    decodes=True,
    max_codebooks=MAX_CODEBOOKS,
)
