"""The rows of `frame_sets`: which frames make each chunk, worked out from packet times without decoding."""

from collections.abc import Iterator
from functools import cached_property

import pyarrow as pa

from mtk_assets.models.cosmos.chunks import chunk_plans, preprocessing
from mtk_assets.models.cosmos.settings import VideoSettings
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.listing import Source
from mtk_assets.tables.format import TIME_COLUMNS, Outcome, Recipe, column
from mtk_assets.tables.producer import RowProducer, Rows, reading


class FrameSets(RowProducer):
    kind = "video"
    columns = (
        *TIME_COLUMNS,
        column("frame_times", pa.list_(pa.float64()), "Seconds on the source's clock, for each of the eight frames."),
        column("width", pa.int32(), "Pixels, after resizing."),
        column("height", pa.int32(), "Pixels, after resizing."),
    )

    def __init__(self, settings: VideoSettings) -> None:
        self.convention, self.limits = settings.convention, settings.limits

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(name="frame_sets", code_version=1, preprocessing=preprocessing(self.convention))

    def make(self, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
        for source in sources:
            outcome, rows = Outcome(source.digest), []
            with reading(source, outcome):
                rows = list(decode(chunk_plans, source, self.limits, self.convention))
            yield outcome, rows
