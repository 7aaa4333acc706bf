"""Decode the first channel of an audio file or a sound track, a block at a time."""

import contextlib
import io
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO, NamedTuple

import av
import numpy as np
import soundfile
from av.container import InputContainer

from mtk_assets.errors import InputError, Unsuitable
from mtk_assets.media.container import LONGEST_GAP, Media, describe, open_bytes, open_container, packets, require_whole
from mtk_assets.media.lengths import is_chained_ogg
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits

BLOCK = 1 << 18
# A sample past this overflows a power spectrum in float32.
LOUDEST = 1e12
HIGHEST_RATE = 1_000_000  # a window is held whole at its own rate
SHORTEST_GAP = 0.1  # seconds; less is jitter in the timestamps
BROKEN_AT_AN_END = 2  # packets
# FFmpeg's sample formats: type, zero and full scale.
SAMPLE_FORMATS: dict[str, tuple[type, int, int]] = {
    "u8": (np.uint8, 128, 2**7),
    "s16": (np.int16, 0, 2**15),
    "s32": (np.int32, 0, 2**31),
    "s64": (np.int64, 0, 2**63),
    "flt": (np.float32, 0, 1),
    "dbl": (np.float64, 0, 1),
}


class AudioBlock(NamedTuple):
    samples: np.ndarray  # float32, with full scale at 1
    rate: int
    start: Fraction = Fraction(0)  # of the whole track, in seconds on the source's clock
    notes: tuple[str, ...] = ()


def read_audio(media: Media, limits: Limits = DEFAULT_LIMITS) -> Iterator[AudioBlock]:
    """Channel 0, never mixed down or normalized. A file that is cut off may raise only after its last block."""
    require_whole(media)
    with open_bytes(media) as file:  # Python opens it, so that a fault of the disk's is an OSError
        plain = _open_plain(file)
        rate = count = 0
        for sound in _from_container(media, limits) if plain is None else _from_libsndfile(media, plain, limits):
            require_finite(describe(media), sound.samples)
            if rate not in (0, sound.rate):
                raise InputError(describe(media), f"changes its sample rate from {rate} to {sound.rate} Hz.")
            if sound.rate > HIGHEST_RATE:
                raise InputError(describe(media), f"has a sample rate of {sound.rate} Hz, over {HIGHEST_RATE:,}.")
            if sound.samples.size:
                rate, count = sound.rate, count + sound.samples.size
                limits.check_length(describe(media), count / rate)
                yield sound
        if not rate:
            raise InputError(describe(media), "holds no samples.")


def require_finite(name: str, samples: np.ndarray) -> None:
    """One NaN turns every id of its window into 0, which looks valid."""
    if not (np.abs(samples) < LOUDEST).all():
        raise InputError(name, "holds samples that are not finite (NaN, infinite or enormous).")


def _open_plain(file: BinaryIO) -> soundfile.SoundFile | None:
    """None for what libsndfile cannot read, or would read only a part of."""
    file.seek(0)
    if file.read(3).startswith((b"ID3", b"\xff")) or is_chained_ogg(file):  # its MP3 decoder writes to stderr
        return None
    file.seek(0)
    try:
        plain = soundfile.SoundFile(file if isinstance(file, io.BytesIO) else file.fileno(), closefd=False)
    except soundfile.LibsndfileError:
        return None
    # It guesses the length of MPEG audio and stops there, and takes an unknown length for none.
    if plain.subtype.startswith("MPEG") or not 0 < plain.frames < 2**62:
        plain.close()
        return None
    return plain


def _from_libsndfile(media: Media, file: soundfile.SoundFile, limits: Limits) -> Iterator[AudioBlock]:
    with file:
        limits.check_length(describe(media), file.frames / file.samplerate)
        read = 0
        with contextlib.suppress(soundfile.LibsndfileError):
            while (block := file.read(BLOCK // file.channels, dtype="float32", always_2d=True)).size:
                read += len(block)
                yield AudioBlock(block[:, 0].copy(), file.samplerate)
        if read < file.frames:
            cause = f"is cut off or damaged: it lacks part of the {file.frames / file.samplerate:.2f} s it declares."
            raise InputError(describe(media), f"{cause} If only its header is wrong, encode it again.")


def _from_container(media: Media, limits: Limits) -> Iterator[AudioBlock]:
    with open_container(media, limits) as container:
        if not container.streams.audio:
            if not container.streams.video:
                raise InputError(describe(media), "holds no video or sound.")
            raise Unsuitable(describe(media), "has no sound track.")
        # A bare MP3 stream has no clock: its first frame's time is only the encoder's delay, which is cut away.
        timed = container.format.name != "mp3"
        start, count = None, 0
        for frame in _frames(media, container):
            rate = frame.sample_rate
            time = frame.pts * frame.time_base if timed and frame.pts is not None and frame.time_base else None
            start = time or Fraction(0) if start is None else start
            # A recording with dropouts has no packets for them. Closing up would put all later ids at the wrong time.
            gap = 0 if time is None else round((time - start) * rate) - count
            if gap > LONGEST_GAP * rate:
                raise InputError(describe(media), f"has no sound for {gap // rate} s. Remux it with ffmpeg.")
            if gap > SHORTEST_GAP * rate:
                for done in range(0, gap, BLOCK):
                    silence = np.zeros(min(BLOCK, gap - done), np.float32)
                    yield AudioBlock(silence, rate, start, ("gaps in the sound, filled with silence",))
                count += gap
            count += frame.samples
            yield AudioBlock(_first_channel(frame), rate, start)


def _frames(media: Media, container: InputContainer) -> Iterator[av.AudioFrame]:
    """A cut made without encoding again leaves part of a packet at either end. Anywhere else, one is damage."""
    started, broken = False, 0
    for packet in packets(media, container, container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            is_tag = container.format.name == "mp3" and re.search(b"ID3|TAG", bytes(packet))  # between joined files
            if (broken := broken + (not is_tag)) > BROKEN_AT_AN_END:
                raise
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            if started and broken and packet.size:
                raise InputError(describe(media), f"has damaged sound at {frame.time or 0:.2f} s.")
            started, broken = True, 0
            yield frame


def _first_channel(frame: av.AudioFrame) -> np.ndarray:
    kind, zero, full_scale = SAMPLE_FORMATS[frame.format.packed.name]
    stride = 1 if frame.format.is_planar else frame.layout.nb_channels
    values: np.ndarray = np.frombuffer(bytes(frame.planes[0]), kind, frame.samples * stride)[::stride]
    return (values.astype(np.float32) - zero) / np.float32(full_scale)
