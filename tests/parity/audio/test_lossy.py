"""Audio that has the reference's sound and not its waveform, and audio that differs only at the top of the band."""

import io

import numpy as np
import pytest
import soundfile
import soxr

from mtk_assets.media.resample import resample
from mtk_assets.parity.audio.diagnose import diagnose
from tests.support.planted import read_speech, resampled

CLIP = read_speech()[2]
SPEECH = CLIP.audio


def with_other_phases(audio):
    """As after a neural codec: a short all-pass filter that changes every 40 ms."""
    rng, size, result = np.random.default_rng(0), 1280, np.zeros(len(audio) + 1280)
    for start in range(0, len(audio), size // 2):
        spectrum = np.fft.rfft(np.resize(audio[start : start + size], size) * np.hanning(size))
        turns = np.interp(np.arange(len(spectrum)), np.arange(0, 660, 20), rng.normal(0, 0.9, 33))
        result[start : start + size] += np.fft.irfft(spectrum * np.exp(1j * turns))
    return result[: len(audio)]


CODED = with_other_phases(SPEECH)


def names(test, ref=SPEECH):
    return [(found.fault, found.frame) for found in diagnose(CLIP.judge, ref, test, CLIP.rate)]


def test_a_codec_is_lossy_and_has_no_local_fault():
    (found,) = diagnose(CLIP.judge, SPEECH, np.append(CODED, np.zeros(500)), CLIP.rate)
    assert (found.fault, found.frame, found.band_hz) == ("lossy", None, None)
    assert 0.3 < found.db < 4


def test_vorbis_is_lossy():
    soundfile.write(file := io.BytesIO(), SPEECH, CLIP.rate, "VORBIS", format="OGG")
    assert names(soundfile.read(io.BytesIO(file.getvalue()))[0]) == [("lossy", None)]


@pytest.mark.slow
def test_a_codec_hides_no_real_fault():
    assert names(CODED * (np.arange(len(CODED)) // 1280 != 12)) == [("dropout", 12), ("lossy", None)]
    assert names(CODED[: 50 * 1280]) == [("truncated", 50), ("lossy", None)]
    assert names(np.append(np.zeros(700), CODED / 4)) == [("lossy", None), ("gain", None), ("lag", None)]
    assert names(CODED[::-1]) == [("different_codes", 0)]


@pytest.mark.parametrize("shorter", [0, 1])
def test_two_resamplings_differ_at_the_top_of_the_band(shorter):
    low = resampled(np.diff(SPEECH, prepend=0), 0.5)  # bright speech at 8 kHz
    ours, theirs = resample(low.astype(np.float32), 8000, 16000).astype(float), resampled(low, 2)
    (found,) = diagnose(CLIP.judge, ours, theirs[: len(theirs) - shorter], 16000)
    assert found.fault == "lossy"
    assert 2400 < found.band_hz[0] < 4000 < found.band_hz[1] < 5600


def test_a_length_that_resamplers_round_differently_is_no_truncation():
    ours = resample(np.float32(resampled(SPEECH[:20000], 0.5)), 8000, 48000)  # nothing near the top of the band
    ours, theirs = resample(ours, 48000, 16000).astype(float), soxr.resample(ours, 48000, 16000).astype(float)
    assert names(theirs, ours) == []
    (found,) = diagnose(CLIP.judge, ours, theirs[:-1], 16000)
    assert (found.fault, "1 sample shorter" in found.detail) == ("lossy", True)
    assert names(theirs[:-3], ours) == names((ours[:-1] * 32768).round() / 32768, ours) == [("truncated", 15)]
