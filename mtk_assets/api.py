"""Encode and decode from Python. Arguments left out come from mtk.toml and MTK_* variables, as for commands."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from mtk_assets.config import Config, load_config
from mtk_assets.core.settings import CodePath, GpuSettings, KernelName, Precision
from mtk_assets.dataset import export as exporting
from mtk_assets.errors import InputError
from mtk_assets.media.given import as_array, given_audio, given_image
from mtk_assets.models.cosmos.chunks import pixels_of_images
from mtk_assets.models.cosmos.decoder import Decoder
from mtk_assets.models.cosmos.ids import SPACE, from_text, grid_of, to_text
from mtk_assets.models.cosmos.spec import COSMOS, ConventionName
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.models.qwen3.spec import QWEN3
from mtk_assets.models.registry import spec_named
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline import token_text
from mtk_assets.pipeline import tokenize as tokenizing
from mtk_assets.pipeline.audio import AudioDecoder, AudioModel
from mtk_assets.pipeline.checked import CheckedEncoder
from mtk_assets.pipeline.encoded import checked_ids
from mtk_assets.pipeline.model import Item
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.segmenting import run as segmenting
from mtk_assets.sources.dataframe import save_dataset, save_manifest
from mtk_assets.tables.table import Table, codebooks_of

if TYPE_CHECKING:
    import pandas as pd

File = str | PathLike[str]


def _config_with(section: str, settings: Mapping[str, Any]) -> Config:
    """The settings in force, with each of `settings` applied to [gpu] if it is a key there, or else to `section`."""
    gpu = {name: value for name, value in settings.items() if name in GpuSettings.model_fields}
    own = {name: value for name, value in settings.items() if name not in gpu}
    return load_config(None, gpu=gpu, **{section: own})


def segment(sources: File, out: File, **settings: Any) -> dict[str, Any]:
    """Cut recordings into transcribed clips, add them to the manifest `out`, and return what `mtk segment` prints.

    `sources` is a recording, or a folder or manifest of them. `settings` are those of [segment] and of [gpu].
    It raises CheckFailed if too many recordings are rejected.
    Example: `segment("podcasts", "clips.jsonl", language="en", max_seconds=20)["clips"]`.
    """
    config = _config_with("segment", {**settings, "sources": fspath(sources)})
    summary = segmenting.segment(config.segment, fspath(out), config.gpu, config.hub)
    summary.require_few_rejects(config.segment.max_rejected_share)
    return summary.report


def tokenize(
    sources: "File | pd.DataFrame | Any", out: str | Path, tokenizer: str = "mimi", **settings: Any
) -> dict[str, Any]:
    """Bring the table `out` up to date, with the cache and the check, and return what `mtk mimi tokenize` prints.

    `sources` is a folder, a manifest, a shard, a glob, a DataFrame as a manifest, or a Hugging Face Dataset,
    which is copied into the table's cache. `settings` are those of the tokenizer's section and of [gpu].
    It raises CheckFailed if the check fails, or if too many sources are rejected.
    Example: `tokenize("shards/*.tar", "tokens", codebooks=8, where="language = 'en'")["encoded"]`.
    """
    spec, table = spec_named(tokenizer), Table(out)
    config = _config_with(spec.section, settings)
    if isinstance(sources, str | PathLike):
        root = fspath(sources)
    elif hasattr(sources, "with_format") and hasattr(sources, "iter"):
        table.store.require_no_collision()
        root = save_dataset(sources, table.store)
    elif hasattr(sources, "to_parquet") and hasattr(sources, "index"):
        table.store.require_no_collision()
        root = save_manifest(sources, table.store)
    else:
        way_out = 'For a list of files, give pandas.DataFrame({"path": files}).'
        raise InputError("sources", f"is of type {type(sources).__name__}, not a path, DataFrame or Dataset. {way_out}")
    own = config.section_of(spec).model_copy(update={"sources": root})
    run = tokenizing.tokenize(spec, own, config.gpu, config.hub, table)
    run.require_few_rejects(own.max_rejected_share, table)
    return run.summary(table)


class Cosmos:
    """Cosmos DV8x16x16, a clip at a time. It runs the fast path, checked against the reference."""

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
        path: CodePath | None = None,
        kernel: KernelName | None = None,
    ) -> None:
        self._decoder_path = path or "reference"  # nothing checks the fast decoder
        self._config = load_config(
            video={"checkpoint": checkpoint, "revision": revision, "convention": convention, "path": path},
            gpu={"device": device, "precision": precision, "kernel": kernel},
        )

    def encode(self, frames: Iterable[Any] | np.ndarray) -> np.ndarray:
        """Ids of shape (steps, rows, columns), from 8 frames or 1 plus a multiple of 8.

        Frames in a list are resized by the convention. Each may be a path, bytes, an open file, a PIL image, or a uint8
        array or tensor (height, width, 3). One uint8 array or tensor (time, height, width, 3) is taken as it is.
        """
        frames = as_array(frames)
        if not isinstance(frames, np.ndarray):
            frames = self._resized(frames)
        if frames.dtype != np.uint8 or frames.shape[3:] != (3,):
            raise InputError("frames", f"are {frames.dtype} {frames.shape}, not uint8 (time, height, width, 3).")
        grid_of(*frames.shape[:3])  # refuses a shape that the model cannot take
        return self._encoder.encode([[Item(np.ascontiguousarray(frames), {})]])[0][0]

    def decode(self, ids: ArrayLike) -> np.ndarray:
        """uint8 (time, height, width, 3) from one chunk's grid of ids. For 8 frames in, a ninth comes out."""
        return self._decoder.decode(ids)

    def _resized(self, frames: Any) -> np.ndarray:
        is_one_file = isinstance(frames, str | PathLike | bytes | Mapping) or hasattr(frames, "read")
        if is_one_file or not isinstance(frames, Iterable):
            way_out = 'For a video or a folder, use mtk_assets.tokenize(FOLDER, OUT, tokenizer="cosmos").'
            subject = frames if isinstance(frames, str | PathLike) else "frames"
            raise InputError(subject, f"is not a list of frames, which is what encode takes. {way_out}")
        frames = list(frames)
        grid_of(len(frames), SPACE, SPACE)  # refuses a wrong count before any frame is read
        images = [given_image(frame, self._config.video.limits) for frame in frames]
        return pixels_of_images(images, self._config.video.convention)

    @cached_property
    def _encoder(self) -> CheckedEncoder:
        return CheckedEncoder(self._config.open_model(COSMOS))

    @cached_property
    def _decoder(self) -> Decoder:
        video = self._config.video
        return Decoder(COSMOS.find_decoder(video, self._config.hub), self._config.gpu, self._decoder_path)


