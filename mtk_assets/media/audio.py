"""Decode an audio file or a video's audio track, a block at a time."""

import contextlib
import logging
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import partial

import av
import numpy as np
import soundfile
from av.container import InputContainer

from mtk_assets.errors import InputError, Unsuitable
from mtk_assets.media.blocks import BLOCK, MIXED, AudioBlock, Channel, large_blocks, one_channel
from mtk_assets.media.container import (
    LONGEST_GAP,
    headerless_format,
    is_chained_ogg,
    is_mpeg_audio,
    mark_end_of_ogg,
    open_container,
    packets,
    require_whole,
)
from mtk_assets.media.file import Media, MediaFile, describe, open_media
from mtk_assets.media.limits import DEFAULT_LIMITS, WAY_OUT, Damage, Limits

log = logging.getLogger(__name__)

HIGHEST_RATE = 1_000_000  # a window is held whole at its own rate
SHORTEST_GAP = 0.1  # seconds; less is jitter in the timestamps
BROKEN_AT_AN_END = 2  # packets
FILLED = "gaps in the audio, filled with silence"
# Bare streams. FFmpeg makes up their times from the first rate, and an MP3's start is only its encoder's delay.
NO_CLOCK = {"aac", "loas", "mp3"}
# FFmpeg's sample formats: type, zero and full scale.
SAMPLE_FORMATS: dict[str, tuple[type, int, int]] = {
    "u8": (np.uint8, 128, 2**7),
    "s16": (np.int16, 0, 2**15),
    "s32": (np.int32, 0, 2**31),
    "s64": (np.int64, 0, 2**63),
    "flt": (np.float32, 0, 1),
    "dbl": (np.float64, 0, 1),
}


def read_audio(media: Media, limits: Limits = DEFAULT_LIMITS, channel: Channel = 0) -> Iterator[AudioBlock]:
    """One channel, for a caller with no table to keep notes in: each note is logged as a warning."""
    said, read = set[str](), partial(read_channels, media, limits)
    for block in one_channel(read(), channel, describe(media), read):
        mixed = [MIXED] if block.measured and block.measured.auto == "mix" else []
        for note in sorted({*block.notes, *mixed} - said):
            log.warning("%s: %s.", describe(media), note)
            said.add(note)
        if block.samples.size:
            yield block


def read_channels(media: Media, limits: Limits) -> Iterator[AudioBlock]:
    """Blocks of (samples, channels), never normalized. Where files were joined, rate and channels may change.

    A file that is cut off may raise only after its last block.
    """
    seconds = 0.0
    for block in large_blocks(_decoded(media, limits)):
        if block.rate > HIGHEST_RATE:
            raise InputError(describe(media), f"has a sample rate of {block.rate} Hz, over {HIGHEST_RATE:,}.")
        seconds += len(block.samples) / block.rate
        limits.check_length(describe(media), round(seconds, 6))
        yield block
    if not seconds:
        raise InputError(describe(media), "holds no samples.")


def _decoded(media: Media, limits: Limits) -> Iterator[AudioBlock]:
    require_whole(media)
    with open_media(media) as file:
        plain, damaged = _open_plain(file), False
        if plain is not None and limits.conceals:  # libsndfile cannot conceal, and tells of damage only at the end
            limits.check_length(describe(media), plain.frames / plain.samplerate)
            damaged = plain.frames > sum(map(len, _read_plain(plain)))
            plain = None if damaged else _open_plain(file)
        if plain is not None:
            yield from _from_libsndfile(media, plain, limits)
            return
    yield from _from_container(media, limits, damaged)


def _open_plain(file: MediaFile) -> soundfile.SoundFile | None:
    """None for what libsndfile cannot read, or would read only a part of."""
    if is_mpeg_audio(file) or is_chained_ogg(file) or headerless_format(file):  # its MP3 decoder writes to stderr
        return None
    mark_end_of_ogg(file)
    file.seek(0)
    try:
        plain = soundfile.SoundFile(_Nameless(file))
    except soundfile.LibsndfileError:
        return None
    # It guesses the length of MPEG audio and stops there, and takes an unknown length for none.
    if plain.subtype.startswith("MPEG") or not 0 < plain.frames < 2**62:
        plain.close()
        return None
    return plain


class _Nameless:
    """soundfile takes a file that is named .raw for one with no header."""

    def __init__(self, file: MediaFile) -> None:
        self.readinto, self.seek, self.tell = file.readinto, file.seek, file.tell


