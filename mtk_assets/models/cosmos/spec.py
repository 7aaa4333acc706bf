"""Cosmos, for the registry."""

from mtk_assets.models.cosmos.checkpoint import layout
from mtk_assets.models.cosmos.settings import VideoSettings
from mtk_assets.pipeline.spec import TokenizerSpec, TokenSpelling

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
