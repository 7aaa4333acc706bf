"""Decode the first channel of an audio file or a sound track, a block at a time."""

import io
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
import soundfile

from mtk_assets.errors import InputError, Unsuitable, brief
from mtk_assets.media.container import Media, describe, open_container, packets, require_content

BLOCK = 1 << 18
# A sample past this overflows a power spectrum in float32.
LOUDEST = 1e12
# Programs that write to a pipe cannot know the length, and declare about 2 or 4 GiB.
UNKNOWN_LENGTH = 0x7F000000
# FFmpeg's sample formats: type, zero and full scale.
SAMPLE_FORMATS: dict[str, tuple[type, int, int]] = {
    "u8": (np.uint8, 128, 2**7),
    "s16": (np.int16, 0, 2**15),
    "s32": (np.int32, 0, 2**31),
    "s64": (np.int64, 0, 2**63),
    "flt": (np.float32, 0, 1),
    "dbl": (np.float64, 0, 1),
}


class Sound(NamedTuple):
    samples: np.ndarray  # float32, with full scale at 1
    rate: int
    start: Fraction = Fraction(0)  # of the whole track, in seconds on the source's clock


def read_audio(media: Media) -> Iterator[Sound]:
    """Channel 0, never mixed down or normalized. A file that is cut off may raise only after its last block."""
    require_content(media)
    # Python opens the file, so that a fault of the disk's is an OSError.
    with io.BytesIO(media) if isinstance(media, bytes) else media.open("rb") as file:
        try:
            plain = soundfile.SoundFile(file if isinstance(media, bytes) else file.fileno(), closefd=False)
        except soundfile.LibsndfileError:
            plain = None
        # libsndfile guesses the length of some MP3 files and stops there, and takes an unknown length for none.
        if plain is not None and (plain.format == "MP3" or not 0 < plain.frames < 2**62):
            plain.close()
            plain = None
        rate = 0
        for sound in _from_container(media) if plain is None else _from_libsndfile(media, plain):
            require_finite(describe(media), sound.samples)
            if rate not in (0, sound.rate):
                raise InputError(describe(media), f"changes its sample rate from {rate} to {sound.rate} Hz.")
            if sound.samples.size:
                rate = sound.rate
                yield sound
        if not rate:
            raise InputError(describe(media), "holds no samples.")


def require_finite(name: str, samples: np.ndarray) -> None:
    """One NaN turns every id of its window into 0, which looks valid."""
    if not (np.abs(samples) < LOUDEST).all():
        raise InputError(name, "holds samples that are not finite (NaN, infinite or enormous).")


def _from_libsndfile(media: Media, file: soundfile.SoundFile) -> Iterator[Sound]:
    with file:
        read = 0
        try:
            while (block := file.read(BLOCK, dtype="float32", always_2d=True)).size:
                read += len(block)
                yield Sound(block[:, 0].copy(), file.samplerate)
        except soundfile.LibsndfileError as error:
            raise InputError(describe(media), f"is cut off or damaged: {brief(error)}.") from None
        # libsndfile reads what there is of a short file, and notes the rest only in its log.
        sizes = re.findall(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", file.extra_info)
        if (
            read < file.frames
            or any(int(found) < int(declared) < UNKNOWN_LENGTH for declared, found in sizes)
            or re.search("lacks an end-of-stream|ended unexpectedly", file.extra_info)
        ):
            raise InputError(describe(media), f"is cut off after {read / file.samplerate:.2f} s.")


def _from_container(media: Media) -> Iterator[Sound]:
    with open_container(media) as container:
        if not container.streams.audio:
            if not container.streams.video:
                raise InputError(describe(media), "holds no video or sound.")
            raise Unsuitable(describe(media), "has no sound track.")
        stream = container.streams.audio[0]
        # A bare MP3 stream has no clock: its first frame's time is only the encoder's delay, which is cut away.
        start = Fraction(0) if container.format.name == "mp3" else None
        for packet in packets(media, container, stream):
            for frame in packet.decode():
                assert isinstance(frame, av.AudioFrame)
                if start is None:
                    start = (frame.pts or 0) * (frame.time_base or Fraction(0))
                yield Sound(_first_channel(frame), frame.sample_rate, start)


def _first_channel(frame: av.AudioFrame) -> np.ndarray:
    kind, zero, full_scale = SAMPLE_FORMATS[frame.format.packed.name]
    stride = 1 if frame.format.is_planar else frame.layout.nb_channels
    values: np.ndarray = np.frombuffer(bytes(frame.planes[0]), kind, frame.samples * stride)[::stride]
    return (values.astype(np.float32) - zero) / np.float32(full_scale)
