"""The [segment] section of mtk.toml, and finding the Whisper model that it names."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from mtk_assets.checkpoints.checkpoint import read_json
from mtk_assets.checkpoints.find import is_repo
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName, Location, Section
from mtk_assets.errors import InputError, Unreachable, brief
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits, OnDamage
from mtk_assets.sources.source import ReadOptions

NO_ASR = "none"
WHISPER_SECONDS = 30
WHISPER_FILES = ["*.json", "model[.-][s0]*"]  # model.safetensors or its shards, and not a second copy in fp32
WAY_OUT = 'As --asr, give the folder or hub repo of a Whisper model in transformers\' format, or "none".'


class WhisperFiles(NamedTuple):
    folder: Path
    name: str  # as the manifest's rows give it
    commit: str | None = None


class _RecordingLimits(Limits):
    """Here `max_seconds` is the length of a clip, so the usual message would name the wrong setting."""

    def check_length(self, name: str, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise InputError(name, f"lasts over {self.max_seconds / 3600:g} hours. Divide it into shorter files.")


class SegmentSettings(Section):
    sources: Location | None = Field(
        default=None,
        description="Recordings to cut. With this, the asset `clips` writes the .jsonl manifest that the audio "
        "tokenizers have as their `sources`.",
    )
    asr: CheckpointName = Field(
        default="openai/whisper-large-v3-turbo", description='A Whisper model\'s folder or hub repo, or "none".'
    )
    revision: str | None = Field(default=None, description="The hub repo's branch, tag or commit.")
    language: str | None = Field(
        default=None, description='The spoken language, such as "en". By default it is detected in each clip.'
    )
    min_seconds: float = Field(default=1, ge=0, description="The shortest clip.")
    max_seconds: float = Field(default=WHISPER_SECONDS, gt=0, le=3600, description="The longest clip.")
    channel: Annotated[int, Field(ge=0)] | Literal["auto", "mix", "each"] = Field(
        default="auto", description='As for a tokenizer. With "each", every channel is a speaker.'
    )
    where: str | None = Field(
        default=None, min_length=1, description="Cut only recordings that meet this SQL condition."
    )
    limit: int | None = Field(default=None, ge=1, description="Cut only the first N recordings, for a trial.")
    media_column: str | None = Field(default=None, description="The manifest's column that names the recordings.")
    on_damage: OnDamage = Field(default="reject", description="Reject a file with a few bad packets, or fill the gaps.")
    timeout_seconds: float = Field(
        default=DEFAULT_LIMITS.timeout_seconds,
        gt=0,
        le=1e6,
        description="Reject a recording if decoding stalls this long.",
    )
    max_rejected_share: float = Field(
        default=0.1, ge=0, le=1, description="Fail if a larger share of the recordings is rejected."
    )

    @model_validator(mode="after")
    def _require_possible_lengths(self) -> Self:
        if self.min_seconds >= self.max_seconds:
            raise ValueError(f"min_seconds is {self.min_seconds:g}, and must be less than max_seconds")
        if self.asr != NO_ASR and self.max_seconds > WHISPER_SECONDS:
            raise ValueError(f'max_seconds can be over {WHISPER_SECONDS} only with asr = "none": Whisper hears no more')
        return self

    @property
    def read_options(self) -> ReadOptions:
        """A corpus's own transcripts are not used, so it is no fault if they cannot be read."""
        return ReadOptions(self.channel, self.where, self.limit, self.media_column, allow_missing_text=True)

    @property
    def limits(self) -> Limits:
        return _RecordingLimits(timeout_seconds=self.timeout_seconds, on_damage=self.on_damage)

    @property
    def recipe(self) -> dict[str, object]:
        """The settings that decide a recording's rows."""
        return self.model_dump(include={"asr", "language", "min_seconds", "max_seconds", "channel"})

    def find_asr(self, hub: HubClient) -> WhisperFiles:
        """Downloads a hub repo, and loads nothing."""
        found = WhisperFiles(Path(self.asr), self.asr)
        if not found.folder.is_dir() and is_repo(self.asr):
            try:
                folder = hub.download(self.asr, self.revision, WHISPER_FILES)
                hub.download(self.asr, folder.name, ["merges.txt"])  # apart, since only older tokenizers have one
            except OSError as error:
                kind = Unreachable if isinstance(error, ConnectionError) else InputError
                cause = f"is no local folder, and the hub did not serve it ({brief(error)}). {WAY_OUT}"
                raise kind(self.asr, cause) from None
            found = WhisperFiles(folder, f"{self.asr}@{folder.name[:7]}", folder.name)
        if not (config := found.folder / "config.json").is_file() or read_json(config).get("model_type") != "whisper":
            raise InputError(found.name, f"is not a Whisper model. {WAY_OUT}")
        return found
