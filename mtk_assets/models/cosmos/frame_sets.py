"""The rows of `frame_sets`: which frames make each chunk, worked out from packet times without decoding."""

from collections.abc import Generator
from contextlib import closing

import pyarrow as pa

from mtk_assets.core.machine import usable_cpus
from mtk_assets.core.prefetch import prefetch
from mtk_assets.models.cosmos.chunks import chunk_plans, preprocessing
from mtk_assets.models.cosmos.spec import VideoSettings
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.source import Source
from mtk_assets.tables.build import RowProducer, in_this_process, reading
from mtk_assets.tables.cache import Cache, Rows, ShardWriter
from mtk_assets.tables.format import TIME_COLUMNS, Outcome, Recipe, column

COLUMNS = (
    *TIME_COLUMNS,
    column("frame_times", pa.list_(pa.float64()), "Seconds on the source's clock, for each of the eight frames."),
    column("width", pa.int32(), "Pixels, after resizing."),
    column("height", pa.int32(), "Pixels, after resizing."),
)


def frame_set_producer(settings: VideoSettings, decoders: int | None = None) -> RowProducer:
    """By default with a decoder for each core, since no model runs beside them."""

    def plans(reader: Reader) -> Generator[tuple[Outcome, Rows], None, None]:
        for source in reader:
            outcome, rows = Outcome(source.digest), []
            with reading(source, outcome):
                rows = list(decode(chunk_plans, source, settings.limits, settings.convention))
            yield outcome, rows

    def fill(cache: Cache, sources: list[Source]) -> None:
        reader, count = Reader(sources, "video"), min(decoders or usable_cpus(), len(sources))
        with closing(prefetch(*(plans(reader) for _ in range(count)))) as results:
            ShardWriter(cache).write(results)

    recipe = Recipe(name="frame_sets", code_version=2, preprocessing=preprocessing(settings.convention))
    return RowProducer(recipe, "video", COLUMNS, settings.limits, in_this_process(fill), options=settings.read_options)
