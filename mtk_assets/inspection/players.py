"""A few seconds of audio or video, in a form that a page can hold and a browser can play."""

import io
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from mtk_assets.media.writing import write_video

SECONDS = {"audio": 10, "video": 2}  # of each sample
WAVEFORM_STEPS = 200


@dataclass(frozen=True)
class Player:
    media_type: str
    data: bytes
    peaks: list[float] | None = None  # the outline of a waveform


def audio_player(samples: np.ndarray, rate: int) -> Player:
    """Lossless, so that what is heard is the tokenizer's loss alone."""
    soundfile.write(file := io.BytesIO(), samples.clip(-1, 1), rate, "PCM_16", format="FLAC")
    peaks = [float(np.abs(step).max(initial=0)) for step in np.array_split(samples, WAVEFORM_STEPS)]
    return Player("audio/flac", file.getvalue(), peaks)


def video_player(frames: Iterable[np.ndarray], rate: int) -> Player:
    with tempfile.TemporaryDirectory(prefix="mtk-") as folder:
        write_video(path := Path(folder, "sample.mp4"), frames, rate)
        return Player("video/mp4", path.read_bytes())
