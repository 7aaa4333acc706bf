"""Read a folder of captures: for each stream, the codes that a client received and the audio made from them."""

import json
import logging
import re
from collections.abc import Set
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.core.files import require_folder
from mtk_assets.errors import InputError, brief
from mtk_assets.models.qwen3.config import CodecConfig
from mtk_assets.parity.audio.faults import Diagnosis, Kind

log = logging.getLogger(__name__)

# A header may claim less than its file holds, so the limit in seconds is one in bytes too. These allow for stereo
# float64 at 24 kHz, int64 codes, and a log with a long entry for each frame.
AUDIO_BYTES, CODES_BYTES, LOG_BYTES = 400_000, 2_000, 4_000  # a second
SPARE_BYTES = 1 << 20
BYTES_A_SAMPLE = 130  # of memory, at the peak of a diagnosis
STOP_TOKEN = 2150  # the talker's, in the first codebook


class BadFile(InputError):
    """A file that cannot be used. Its stream fails, and the others are still compared."""

    def __init__(self, file: Path, fault: Kind, cause: str, **where: int) -> None:
        super().__init__(file, cause)
        self.file = file
        self.diagnosis = Diagnosis.model_validate({"fault": fault, "detail": cause, **where})


class Wav(NamedTuple):
    channels: np.ndarray  # (samples, channels)
    rate: int

    @property
    def mono(self) -> np.ndarray:
        return self.channels.mean(axis=1, dtype=np.float64)

    @property
    def notes(self) -> list[str]:
        """What to tell the user when `mono` is compared."""
        count = self.channels.shape[1]
        return [f"The mean of its {count} channels was compared."] if count > 1 else []


@dataclass(frozen=True)
class Capture:
    folder: Path
    number: str  # as its files spell it
    max_seconds: float

    @property
    def codes(self) -> Path:
        return self.folder / f"client_{self.number}.codes.npy"

    @property
    def ref_codes(self) -> Path:
        return self.folder / f"client_{self.number}.ref_codes.npy"

    @property
    def client(self) -> Path:
        return self.folder / f"client_{self.number}.wav"

    @property
    def server(self) -> Path:
        return self.folder / f"full_{self.number}.wav"

    @property
    def chunk_log(self) -> Path:
        return self.folder / f"client_{self.number}.json"

    def digest(self) -> str:
        sizes = dict.fromkeys((self.codes, self.ref_codes), CODES_BYTES) | {self.chunk_log: LOG_BYTES}
        sizes |= dict.fromkeys((self.client, self.server), AUDIO_BYTES)
        return digest_of({f.name: _digest(f, size, self.max_seconds) for f, size in sizes.items() if f.is_file()})


def _digest(file: Path, bytes_a_second: int, max_seconds: float) -> str:
    """For a file that cannot be used, the reason takes the digest's place. Its stream will report it."""
    try:
        _require(file, bytes_a_second, max_seconds)
        return file_digest(file)
    except (BadFile, OSError) as error:
        return brief(error)


def list_captures(folder: Path, max_seconds: float) -> list[Capture]:
    """The folder's streams, by number. One that has audio but no codes is listed too, so that it fails."""
    require_folder(folder)
    numbers = set()
    for file in folder.iterdir():
        if match := re.fullmatch(r"client_([0-9]+)\.(?:codes\.npy|wav)|full_([0-9]+)\.wav", file.name):
            numbers.add(match[1] or match[2])
        elif file.match("client_*.codes.npy"):
            raise InputError(file, "has no stream number in its name. Rename it, or move it out of the folder.")
    captures = [Capture(folder, number, max_seconds) for number in sorted(numbers, key=lambda text: (int(text), text))]
    if not any(capture.codes.exists() for capture in captures):
        raise InputError(folder, "holds no captures. Give the folder that has client_<i>.codes.npy and client_<i>.wav.")
    return captures


