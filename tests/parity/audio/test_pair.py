import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from torchaudio.functional import resample

from tests.support.planted import read_speech, resampled

SPEECH = read_speech()[1].audio  # 3 s at 16 kHz


@pytest.fixture
def compare(mtk):
    def run(test, *flags, rate=16000, ref=SPEECH, ref_rate=16000):
        soundfile.write("ref.wav", ref, ref_rate, "FLOAT")
        soundfile.write("test.wav", test, rate, "FLOAT" if np.isnan(test).any() else "PCM_16")
        result = mtk("parity", "audio", "ref.wav", "test.wav", *flags)
        row = json.loads(result.out)
        assert result.code == (not row["passed"]) == bool(row["faults"])
        return row

    return run


def names(row):
    return [found["fault"] for found in row["faults"]]


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 96000])
def test_audio_passes_and_a_fault_is_placed_at_any_rate(compare, rate):
    audio = resampled(SPEECH, rate / 16000)
    assert compare(audio, rate=rate, ref=audio, ref_rate=rate)["fault"] == "ok"
    row = compare(np.delete(audio, slice(rate, rate + 100)), rate=rate, ref=audio, ref_rate=rate)
    assert [(found["fault"], found["frame"], found["samples"]) for found in row["faults"]] == [("dropped", 12, 100)]


def test_every_fault_is_listed_and_shown_the_worst_first(compare):
    spoiled = np.append(np.zeros(37), SPEECH * (np.arange(len(SPEECH)) // 320 != 50)) / 2
    row = compare(spoiled, "--hop", 320, "--out", "report")
    assert (row["fault"], names(row), row["faults"][0]["frame"]) == ("dropout", ["dropout", "gain", "lag"], 50)
    page = Path("report/audio_parity.html").read_text()
    assert all(found["detail"] in page for found in row["faults"])
    assert page.count("<audio") == 2


def test_the_figures_are_those_at_a_lag_beyond_the_search(compare):
    row = compare(np.append(np.zeros(12_000), SPEECH))
    assert (names(row), row["lag"], row["faults"][0]["samples"], row["snr_db"] > 60) == (["lag"], 12_000, 12_000, True)


@pytest.mark.parametrize("delay", [312, -312])
@pytest.mark.parametrize("same_length", [False, True])
def test_a_known_delay_passes_and_no_other(compare, delay, same_length):
    audio = np.append(np.zeros(delay), SPEECH) if delay > 0 else SPEECH[-delay:]
    audio = np.append(audio, np.zeros(312))[: len(SPEECH)] if same_length else audio
    assert compare(audio, "--delay", delay)["passed"]
    assert compare(audio, "--delay", delay + 5)["lag"] == -5
    assert names(compare(audio[:-4000], "--delay", delay)) == ["truncated"]


@pytest.mark.parametrize("rate", [8000, 22050])
def test_resampling_passes_only_where_it_is_allowed_and_hides_no_fault(compare, rate):
    audio = resample(torch.tensor(SPEECH), 16000, rate).numpy()
    assert names(compare(audio, rate=rate)) == ["sample_rate"]
    assert compare(audio, "--resample", rate=rate)["passed"]
    assert compare(np.append(np.zeros(101), audio), "--resample", "--delay", 101, rate=rate)["passed"]
    assert names(compare(audio / 2, "--resample", rate=rate)) == ["gain"]
    assert compare(SPEECH, "--resample", rate=rate)["fault"] == "speed"  # only its header changed


def test_channels_are_compared_one_by_one(compare):
    stereo = np.stack([SPEECH, SPEECH / 2], axis=1)
    assert compare(stereo, ref=stereo)["passed"]
    found = compare(stereo[:, ::-1], ref=stereo)["faults"]
    assert [(one["fault"], one["channel"], round(one["db"])) for one in found] == [("gain", 0, -6), ("gain", 1, 6)]
    assert "means were compared" in compare(np.stack([SPEECH] * 2, axis=1))["note"]


@pytest.mark.parametrize(
    ("audio", "fault"), [(SPEECH[:0], "empty"), (SPEECH + np.nan, "non_finite"), (0 * SPEECH, "silence")]
)
def test_what_a_broken_codec_writes_gets_a_verdict(compare, audio, fault):
    assert names(compare(audio, "--out", ".")) == [fault]


def test_an_hour_is_refused_by_its_header(mtk, monkeypatch):
    soundfile.write("hour.wav", [], 24000, "PCM_U8")
    with open("hour.wav", "r+b") as file:  # sparse, with the data size that a streaming writer leaves
        file.seek(-4, 2)
        file.write(b"\xff" * 4)
        file.truncate(file.tell() + 3600 * 24000)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    result = mtk("parity", "audio", "hour.wav", "hour.wav")
    assert (result.code, "has 86,400,000 samples, and the limit is 15,000,000" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent.wav", "a.wav"], "absent.wav: no such file"),
        (["a.wav", "text.wav"], "text.wav: cannot be read as audio"),
        (["a.wav", "a.wav", "--max-capture-seconds", 0.5], "too many for a capture of 0.5 s"),
        (["a.wav", "a.wav", "--max-samples", 1000], "has 47,840 samples, and the limit is 1,000"),
        (["a.wav", "low.wav", "--resample", "--max-samples", 50_000], "has 95,680 samples at 16,000 Hz"),
        (["a.wav", "a.wav", "--delay", 50_000], "nothing left to compare"),
        (["slow.wav", "a.wav"], "has a rate of 7 Hz"),
        (["a.wav", "slow.wav", "--resample"], "too far from 16,000 Hz"),
    ],
)
def test_input_that_cannot_be_compared(mtk, args, words):
    soundfile.write("a.wav", SPEECH, 16000)
    soundfile.write("slow.wav", SPEECH, 7)
    soundfile.write("low.wav", SPEECH, 8000)
    Path("text.wav").write_text("502 Bad Gateway")
    result = mtk("parity", "audio", *args)
    assert (result.code, result.out) == (2, "")
    assert words in result.err
