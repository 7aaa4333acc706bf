"""All that mtk needs to know of a tokenizer before it runs one: its settings and its spec. This imports no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CheckpointName, CodePath, Digest, GpuSettings, Location, Section
from mtk_assets.errors import InputError
from mtk_assets.media.blocks import Channel
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits, OnDamage
from mtk_assets.sources.source import DEFAULT_OPTIONS, Modality, ReadOptions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from mtk_assets.tables.format import Recipe

# As the UI shows it, as in "raw/recordings".
AssetKey = Annotated[str, Field(pattern=r"^[^/\s]+(/[^/\s]+)*$")]


class TokenizerSettings(Section):
    sources: Location | None = Field(
        default=None, description="The corpus: a folder, manifest, shard or glob. Setting it adds the assets."
    )
    deps: Annotated[list[AssetKey], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)] = Field(
        default=[], description='Dagster assets of your own that make the sources, as in ["raw/recordings"].'
    )
    checkpoint: CheckpointName = Field(description='The weights: a folder, a Hugging Face repo, or "stand-in".')
    revision: str | None = Field(default=None, description="The hub repo's branch, tag or commit.")
    digest: Digest | None = Field(default=None, description="Refuse a checkpoint with any other digest.")
    path: CodePath = Field(default="fast", description="The implementation to run.")
    max_rejected_share: float = Field(
        default=0.1, ge=0, le=1, description="Fail if a larger share of the sources is rejected."
    )
    allow_shrink: bool = Field(
        default=False, description="Update the table even if over a tenth of its sources are gone."
    )
    retry_rejects: bool = Field(default=False, description="Try the sources that were rejected again.")
    max_seconds: float = Field(default=DEFAULT_LIMITS.max_seconds, gt=0, description="A longer source is rejected.")
    timeout_seconds: float = Field(
        default=DEFAULT_LIMITS.timeout_seconds,
        gt=0,
        le=1e6,
        description="Reject a source if decoding stalls this long.",
    )
    on_damage: OnDamage = Field(default="reject", description="Reject a file with a few bad packets, or fill the gaps.")
    where: str | None = Field(default=None, min_length=1, description="Read only sources that meet this SQL condition.")
    limit: int | None = Field(default=None, ge=1, description="Read only the first N sources, for a trial.")
    media_column: str | None = Field(default=None, description="The column that has the media, or its suffix in a tar.")
    text_column: str | None = Field(
        default=None, description="The column that has the text, or the subtitles' language."
    )
    allow_missing_text: bool = Field(
        default=False, description="Go on even if the corpus has transcripts that mtk cannot use."
    )

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(vars(DEFAULT_OPTIONS))))

    @property
    def single_channel(self) -> Channel:
        """The channel to read where a recording must give one sequence of ids."""
        return "auto" if (channel := self.read_options.channel) == "each" else channel

    @property
    def limits(self) -> Limits:
        return Limits(**self.model_dump(include=set(vars(DEFAULT_LIMITS))))


def _channel(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValueError:
        raise ValueError('must be "auto", a number from 0, "mix" or "each"') from None


ChannelSetting = Annotated[
    Annotated[int, Field(ge=0)] | Literal["auto", "mix", "each"],
    WrapValidator(_channel),
    Field(
        description='A channel from 0, "mix" for their mean, or "each" to make every channel a source. '
        '"auto" is channel 0, or the mean if channel 0 lacks sound that another has.'
    ),
]


class AudioSettings(TokenizerSettings):
    channel: ChannelSetting = "auto"


class TokenSpelling(NamedTuple):
    """How ids are written as a language model's tokens."""

    pattern: str  # with {} for the number, which is codebook_size * codebook + id
    begin: str
    end: str


class VideoDecoder(Protocol):
    """Made from its checkpoint, the settings of [gpu], and "fast" or "reference"."""

    def decode(self, ids: "ArrayLike") -> "np.ndarray":
        """uint8 (time, height, width, 3) from one row's grid of ids."""

    def first_frames(
        self, rows: Sequence[dict[str, Any]], recipe: "Recipe", seconds: float
    ) -> "tuple[Iterator[np.ndarray], int]":
        """The start of a source, from its rows in a table: each frame, and the frames a second."""


class DecoderSpec(NamedTuple):
    """A video decoder. Its file lies beside the encoder's, and the setting `decoder_digest` pins it."""

    layout: Layout
    model: str  # the "module:class" of its VideoDecoder


@dataclass(frozen=True)
class TokenizerSpec:
    name: str  # of its command and its recipes, and the start of its assets' keys
    title: str
    section: str  # its section of mtk.toml, its group of assets, and its stream in a dataset
    modality: Modality
    settings: type[TokenizerSettings]
    layout: Layout
    spelling: TokenSpelling
    code_version: int  # raised when the same settings give other ids
    model: str  # the "module:class" of its Model, which only a run imports
    sources_asset: str
    row: str  # what one row of its table holds, as in "window of up to 30 s"
    options: tuple[str, ...] = ()  # its own settings that can change a table
    extra_asset: str | None = None  # one in mtk_assets/assets that only this tokenizer has
    decodes: bool = False  # an audio tokenizer does so through its Model, and a video tokenizer through `decoder`
    decoder: DecoderSpec | None = None
    video_seconds: str | None = None  # the "module:function" that does the work of `seconds` for video
    max_codebooks: int = 1  # the most ids that a frame of audio can have
    # Reads a text form of its own: from a text and its file's name, the flat ids of each row. None for any other text.
    read_text: "Callable[[str, object], list[np.ndarray] | None] | None" = None

    @property
    def checkpoint_asset(self) -> str:
        return f"{self.name}_checkpoint"

    @property
    def tokens_asset(self) -> str:
        return f"{self.name}_tokens"

    @property
    def model_class(self) -> Any:
        return resolve_name(self.model)

    def seconds(self, recipe: "Recipe", ids: int, rows: int | None = None) -> float | None:
        """How long the media of so many ids last, with each source's last frame filled out. None if unknown."""
        if self.modality == "video":
            return resolve_name(self.video_seconds)(recipe.preprocessing, ids, rows) if self.video_seconds else None
        samples = ids / recipe.codebooks * int(recipe.preprocessing["samples_per_id"])
        return samples / int(recipe.preprocessing["sample_rate"])

    def find_checkpoint(self, settings: TokenizerSettings, hub: HubClient) -> Checkpoint:
        return find_checkpoint(settings.checkpoint, settings.revision, self.layout, hub, settings.digest)

    def open(self, settings: TokenizerSettings, gpu: GpuSettings, hub: HubClient) -> Any:
        """Its Model. This finds the checkpoint, and loads no weights."""
        return self.model_class(self, settings, gpu, self.find_checkpoint(settings, hub))

    def find_decoder(self, settings: Any, hub: HubClient) -> Checkpoint:
        """It is found apart from the encoder, so encoding neither needs nor downloads it."""
        assert self.decoder
        layout, pin = self.decoder.layout, settings.decoder_digest
        found = find_checkpoint(settings.checkpoint, settings.revision, layout, hub, pin)
        # Whoever pins the encoder does not want unknown code run from the file beside it.
        if settings.digest and not pin:
            raise InputError(
                found.origin,
                f"the encoder is pinned and {', '.join(layout.files)} is not, so it was not loaded. "
                f'If you trust it, set decoder_digest = "{found.digest}" under [{self.section}].',
            )
        return found

    def load_decoder(self, checkpoint: Checkpoint, gpu: GpuSettings, path: CodePath) -> VideoDecoder:
        assert self.decoder
        return resolve_name(self.decoder.model)(checkpoint, gpu, path)
