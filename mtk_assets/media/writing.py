"""Write decoded media to a file."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile

from mtk_assets.errors import InputError, MtkError, brief

SUBTYPES = {".wav": "FLOAT", ".flac": "PCM_24", ".ogg": "VORBIS"}  # a WAV holds the samples exactly


def write_audio(path: Path, blocks: Iterable[np.ndarray], rate: int) -> float:
    """One channel, a block at a time. The file appears only once it is whole. Returns its seconds."""
    if (subtype := SUBTYPES.get(path.suffix.lower())) is None:
        raise InputError(path, f"must end in one of {', '.join(SUBTYPES)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        try:
            with soundfile.SoundFile(draft := Path(folder, path.name), "w", rate, 1, subtype) as file:
                for block in blocks:
                    file.write(block)
                seconds = file.frames / rate
        except soundfile.LibsndfileError as error:
            raise MtkError(f"{path}: cannot be written: {brief(error)}.") from None
        draft.replace(path)
    return seconds
