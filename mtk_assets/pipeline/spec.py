"""All that mtk needs to know of a tokenizer before it runs one. A spec imports no torch."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import GpuSettings
from mtk_assets.pipeline.settings import TokenizerSettings
from mtk_assets.sources.source import Modality

if TYPE_CHECKING:
    from mtk_assets.pipeline.model import Model


class TokenSpelling(NamedTuple):
    """How ids are written as a language model's tokens."""

    pattern: str  # with {} for the number, which is codebook_size * codebook + id
    begin: str
    end: str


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
    decodes: bool = False

    @property
    def checkpoint_asset(self) -> str:
        return f"{self.name}_checkpoint"

    @property
    def tokens_asset(self) -> str:
        return f"{self.name}_tokens"

    def find_checkpoint(self, settings: TokenizerSettings, hub: HubClient) -> Checkpoint:
        return find_checkpoint(settings.checkpoint, settings.revision, self.layout, hub, settings.digest)

    def open(self, settings: TokenizerSettings, gpu: GpuSettings, hub: HubClient) -> "Model":
        """Finds the checkpoint, and loads no weights."""
        return resolve_name(self.model)(self, settings, gpu, self.find_checkpoint(settings, hub))
