"""The text and the first seconds of a table's sources, as the tokenizer was given them."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np

from mtk_assets.inspection.figures import Chosen
from mtk_assets.inspection.players import SECONDS, Player, audio_player, video_player
from mtk_assets.media.limits import Limits
from mtk_assets.models.cosmos.chunks import FRAME_RATE, STRIDES, chunk_pixels
from mtk_assets.models.cosmos.settings import ConventionName
from mtk_assets.models.cosmos.shapes import CHUNK_FRAMES
from mtk_assets.sources.audio import source_audio
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.source import Modality, Source
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.records import TableSources
from mtk_assets.tables.table import Table


class Originals:
    """It needs no checkpoint, so a table whose weights are gone still shows its media."""

    def __init__(self, table: Table, manifest: Manifest, modality: Modality, limits: Limits) -> None:
        self.sources = TableSources(table, manifest, modality)
        self.modality, self.preprocessing = modality, manifest.recipe.preprocessing
        self.limits = replace(limits, max_seconds=math.inf)  # only the start is read

    def texts(self, names: list[str]) -> dict[str, str]:
        return {name: record.text for name, record in self.sources.records(need_text=False, names=names).items()}

    def player(self, chosen: Chosen) -> Player:
        source = self.sources.source(chosen.name)
        return self._audio(source) if self.modality == "audio" else self._video(source, chosen.seconds)

    def _audio(self, source: Source) -> Player:
        from mtk_assets.media.resample import windows  # imports torch

        rate = int(self.preprocessing["sample_rate"])
        with closing(decode(source_audio, source, self.limits)) as blocks:  # type: ignore[type-var]
            return audio_player(next(windows(blocks, rate, SECONDS["audio"])).samples, rate)

    def _video(self, source: Source, seconds: float) -> Player:
        # Another tokenizer's preprocessing is unknown, and `aspect` keeps the shape of the frames.
        convention: ConventionName = "square" if self.preprocessing.get("convention") == "square" else "aspect"
        rate = FRAME_RATE // STRIDES[convention]
        count = math.ceil(round(min(seconds, SECONDS["video"]) * rate, 6))
        chunks = decode(chunk_pixels, source, self.limits, convention, math.ceil(count / CHUNK_FRAMES))
        return video_player(np.concatenate([pixels for pixels, _, _ in chunks])[:count], rate)