class _AudioTokenizer:
    _spec: ClassVar[TokenizerSpec]
    _options: Mapping[str, Any] = {}  # the settings that only this tokenizer has

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        revision: str | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        path: CodePath | None = None,
        kernel: KernelName | None = None,
    ) -> None:
        own = {"checkpoint": checkpoint, "revision": revision, "path": path, **self._options}
        gpu = {"device": device, "precision": precision, "kernel": kernel}
        self._model: AudioModel = load_config(None, gpu=gpu, **{self._spec.section: own}).open_model(self._spec)
        _ = self._model.preprocessing  # a checkpoint of another model is refused now

    def encode(self, audio: Any, sample_rate: int | None = None) -> Any:
        """int32 ids, with shape (frames,) for WhisperVQ and (frames, codebooks) for the others.

        `audio` is an audio or video file of any length, as a path, bytes or an open file, read as `tokenize` reads it.
        Or it is one channel of float samples at `sample_rate`, as an array or tensor, or Hugging Face's dict of either.
        Hugging Face's `AudioDecoder` is read as a file is.
        A list of these gives a list of ids, and is faster, since short recordings share a batch.
        """
        model, recordings = self._model, audio if isinstance(audio, list) else [audio]
        limits, channel = model.settings.limits, model.settings.single_channel
        items = (model.windows(given_audio(recording, sample_rate, limits, channel)) for recording in recordings)
        ids = [np.concatenate(windows) for windows in self._encoder.encode(items)]
        return ids if isinstance(audio, list) else ids[0]

    @cached_property
    def _encoder(self) -> CheckedEncoder:
        return CheckedEncoder(self._model)


