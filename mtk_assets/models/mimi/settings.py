"""The [mimi] section of mtk.toml."""

from pydantic import Field

from mtk_assets.core.settings import CheckpointName
from mtk_assets.models.mimi.config import MAX_CODEBOOKS
from mtk_assets.pipeline.settings import AudioSettings


class MimiSettings(AudioSettings):
    checkpoint: CheckpointName = "kyutai/mimi"
    codebooks: int = Field(
        default=8, ge=1, le=MAX_CODEBOOKS, description=f"Ids in each frame, from 1 to {MAX_CODEBOOKS}. Moshi uses 8."
    )
