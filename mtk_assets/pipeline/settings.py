"""The settings that every tokenizer's section of mtk.toml has."""

from pydantic import Field

from mtk_assets.core.settings import CheckpointName, CodePath, Digest, Location, Section
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits


class TokenizerSettings(Section):
    sources: Location | None = Field(default=None, description="A folder or URL of media. Without it the group is off.")
    checkpoint: CheckpointName = Field(description='A local folder, a hub repo, or "stand-in".')
    revision: str | None = Field(default=None, description="The hub repo's branch, tag or commit.")
    digest: Digest | None = Field(default=None, description="Refuse a checkpoint with any other digest.")
    path: CodePath = Field(default="fast", description="Which implementation encodes.")
    max_rejected_share: float = Field(default=0.1, ge=0, le=1, description="More rejects than this fail the run.")
    allow_shrink: bool = Field(default=False, description="Let one run drop many sources from the table.")
    retry_rejects: bool = Field(default=False, description="Try the sources that were rejected again.")
    max_seconds: float = Field(default=DEFAULT_LIMITS.max_seconds, gt=0, description="A longer source is rejected.")
    timeout_seconds: float = Field(
        default=DEFAULT_LIMITS.timeout_seconds, gt=0, le=1e6, description="A decoder that is silent this long has hung."
    )

    @property
    def limits(self) -> Limits:
        return Limits(**self.model_dump(include=set(vars(DEFAULT_LIMITS))))