class _AudioCodec(_AudioTokenizer):
    """An audio tokenizer with several codebooks and a decoder."""

    @property
    def sample_rate(self) -> int:
        """Of the samples that `decode` returns."""
        return self._model.sample_rate

    def decode(self, ids: Any, codebooks: int | None = None) -> np.ndarray:
        """float32 (samples,) from ids of shape (frames, codebooks), or from a row of `read_table`.

        `codebooks` keeps the first so many. For flat ids it says how many make a frame. Without it, `row.ids` from
        `read_table` have their table's number, and other flat ids have the number that `encode` gives.
        """
        fields = ids._asdict() if hasattr(ids, "_asdict") else ids  # a row of `itertuples`
        if hasattr(fields, "keys") and {"ids", "grid"} <= set(fields.keys()):
            ids = np.reshape(fields["ids"], fields["grid"])
        frames = checked_ids(as_array(ids), self._model.codebook_size)
        if codebooks is not None and codebooks < 1:
            raise InputError(f"codebooks = {codebooks}", "must be at least 1.")
        if frames.ndim == 1:
            if len(frames) % (width := codebooks or codebooks_of(ids) or self._model.codebooks or 1):
                raise InputError("ids", f"are {len(frames)} in a flat list, which do not fill frames of {width}.")
            frames = frames.reshape(-1, width)
        elif frames.ndim == 2 and codebooks:
            if codebooks > frames.shape[1]:
                raise InputError("ids", f"have {frames.shape[1]} codebooks, so codebooks cannot be {codebooks}.")
            frames = frames[:, :codebooks]
        return np.concatenate(list(self._model.decode(self._decoder, frames)))

    @classmethod
    def to_text(cls, ids: ArrayLike) -> str:
        """Ids of shape (frames, codebooks) as one block of tokens, spelled as in an export. It needs no weights."""
        return token_text.to_text(as_array(ids), cls._spec)

    @classmethod
    def from_text(cls, text: str, codebooks: int | None = None) -> np.ndarray:
        """int32 (frames, codebooks) from what a language model wrote: the whole frames of all its blocks, joined.

        It drops other text, an end token, a cut-off frame and tokens out of order, and logs a warning that says so.
        `codebooks` keeps the first so many; the default is as many as the text has. It needs no weights.
        """
        return token_text.from_text(text, cls._spec, codebooks)

    @cached_property
    def _decoder(self) -> AudioDecoder:
        return self._model.decoder()


class WhisperVQ(_AudioTokenizer):
    """WhisperVQ, a recording at a time. It runs the fast path, checked against the reference.

    Example: `WhisperVQ().encode("talk.wav")`.
    """

    _spec = WHISPERVQ


class Mimi(_AudioCodec):
    """Kyutai's Mimi, a recording at a time. It runs the fast path, checked against the reference.

    `codebooks` is from 1 to 32, and mtk.toml does not change it.
    Example: `mimi = Mimi()`, then `mimi.decode(mimi.encode("talk.wav"))`.
    """

    _spec = MIMI

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        codebooks: int = 8,
        revision: str | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        path: CodePath | None = None,
        kernel: KernelName | None = None,
    ) -> None:
        self._options = {"codebooks": codebooks}
        super().__init__(checkpoint, revision=revision, device=device, precision=precision, path=path, kernel=kernel)


class Qwen3(_AudioCodec):
    """The Qwen3-TTS 12 Hz tokenizer, a recording at a time. A frame has 16 ids, and a file's channels are mixed.

    Example: `qwen3 = Qwen3()`, then `qwen3.decode(qwen3.encode("talk.wav"))`.
    """

    _spec = QWEN3


def export(tables: File | Iterable[File], out: File, **settings: Any) -> dict[str, int | bool | str]:
    """Write token tables as a checked dataset, as `mtk dataset export` does, and return the counts that it prints.

    Each table is a folder or a URL, with an optional `@VERSION`. `settings` are the keys of [training].
    Example: `export(["tokens/video", "tokens/mimi@3"], "data", format="parquet")`.
    """
    if isinstance(tables, str | PathLike):
        tables = [tables]
    refs = [exporting.TableRef.parse(fspath(table)) for table in tables]
    config = load_config(training={**settings, "out": out})
    return exporting.export(refs, fspath(out), config.training, config.hub).report
