"""A table's samples: each one's text, and its original beside what its ids decode to."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from mtk_assets.config import Config
from mtk_assets.core.locks import device_lock
from mtk_assets.errors import MtkError, from_os_error
from mtk_assets.inspection.figures import Chosen
from mtk_assets.inspection.originals import Originals
from mtk_assets.inspection.players import SECONDS, Player, audio_player, video_player
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.tables.format import Recipe

log = logging.getLogger(__name__)


@dataclass
class Sample:
    source: Chosen
    text: str = ""
    original: Player | None = None
    decoded: Player | None = None
    notes: list[str] = field(default_factory=list)  # why its original is missing


class Samples:
    """What cannot be had is left out, with a note that says why."""

    def __init__(self, chosen: list[Chosen]) -> None:
        self.shown = [Sample(source) for source in chosen]
        self.notes: list[str] = []
        self.stand_in = False  # the decoder's weights

    def add_originals(self, originals: Originals) -> None:
        with _noting(self.notes, "The texts are not shown."):
            texts = originals.texts([sample.source.name for sample in self.shown])
            for sample in self.shown:
                sample.text = texts[sample.source.name]
        for sample in self.shown:
            with _noting(sample.notes, "The original is not shown."):
                sample.original = originals.player(sample.source)

    def add_decoded(self, spec: TokenizerSpec, recipe: Recipe, own_settings: Callable[[], Config]) -> None:
        """`own_settings` finds the settings that name the table's own checkpoint."""
        if not spec.decodes or (spec.modality == "video" and spec != COSMOS):
            self.notes.append(f"The ids are not decoded: mtk has no decoder for {spec.title}.")
            return
        with _noting(self.notes, "The ids are not decoded."):
            config = own_settings()
            with device_lock(config.gpu.device):
                if spec == COSMOS:
                    self._decode_cosmos(recipe, config)
                else:
                    self._decode_audio(spec, recipe, config)

    def _decode_audio(self, spec: TokenizerSpec, recipe: Recipe, config: Config) -> None:
        model = config.open_model(spec)
        decoder, rate, self.stand_in = model.decoder(), model.sample_rate, model.checkpoint.stand_in
        for sample in self.shown:
            count = round(min(sample.source.seconds, SECONDS["audio"]) * rate)
            ids = np.concatenate([row["ids"] for row in sample.source.rows]).reshape(-1, recipe.codebooks)
            blocks = model.decode(decoder, ids[: -(-count // model.samples_per_id)], sample.source.name)
            sample.decoded = audio_player(np.concatenate(list(blocks))[:count], rate)

    def _decode_cosmos(self, recipe: Recipe, config: Config) -> None:
        from mtk_assets.models.cosmos.checkpoint import find_decoder
        from mtk_assets.models.cosmos.clip import Clip  # imports torch
        from mtk_assets.models.cosmos.decoder import Decoder

        checkpoint = find_decoder(config.video, config.hub)
        decoder, self.stand_in = Decoder(checkpoint, config.gpu, config.video.path), checkpoint.stand_in
        for sample in self.shown:
            clip = Clip.of_rows(sample.source.rows, recipe)
            wanted = range(min(clip.frames, SECONDS["video"] * clip.rate))
            sample.decoded = video_player(clip.decode(decoder, wanted), clip.rate)


@contextmanager
def _noting(notes: list[str], effect: str) -> Iterator[None]:
    try:
        yield
    except (MtkError, OSError) as error:
        notes.append(f"{effect} {error if isinstance(error, MtkError) else from_os_error(error)}")
        log.warning("%s", notes[-1])
