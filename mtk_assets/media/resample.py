"""Cut audio into windows at one rate, with the samples that resampling all of it at once would give."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby

import numpy as np
import soxr
import torch
import torchaudio.transforms

from mtk_assets.media.blocks import AudioBlock, joined

# torchaudio's filter has a row for each output phase and a column for each input phase. Between rates with
# hardly a common factor, such as 44,101 and 16,000, that is gigabytes, nearly all of it zeros.
LARGEST_FILTER = 1 << 25
ZERO_CROSSINGS, ROLLOFF = 6, 0.99  # torchaudio's defaults


def windows(blocks: Iterable[AudioBlock], rate: int, seconds: int) -> Iterator[AudioBlock]:
    """Windows of `seconds` at `rate`, the last one shorter. Memory does not grow with the length of the audio."""
    size, rest = seconds * rate, list[AudioBlock]()
    for _, part in groupby(blocks, lambda block: block.rate):  # files that were joined may differ in rate
        for window in _windows_of_part(part, rate, seconds):
            whole = joined([*rest, window])
            if len(whole.samples) >= size:
                yield whole._replace(samples=whole.samples[:size])
                whole = whole._replace(samples=whole.samples[size:])
            rest = [whole] if whole.samples.size else []
    yield from rest


def _windows_of_part(blocks: Iterator[AudioBlock], rate: int, seconds: int) -> Iterator[AudioBlock]:
    first = next(blocks)
    span = seconds * first.rate
    # Context of a whole second on each side keeps the filter in phase, and is far wider than the filter.
    margin = first.rate * math.ceil((ZERO_CROSSINGS + 1) / first.rate)
    held: list[np.ndarray] = []
    notes = first.notes
    count = lead = 0  # samples held, and how many of them are context from the window before
    for block in chain([first], blocks, [None]):
        if block is not None:
            held.append(block.samples)
            notes += tuple(note for note in block.notes if note not in notes)
            count += len(block.samples)
        while count - lead >= (1 if block is None else span + margin):
            samples = held[0] if len(held) == 1 else np.concatenate(held)
            resampled = resample(samples[: lead + span + margin], first.rate, rate)
            yield AudioBlock(resampled[lead * rate // first.rate :][: seconds * rate], rate, first.start, notes)
            held, lead = [samples[lead + span - margin :]], margin
            count = len(held[0])


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """torchaudio's resampler with its defaults. It is part of the recipe: another changes a few percent of ids."""
    if rate == new_rate:
        return samples
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 > LARGEST_FILTER:
        return resample_sparsely(samples, rate, new_rate)
    with torch.autocast("cpu", enabled=False):  # a caller's would reach its convolution
        return _resampler(rate, new_rate)(torch.from_numpy(samples)).numpy()


@lru_cache(maxsize=4)
def _resampler(rate: int, new_rate: int) -> torchaudio.transforms.Resample:
    """With this dtype its filter is that of `torchaudio.functional.resample`, which builds it again for each clip."""
    return torchaudio.transforms.Resample(rate, new_rate, dtype=torch.float32)


def resample_like_librosa(blocks: Iterable[AudioBlock], new_rate: int) -> Iterator[AudioBlock]:
    """The samples that librosa's default resampler (soxr, HQ) gives for the whole recording, a second at a time."""
    for rate, part in groupby(blocks, lambda block: block.rate):
        if rate == new_rate:
            yield from part
            continue
        stream, taken, given = soxr.ResampleStream(rate, new_rate, 1, quality="HQ"), 0, 0
        for block in part:
            for start in range(0, len(block.samples), rate):
                samples = stream.resample_chunk(block.samples[start : start + rate])
                given += len(samples)
                yield block._replace(samples=samples, rate=new_rate)
            taken += len(block.samples)
        rest = stream.resample_chunk(np.empty(0, np.float32), last=True)
        # soxr rounds the length to the nearest sample, and librosa pads that to the next one.
        missing = math.ceil(taken * (new_rate / rate)) - given - len(rest)
        yield block._replace(samples=np.pad(rest, (0, max(0, missing))), rate=new_rate)


def resample_sparsely(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """The same Hann-windowed sinc, worked out only where it is not zero."""
    cutoff = ROLLOFF * min(rate, new_rate) / rate
    reach = math.ceil(ZERO_CROSSINGS / cutoff)
    centre, remainder = np.divmod(np.arange(-(-len(samples) * new_rate // rate)) * rate, new_rate)
    padded, total = np.pad(samples, reach + 1), np.zeros(len(centre))
    for tap in range(-reach, reach + 2):
        t = np.clip((tap - remainder / new_rate) * cutoff, -ZERO_CROSSINGS, ZERO_CROSSINGS)
        total += padded[centre + tap + reach + 1] * np.sinc(t) * np.cos(t * np.pi / (2 * ZERO_CROSSINGS)) ** 2
    return (total * cutoff).astype(np.float32)
