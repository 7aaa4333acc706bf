"""The [training] section of mtk.toml."""

from collections.abc import Callable
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from mtk_assets.core.settings import CheckpointName, LocalPath, Section

CODE_VERSION = 5  # raised when the same tables would give other shards

Format = Literal["energon", "megatron", "parquet", "qwen3-tts"]
FORMATS: tuple[Format, ...] = get_args(Format)

WINDOW_TOKENS = 1920  # where max_tokens is not set
BLENDED = "blended_dataset"
UNCUT = 2**31  # as max_tokens, for a format whose trainer takes each source whole

# Angle brackets set a token apart from ordinary text, and from the token before it.
Marker = Annotated[str, Field(pattern=r"^<[^<>\s]+>$")]


def dataset_name(format: Format) -> str:
    """The name of a format's asset, and of its folder."""
    return f"{format.replace('-', '_')}_dataset"


class TrainingSettings(Section):
    out: LocalPath | None = Field(default=None, description="Where the dataset goes, if not under storage.root.")
    format: Format = Field(
        default="energon", description="The file format. In Dagster, another format is made beside Energon's."
    )
    tokenizer: CheckpointName | None = Field(default=None, description="Megatron's text tokenizer: a folder or repo.")
    ref_audio: LocalPath | None = Field(default=None, description="For qwen3-tts: a recording of the voice to learn.")
    template: str | None = Field(default=None, description='How a sample is laid out, by default "{text}{media}".')
    weight: float = Field(default=0, ge=0, description="The corpus's weight in blended_dataset. At 0 it is left out.")
    val_share: float = Field(default=0.02, ge=0, lt=1, description="The share of recordings held out for validation.")
    where: str | None = Field(default=None, description="A SQL condition on the corpus's columns, for what to keep.")
    corpus_splits: bool = Field(
        default=True, description="Keep the splits of a `split` column and of the corpus's names, or draw them afresh."
    )
    split_column: str | None = Field(default=None, description="The column that alone decides every split.")
    group_by: str | None = Field(default=None, description="A column or SQL expression. Equal values share a split.")
    pair: bool | None = Field(
        default=None,
        description="A video with no audio takes the audio file of its name beside it. If true, also one from another "
        "table's folder. If false, none.",
    )
    max_tokens: int | None = Field(
        default=None,
        ge=3,
        description="The most ids and markers in a sample, without its text. If it is not set, windows have "
        f"{WINDOW_TOKENS} and a transcribed utterance may have more.",
    )
    codebooks: int | None = Field(default=None, ge=1, description="Take only the first N codebooks of each frame.")
    text: bool = Field(default=True, description="Give each sample its source's text or subtitles.")
    text_column: str | None = Field(default=None, description="The tables' column to take as the text.")
    media: bool = Field(default=False, description="Also store each source's own bytes.")
    index: bool = Field(default=False, description="Also write Energon's index of keys, for its `join` and `aux`.")
    video_begin: Marker = Field(default="<cosmos>", description="The token before a chunk's ids.")
    video_end: Marker = Field(default="</cosmos>", description="The token after a chunk's ids.")
    speech_begin: Marker = Field(default="<|begin_of_audio|>", description="The token before a run of speech ids.")
    speech_end: Marker = Field(default="<|end_of_audio|>", description="The token after a run of speech ids.")
    separator: str = Field(default="", pattern=r"^\s*$", description="White space between spelled-out tokens.")

    def for_format(self, format: Format) -> Self:
        """A copy for this format, without the settings that only other formats take."""
        own: dict[str, object] = {
            "media": self.media and format == "energon",
            "index": self.index and format == "energon",
            "tokenizer": self.tokenizer if format == "megatron" else None,
            "ref_audio": self.ref_audio if format == "qwen3-tts" else None,
        }
        if format == "qwen3-tts":
            own |= {"max_tokens": UNCUT, "template": None}
        return self.model_copy(update={"format": format, **own})

    def location(self, format: Format, under_root: Callable[[str], str]) -> str:
        """Where the dataset in this format goes. `under_root` gives an asset's place under storage.root."""
        if not self.out:
            return under_root(dataset_name(format))
        return str(self.out) if format == "energon" else f"{self.out}-{format}"

    def blend_location(self, under_root: Callable[[str], str]) -> str:
        return f"{self.out}-blend" if self.out else under_root(BLENDED)

    @model_validator(mode="after")
    def _markers_differ(self) -> Self:
        if len({self.video_begin, self.video_end, self.speech_begin, self.speech_end}) < 4:
            raise ValueError("video_begin, video_end, speech_begin and speech_end must all differ")
        return self
