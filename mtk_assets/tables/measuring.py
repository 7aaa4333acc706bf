"""Give audio sources their measurements and their channel, from the cache.

Encoding measures a source, and chooses its channel where that is "auto". Cached rows may lack either: older caches have
no measurements, and a run with a named channel made no choice. Such sources are decoded again, but not encoded.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

from tqdm import tqdm

from mtk_assets.core.machine import usable_cpus
from mtk_assets.core.prefetch import prefetch
from mtk_assets.errors import InputError
from mtk_assets.media.limits import Limits
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.segments import source_measurements
from mtk_assets.sources.source import Source
from mtk_assets.tables.cache import Cache, Rows, ShardWriter
from mtk_assets.tables.format import Outcome

MOST_DECODERS = 16


def add_measurements(cache: Cache, sources: list[Source]) -> None:
    """Set `measured` on each source that has rows. One whose channel is "auto" gets the channel, and its digest.

    A source that cannot be read now gets that error.
    """
    unknown = _recall(cache, [source for source in sources if not (source.error or source.measured)])
    found = cache.find(digest for source in unknown for digest in _possible_digests(source))

    def has_rows(source: Source) -> bool:
        outcomes = [cached.outcome for digest in _possible_digests(source) if (cached := found.get(digest))]
        return bool(outcomes) and outcomes[0].status == "ok"

    if due := list(filter(has_rows, unknown)):
        errors: dict[str, OSError] = {}
        ShardWriter(cache).write(_decode_again(due, cache.run.limits, errors))
        for source in _recall(cache, due):
            source.error = errors.get(source.digest)


def _possible_digests(source: Source) -> list[str]:
    return [source.digest, source.digest_with("mix")] if source.channel == "auto" else [source.digest]


def _recall(cache: Cache, sources: list[Source]) -> list[Source]:
    """Set what the cache knows, and return the other sources."""
    known = cache.measurements(digest for source in sources for digest in _possible_digests(source))
    for source in sources:
        for measured in filter(None, map(known.get, _possible_digests(source))):
            if source.channel != "auto":
                source.measured = measured
            elif measured.auto is not None:
                source.measured = measured
                source.set_channel(measured.auto)
                break
    return [source for source in sources if not source.measured]


def _decode_again(sources: list[Source], limits: Limits, errors: dict[str, OSError]) -> Iterator[tuple[Outcome, Rows]]:
    """Measure these sources. I/O errors go to `errors` and not to the cache, since they say nothing of the file."""
    distinct = {source.digest: source for source in sources}
    reader = Reader(distinct.values(), "audio")
    limits = replace(limits, max_seconds=math.inf)  # a lower limit does not drop the rows that a source has

    def outcomes() -> Generator[Outcome, None, None]:
        for source in reader:
            try:
                try:
                    (measured,) = decode(source_measurements, source, limits)
                finally:
                    source.require_unchanged()
                yield Outcome(source.digest_with(measured.auto or source.channel), measured=measured, decode_only=True)
            except InputError as error:
                yield Outcome(source.digest, "rejected", error.cause, decode_only=True)
            except OSError as error:
                errors[source.digest] = error

    decoders = min(usable_cpus(), MOST_DECODERS, len(distinct))
    with closing(prefetch(*(outcomes() for _ in range(decoders)))) as found:
        for outcome in tqdm(found, "measuring", len(distinct), unit=" sources", disable=None, delay=1, leave=False):
            yield outcome, []
