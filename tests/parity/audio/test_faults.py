"""Faults of drawn size and place, put into decoder output and into read speech, and stored in 16 bits."""

import numpy as np
import pytest
import soundfile
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mtk_assets.parity.audio import diagnose as rule
from mtk_assets.parity.audio.faults import Diagnosis, Judge
from mtk_assets.samples import SAMPLES
from tests.support.planted import read_speech, resampled, to_16_bits

HOP, FRAMES = 1920, 40
JUDGE = Judge(24000, HOP, min_snr_db=40, min_frame_snr_db=30)
CODES = np.random.default_rng(1).integers(2048, size=(FRAMES, 16))

some = settings(max_examples=8)
places = st.integers(3 * HOP, (FRAMES - 6) * HOP)


@pytest.fixture(scope="module")
def decoded(codec):
    return codec.decode(CODES).astype(np.float64)


@pytest.fixture(scope="module", params=[pytest.param("decoded", marks=pytest.mark.slow), "speech"])
def exact(request):
    if request.param == "decoded":
        return request.getfixturevalue("decoded")
    speech, _ = soundfile.read(SAMPLES / "speech/austen-0870.wav")
    return 0.93 * speech[: FRAMES * HOP]  # off the 16-bit grid


def faults_of(exact, wav, judge=JUDGE):
    return rule.diagnose(judge, exact, to_16_bits(wav), 24000)


def diagnose(exact, wav, judge=JUDGE):
    """The one fault that it has."""
    (found,) = faults_of(exact, wav, judge) or [Diagnosis(fault="ok")]
    return found


def assert_found(found, fault, frame):
    assert found.fault == fault
    assert abs(found.frame - frame) <= 1


@pytest.mark.parametrize("level", [1, 1e-2, 1e-4, 0])
def test_rounding_passes_however_quiet_the_stream(exact, level):
    assert diagnose(exact * level, exact * level).fault == "ok"


@some
@given(lag=st.integers(-4800, 12_000).filter(bool))
def test_lag(exact, lag):
    found = diagnose(exact, np.append(np.zeros(lag), exact) if lag > 0 else exact[-lag:])
    assert (found.fault, found.samples) == ("lag", lag)


def test_a_long_lag_does_not_hide_the_audio_that_it_lost(exact):
    def found(ref, wav):
        return [(one.fault, one.frame, one.samples) for one in faults_of(ref, wav)]

    delayed = np.append(np.zeros(12_000), exact)
    assert found(exact, delayed[:-12_000]) == [("truncated", 33, 12_000), ("lag", None, 12_000)]
    assert found(exact, exact[10 * HOP :]) == [("dropped", 0, 10 * HOP), ("lag", None, -10 * HOP)]
    assert found(np.roll(delayed, -12_000), delayed) == [("lag", None, 12_000)]  # only silence is lost
    assert found(delayed, exact) == [("lag", None, -12_000)]


@pytest.mark.parametrize(("delay", "words"), [(0.5, "0.50 samples late"), (-37.2, "37.20 samples early")])
@pytest.mark.parametrize("exact", ["speech"], indirect=True)  # random weights give audio as bright as white noise
def test_a_lag_between_two_samples(exact, delay, words):
    turns = np.fft.rfftfreq(len(exact)) * delay
    found = diagnose(exact, np.fft.irfft(np.fft.rfft(exact) * np.exp(-2j * np.pi * turns)))
    assert (found.fault, found.detail) == ("lag", f"it is {words}.")


@pytest.mark.parametrize("taps", [[0.5, 0.5], 0.5 ** np.arange(1, 30), 0.2 * 0.8 ** np.arange(60)])
@pytest.mark.parametrize("clip", [1, 3])
def test_a_filters_delay_is_no_lost_sample_and_no_drift(clip, taps):
    speech = resampled(read_speech()[clip].audio[:46_080], 1.5)
    found = faults_of(speech, np.convolve(speech, taps)[: len(speech)])
    assert [one.fault for one in found] == ["unexplained", "lag"]


def test_other_audio_has_no_gain_or_offset():
    first, second, third, _ = (clip.audio[:40_000] for clip in read_speech())
    for ref, wav in ((third, first), (first, third), (second, second[::-1])):
        assert diagnose(resampled(ref, 1.5), resampled(wav, 1.5)).fault == "different_codes"


@some
@given(size=st.integers(1, (FRAMES - 2) * HOP), longer=st.booleans())
@example(size=1, longer=False)
@example(size=2, longer=True)
def test_length(exact, size, longer):
    found = diagnose(exact, np.append(exact, exact[:size]) if longer else exact[:-size])
    assert_found(found, *(("extra_tail", FRAMES) if longer else ("truncated", FRAMES - size / HOP)))
    assert found.samples == size


