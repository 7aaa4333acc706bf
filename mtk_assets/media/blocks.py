"""Blocks of decoded audio: joining them, making one channel of several, and measuring it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np

from mtk_assets.core.child import still_working
from mtk_assets.errors import InputError

BLOCK = 1 << 18  # samples, over all channels
HELD_BLOCKS = 32  # while a channel is chosen. Longer audio is decoded twice.
ENORMOUS = 1e12  # a sample past this overflows a power spectrum in float32
LOUDEST = 64  # 36 dB over full scale. Float files may pass full scale, but not by this much.
FULL_SCALE = 0.99  # the largest 8-bit sample is 127/128
QUIETEST_CLIPPED = 0.01  # below this, equal samples at the peak come from rounding
SILENCE_DB = -120.0  # the level that digital silence is given

MIXED = "channel 0 lacks sound that another has, so the mean of the channels was read"
SILENT_CHANNEL = "the channel that was read is silent, and another is not (choose one with --channel)"
SILENT_POWER = 1e-4  # of the loudest channel's: 40 dB below it, since an unused input still has noise
Channel = int | Literal["mix", "auto"]


@dataclass(frozen=True)
class Measurements:
    """Of the channel that was read, at its own sample rate. Levels are in dB from full scale."""

    seconds: float
    peak_db: float
    rms_db: float
    clipped_share: float
    auto: Literal[0, "mix"] | None = None  # this channel, if it is known to be the one that "auto" reads


class AudioBlock(NamedTuple):
    samples: np.ndarray  # float32, with full scale at 1
    rate: int
    start: Fraction = Fraction(0)  # of the whole track or segment, in seconds on the source's clock
    notes: tuple[str, ...] = ()
    measured: Measurements | None = None  # only on the empty block with which `one_channel` ends


def require_valid_samples(name: str, samples: np.ndarray) -> None:
    """One NaN turns every id of its window into 0, and a wrong scale changes every id. Both results look valid."""
    peak = float(np.abs(samples).max(initial=0))
    if not peak < ENORMOUS:
        raise InputError(name, "holds samples that are not finite (NaN, infinite or enormous).")
    # The second test finds quiet integers that were stored as floats.
    if peak > LOUDEST or (peak > 1 and (samples == samples.round()).all()):
        advice = "If they are at the scale of 16-bit integers, divide them by 32768."
        raise InputError(name, f"holds samples as large as {peak:.0f}, but full scale is 1. {advice}")


def joined(blocks: list[AudioBlock]) -> AudioBlock:
    notes = tuple(dict.fromkeys(note for block in blocks for note in block.notes))
    samples = blocks[0].samples if len(blocks) == 1 else np.concatenate([block.samples for block in blocks])
    return blocks[0]._replace(samples=samples, notes=notes)


def large_blocks(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """A codec's own frames would cost more to pass on than to decode. All before a bad packet is still given."""
    held: list[AudioBlock] = []
    count, fault = 0, None
    try:
        for block in blocks:
            like = held and (block.rate, block.samples.shape[1:]) == (held[0].rate, held[0].samples.shape[1:])
            if held and (count >= BLOCK or not like):
                yield joined(held)
                held, count = [], 0
            held.append(block)
            count += block.samples.size
    except InputError as error:
        fault = error
    if held:
        yield joined(held)
    if fault:
        raise fault


def one_channel(
    blocks: Iterable[AudioBlock], channel: Channel, name: str, again: Callable[[], Iterable[AudioBlock]] | None = None
) -> Iterator[AudioBlock]:
    """One channel from blocks of (samples, channels), and then an empty block with its measurements.

    "auto" is channel 0 if that has all the sound that the others have, and else their mean. It must see all the blocks
    first, so it calls `again` for a second reading of long audio. Without `again`, it holds them all.
    """
    rest, meter, given = _valid(blocks, name), Meter(), 0
    is_auto, is_mono, own, loudest = channel == "auto", True, 0.0, 0.0
    while (block := next(rest, None)) is not None:
        count = block.samples.shape[1]
        if channel == "auto" and count > 1:  # mono needs no choice, so it is given as it comes
            channel, held = _choose_channel(chain([block], rest), HELD_BLOCKS if again else math.inf)
            rest = islice(again(), given, None) if again and not held else iter(held)
            continue
        if isinstance(channel, int) and channel >= count:
            raise InputError(name, f"has no channel {channel}. It has {count}, numbered from 0.")
        if channel == "mix":
            samples = block.samples.mean(axis=1)
        else:
            samples = block.samples[:, 0 if channel == "auto" else channel].copy()
        if count > 1:
            is_mono = False
            own += float(np.einsum("i,i", samples, samples))
            loudest += float(max(np.einsum("i,i", each, each) for each in block.samples.T))
        meter.add(samples, block.rate)
        given += 1
        yield (last := block._replace(samples=samples))
    if not given:
        return
    auto: Literal[0, "mix"] | None = None
    if is_auto or (is_mono and channel == 0):
        auto = "mix" if channel == "mix" else 0
    notes = (SILENT_CHANNEL,) if own < SILENT_POWER * loudest else ()
    yield last._replace(samples=np.empty(0, np.float32), notes=last.notes + notes, measured=meter.result(auto))


