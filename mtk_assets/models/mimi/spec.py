"""Mimi, for the registry."""


from mtk_assets.checkpoints.find import Layout
from mtk_assets.models.mimi.settings import MimiSettings
from mtk_assets.models.mimi.stand_in import build_stand_in
from mtk_assets.pipeline.spec import TokenizerSpec, TokenSpelling

MIMI = TokenizerSpec(
    name="mimi",
    title="Mimi",
    section="mimi",
    modality="audio",
    settings=MimiSettings,
    layout=Layout(
        files=("config.json", "model.safetensors"),
        stand_in="mimi-1",
        build_stand_in=lambda folder, hub: build_stand_in(folder),
    ),
    spelling=TokenSpelling("<mimi_{}>", "<mimi>", "</mimi>"),
    code_version=1,
    model="mtk_assets.models.mimi.tokenizer:MimiModel",
    sources_asset="mimi_sources",
    row="window of up to 30 s",
    options=("codebooks",),
    decodes=True,
)