def read_codes(
    file: Path, config: CodecConfig, max_seconds: float, audio_lengths: Set[int] = frozenset()
) -> np.ndarray:
    """Ids that are safe to decode, (frames, quantizers), without a last row that only says to stop.

    `audio_lengths` are those of the WAVs made from them, in samples. If all are long enough to include the stop row,
    then a decoder was given it. The row then stays, and is reported as an id out of range.
    """
    columns, size = config.decoder_config.num_quantizers, config.decoder_config.codebook_size
    _require(file, CODES_BYTES, max_seconds)
    try:
        codes: np.ndarray = np.lib.format.open_memmap(file, mode="r")  # never unpickles, and reads only the header
    except Exception as error:  # a damaged header fails in the tokenizer, the parser or mmap, each with its own class
        cause = f"is not a whole .npy file of numbers ({brief(error)}). A pickle is never loaded: save an int64 array."
        raise BadFile(file, "bad_codes", cause) from None
    if not codes.size:
        raise BadFile(file, "no_frames", "holds no frames: the client received nothing.")
    shape = list(codes.shape)
    if shape == [1, columns, columns]:
        cause = f"has shape {shape}, so either axis could be the frames. Save it as [frames, {columns}]."
        raise BadFile(file, "bad_codes", cause)
    codes = codes[0] if codes.ndim == 3 and len(codes) == 1 else codes
    if codes.ndim != 2 or columns not in codes.shape:
        raise BadFile(file, "bad_codes", f"has shape {shape}, not [frames, {columns}] or [{columns}, frames].")
    if codes.dtype.kind not in "iu":
        raise BadFile(file, "bad_codes", f"holds {codes.dtype}, not integers.")
    codes = codes if codes.shape[1] == columns else codes.T
    has_stop_row = size <= STOP_TOKEN and codes[-1, 0] == STOP_TOKEN
    if has_stop_row and audio_lengths != {len(codes) * config.hop}:
        codes = codes[:-1]
    if not len(codes):
        raise BadFile(file, "no_frames", "holds no frames, only the row that says to stop.")
    if (seconds := len(codes) * config.hop / config.output_sample_rate) > max_seconds:
        raise _over_limit(file, f"{len(codes):,} frames ({seconds:g} s)", max_seconds)
    if len(outside := np.argwhere((codes < 0) | (codes >= size))):
        row, column = map(int, outside[0])
        cause = f"row {row} has id {codes[row, column]} in column {column}, outside 0 to {size - 1}."
        raise BadFile(file, "bad_codes", f"{cause} Is it a stop token, or padding?", frame=row)
    return np.array(codes, np.int64)


def read_wav(file: Path, max_seconds: float, rate: int, hop: int, max_samples: int | None = None) -> Wav:
    """`max_seconds` is counted at `rate`, not the header's. `hop` gives the frame of a NaN, for the message."""
    _require(file, AUDIO_BYTES, max_seconds)
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as audio:
            if max_samples:
                require_samples(file, audio.frames * audio.channels, max_samples)
            if audio.frames * max(audio.channels / 2, 1) / rate > max_seconds:  # channels past the second count too
                each = f" in each of {audio.channels} channels" if audio.channels > 1 else ""
                raise _over_limit(file, f"{audio.frames:,} samples{each}", max_seconds)
            # float32 holds 24-bit samples exactly, and keeps sums of squares finite.
            samples, rate = audio.read(dtype="float32", always_2d=True), audio.samplerate
    except (OSError, soundfile.LibsndfileError) as error:
        cause = error.error_string.rstrip(".") if isinstance(error, soundfile.LibsndfileError) else brief(error)
        raise BadFile(file, "unreadable", f"cannot be read as audio ({cause}).") from None
    if not len(samples):
        raise BadFile(file, "empty", "holds no samples.")
    if len(broken := np.flatnonzero(~np.isfinite(samples).all(axis=1))):
        cause = f"sample {broken[0]} is NaN or infinite ({len(broken)} in all)."
        raise BadFile(file, "non_finite", cause, frame=int(broken[0]) // hop)
    return Wav(samples, rate)


def require_samples(file: Path, samples: int, max_samples: int, when: str = "") -> None:
    if samples > max_samples:
        memory = f"{samples * BYTES_A_SAMPLE / 1e9:.1f} GB of memory"
        advice = f"Compare a shorter part, or raise --max-samples if you have {memory}."
        raise BadFile(file, "over_limit", f"has {samples:,} samples{when}, and the limit is {max_samples:,}. {advice}")


def read_seams(file: Path, frames: int, max_seconds: float) -> list[int]:
    """The first frame of each chunk after the first, if the client logged its chunks."""
    if not file.is_file():
        return []
    try:
        _require(file, LOG_BYTES, max_seconds)
        sizes = [int(chunk["frames"]) for chunk in json.loads(file.read_bytes())["chunks"]]
    except BadFile as error:
        log.warning("%s Its seams are not marked.", error)
        return []
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        log.warning("%s: gives no chunks[].frames (%s), so its seams are not marked.", file, brief(error))
        return []
    return sorted({end for end in accumulate(sizes) if 0 < end < frames})


def _require(file: Path, bytes_a_second: int, max_seconds: float) -> None:
    if not file.is_file():
        raise BadFile(file, "missing", "no such file.")
    if (size := file.stat().st_size) > SPARE_BYTES + bytes_a_second * max_seconds:
        raise _over_limit(file, f"{size:,} bytes", max_seconds)


def _over_limit(file: Path, amount: str, max_seconds: float) -> BadFile:
    advice = "To allow it, raise --max-capture-seconds or parity.max_capture_seconds."
    return BadFile(file, "over_limit", f"has {amount}, too many for a capture of {max_seconds:g} s. {advice}")
