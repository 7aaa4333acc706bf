"""A bar on a terminal, and a line in the log now and then."""

import logging
import time

from tqdm import tqdm

from mtk_assets.sources.source import Source

log = logging.getLogger(__name__)

LOG_EVERY_SECONDS = 30


class Progress:
    def __init__(self, name: str, sources: list[Source]) -> None:
        self.name, self.sources, self.bytes = name, len(sources), sum(source.size for source in sources)
        self.sources_done = self.bytes_done = self.rows = 0
        self.began = self.logged = time.monotonic()
        self.bar = tqdm(total=self.sources, desc=name, unit=" sources", disable=None)

    def advance(self, finished: list[Source], rows: int) -> None:
        self.sources_done += len(finished)
        self.bytes_done += sum(source.size for source in finished)
        self.rows += rows
        self.bar.set_postfix(rows=self.rows, refresh=False)
        if not self.bar.update(len(finished)):
            self.bar.refresh()
        if self.sources_done == self.sources or time.monotonic() - self.logged > LOG_EVERY_SECONDS:
            self.logged = time.monotonic()
            log.info("%s", self)

    def close(self) -> None:
        self.bar.close()

    def __str__(self) -> str:
        """The time left goes by bytes, which follow the work better than a count of files does."""
        seconds, ahead = time.monotonic() - self.began, self.bytes - self.bytes_done
        left = f", about {tqdm.format_interval(seconds * ahead / self.bytes_done)} left" if self.bytes_done else ""
        done = f"{self.sources_done} of {self.sources} sources, {self.rows} rows in {tqdm.format_interval(seconds)}"
        return f"{self.name}: {done}{left if ahead else ''}."
