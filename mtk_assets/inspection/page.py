"""Put a table's figures and samples on one page that needs no other file."""

import math
from collections.abc import Callable

import jinja2

from mtk_assets.config import Config
from mtk_assets.inspection.figures import Figures
from mtk_assets.inspection.originals import Originals
from mtk_assets.inspection.players import SECONDS
from mtk_assets.inspection.samples import Samples
from mtk_assets.media.limits import Limits
from mtk_assets.parity.reports import templates
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table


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
