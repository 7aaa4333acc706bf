"""Put a table's figures and samples on one page that needs no other file.

A sample is a source's text, and the first seconds of its original beside what its ids decode to.
"""

import io
import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import jinja2
import numpy as np
import soundfile

from mtk_assets.config import Config
from mtk_assets.core.locks import device_lock
from mtk_assets.errors import MtkError, from_os_error
from mtk_assets.inspection.figures import Chosen, Figures
from mtk_assets.media.limits import Limits
from mtk_assets.media.writing import write_video
from mtk_assets.models.cosmos.chunks import FRAME_RATE, STRIDES, chunk_pixels
from mtk_assets.models.cosmos.ids import CHUNK_FRAMES
from mtk_assets.models.cosmos.spec import COSMOS, ConventionName
from mtk_assets.parity.reports import templates
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.sources.audio import source_audio
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.source import Modality, Source
from mtk_assets.tables.format import Manifest, Recipe
from mtk_assets.tables.records import TableSources
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

SECONDS = {"audio": 10, "video": 2}  # of each sample
WAVEFORM_STEPS = 200


@dataclass(frozen=True)
class Player:
    media_type: str
    data: bytes
    peaks: list[float] | None = None  # the outline of a waveform


def audio_player(samples: np.ndarray, rate: int) -> Player:
    """Lossless, so that what is heard is the tokenizer's loss alone."""
    soundfile.write(file := io.BytesIO(), samples.clip(-1, 1), rate, "PCM_16", format="FLAC")
    peaks = [float(np.abs(step).max(initial=0)) for step in np.array_split(samples, WAVEFORM_STEPS)]
    return Player("audio/flac", file.getvalue(), peaks)


def video_player(frames: Iterable[np.ndarray], rate: int) -> Player:
    with tempfile.TemporaryDirectory(prefix="mtk-") as folder:
        write_video(path := Path(folder, "sample.mp4"), frames, rate)
        return Player("video/mp4", path.read_bytes())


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
        from mtk_assets.models.cosmos.decoder import (
            Clip,  # imports torch
            Decoder,
        )
        from mtk_assets.models.cosmos.spec import find_decoder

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


def inspect_page(
    table: Table,
    manifest: Manifest,
    spec: TokenizerSpec,
    count: int,
    limits: Limits,
    own_settings: Callable[[], Config],
) -> bytes:
    """The HTML, with `count` samples. `own_settings` finds the table's checkpoint, if there is something to decode."""
    figures = Figures(table, manifest, count, SECONDS[spec.modality])
    samples = Samples(figures.chosen)
    if samples.shown:
        samples.add_originals(Originals(table, manifest, spec.modality, limits))
        samples.add_decoded(spec, manifest.recipe, own_settings)
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), jinja2.PackageLoader("mtk_assets.parity")])
    template = templates().overlay(loader=loader).get_template("inspect.html")
    page = template.render(
        report=manifest.recipe,  # of which the frame reads `stand_in`
        store=table.store,
        manifest=manifest,
        spec=spec,
        figures=figures,
        samples=samples,
        sample_seconds=SECONDS[spec.modality],
        length=_length,
        span=_span,
    )
    return page.encode(errors="backslashreplace")


def _length(seconds: float) -> str:
    """In the largest unit that it fills."""
    unit, size = next((unit for unit in [("h", 3600), ("min", 60)] if seconds >= unit[1]), ("s", 1))
    return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"


def _span(low: float, high: float) -> str:
    return f"{_length(low)} or more" if math.isinf(high) else f"{_length(low)} to {_length(high)}"
