"""Encode and decode from Python. Arguments left out come from mtk.toml and MTK_* variables, as for commands."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.config import Config, load_config
from mtk_assets.core.settings import CodePath, Precision
from mtk_assets.dataset import export as exporting
from mtk_assets.errors import InputError
from mtk_assets.media.audio import AudioBlock, read_audio, require_finite
from mtk_assets.media.images import read_image_as_stored
from mtk_assets.models.cosmos.checkpoint import find_decoder
from mtk_assets.models.cosmos.chunks import frame_size, resize
from mtk_assets.models.cosmos.decoder import Decoder
from mtk_assets.models.cosmos.settings import ConventionName
from mtk_assets.models.cosmos.shapes import SPACE, grid_of
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.models.cosmos.text import from_text, to_text
from mtk_assets.models.registry import spec_named
from mtk_assets.pipeline.audio import AudioDecoder, AudioModel
from mtk_assets.pipeline.model import LoadedEncoder

File = str | PathLike[str]


class Cosmos:
    """Cosmos DV8x16x16, a clip at a time. Nothing checks the fast path here, so the default is the reference."""

    to_text = staticmethod(to_text)

    @staticmethod
    def from_text(text: str) -> list[np.ndarray]:
        """The flat ids of each chunk in the text."""
        return from_text(text)

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        revision: str | None = None,
        convention: ConventionName | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        path: CodePath = "reference",
    ) -> None:
        self._config = load_config(
            video={"checkpoint": checkpoint, "revision": revision, "convention": convention, "path": path},
            gpu={"device": device, "precision": precision},
        )

    def encode(self, frames: Sequence[File] | np.ndarray) -> np.ndarray:
        """Ids of shape (steps, rows, columns), from 8 frames or 1 plus a multiple of 8.

        Image files are resized by the convention. A uint8 array (time, height, width, 3) is taken as it is.
        """
        if not isinstance(frames, np.ndarray):
            grid_of(len(frames), SPACE, SPACE)
            images = [read_image_as_stored(Path(frame), self._config.video.limits) for frame in frames]
            size = frame_size(self._config.video.convention, *images[0].size)
            frames = np.stack([resize(image, size) for image in images])
        if frames.dtype != np.uint8 or frames.shape[3:] != (3,):
            raise InputError("frames", f"are {frames.dtype} {frames.shape}, not uint8 (time, height, width, 3).")
        grid_of(*frames.shape[:3])
        return self._encoder.encode([np.ascontiguousarray(frames)])[0].ids

    def decode(self, ids: ArrayLike) -> np.ndarray:
        """uint8 (time, height, width, 3) from one chunk's grid of ids. For 8 frames in, a ninth comes out."""
        return self._decoder.decode(ids)

    @cached_property
    def _encoder(self) -> LoadedEncoder:
        return self._config.open_model(COSMOS).encoder()

    @cached_property
    def _decoder(self) -> Decoder:
        video = self._config.video
        return Decoder(find_decoder(video, self._config.hub), self._config.gpu, video.path)


class _AudioTokenizer:
    def __init__(self, name: str, config: Config) -> None:
        self._model: AudioModel = config.open_model(spec_named(name))
        _ = self._model.preprocessing  # a checkpoint of another model is refused now

    def encode(self, audio: File | np.ndarray, sample_rate: int | None = None) -> np.ndarray:
        """The ids of an audio or video file of any length, or of one channel of float samples at `sample_rate`.

        They are int32, with shape (frames,) for WhisperVQ and (frames, codebooks) for Mimi.
        """
        blocks: Iterable[AudioBlock]
        if isinstance(audio, np.ndarray):
            if audio.ndim != 1 or audio.dtype.kind != "f" or not audio.size:
                raise InputError("audio", f"is {audio.dtype} {audio.shape}, not one channel of floats within ±1.")
            if not sample_rate or sample_rate < 1:
                raise InputError("audio", "is an array, so it needs its sample_rate.")
            require_finite("audio", audio)
            blocks = [AudioBlock(audio.astype(np.float32), int(sample_rate))]
        elif sample_rate is not None:
            raise InputError(audio, "has its own sample rate. Leave sample_rate out.")
        else:
            blocks = read_audio(Path(audio), self._model.settings.limits)
        return np.concatenate([self._encoder.encode([item.data])[0].ids for item in self._model.windows(blocks)])

    @cached_property
    def _encoder(self) -> LoadedEncoder:
        return self._model.encoder()


class WhisperVQ(_AudioTokenizer):
    """WhisperVQ, a recording at a time. Nothing checks the fast path here, so the default is the reference.

    Example: `WhisperVQ().encode("talk.wav")`.
    """

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        revision: str | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        path: CodePath = "reference",
    ) -> None:
        own = {"checkpoint": checkpoint, "revision": revision, "path": path}
        super().__init__("whispervq", load_config(speech=own, gpu={"device": device, "precision": precision}))


class Mimi(_AudioTokenizer):
    """Kyutai's Mimi, a recording at a time. Nothing checks the fast path here, so the default is the reference.

    `codebooks` is from 1 to 32, and mtk.toml does not change it.
    Example: `mimi = Mimi()`, then `mimi.decode(mimi.encode("talk.wav"))`.
    """

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        codebooks: int = 8,
        revision: str | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        path: CodePath = "reference",
    ) -> None:
        own = {"checkpoint": checkpoint, "codebooks": codebooks, "revision": revision, "path": path}
        super().__init__("mimi", load_config(mimi=own, gpu={"device": device, "precision": precision}))

    @property
    def sample_rate(self) -> int:
        """Of the samples that `decode` returns."""
        return self._model.sample_rate

    def decode(self, ids: ArrayLike) -> np.ndarray:
        """float32 (samples,) from ids of shape (frames, codebooks). Fewer codebooks give coarser audio."""
        return np.concatenate(list(self._model.decode(self._decoder, ids)))

    @cached_property
    def _decoder(self) -> AudioDecoder:
        return self._model.decoder()


def export(tables: File | Iterable[File], out: File, **settings: Any) -> dict[str, int | bool | str]:
    """Write token tables as a checked dataset, as `mtk dataset export` does, and return the counts that it prints.

    Each table is a folder or a URL, with an optional `@VERSION`. `settings` are the keys of [training].
    Example: `export(["tokens/video", "tokens/mimi@3"], "data", format="parquet")`.
    """
    refs = [
        exporting.TableRef.parse(fspath(table))
        for table in ([tables] if isinstance(tables, str | PathLike) else tables)
    ]
    config = load_config(training={**settings, "out": out})
    return exporting.export(refs, fspath(out), config.training, config.hub).report
