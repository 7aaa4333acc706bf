"""Find a WhisperVQ checkpoint."""

from pathlib import Path

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.models.whispervq.settings import SpeechSettings


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.whispervq.stand_in import build_stand_in

    return build_stand_in(folder, hub)


LAYOUT = Layout(
    files=("config.json", "preprocessor_config.json", "model*.safetensors"),
    subfolder="speech_tokenizer",
    stand_in="whispervq-1",
    build_stand_in=_build_stand_in,
)


def find_whispervq(settings: SpeechSettings, hub: HubClient) -> Checkpoint:
    return find_checkpoint(settings.checkpoint, settings.revision, LAYOUT, hub, settings.digest)
