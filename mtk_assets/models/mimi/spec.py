"""Mimi, for the registry."""

from pathlib import Path

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.models.mimi.settings import MimiSettings
from mtk_assets.models.mimi.stand_in import build_stand_in
from mtk_assets.pipeline.spec import TokenizerSpec, TokenSpelling


def _build_stand_in(folder: Path, hub: HubClient) -> str:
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
    ),
    spelling=TokenSpelling("<mimi_{}>", "<mimi>", "</mimi>"),
    code_version=1,
    model="mtk_assets.models.mimi.tokenizer:MimiModel",
    sources_asset="mimi_sources",
    row="window of up to 30 s",
    options=("codebooks",),
    decodes=True,
)
