"""WhisperVQ for the registry: the [speech] section of mtk.toml, and the spec."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from mtk_assets.checkpoints.find import Layout
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName, LocalPath
from mtk_assets.pipeline.spec import AudioSettings, TokenizerSpec, TokenSpelling

MODEL_CODE = "utils/whisper_models/*.py"  # in a GLM-TTS checkout


class SpeechSettings(AudioSettings):
    checkpoint: CheckpointName = "zai-org/GLM-TTS"
    reference_dir: LocalPath | None = Field(default=None, description="A GLM-TTS checkout to compare with.")
    reference_python: LocalPath | None = Field(default=None, description="The Python that runs that checkout.")
    reference_sample: int = Field(default=4, ge=1, description="How many sources whispervq_reference_ids covers.")

    @model_validator(mode="after")
    def _python_needs_a_checkout(self) -> Self:
        if self.reference_python and not self.reference_dir:
            raise ValueError("reference_python has nothing to run without reference_dir")
        return self

    @property
    def outside_files(self) -> list[Path]:
        """The code that the comparison with a checkout runs. The sensor watches it."""
        checkout = sorted(self.reference_dir.glob(MODEL_CODE)) if self.reference_dir else []
        return [*filter(None, [self.reference_python]), *checkout]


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
    extra_asset="whispervq_reference_ids",
)
