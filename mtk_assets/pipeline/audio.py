"""What audio tokenizers share: a row for each window of samples at one rate, and ids in frames of codebooks."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from mtk_assets.errors import InputError
from mtk_assets.media.blocks import AudioBlock
from mtk_assets.pipeline.encoded import checked_ids, frame_error
from mtk_assets.pipeline.model import Item, Model
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.segments import source_audio
from mtk_assets.sources.source import Source
from mtk_assets.tables.format import IDS, TIME_COLUMNS, Recipe, column

WINDOW_SECONDS = 30
LEAD_IN_SECONDS = 30  # decoded ahead of a range and dropped, since a decoder remembers what came before
GRID = column("grid", pa.list_(pa.int32()), "The shape of the ids: frames, codebooks.")


class AudioDecoder(Protocol):
    def decode(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Blocks of float32 samples, from int32 (frames, codebooks) that are in range."""


class AudioModel(Model):
    measures = True

    @property
    @abstractmethod
    def sample_rate(self) -> int: ...

    @property
    @abstractmethod
    def samples_per_id(self) -> int:
        """In one frame."""

    @property
    def codebooks(self) -> int | None:
        """Ids are (frames, codebooks). With None they are (frames,)."""
        return None

    @property
    def most_codebooks(self) -> int:
        """All that the checkpoint has, and so the most that can be decoded."""
        return self.codebooks or 1

    @property
    def columns(self) -> Sequence[pa.Field]:
        return (*TIME_COLUMNS, IDS, *([GRID] if self.codebooks else []))

    @property
    def preprocessing(self) -> dict[str, str | int]:
        return {
            "sample_rate": self.sample_rate,
            "window_seconds": WINDOW_SECONDS,
            "samples_per_id": self.samples_per_id,
            **({"codebooks": self.codebooks} if self.codebooks else {}),
        }

    def items(self, source: Source) -> Iterator[Item]:
        """After the last, the source has its measurements."""

        def blocks() -> Iterator[AudioBlock]:
            for block in decode(source_audio, source, self.settings.limits):
                source.measured = block.measured
                yield block

        return self.windows(blocks())

    def windows(self, blocks: Iterable[AudioBlock]) -> Iterator[Item]:
        """One recording's items."""
        return window_items(blocks, self.sample_rate)

    def latent_error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        return frame_error(expected, actual)

    def load_decoder(self) -> AudioDecoder:
        """For a tokenizer whose spec says that it decodes."""
        raise NotImplementedError

    def decoder(self) -> AudioDecoder:
        with self.explained("loading"):
            decoder = self.load_decoder()
        self.checkpoint.require_unchanged()
        return decoder

    def decode(
        self, decoder: AudioDecoder, ids: ArrayLike, origin: object = "ids", wanted: range | None = None
    ) -> Iterator[np.ndarray]:
        """Blocks of samples at `sample_rate`, from ids of shape (frames, codebooks), which `ids_of_rows` gives.

        `wanted` chooses a range of the samples. Bad ids are refused at the call, before any block is asked for.
        """
        frames, most = checked_ids(ids, self.codebook_size, origin), self.most_codebooks
        if frames.ndim != 2 or frames.shape[1] > most:
            raise InputError(origin, f"has shape {frames.shape}, not (frames, codebooks) with 1 to {most} codebooks.")
        return self._decoded(decoder, frames, range(len(frames) * self.samples_per_id) if wanted is None else wanted)

    def _decoded(self, decoder: AudioDecoder, frames: np.ndarray, wanted: range) -> Iterator[np.ndarray]:
        hop = self.samples_per_id
        first, stop = max(0, wanted.start - LEAD_IN_SECONDS * self.sample_rate) // hop, -(-wanted.stop // hop)
        position = first * hop
        with self.explained("decoding"):
            for block in decoder.decode(frames[first:stop]):
                if not np.isfinite(block).all():
                    raise InputError(self.checkpoint.label, "gives samples that are not finite. Is it damaged?")
                yield block[max(0, wanted.start - position) : max(0, wanted.stop - position)]
                position += len(block)


def ids_of_rows(rows: Iterable[dict[str, Any]], recipe: Recipe) -> np.ndarray:
    """A source's rows in a table, as one array of (frames, codebooks)."""
    return np.concatenate([row["ids"] for row in rows]).reshape(-1, recipe.codebooks)


def window_items(blocks: Iterable[AudioBlock], rate: int) -> Iterator[Item]:
    from mtk_assets.media.resample import windows  # imports torch

    for index, window in enumerate(windows(blocks, rate, WINDOW_SECONDS)):
        times = {"start": float(window.start + index * WINDOW_SECONDS), "duration": len(window.samples) / rate}
        yield Item(window.samples, times, load=len(window.samples) / (WINDOW_SECONDS * rate), notes=window.notes)
