"""The [speech] section of mtk.toml."""

from typing import Self

from pydantic import Field, model_validator

from mtk_assets.core.settings import CheckpointName, LocalPath
from mtk_assets.pipeline.settings import AudioSettings

MODEL_CODE = "utils/whisper_models/*.py"  # in a GLM-TTS checkout


class SpeechSettings(AudioSettings):
    checkpoint: CheckpointName = "zai-org/GLM-TTS"
    reference_dir: LocalPath | None = Field(default=None, description="A GLM-TTS checkout to compare with.")
    reference_python: LocalPath | None = Field(default=None, description="The Python that runs that checkout.")
    reference_sample: int = Field(default=4, ge=1, description="Sources in whispervq_reference_ids.")

    @model_validator(mode="after")
    def _python_needs_a_checkout(self) -> Self:
        if self.reference_python and not self.reference_dir:
            raise ValueError("reference_python has nothing to run without reference_dir")
        return self
