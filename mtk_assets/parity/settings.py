"""The [parity] section of mtk.toml."""

from pydantic import Field, ValidationInfo, field_validator

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import STAND_IN, CheckpointName, Digest, LocalPath, Section
from mtk_assets.models.qwen3.codec import Codec
from mtk_assets.models.qwen3.spec import QWEN3

CODEC_LAYOUT = QWEN3.layout
CODE_VERSION = 3  # raised when a report's figures or diagnoses change


class ParitySettings(Section):
    captures: LocalPath | None = Field(
        default=None, description="The folder of captured streams. Setting it adds the codec's assets."
    )
    checkpoint: CheckpointName = Field(
        default="Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice",
        description='The codec: a local folder, a hub repo, or "stand-in", which has captures of its own.',
    )
    revision: str | None = Field(default=None, description="The hub repo's branch, tag or commit.")
    digest: Digest | None = Field(default=None, description="Refuse a checkpoint with any other digest.")
    max_capture_seconds: float = Field(
        default=1800, gt=0, description="A longer stream fails unread, since a stream is compared in memory."
    )
    min_snr_db: float = Field(default=40, description="The least SNR of a stream that passes.")
    min_frame_snr_db: float = Field(default=30, description="The least SNR of its worst frame.")
    chunk: int | None = Field(
        default=None, ge=1, description="Accept a stateless decoder with chunks of this many frames."
    )
    context: int | None = Field(
        default=None,
        ge=0,
        description="That decoder's frames of left context. Alone, it is for the chunks in client_<i>.json.",
    )
    min_equal_share: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The least share of equal ids. Unset, it is 1 for a comparison and the tokenizer's own in a sweep.",
    )
    sample_rows: int = Field(default=8, ge=1, description="Rows of each table that a sweep encodes again.")

    @field_validator("context")
    @classmethod
    def _goes_with_chunk(cls, context: int | None, info: ValidationInfo) -> int | None:
        if context is None and info.data.get("chunk"):
            raise ValueError("must be given with chunk")
        return context

    @property
    def has_codec(self) -> bool:
        return bool(self.captures) or self.checkpoint == STAND_IN

    def find_checkpoint(self, hub: HubClient) -> Checkpoint:
        return find_checkpoint(self.checkpoint, self.revision, CODEC_LAYOUT, hub, self.digest)

    def open_codec(self, hub: HubClient, device: str) -> Codec:
        return Codec(self.find_checkpoint(hub), device)


def codec_criteria(settings: ParitySettings) -> list[float | None]:
    """The settings on which a stream's verdict depends."""
    return [
        settings.min_snr_db,
        settings.min_frame_snr_db,
        settings.max_capture_seconds,
        settings.chunk,
        settings.context,
    ]
