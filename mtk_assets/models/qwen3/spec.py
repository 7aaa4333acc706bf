"""The Qwen3-TTS tokenizer for the registry: the [qwen3] section of mtk.toml, and the spec."""

from pathlib import Path

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName
from mtk_assets.models.qwen3.config import CODEBOOKS, CONFIG, WEIGHTS
from mtk_assets.pipeline.spec import AudioSettings, ChannelSetting, TokenizerSpec, TokenSpelling


class Qwen3Settings(AudioSettings):
    checkpoint: CheckpointName = "Qwen/Qwen3-TTS-Tokenizer-12Hz"
    channel: ChannelSetting = "mix"  # as upstream reads a file


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.qwen3.stand_in import build_stand_in

    return build_stand_in(folder)


QWEN3 = TokenizerSpec(
    name="qwen3",
    title="Qwen3-TTS",
    section="qwen3",
    modality="audio",
    settings=Qwen3Settings,
    layout=Layout((CONFIG, WEIGHTS), "qwen3-1", _build_stand_in, subfolder="speech_tokenizer"),
    spelling=TokenSpelling("<qwen3_{}>", "<qwen3>", "</qwen3>"),
    code_version=1,
    model="mtk_assets.models.qwen3.tokenizer:Qwen3Model",
    sources_asset="qwen3_sources",
    row="window of up to 30 s",
    decodes=True,
    max_codebooks=CODEBOOKS,
)
