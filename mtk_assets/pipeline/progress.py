"""A bar on a terminal, and a line in the log now and then."""

import logging
import time

from tqdm import tqdm

from mtk_assets.core.wording import counted
from mtk_assets.sources.partitions import Partition
from mtk_assets.sources.source import Source
from mtk_assets.tables.format import Tally

log = logging.getLogger(__name__)

LOG_EVERY_SECONDS = 30


class Progress:
    """It goes by bytes, which follow the work better than a count does, and are known before a shard is opened."""

    def __init__(self, name: str, partitions: list[Partition]) -> None:
        self.name, self.sizes = name, {partition.name: partition.size for partition in partitions}
        self.bytes = sum(self.sizes.values())
        self.began = self.logged = time.monotonic()
        self.bar = tqdm(total=self.bytes, desc=name, unit="B", unit_scale=True, disable=None)
        self._finished = self._done = (0, 0, 0)  # bytes, sources and rows: of whole partitions, and of all so far

    def advance(self, sources: list[Source], rows: int) -> None:
        """Within a partition."""
        size = sum({source.location: source.size for source in sources}.values())
        self._show(min(self._done[0] + size, self.bytes), self._done[1] + len(sources), self._done[2] + rows)

    def finish(self, name: str, tally: Tally) -> None:
        size, sources, rows = self._finished
        self._finished = size + self.sizes.pop(name), sources + tally.sources, rows + tally.rows
        self._show(*self._finished)

    def close(self) -> None:
        self.bar.close()

    def _show(self, size: int, sources: int, rows: int) -> None:
        self._done = size, sources, rows
        self.bar.set_postfix(sources=sources, rows=rows, refresh=False)
        if not self.bar.update(size - self.bar.n):
            self.bar.refresh()
        if not self.sizes or time.monotonic() - self.logged > LOG_EVERY_SECONDS:
            self.logged = time.monotonic()
            seconds, ahead = self.logged - self.began, self.bytes - size
            left = f", about {tqdm.format_interval(seconds * ahead / size)} left" if size and ahead else ""
            done = f"{counted(sources, 'source')}, {counted(rows, 'row')} in {tqdm.format_interval(seconds)}"
            log.info("%s: %s%s.", self.name, done, left)
