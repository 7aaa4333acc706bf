"""Media as Python callers hold it: paths, bytes, open files, arrays, tensors, Hugging Face's dicts and PIL images."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mtk_assets.core.files import is_url, open_file
from mtk_assets.errors import InputError
from mtk_assets.media.audio import HIGHEST_RATE, read_audio
from mtk_assets.media.blocks import AudioBlock, Channel, one_channel, require_valid_samples
from mtk_assets.media.file import Media
from mtk_assets.media.images import read_image_as_stored
from mtk_assets.media.limits import Limits


def given_audio(audio: Any, sample_rate: int | None, limits: Limits, channel: Channel = "auto") -> Iterable[AudioBlock]:
    """`channel` is that of a file or a decoder. An array must have only one."""
    if hasattr(audio, "get_all_samples"):  # torchcodec's AudioDecoder, as Hugging Face's datasets give it
        decoded = audio.get_all_samples()
        block = AudioBlock(as_array(decoded.data).T, decoded.sample_rate)
        samples = np.concatenate([each.samples for each in one_channel([block], channel, "audio")])
        audio = {"array": samples, "sampling_rate": block.rate}
    if isinstance(audio, Mapping) and audio.get("array") is not None:
        if sample_rate not in (None, own := audio.get("sampling_rate", sample_rate)):
            raise InputError("audio", f"has the sampling_rate {own}, so sample_rate cannot be {sample_rate}.")
        audio, sample_rate = np.asarray(as_array(audio["array"])), own
    if isinstance(samples := as_array(audio), np.ndarray):
        return [_block(samples, sample_rate)]
    media = _media(audio, "audio", "a path, bytes, an open file, an array or tensor, or a dict from Hugging Face")
    if sample_rate is not None:
        raise InputError(
            media if isinstance(media, Path) else "audio", "has its own sample rate. Leave sample_rate out."
        )
    return read_audio(media, limits, channel)


def given_image(image: Any, limits: Limits) -> Image.Image:
    """RGB."""
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if isinstance(pixels := as_array(image), np.ndarray):
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise InputError("a frame", f"is {pixels.dtype} {pixels.shape}, not uint8 (height, width, 3).")
        return Image.fromarray(pixels)
    kinds = "a path, bytes, an open file, a PIL image, or an array or tensor"
    return read_image_as_stored(_media(image, "a frame", kinds), limits)


def as_array(value: Any) -> Any:
    """A tensor becomes an array, and anything else stays as it is."""
    if not hasattr(value, "is_floating_point"):
        return value
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _block(samples: np.ndarray, rate: int | None) -> AudioBlock:
    if samples.ndim == 2 and 1 in samples.shape:  # as torchaudio and soundfile give one channel
        samples = samples.ravel()
    if samples.ndim != 1 or samples.dtype.kind != "f" or not samples.size:
        raise InputError("audio", f"is {samples.dtype} {samples.shape}, not one channel of floats within ±1.")
    if not rate or not 1 <= rate <= HIGHEST_RATE:
        raise InputError("audio", f"is an array, so it needs its sample_rate, from 1 to {HIGHEST_RATE:,}.")
    require_valid_samples("audio", samples)
    return AudioBlock(samples.astype(np.float32), int(rate))


def _media(value: Any, subject: str, kinds: str) -> Media:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, str) and is_url(value):
        with open_file(value) as file:
            return file.read()
    if isinstance(value, str | PathLike):
        return Path(value)
    if hasattr(value, "read"):
        if hasattr(value, "encoding"):
            raise InputError(subject, 'is a file that is open as text. Open it with "rb".')
        value = value.read()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise InputError(subject, f"is of type {type(value).__name__}. Give {kinds}.")
