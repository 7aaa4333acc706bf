"""Plant faults of drawn kind, size and place in speech, and score a diagnosis against them.

Speeds are changed by torchaudio's resampler or by a Fourier transform, never by the diagnosis's own.
"""

from typing import NamedTuple

import numpy as np
import soundfile

from mtk_assets.parity.audio.diagnose import diagnose
from mtk_assets.parity.audio.faults import Judge
from mtk_assets.samples import SAMPLES


class Clip(NamedTuple):
    audio: np.ndarray
    rate: int
    chunked: tuple = ()  # the same codes, as stateless decoders give them
    miscoded: tuple = ()  # and with one wrong code

    @property
    def judge(self):
        return Judge(self.rate, self.rate * 2 // 25, min_snr_db=40, min_frame_snr_db=30)


def read_speech():
    return [Clip(0.93 * audio, rate) for audio, rate in map(soundfile.read, sorted(SAMPLES.glob("speech/*.wav")))]


def decoded_speech(checkpoint):
    """The same recordings, through the Mimi at `checkpoint` with 8 codebooks."""
    import torch
    from transformers import MimiModel

    model, rng, clips = MimiModel.from_pretrained(checkpoint), np.random.default_rng(0), []

    def decode(codes):
        return model.decode(codes).audio_values[0, 0].double().numpy()

    def stateless(codes, chunk, context):
        starts = range(0, codes.shape[2], chunk)
        return np.concatenate(
            [decode(codes[..., max(i - context, 0) : i + chunk])[min(i, context) * 1920 :] for i in starts]
        )

    with torch.inference_mode():
        for clip, chunkings in zip(read_speech(), [[(25, 10)], [(8, 0), (5, 2)], [(12, 4)], [(10, 1)]], strict=True):
            audio = resampled(clip.audio, 1.5)
            codes = model.encode(
                torch.tensor(audio[: len(audio) // 1920 * 1920]).float()[None, None], num_quantizers=8
            )[0]
            wrong = codes.clone()
            wrong[0, rng.integers(4), rng.integers(8, codes.shape[2] - 8)] = rng.integers(2048)
            chunked = tuple(stateless(codes, *chunking) for chunking in chunkings)
            clips.append(Clip(decode(codes), 24000, chunked, (decode(wrong),)))
    return clips


def resampled(audio, stretch):
    """By a Fourier transform, which allows any stretch that gives a whole number of samples."""
    count = round(len(audio) * stretch)
    return np.fft.irfft(np.fft.rfft(audio), count) * count / len(audio)


def to_16_bits(audio):
    return np.floor(audio * 32768).clip(-32768, 32767) / 32768


class Planter:
    """Each public method gives `audio` with one fault. A fault that has a place keeps within `low` to `high`."""

    def __init__(self, rng, clip, others, low, high):
        self.rng, self.clip, self.others, self.low, self.high = rng, clip, others, low, high
        self.hop, self.place = clip.judge.hop, None

    def _size(self, least, most):
        return float(np.exp(self.rng.uniform(np.log(least), np.log(most))))

    def _sign(self):
        return self.rng.choice([-1, 1])

    def _span(self, least, most):
        size = int(self._size(least, min(most, (self.high - self.low) / 2)))
        self.place = int(self.rng.integers(self.low, self.high - size))
        return self.place, size

    def _other(self, size):
        other = self.others[self.rng.integers(len(self.others))].audio
        return np.resize(np.roll(other, -self.rng.integers(len(other))), size)

    def lag(self, audio):
        size = int(self._size(1, 5 * self.hop))
        return np.append(np.zeros(size), audio) if self._sign() > 0 else audio[min(size, self.hop) :]

    def truncated(self, audio):
        self.place = len(self.clip.audio) - (size := int(self._size(8, len(self.clip.audio) - self.low)))
        return audio[:-size]

    def extra_tail(self, audio):
        size = int(self._size(8, 10 * self.hop))
        return np.append(audio, self._other(size) * self.rng.integers(2))

    def different_codes(self, audio):
        self.place = int(self.rng.integers(self.low, self.high - 6 * self.hop)) // self.hop * self.hop
        return np.append(audio[: self.place], self._other(int((len(audio) - self.place) * self.rng.uniform(0.9, 1.3))))

    def dropped(self, audio):
        at, size = self._span(1, 5 * self.hop)
        return np.delete(audio, slice(at, at + size))

    def repeated(self, audio):
        at, size = self._span(16, 5 * self.hop)
        self.place += size
        return np.append(audio[: at + size], audio[at:])

    def inserted(self, audio):
        at, size = self._span(16, 5 * self.hop)
        return np.insert(audio, at, self._other(size) * self.rng.integers(2))

    def reordered(self, audio):
        at, size = self._span(2 * self.hop, 12 * self.hop)
        return np.concatenate([audio[:at], np.roll(audio[at : at + size], size // 2), audio[at + size :]])

    def dropout(self, audio):
        at, size = self._span(self.hop / 16, 8 * self.hop)
        return np.concatenate([audio[:at], np.zeros(size), audio[at + size :]])

    def click(self, audio):
        at, size = self._span(1, 9)
        return audio + np.isin(np.arange(len(audio)), range(at, at + size)) * self._sign() * self._size(0.1, 0.6)

    def fade(self, audio):
        at, size = self._span(self.hop / 4, 6 * self.hop)
        return audio * np.interp(np.arange(len(audio)), [at, at + size / 2, at + size], [1, 0, 1])

    def gain(self, audio):
        most = 20 * np.log10(0.95 / np.abs(audio).max())
        db = self._size(0.3, most) if self._sign() > 0 and most > 0.3 else -self._size(0.3, 20)
        return audio * 10 ** (db / 20)

    def dc_offset(self, audio):
        return audio + self._sign() * self._size(0.002, 0.1)

    def clipping(self, audio):
        level = self.rng.uniform(0.15, 0.7) * np.abs(self.clip.audio).max()
        return audio.clip(-level, level)

    def noise(self, audio):
        error = self.rng.normal(size=len(audio)) * (audio if self._sign() > 0 else audio.std())
        return audio + error * 10 ** (-self.rng.uniform(20, 39) / 20)

    def speed(self, audio):
        if self._sign() > 0:
            return resampled(audio, 1 + self._sign() * self._size(50e-6, 2000e-6))
        import torch
        import torchaudio.functional

        rate = self.rng.choice([rate for rate in (16000, 22050, 24000, 44100, 48000) if rate != self.clip.rate])
        return torchaudio.functional.resample(torch.tensor(audio), self.clip.rate, int(rate)).numpy()

    def seams(self, audio):
        return self.clip.chunked[self.rng.integers(len(self.clip.chunked))]

    def wrong_code(self, audio):
        return self.clip.miscoded[0]


AT_THE_END = ["truncated", "extra_tail", "different_codes"]
PLACED = ["dropped", "repeated", "inserted", "reordered", "dropout", "click", "fade"]
THROUGHOUT = ["lag", "gain", "dc_offset", "clipping", "noise", "speed"]
IN_THE_DECODER = ["seams", "wrong_code"]
NAMES = {"fade": "gain", "wrong_code": "unexplained"}


class Case(NamedTuple):
    clip: Clip
    audio: np.ndarray
    planted: dict  # each fault's place in the reference, or None if it has none


def draw_case(seed, clips):
    """One or two faults, each of which fails on its own. Two that have a place are in different halves."""
    rng = np.random.default_rng(seed)
    clip = clips[rng.integers(len(clips))]
    others = [other for other in clips if other is not clip and other.rate == clip.rate]
    kinds = AT_THE_END + PLACED + THROUGHOUT + (IN_THE_DECODER if clip.chunked else [])
    count, length, hop = rng.integers(1, 3), len(clip.audio), clip.judge.hop
    while True:
        chosen = [str(kind) for kind in rng.choice(kinds, count, replace=False)]
        if max(len(set(chosen) & set(group)) for group in (AT_THE_END, IN_THE_DECODER)) > 1:
            continue
        # The later place goes first, so that it does not move the other. What moves all places goes last.
        rank = dict.fromkeys(IN_THE_DECODER, 0) | {"lag": 3, "speed": 3}
        if set(chosen) <= {*AT_THE_END, *PLACED}:
            rank |= dict.fromkeys(AT_THE_END, 1)
        chosen.sort(key=lambda kind: rank.get(kind, 2))
        halves = count == 2 and set(chosen) <= {*AT_THE_END, *PLACED}
        ranges = [(length // 2 + hop, length - 2 * hop), (2 * hop, length // 2 - hop)]
        audio, planted = clip.audio, {}
        for kind, half in zip(chosen, ranges, strict=False):
            low, high = half if halves else (length // 3 if kind in AT_THE_END else 2 * hop, length - 2 * hop)
            if chosen == ["different_codes"] and rng.integers(2):  # from frame 0, it would hide a second fault
                low, high = 0, 7 * hop
            seed = rng.integers(2**32)
            alone, planter = (Planter(np.random.default_rng(seed), clip, others, low, high) for _ in range(2))
            single = getattr(alone, kind)(clip.audio)
            if len(single) == length and clip.judge.close(clip.audio, single):
                break
            audio, planted[kind] = getattr(planter, kind)(audio), planter.place
        else:
            return Case(clip, to_16_bits(audio), planted)


class Score(NamedTuple):
    found: list
    missed: list  # planted, and not named within three frames of its place
    wrong: list  # named, and not planted


def score(case):
    judge = case.clip.judge
    found = diagnose(judge, case.clip.audio, case.audio, case.clip.rate)

    def named(kind, place):
        alike = [fault for fault in found if fault.fault == NAMES.get(kind, kind)]
        return any(place is None or (f.frame is not None and abs(f.frame - place // judge.hop) <= 3) for f in alike)

    true = {NAMES.get(kind, kind) for kind in case.planted} | {"unexplained"}
    missed = [kind for kind, place in case.planted.items() if not named(kind, place)]
    return Score(found, missed, [fault.fault for fault in found if fault.fault not in true])
