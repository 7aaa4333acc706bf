"""Faults of drawn size and place, put into decoder output and into read speech, and stored in 16 bits."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from mtk_assets.parity.audio.faults import Judge
from mtk_assets.samples import SAMPLES

HOP, FRAMES = 1920, 40
JUDGE = Judge(24000, HOP, min_snr_db=40, min_frame_snr_db=30)
CODES = np.random.default_rng(1).integers(2048, size=(FRAMES, 16))

some = settings(max_examples=20)
places = st.integers(3 * HOP, (FRAMES - 6) * HOP)


@pytest.fixture(scope="module")
def decoded(codec):
    return codec.decode(CODES).astype(np.float64)


@pytest.fixture(scope="module", params=["decoded", "speech"])
def exact(request):
    if request.param == "decoded":
        return request.getfixturevalue("decoded")
    speech, _ = soundfile.read(SAMPLES / "speech/austen-0870.wav")
    return 0.93 * speech[: FRAMES * HOP]  # off the 16-bit grid


def diagnose(exact, wav, judge=JUDGE):
    return judge.diagnose(exact, np.floor(wav * 32768) / 32768, 24000)


def assert_found(found, fault, frame):
    assert found.fault == fault
    assert abs(found.frame - frame) <= 1


@pytest.mark.parametrize("level", [1, 1e-2, 1e-4, 0])
def test_rounding_passes_however_quiet_the_stream(exact, level):
    assert diagnose(exact * level, exact * level).fault == "ok"


@some
@given(lag=st.integers(-12_000, 12_000).filter(bool))
def test_lag(exact, lag):
    found = diagnose(exact, np.append(np.zeros(lag), exact) if lag > 0 else exact[-lag:])
    assert (found.fault, found.samples) == ("lag", lag)


@some
@given(size=st.integers(1, (FRAMES - 2) * HOP), longer=st.booleans())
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
    found, seams = diagnose(decoded, wav), range(chunk, FRAMES, chunk)
    assert found.fault == "dropped"
    assert [step.samples for step in found.steps] == [-555] * len(seams)
    assert [step.frame for step in found.steps] == pytest.approx(list(seams), abs=1)


@settings(max_examples=10)
@given(frame=st.integers(3, FRAMES - 8), repeat=st.booleans())
def test_a_frame_of_codes_dropped_or_repeated(codec, decoded, frame, repeat):
    codes = np.concatenate([CODES[:frame], CODES[frame - 1 if repeat else frame + 1 :]])
    found = diagnose(decoded, codec.decode(codes))
    assert_found(found, "repeated" if repeat else "dropped", frame)
    assert found.samples == HOP


@settings(max_examples=10)
@given(frame=st.integers(0, FRAMES - 8), frames=st.integers(12, 40))
def test_other_codes_of_another_length(codec, decoded, frame, frames):
    codes = np.concatenate([CODES[:frame], np.random.default_rng(frame + 2).integers(2048, size=(frames, 16))])
    assert_found(diagnose(decoded, codec.decode(codes)), "different_codes", frame)


@settings(max_examples=10)
@given(chunk=st.integers(4, 16), context=st.integers(1, 20))
def test_seams(codec, decoded, chunk, context):
    starts = range(0, FRAMES, chunk)
    wav = np.concatenate([codec.decoder.decode_with_context(CODES, i, i + chunk, context) for i in starts])
    assert_found(diagnose(decoded, wav), "seams", next(start for start in starts if start > context))


@some
@given(snr=st.floats(5, 39.9), follows_signal=st.booleans())
def test_noise(exact, snr, follows_signal):
    error = np.random.default_rng(0).normal(size=len(exact)) * (exact if follows_signal else 1)
    error *= np.linalg.norm(exact) / np.linalg.norm(error) * 10 ** (-snr / 20)
    assert diagnose(exact, exact + error).fault == "noise"


def test_one_bad_frame_fails_a_stream_whose_snr_is_good():
    exact = np.random.default_rng(0).normal(0, 0.1, 400 * HOP)
    wav = exact.copy()
    wav[300 * HOP : 301 * HOP] += np.random.default_rng(1).normal(0, 0.01, HOP)
    assert_found(diagnose(exact, wav), "seams", 300)
    assert diagnose(exact, wav, Judge(24000, HOP, min_snr_db=40, min_frame_snr_db=15)).fault == "ok"


@given(lengths=st.tuples(st.integers(1, 3), st.integers(1, 2000)), seed=st.integers(0, 99), silent=st.booleans())
def test_any_scrap_of_audio_fails_with_valid_figures(lengths, seed, silent):
    rng = np.random.default_rng(seed)
    found = JUDGE.diagnose(rng.normal(size=lengths[0] * HOP) * (not silent), rng.normal(size=lengths[1]), 24000)
    assert not found.passed
    assert "nan" not in found.detail
