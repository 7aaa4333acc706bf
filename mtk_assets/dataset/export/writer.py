"""The interface of an export format, and the check that its shards hold the tables' ids."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtk_assets.dataset.export.clips import Clip
from mtk_assets.dataset.format import Info, Window
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Spelling, Stream
from mtk_assets.dataset.vocabulary import Vocabulary
from mtk_assets.errors import CheckFailed, MtkError, brief

Numbers = Mapping[Stream, np.ndarray]  # a sample's token numbers, flat
ReadSample = tuple[str | None, Numbers]  # with its key, if the format has keys


class Sample(NamedTuple):
    key: str
    clip: Clip
    window: Window


class Writer(ABC):
    suffix: str  # of a shard
    index_suffix: str | None = None  # of the index file beside each shard
    sharded = True  # or else a split is one file, and each `write` adds to it

    def __init__(self, settings: TrainingSettings, spelling: Spelling) -> None:
        self.settings, self.spelling = settings, spelling
        self.identity: dict[str, str] = {}  # digests of anything besides the samples that changes the files

    def files(self, shard: str) -> list[str]:
        return [shard, *([shard.removesuffix(self.suffix) + self.index_suffix] if self.index_suffix else [])]

    @abstractmethod
    def write(self, shard: Path, samples: list[Sample]) -> None:
        """Write a shard. Its bytes must depend only on the samples and `identity`."""

    @abstractmethod
    def finish(self, folder: Path, info: Info) -> None:
        """Write the files that need all the shards."""

    @abstractmethod
    def read_back(self, folder: Path, shards: list[str]) -> Iterator[ReadSample]:
        """The samples of these shards, one shard after another, read as a trainer would."""


class Ids(NamedTuple):
    """The length and digest of a source's token numbers in one stream."""

    source: str
    length: int
    digest: bytes

    @classmethod
    def of(cls, source: str, numbers: np.ndarray) -> "Ids":
        return cls(source, len(numbers), hashlib.blake2b(numbers.astype(np.int64).tobytes(), digest_size=16).digest())


class Expected(NamedTuple):
    """The keys of a clip's samples, and the ids that they must hold between them."""

    keys: list[str]
    ids: dict[Stream, Ids]


def check(samples: Iterator[ReadSample], batches: Iterable[list[Expected]]) -> None:
    """Raises CheckFailed unless the samples hold each id once and in order. A batch is what one `write` was given."""
    try:
        for clips in batches:
            keys = [key for clip in clips for key in clip.keys]
            read = zip(islice(samples, len(keys)), keys, strict=False)
            found = {key or key_by_place: numbers for (key, numbers), key_by_place in read}
            if missing := set(keys) - set(found):
                raise CheckFailed(f"{min(missing)} cannot be read")
            for clip in clips:
                _compare(clip, [found[key] for key in clip.keys])
        if next(samples, None):
            raise CheckFailed("it has more samples than were written")
    except (MtkError, ValueError, OSError) as error:
        raise CheckFailed(f"The new dataset fails its check, so it was not published: {brief(error)}.") from error


def _compare(clip: Expected, samples: list[Numbers]) -> None:
    for stream, expected in clip.ids.items():
        held = Ids.of(expected.source, np.concatenate([np.empty(0, np.int64), *(each[stream] for each in samples)]))
        if held.length < expected.length:
            raise CheckFailed(f"{expected.length - held.length} {stream} ids of {expected.source} are in no sample")
        if held != expected:
            raise CheckFailed(f"{clip.keys[0]} does not have the {stream} ids of {expected.source}")
    for key, numbers in zip(clip.keys, samples, strict=True):
        if extra := [stream for stream, held in numbers.items() if len(held) and stream not in clip.ids]:
            raise CheckFailed(f"{key} has {extra[0]} ids that are in no table")


class NumberFinder:
    """From a model's token ids back to each stream's token numbers."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.numbers = {stream: np.full(vocabulary.size, -1) for stream in vocabulary.spelling.streams}
        for stream, numbers in self.numbers.items():
            numbers[vocabulary.lookup[stream]] = np.arange(len(vocabulary.lookup[stream]))

    def __call__(self, tokens: np.ndarray) -> Numbers:
        found = {stream: numbers[tokens] for stream, numbers in self.numbers.items()}
        return {stream: numbers[numbers >= 0] for stream, numbers in found.items()}