def _valid(blocks: Iterable[AudioBlock], name: str) -> Iterator[AudioBlock]:
    """All channels are checked, so that a file's fault does not depend on which is read."""
    for block in blocks:
        require_valid_samples(name, block.samples)
        yield block


def _choose_channel(blocks: Iterable[AudioBlock], most_held: float) -> tuple[Literal[0, "mix"], list[AudioBlock]]:
    """The channel for "auto", and the blocks, unless they are too many to hold."""
    comparison, held = ChannelComparison(), []
    for number, block in enumerate(blocks):
        comparison.add(block)
        if number < most_held:
            held.append(block)
        else:
            held.clear()
        still_working()
    return "mix" if comparison.first_lacks_sound() else 0, held


class ChannelComparison:
    """Finds sound that channel 0 lacks, by comparing spectra over stretches of about a quarter of a second.

    The channels of ordinary stereo differ in level and phase, but have their sound at the same times and frequencies.
    Two speakers, or dialogue and music, do not.
    """

    BAND = (100, 8000)  # Hz. Hum and hiss lie mostly outside it.
    FRAMES = 4  # in a stretch
    AUDIBLE = 10**-2.5  # of the loudest channel's mean power
    FAR_LOUDER = 10**1.5  # than channel 0, at one time and frequency
    OWN_SHARE = 0.4  # of a channel's power. With unrelated phases alone, 6% of it is far louder.
    ALONE = 100  # times channel 0's power, over a whole stretch

    def __init__(self) -> None:
        # For each other channel, rows of: its power, the part that is far louder, and channel 0's power.
        self._stretches: dict[int, list[np.ndarray]] = defaultdict(list)

    def add(self, block: AudioBlock) -> None:
        size, count = 1 << max(block.rate // 20, 8).bit_length(), block.samples.shape[1]
        if count == 1:
            return
        padded = np.pad(block.samples.T, [(0, 0), (0, -len(block.samples) % (self.FRAMES * size))])
        frames = padded.reshape(count, -1, self.FRAMES, size) * (np.hanning(size) / size)  # numpy is faster in float64
        low, high = (hertz * size // block.rate for hertz in self.BAND)
        first, *others = np.square(np.abs(np.fft.rfft(frames)[..., low:high]))  # each (stretch, frame, frequency)
        for channel, power in enumerate(others):
            parts = power, power * (power > self.FAR_LOUDER * first), first
            self._stretches[channel].append(np.stack([part.sum(axis=(1, 2)) for part in parts], axis=1))

    def first_lacks_sound(self) -> bool:
        """Whether much of another channel's sound is its own, or it is ever heard alone."""
        channels = [np.concatenate(rows) for rows in self._stretches.values()]
        loudest = max(rows.mean(axis=0).max() for rows in channels)
        for rows in channels:
            power, own, first = rows[rows[:, 0] > self.AUDIBLE * loudest].T
            least = min(2, len(rows))  # one stretch may be a click
            is_heard_alone = np.count_nonzero(power > self.ALONE * first) >= least
            if is_heard_alone or (len(power) >= least and own.sum() > self.OWN_SHARE * power.sum()):
                return True
        return False


class Meter:
    """Measures one channel, a block at a time."""

    def __init__(self) -> None:
        self.seconds, self.count = Fraction(0), 0
        self.peak = self.energy = 0.0
        self.at_full_scale = self.flat_at_peak = 0  # the second finds audio that was clipped and then turned down

    def add(self, samples: np.ndarray, rate: int) -> None:
        sizes = np.abs(samples)
        self.seconds += Fraction(len(samples), rate)
        self.count += len(samples)
        self.energy += float(np.einsum("i,i", samples, samples))
        self.at_full_scale += int(np.count_nonzero(sizes >= FULL_SCALE))
        if (peak := float(sizes.max(initial=0))) > self.peak:
            self.peak, self.flat_at_peak = peak, 0
        if peak == self.peak >= QUIETEST_CLIPPED:
            self.flat_at_peak += int(np.count_nonzero((sizes[1:] == peak) & (samples[1:] == samples[:-1])))

    def result(self, auto: Literal[0, "mix"] | None) -> Measurements:
        count = max(self.count, 1)
        return Measurements(
            seconds=round(float(self.seconds), 6),
            peak_db=_decibels(self.peak**2),
            rms_db=_decibels(self.energy / count),
            clipped_share=round(max(self.at_full_scale, self.flat_at_peak) / count, 6),
            auto=auto,
        )


def _decibels(power: float) -> float:
    return max(round(10 * math.log10(power), 2), SILENCE_DB) if power else SILENCE_DB
