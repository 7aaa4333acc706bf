"""Choosing a channel, measuring it, and refusing samples at the wrong scale."""

import numpy as np
import pytest
import soundfile

from mtk_assets import InputError
from mtk_assets.media import blocks
from mtk_assets.media.blocks import AudioBlock, one_channel
from mtk_assets.media.given import given_audio
from mtk_assets.media.limits import DEFAULT_LIMITS
from tests.support.weights import GOLDENS

SPEECH, RATE = soundfile.read(GOLDENS / "ordinary/twins/silent_first_channel.wav", dtype="float32")
SILENCE, OTHER = np.zeros_like(SPEECH), np.interp(np.arange(len(SPEECH)) * 0.7, range(len(SPEECH)), SPEECH)
TIMES = np.arange(len(SPEECH)) / RATE
MUSIC = sum(np.sin(2 * np.pi * pitch * n * TIMES) / n for pitch in (220, 277, 330) for n in range(1, 9))
MUSIC *= SPEECH.std() / MUSIC.std()


def hiss(seed, level=0.01):
    return np.random.default_rng(seed).normal(0, level * SPEECH.std(), len(SPEECH))


def in_a_room(seed):
    echoes = np.random.default_rng(seed).normal(0, 0.03, RATE // 4) * np.exp(-np.arange(RATE // 4) / (RATE / 25))
    return np.convolve(SPEECH, echoes)[: len(SPEECH)]


def read(channels, channel="auto", size=1 << 17):
    samples = np.stack(channels, axis=1).astype(np.float32)
    parts = [AudioBlock(samples[start : start + size], RATE) for start in range(0, len(samples), size)]
    found = list(one_channel(parts, channel, "a.wav", lambda: parts))
    return np.concatenate([block.samples for block in found]), found[-1].measured


@pytest.mark.parametrize(
    ("channels", "chosen"),
    [
        pytest.param([SPEECH], 0, id="mono"),
        pytest.param([SPEECH, SPEECH], 0, id="twice the same"),
        pytest.param([SILENCE, SILENCE], 0, id="silence"),
        pytest.param([SPEECH, -SPEECH], 0, id="opposite phases"),
        pytest.param([0.3 * SPEECH, np.roll(SPEECH, 40)], 0, id="panned and late"),
        pytest.param([in_a_room(1), in_a_room(2)], 0, id="two microphones"),
        pytest.param([SPEECH + 0.5 * MUSIC, 0.7 * SPEECH + MUSIC], 0, id="a stereo mix"),
        pytest.param([SPEECH, hiss(1)], 0, id="a dead right channel"),
        pytest.param([SPEECH + OTHER, OTHER], 0, id="all on the left"),
        pytest.param([SILENCE, SPEECH], "mix", id="a dead left channel"),
        pytest.param([hiss(1) + 0.1, SPEECH], "mix", id="hiss and an offset on the left"),
        pytest.param([np.r_[SPEECH, 0.03 * OTHER], np.r_[0.03 * SPEECH, OTHER]], "mix", id="a call with an echo"),
        pytest.param([SPEECH, OTHER], "mix", id="both talk at once"),
        pytest.param([np.r_[np.tile(SPEECH, 20), SILENCE], np.tile(SPEECH, 21)], "mix", id="the left drops out"),
        pytest.param([2 * MUSIC, 2 * MUSIC, SPEECH, SILENCE, MUSIC, MUSIC], "mix", id="a film with loud music"),
    ],
)
def test_auto_reads_channel_0_only_where_that_has_all_the_sound(channels, chosen):
    samples, measured = read(channels)

    assert measured.auto == chosen
    np.testing.assert_array_equal(samples, read(channels, chosen)[0])


def test_audio_that_is_too_long_to_hold_is_read_again_from_where_it_stopped_being_mono(monkeypatch):
    monkeypatch.setattr(blocks, "HELD_BLOCKS", 2)
    parts = [AudioBlock(SPEECH[:, None], RATE), *[AudioBlock(np.stack([SILENCE, SPEECH], axis=1), RATE)] * 3]
    readings = []

    found = list(one_channel(parts, "auto", "a.mp3", lambda: readings.append(1) or parts))

    np.testing.assert_array_equal(np.concatenate([b.samples for b in found]), np.r_[SPEECH, np.tile(SPEECH / 2, 3)])
    assert (readings, found[-1].measured.auto) == ([1], "mix")


@pytest.mark.parametrize("size", [1000, 1 << 17])
def test_measurements_are_those_of_the_whole(size):
    sine = np.sin(2 * np.pi * 101 * np.arange(2 * RATE) / RATE)

    def measured(samples):
        found = read([samples], size=size)[1]
        return found.seconds, found.peak_db, found.rms_db, found.clipped_share

    assert measured(0.5 * sine) == pytest.approx((2, -6.02, -9.03, 0), abs=0.005)
    assert measured(0 * sine) == (2, -120, -120, 0)
    assert measured((2 * sine).clip(-1, 1))[3] == pytest.approx(2 / 3, abs=0.01)
    assert measured((2 * sine).clip(-1, 1) / 4)[3] == pytest.approx(2 / 3, abs=0.03)


@pytest.mark.parametrize("samples", [SPEECH * 32767, np.round(SPEECH * 40)], ids=["loud", "quiet"])
def test_floats_at_the_scale_of_integers_are_refused(samples):
    soundfile.write("a.wav", samples, RATE, "FLOAT")

    for given in [(samples, RATE), ({"array": samples, "sampling_rate": RATE}, None), ("a.wav", None)]:
        with pytest.raises(InputError, match=r"but full scale is 1.*divide them by 32768"):
            list(given_audio(*given, DEFAULT_LIMITS))


def test_floats_may_pass_full_scale():
    (block,) = given_audio(SPEECH * 30, RATE, DEFAULT_LIMITS)

    assert block.samples.max() > 5