@some
@given(db=st.floats(-40, 4).filter(lambda db: abs(db) > 0.15), sign=st.sampled_from([1, -1]))
def test_gain(exact, db, sign):
    found = diagnose(exact, exact * sign * 10 ** (db / 20))
    assert (found.fault, found.db) == ("gain", pytest.approx(db, abs=0.02))
    assert ("inverted" in found.detail) == (sign < 0)


@some
@given(share=st.floats(0.05, 0.55))
def test_clipping(exact, share):
    level = share * np.abs(exact).max()
    found = diagnose(exact, exact.clip(-level, level))
    assert_found(found, "clipping", np.argmax(np.abs(exact) > level) // HOP)
    assert found.level == pytest.approx(level, abs=1e-4)


@some
@given(place=places, size=st.integers(1, 3 * HOP), repeat=st.booleans())
def test_dropped_and_repeated_audio(exact, place, size, repeat):
    found = diagnose(exact, np.append(exact[:place], exact[place - size if repeat else place + size :]))
    assert_found(found, "repeated" if repeat else "dropped", place // HOP)
    assert [step.samples for step in found.steps] == [size if repeat else -size]


def test_hum_that_goes_on_matching_does_not_move_a_drop():
    speech = 0.93 * soundfile.read(SAMPLES / "speech/austen-0930.wav")[0][: 27 * HOP]
    assert_found(diagnose(speech, np.delete(speech, slice(41_482, 41_482 + 2 * HOP))), "dropped", 21)


@some
@given(chunk=st.integers(2, 19))
def test_a_hole_at_every_seam(decoded, chunk):
    wav = np.concatenate([decoded[i * HOP : (i + chunk) * HOP][:-555] for i in range(0, FRAMES, chunk)])
    (found, last), seams = faults_of(decoded, wav), range(chunk, FRAMES, chunk)
    assert (found.fault, last.fault, last.samples) == ("dropped", "truncated", 555)
    assert [step.samples for step in found.steps] == [-555] * len(seams)
    assert [step.frame for step in found.steps] == pytest.approx(list(seams), abs=1)


@settings(max_examples=6)
@given(frame=st.integers(3, FRAMES - 8), repeat=st.booleans())
def test_a_frame_of_codes_dropped_or_repeated(codec, decoded, frame, repeat):
    codes = np.concatenate([CODES[:frame], CODES[frame - 1 if repeat else frame + 1 :]])
    found, *rest = faults_of(decoded, codec.decode(codes))
    assert [other.fault for other in rest] == ["unexplained"]  # the frames after it have another history
    assert_found(found, "repeated" if repeat else "dropped", frame)
    assert found.samples == HOP


@settings(max_examples=6)
@given(frame=st.integers(0, FRAMES - 8), frames=st.integers(12, 40))
def test_other_codes_of_another_length(codec, decoded, frame, frames):
    codes = np.concatenate([CODES[:frame], np.random.default_rng(frame + 2).integers(2048, size=(frames, 16))])
    assert_found(diagnose(decoded, codec.decode(codes)), "different_codes", frame)


@pytest.mark.parametrize(("chunk", "context", "logged"), [(6, 2, False), (5, 0, False), (10, 9, True), (4, 16, True)])
def test_seams_are_found_without_the_model(codec, decoded, chunk, context, logged):
    starts = range(0, FRAMES, chunk)
    wav = np.concatenate([codec.decoder.decode_with_context(CODES, i, i + chunk, context) for i in starts])
    (found,) = rule.diagnose(JUDGE, decoded, to_16_bits(wav), 24000, starts[1:] if logged else ())
    assert_found(found, "seams", next(start for start in starts if start > context))


@pytest.mark.parametrize("seams", [(), (10, 20, 30)])
def test_one_wrong_code_is_no_seam_even_at_one(codec, decoded, seams):
    codes = CODES.copy()
    codes[10, 0] ^= 1
    (found,) = rule.diagnose(JUDGE, decoded, to_16_bits(codec.decode(codes)), 24000, seams)
    assert_found(found, "unexplained", 10)


@some
@given(snr=st.floats(5, 39.9), follows_signal=st.booleans())
def test_noise(exact, snr, follows_signal):
    error = np.random.default_rng(0).normal(size=len(exact)) * (exact if follows_signal else 1)
    error *= np.linalg.norm(exact) / np.linalg.norm(error) * 10 ** (-snr / 20)
    assert diagnose(exact, exact + error).fault == "noise"


TIMES, CHUNK = np.arange(FRAMES * HOP), 5 * HOP


def late(audio):
    return np.append(np.zeros(37), audio)


def fade(times):
    return times.clip(0, 1)


STREAMING_FAULTS = {
    "late, then silent": (lambda x: late(x * (TIMES < 20 * HOP)), {"dropout": 20, "lag": None}),
    "late, then missing": (lambda x: late(x[: 20 * HOP]), {"truncated": 20, "lag": None}),
    "late, then other audio": (
        lambda x: late(np.append(x[: 20 * HOP], x[20 * HOP : 0 : -1])),
        {"different_codes": 20, "lag": None},
    ),
    "swapped chunks": (lambda x: x.reshape(-1, CHUNK)[[0, 1, 3, 2, 4, 5, 6, 7]].ravel(), {"reordered": 10}),
    "the first two swapped": (lambda x: x.reshape(-1, CHUNK)[[1, 0, 2, 3, 4, 5, 6, 7]].ravel(), {"reordered": 0}),
    "the last two swapped": (lambda x: x.reshape(-1, CHUNK)[[0, 1, 2, 3, 4, 5, 7, 6]].ravel(), {"reordered": 30}),
    "a zeroed frame": (lambda x: x * (TIMES // HOP != 12), {"dropout": 12}),
    "one click": (lambda x: x + 0.4 * (TIMES == 12 * HOP + 7), {"click": 12}),
    "fades at the seams": (lambda x: x * fade(np.minimum(TIMES % CHUNK, -TIMES % CHUNK) / 120), {"gain": ...}),
    "a fade at the end": (lambda x: x * fade(TIMES[::-1] / (10 * HOP)), {"gain": 30}),
    "an offset": (lambda x: x + 0.02, {"dc_offset": None}),
    "gain that clips": (lambda x: (2 * x / np.abs(x).max()).clip(-1, 1), {"clipping": ..., "gain": None}),
    "each chunk normalized": (
        lambda x: np.concatenate([0.9 * c / np.abs(c).max() for c in x.reshape(-1, CHUNK)]),
        {"gain": 0},
    ),
    "48 kHz samples": (lambda x: resampled(x, 2), {"speed": None}),
    "big-endian samples": (lambda x: (x * 32768).astype(np.int16).byteswap() / 32768, {"byte_order": None}),
    "silence inserted": (lambda x: np.insert(x, 12 * HOP, np.zeros(2400)), {"inserted": 12}),
    "a fast clock": (lambda x: resampled(x, 1 - 100e-6), {"speed": None}),
    "a fast clock that skips samples": (lambda x: x[np.arange(0, len(x) - 1, 1.0001).astype(int)], {"speed": None}),
    "a filter": (lambda x: np.convolve(x, [0.25, 0.5, 0.25], "same"), {"unexplained": 0}),
    "a soft limiter": (lambda x: np.tanh(4 * x) / 4, {"unexplained": ...}),
}


@pytest.mark.parametrize("name", STREAMING_FAULTS)
def test_ordinary_streaming_faults_get_their_true_names_and_no_other(exact, name):
    spoil, frames = STREAMING_FAULTS[name]
    found = faults_of(exact, spoil(exact))
    assert [one.fault for one in found] == list(frames)
    for one, frame in zip(found, frames.values(), strict=True):
        assert frame is ... or one.frame == pytest.approx(frame, abs=1)


@pytest.mark.parametrize(("stretch", "words"), [(2, "at 48000 Hz, not 24000 Hz"), (1 - 8 / 76800, "104 ppm fast")])
def test_a_speed_is_measured(exact, stretch, words):
    found = diagnose(exact, resampled(exact, stretch))
    assert found.ratio == pytest.approx(1 / stretch, rel=1e-6)
    assert words in found.detail


def test_one_bad_frame_fails_a_stream_whose_snr_is_good():
    exact = np.random.default_rng(0).normal(0, 0.1, 400 * HOP)
    wav = exact.copy()
    wav[300 * HOP : 301 * HOP] += np.random.default_rng(1).normal(0, 0.01, HOP)
    assert_found(diagnose(exact, wav), "unexplained", 300)
    assert diagnose(exact, wav, Judge(24000, HOP, min_snr_db=40, min_frame_snr_db=15)).fault == "ok"


@settings(max_examples=20)
@given(lengths=st.tuples(st.integers(1, 3), st.integers(1, 2000)), seed=st.integers(0, 99), silent=st.booleans())
def test_any_scrap_of_audio_fails_with_valid_figures(lengths, seed, silent):
    rng = np.random.default_rng(seed)
    faults = rule.diagnose(JUDGE, rng.normal(size=lengths[0] * HOP) * (not silent), rng.normal(size=lengths[1]), 24000)
    assert faults
    assert not any("nan" in found.detail for found in faults)
