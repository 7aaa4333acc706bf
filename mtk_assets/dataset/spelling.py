"""How each stream's ids are written as a language model's tokens."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from mtk_assets.dataset.settings import TrainingSettings

Stream = str  # the `section` of a tokenizer's spec

# Format 1 has these two streams and no others, and does not store their patterns.
FIRST_PATTERNS: dict[Stream, str] = {"video": "<cosmos_{}>", "speech": "<|audio_{}|>"}


def in_order(streams: Iterable[Stream]) -> list[Stream]:
    """The order of the vocabulary. It depends on the names alone, so every reader finds the same."""
    return [*FIRST_PATTERNS, *sorted(set(streams) - set(FIRST_PATTERNS))]


class Spelling(BaseModel, frozen=True):
    """The media tokens as text. A stream that has no table has a size of 0."""

    sizes: dict[Stream, int]  # in tokens, over all codebooks
    markers: dict[Stream, tuple[str, str]]
    separator: str = ""
    patterns: dict[Stream, str] = Field(default={}, repr=False)  # beyond FIRST_PATTERNS
    codebooks: dict[Stream, int] = Field(default={}, repr=False)  # where there are several

    @classmethod
    def of(cls, settings: TrainingSettings, **sizes: int) -> "Spelling":
        """A spelling with only the video and speech streams, as in `Spelling.of(settings, video=64_000)`."""
        markers = {
            "video": (settings.video_begin, settings.video_end),
            "speech": (settings.speech_begin, settings.speech_end),
        }
        return cls(sizes=dict.fromkeys(markers, 0) | sizes, markers=markers, separator=settings.separator)

    def with_stream(self, stream: Stream, size: int, codebooks: int, pattern: str, markers: Any) -> "Spelling":
        """Add a stream. If it is already there, it keeps its markers and its pattern."""
        sizes = self.sizes | {stream: max(size, self.sizes.get(stream, 0))}
        return Spelling(
            sizes={name: sizes[name] for name in in_order(sizes)},
            markers={name: self.markers.get(name, markers) for name in in_order(sizes)},
            separator=self.separator,
            patterns=self.patterns | ({} if stream in self.sizes else {stream: pattern}),
            codebooks=self.codebooks | ({stream: codebooks} if codebooks > 1 else {}),
        )

    @property
    def streams(self) -> list[Stream]:
        """The streams that have tokens."""
        return [stream for stream, size in self.sizes.items() if size]

    def pattern(self, stream: Stream) -> str:
        return self.patterns.get(stream) or FIRST_PATTERNS[stream]

    def tokens(self, stream: Stream) -> list[str]:
        return list(map(self.pattern(stream).format, range(self.sizes[stream])))

    def numbers(self, stream: Stream, ids: np.ndarray) -> np.ndarray:
        """Whole frames of ids as flat token numbers: codebook_size * codebook + id."""
        codebooks = self.codebooks.get(stream, 1)
        offsets = np.arange(codebooks) * (self.sizes[stream] // codebooks)
        return (np.reshape(ids, (-1, codebooks)).astype(np.int64) + offsets).ravel()

    @property
    def lookalike(self) -> re.Pattern[str]:
        """Matches any media token, in range or not."""
        return _lookalike(tuple(map(self.pattern, self.sizes)), tuple(self.markers.values()))


@lru_cache
def _lookalike(patterns: tuple[str, ...], markers: tuple[tuple[str, str], ...]) -> re.Pattern[str]:
    numbered = ["[0-9]+".join(map(re.escape, pattern.split("{}"))) for pattern in patterns]
    return re.compile("|".join([*numbered, *(re.escape(marker) for pair in markers for marker in pair)]))
