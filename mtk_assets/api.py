"""Encode and decode from Python. Arguments left out come from mtk.toml and MTK_* variables, as for commands."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.config import load_config
from mtk_assets.core.settings import CodePath, Precision
from mtk_assets.errors import InputError
from mtk_assets.media.audio import AudioBlock, read_audio, require_finite
from mtk_assets.media.images import read_image_as_stored
from mtk_assets.models.cosmos.checkpoint import find_cosmos
from mtk_assets.models.cosmos.chunks import frame_size, resize
from mtk_assets.models.cosmos.decoder import Decoder
from mtk_assets.models.cosmos.settings import ConventionName
from mtk_assets.models.cosmos.shapes import SPACE, grid_of
from mtk_assets.models.cosmos.text import from_text, to_text
from mtk_assets.models.cosmos.tokenizer import CosmosTokenizer
from mtk_assets.models.whispervq.tokenizer import WhisperVQTokenizer, window_items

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
        self._hub = self._config.hub

    def encode(self, frames: Sequence[File] | np.ndarray) -> np.ndarray:
        """Ids of shape (steps, rows, columns), from 8 frames or 1 plus a multiple of 8.

        Picture files are resized by the convention. A uint8 array (time, height, width, 3) is taken as it is.
        """
        if not isinstance(frames, np.ndarray):
            grid_of(len(frames), SPACE, SPACE)
            images = [read_image_as_stored(Path(frame), self._config.video.limits) for frame in frames]
            size = frame_size(self._config.video.convention, *images[0].size)
            frames = np.stack([resize(image, size) for image in images])
        if frames.dtype != np.uint8 or frames.shape[3:] != (3,):
            raise InputError("frames", f"are {frames.dtype} {frames.shape}, not uint8 (time, height, width, 3).")
        grid_of(*frames.shape[:3])
        return self._tokenizer.encode([np.ascontiguousarray(frames)])[0].ids

    def decode(self, ids: ArrayLike) -> np.ndarray:
        """uint8 (time, height, width, 3) from one chunk's grid of ids. For 8 frames in, a ninth comes out."""
        return self._decoder.decode(ids)

    @cached_property
    def _tokenizer(self) -> CosmosTokenizer:
        return CosmosTokenizer(self._config.video, self._config.gpu, self._hub)

    @cached_property
    def _decoder(self) -> Decoder:
        video = self._config.video
        return Decoder(find_cosmos(video, self._hub, "decoder"), self._config.gpu, video.path)


class WhisperVQ:
    """WhisperVQ, a recording at a time. Nothing checks the fast path here, so the default is the reference."""

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        revision: str | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        path: CodePath = "reference",
    ) -> None:
        config = load_config(
            speech={"checkpoint": checkpoint, "revision": revision, "path": path},
            gpu={"device": device, "precision": precision},
        )
        self._tokenizer = WhisperVQTokenizer(config.speech, config.gpu, config.hub)

    def encode(self, audio: File | np.ndarray, sample_rate: int | None = None) -> np.ndarray:
        """The ids of an audio or video file of any length, or of one channel of float samples at `sample_rate`."""
        if isinstance(audio, np.ndarray):
            if audio.ndim != 1 or audio.dtype.kind != "f" or not audio.size:
                raise InputError("audio", f"is {audio.dtype} {audio.shape}, not one channel of floats within ±1.")
            if not sample_rate or sample_rate < 1:
                raise InputError("audio", "is an array, so it needs its sample_rate.")
            require_finite("audio", audio)
            items = window_items([AudioBlock(audio.astype(np.float32), int(sample_rate))])
        elif sample_rate is not None:
            raise InputError(audio, "has its own sample rate. Leave sample_rate out.")
        else:
            items = window_items(read_audio(Path(audio), self._tokenizer.limits))
        return np.concatenate([self._tokenizer.encode([item.data])[0].ids for item in items])