def _read_plain(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    with file, contextlib.suppress(soundfile.LibsndfileError):
        while (block := file.read(BLOCK // file.channels, dtype="float32", always_2d=True)).size:
            yield block


def _from_libsndfile(media: Media, file: soundfile.SoundFile, limits: Limits) -> Iterator[AudioBlock]:
    declared, rate, read = file.frames, file.samplerate, 0
    limits.check_length(describe(media), declared / rate)
    for block in _read_plain(file):
        read += len(block)
        yield AudioBlock(block, rate)
    if read < declared:
        cause = f"is cut off or damaged: it lacks part of the {declared / rate:.2f} s it declares."
        raise InputError(describe(media), f"{cause} If only its header is wrong, encode it again. {WAY_OUT}")


def _from_container(media: Media, limits: Limits, known_damaged: bool) -> Iterator[AudioBlock]:
    with open_container(media, limits) as container:
        if not container.streams.audio:
            if not container.streams.video:
                raise InputError(describe(media), "holds no video or audio.")
            raise Unsuitable(describe(media), "has no audio track.")
        timed = container.format.name not in NO_CLOCK
        damage = Damage(describe(media), limits)
        damage.count += known_damaged
        start, rate = None, 0
        earlier, count = Fraction(0), 0  # seconds given at other rates, and samples at this one
        for frame, lost in _frames(media, container, limits, damage):
            if frame.sample_rate != rate:
                earlier, count, rate = earlier + Fraction(count, rate or 1), 0, frame.sample_rate
            time = frame.pts * frame.time_base if timed and frame.pts is not None and frame.time_base else None
            start = time or Fraction(0) if start is None else start
            # A recording with dropouts has no packets for them. Closing up would put all later ids at the wrong time.
            gap = lost * frame.samples if time is None else round((time - start - earlier) * rate) - count
            if gap > LONGEST_GAP * rate:
                raise InputError(describe(media), f"has no audio for {gap // rate} s. Remux it with ffmpeg.")
            samples = _samples(frame)
            if gap > (frame.samples // 2 if damage.count else SHORTEST_GAP * rate):
                for done in range(0, gap, step := BLOCK // samples.shape[1]):
                    silence = np.zeros((min(step, gap - done), samples.shape[1]), np.float32)
                    yield AudioBlock(silence, rate, start, damage.notes or (FILLED,))
                count += gap
            count += frame.samples
            yield AudioBlock(samples, rate, start, damage.notes)
        # Shorten's packets have no times, so only its samples show whether it is whole.
        if container.format.name == "nistsphere" and count < (container.streams.audio[0].duration or 0):
            raise InputError(describe(media), "is cut off or damaged: it has fewer samples than its header says.")


def _frames(
    media: Media, container: InputContainer, limits: Limits, damage: Damage
) -> Iterator[tuple[av.AudioFrame, int]]:
    """Each frame, and about how many were lost just before it.

    A cut made without encoding again leaves part of a packet at either end. Anywhere else, one is damage.
    """
    last, good, good_bytes, broken = None, 0, 0, list[int]()
    for packet in packets(media, container, container.streams.audio[0], limits):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if not (container.format.name == "mp3" and re.search(b"ID3|TAG", bytes(packet))):  # between joined files
                broken.append(packet.size)
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            lost = 0
            if broken and ((last and packet.size) or len(broken) > BROKEN_AT_AN_END):
                damage.add("audio", frame.time or 0, len(broken))
                # A packet whose header is gone runs on to the next good one, so only its size tells its length.
                lost = max(1, round(sum(broken) * good / good_bytes)) if good_bytes else len(broken)
            last, good, good_bytes, broken = frame, good + 1, good_bytes + packet.size, []
            yield frame, lost
    if len(broken) > BROKEN_AT_AN_END:
        if last is None:
            raise InputError(describe(media), "is damaged or not media: no packet of its audio can be decoded.")
        damage.add("audio", last.time or 0, len(broken))
        yield _silence_like(last), len(broken) - 1 or 1
    damage.require_few(good + damage.count)


def _silence_like(frame: av.AudioFrame) -> av.AudioFrame:
    silence = av.AudioFrame(format="flt", layout=frame.layout, samples=frame.samples)
    silence.planes[0].update(bytes(silence.planes[0].buffer_size))
    silence.sample_rate = frame.sample_rate
    return silence


def _samples(frame: av.AudioFrame) -> np.ndarray:
    """PyAV's own conversion cannot reach more than seven planes."""
    if frame.format.is_planar and frame.layout.nb_channels > 7:
        (frame,) = av.AudioResampler(format=frame.format.packed).resample(frame)
    kind, zero, full_scale = SAMPLE_FORMATS[frame.format.packed.name]
    each = 1 if frame.format.is_planar else frame.layout.nb_channels
    planes: list[np.ndarray] = [
        np.frombuffer(bytes(plane), kind, frame.samples * each).reshape(-1, each) for plane in frame.planes
    ]
    return (np.concatenate(planes, axis=1).astype(np.float32) - zero) / np.float32(full_scale)
