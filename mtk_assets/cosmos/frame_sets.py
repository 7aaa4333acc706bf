"""The rows of `frame_sets`: which frames make each chunk, worked out from packet times without decoding."""

from collections.abc import Iterator
from functools import cached_property

import pyarrow as pa

from mtk_assets.cosmos.chunks import preprocessing, source_chunks
from mtk_assets.cosmos.settings import ConventionName
from mtk_assets.media.sources import Source
from mtk_assets.media.video import probe_video
from mtk_assets.tables.format import TIME_COLUMNS, Outcome, Recipe, column
from mtk_assets.tables.maker import RowMaker, Rows, reading


class FrameSets(RowMaker):
    kind = "video"
    columns = (
        *TIME_COLUMNS,
        column("frame_times", pa.list_(pa.float64()), "Seconds on the source's clock, for each of the eight frames."),
        column("width", pa.int32(), "Pixels, after resizing."),
        column("height", pa.int32(), "Pixels, after resizing."),
    )

    def __init__(self, convention: ConventionName) -> None:
        self.convention = convention

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(name="frame_sets", code_version=1, preprocessing=preprocessing(self.convention))

    def make(self, sources: list[Source]) -> Iterator[tuple[Outcome, Rows]]:
        for source in sources:
            outcome, rows = Outcome(source.digest), []
            with reading(source, outcome):
                for chunk in source_chunks(source, self.convention, probe_video):
                    width, height = chunk.size
                    frame_times = [float(frame.time) for frame in chunk.frames]
                    rows.append({**chunk.times, "frame_times": frame_times, "width": width, "height": height})
            yield outcome, rows
