"""Read many sources in the order of their bytes: each shard from front to back, and each file once for its segments."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest

from mtk_assets.core.files import File
from mtk_assets.sources.isolated import Session
from mtk_assets.sources.shards import extract
from mtk_assets.sources.source import Modality, Source

# A decoder buffers this many seconds for overlapping segments. A longer overlap takes another pass over the file.
LONGEST_OVERLAP: dict[Modality, float] = {"audio": 120, "video": 1}


def units(sources: Iterable[Source]) -> list[list[Source]]:
    """Group sources by their file, shard or folder of frames, each group in the order of its bytes."""
    by_file: dict[File | str, list[Source]] = defaultdict(list)
    for source in sources:
        by_file[source.files[0] if source.member else source.location or source.name].append(source)
    return [sorted(unit, key=_place) for unit in by_file.values()]


class Reader:
    """Hands out sources to any number of threads. A thread must decode each source before it asks for the next."""

    def __init__(self, sources: Iterable[Source], modality: Modality) -> None:
        self._sessions = (each for unit in units(sources) for each in _sessions(unit))
        self._lock, self._overlap = threading.Lock(), LONGEST_OVERLAP[modality]

    def __iter__(self) -> Iterator[Source]:
        while True:
            with self._lock:
                session, sources = next(self._sessions, (None, []))
            if session is None:
                return
            with closing(session):
                for one_pass in _passes(sources, self._overlap):
                    for source, following in zip_longest(one_pass, one_pass[1:]):
                        offset = following.span.offset if following and following.span else None
                        yield replace(source, session=session, next_offset=offset)


def _place(source: Source) -> tuple[int, float]:
    return source.member.position if source.member else 0, source.span.offset if source.span else 0


def _sessions(unit: list[Source]) -> Iterator[tuple[Session, list[Source]]]:
    by_member = defaultdict(list)
    for source in unit:
        by_member[source.member].append(source)
    members = [member for member in by_member if member]
    contents, fault = extract(unit[0].files[0], members) if members else None, None
    for sources in by_member.values():
        session = Session(sources[0])
        if contents and not fault:
            try:
                session.take(next(contents, iter(())))
            except OSError as error:  # the rest of the shard is tried again with it
                fault = error
        session.fault = fault
        yield session, sources


def _passes(sources: list[Source], overlap: float) -> list[list[Source]]:
    passes: list[list[Source]] = []
    ends: list[float] = []
    for source in sources:
        start, end = (source.span.offset, source.span.end) if source.span else (0, float("inf"))
        at = next((at for at, reached in enumerate(ends) if reached - start <= overlap), len(ends))
        if at == len(ends):
            passes.append([])
            ends.append(end)
        passes[at].append(source)
        ends[at] = max(ends[at], end)
    return passes
