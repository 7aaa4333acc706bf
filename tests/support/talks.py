"""Long recordings, joined from the sample sentences with known pauses."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from mtk_assets.samples import SAMPLES

RATE = 16_000
# Where each file's words begin and end, in seconds, read from its loudness.
SPOKEN = {"0870": (0.22, 6.75), "0880": (0.26, 2.78), "0890": (0.26, 5.06), "0930": (0.26, 2.98)}


class Sentence(NamedTuple):
    start: float
    end: float
    text: str


@functools.cache
def _sentence(number):
    file, (start, end) = SAMPLES / f"speech/austen-{number}.wav", SPOKEN[number]
    samples, _ = soundfile.read(file, round(RATE * (end - start)), round(RATE * start), dtype="float32")
    return samples, file.with_suffix(".txt").read_text().strip()


def talk(pauses, snr_db=20, seed=0):
    """Samples with a sentence after each of these pauses and white noise throughout, and the sentences."""
    random, parts, sentences, count = np.random.default_rng(seed), [], [], 0
    for index, pause in enumerate(pauses):
        samples, text = _sentence(list(SPOKEN)[(index + seed) % len(SPOKEN)])
        parts += [np.zeros(round(pause * RATE), np.float32), samples]
        count += len(parts[-2]) + len(samples)
        sentences.append(Sentence((count - len(samples)) / RATE, count / RATE, text))
    samples = np.concatenate([*parts, np.zeros(RATE, np.float32)])
    level = np.concatenate(parts[1::2]).std() * 10 ** (-snr_db / 20)
    return samples + level * random.standard_normal(len(samples), np.float32), sentences


def write_talk(path, pauses=(0.5, 1.5), **options):
    samples, sentences = talk(pauses, **options)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE)
    return sentences
