"""Put a table's figures and samples on one page that needs no other file.

A sample is a source's text, and the first seconds of its original beside what its ids decode to.
"""

import io
import logging
import math
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import soundfile

from mtk_assets.config import Config
from mtk_assets.core.locks import device_lock
from mtk_assets.errors import MtkError, from_os_error
from mtk_assets.inspection.figures import Chosen, Figures
from mtk_assets.inspection.quality import QUANTILES, Quality
from mtk_assets.media.limits import Limits
from mtk_assets.media.writing import write_video
from mtk_assets.parity.reports import templates
from mtk_assets.pipeline.audio import ids_of_rows
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.segments import source_audio
from mtk_assets.sources.source import Source
from mtk_assets.tables.format import Manifest, Recipe
from mtk_assets.tables.originals import TableSources
from mtk_assets.tables.overview import rejects_by_cause
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

SECONDS = {"audio": 10, "video": 2}  # of each sample
WAVEFORM_STEPS = 200
SHOWN_CAUSES = 20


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

    def add_originals(self, sources: TableSources, spec: TokenizerSpec, limits: Limits) -> None:
        """This needs no checkpoint, so a table whose weights are gone still shows its media."""
        table, manifest = sources.table, sources.manifest
        limits = replace(limits, max_seconds=math.inf)  # only the start is read
        with _noting(self.notes, "The texts are not shown."):
            records = table.records(manifest, [sample.source.name for sample in self.shown])
            for sample in self.shown:
                sample.text = records[sample.source.name].text
        for sample in self.shown:
            with _noting(sample.notes, "The original is not shown."):
                source = sources.source(sample.source.name)
                if spec.modality == "audio":
                    sample.original = _original_audio(source, limits, manifest.recipe)
                else:
                    seconds = min(sample.source.seconds, SECONDS["video"])
                    frames, rate = spec.model_class.first_frames(source, limits, manifest.recipe, seconds)
                    sample.original = video_player(frames, rate)

    def add_decoded(self, spec: TokenizerSpec, recipe: Recipe, own_settings: Callable[[], Config] | None) -> None:
        """`own_settings` finds the settings that name the table's own checkpoint. Without it, nothing is decoded."""
        if not (spec.decodes if spec.modality == "audio" else spec.decoder):
            self.notes.append(f"The ids are not decoded: mtk has no decoder for {spec.title}.")
            return
        if not own_settings:
            self.notes.append("The ids are not decoded here, since that is slow. `mtk inspect` decodes them.")
            return
        with _noting(self.notes, "The ids are not decoded."):
            config = own_settings()
            with device_lock(config.gpu.device):
                (self._decode_audio if spec.modality == "audio" else self._decode_video)(spec, recipe, config)

    def _decode_audio(self, spec: TokenizerSpec, recipe: Recipe, config: Config) -> None:
        model = config.open_model(spec)
        decoder, rate, self.stand_in = model.decoder(), model.sample_rate, model.checkpoint.stand_in
        for sample in self.shown:
            wanted = range(round(min(sample.source.seconds, SECONDS["audio"]) * rate))
            blocks = model.decode(decoder, ids_of_rows(sample.source.rows, recipe), sample.source.name, wanted)
            sample.decoded = audio_player(np.concatenate(list(blocks)), rate)

    def _decode_video(self, spec: TokenizerSpec, recipe: Recipe, config: Config) -> None:
        settings = config.section_of(spec)
        checkpoint = spec.find_decoder(settings, config.hub)
        decoder, self.stand_in = spec.load_decoder(checkpoint, config.gpu, settings.path), checkpoint.stand_in
        for sample in self.shown:
            sample.decoded = video_player(*decoder.first_frames(sample.source.rows, recipe, SECONDS["video"]))


def _original_audio(source: Source, limits: Limits, recipe: Recipe) -> Player:
    from mtk_assets.media.resample import windows  # imports torch

    rate = int(recipe.preprocessing["sample_rate"])
    with closing(decode(source_audio, source, limits)) as blocks:  # type: ignore[type-var]
        return audio_player(next(windows(blocks, rate, SECONDS["audio"])).samples, rate)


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
    own_settings: Callable[[], Config] | None,
    whole: Manifest | None = None,
) -> bytes:
    """The HTML, with `count` samples. `own_settings` finds the table's checkpoint, if there is something to decode.

    If `manifest` has only some of a version's partitions, `whole` is that version's.
    """
    sources = TableSources(table, manifest, spec.modality)
    figures = Figures(table, manifest, count, SECONDS[spec.modality])
    samples = Samples(figures.chosen)
    if samples.shown:
        samples.add_originals(sources, spec, limits)
        samples.add_decoded(spec, manifest.recipe, own_settings)
    quality = Quality(table, manifest)
    suspects = Samples([Chosen(each.name, each.measured["seconds"] or 0, 0, []) for each in quality.suspects[:count]])
    if suspects.shown:
        suspects.add_originals(sources, spec, limits)
    page = _template().render(
        report=manifest.recipe,  # of which the frame reads `stand_in`
        store=table.store,
        manifest=manifest,
        whole=whole,
        causes=rejects_by_cause(_rejects(table, manifest) if whole else table.rejects(manifest))[:SHOWN_CAUSES],
        spec=spec,
        figures=figures,
        samples=samples,
        quality=quality,
        quantiles=QUANTILES,
        suspects=suspects,
        sample_seconds=SECONDS[spec.modality],
        length=_length,
        span=_span,
        quote=shlex.quote,
    )
    return page.encode(errors="backslashreplace")


@cache
def _template() -> jinja2.Template:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), jinja2.PackageLoader("mtk_assets.parity")])
    return templates().overlay(loader=loader).get_template("inspect.html")


def _rejects(table: Table, manifest: Manifest) -> pa.Table:
    """Those of the manifest's partitions alone."""
    return table.sources(manifest, ["source", "status", "cause"]).filter(pc.field("status") == "rejected")


def _length(seconds: float) -> str:
    """In the largest unit that it fills."""
    unit, size = next((unit for unit in [("h", 3600), ("min", 60)] if seconds >= unit[1]), ("s", 1))
    return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"


def _span(low: float, high: float) -> str:
    return f"{_length(low)} or more" if math.isinf(high) else f"{_length(low)} to {_length(high)}"
