"""WhisperVQ, for the registry."""

from pathlib import Path

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.models.whispervq.settings import SpeechSettings
from mtk_assets.pipeline.spec import TokenizerSpec, TokenSpelling


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.whispervq.stand_in import build_stand_in  # imports torch

    return build_stand_in(folder, hub)


WHISPERVQ = TokenizerSpec(
    name="whispervq",
    title="WhisperVQ",
    section="speech",
    modality="audio",
    settings=SpeechSettings,
    layout=Layout(
        files=("config.json", "preprocessor_config.json", "model*.safetensors"),
        subfolder="speech_tokenizer",
        stand_in="whispervq-1",
        build_stand_in=_build_stand_in,
    ),
    spelling=TokenSpelling("<|audio_{}|>", "<|begin_of_audio|>", "<|end_of_audio|>"),
    code_version=1,
    model="mtk_assets.models.whispervq.tokenizer:WhisperVQModel",
    sources_asset="audio_sources",
    row="window of up to 30 s",
)
