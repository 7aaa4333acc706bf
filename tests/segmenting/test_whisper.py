import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import mtk_assets
from mtk_assets import InputError
from mtk_assets.core.settings import GpuSettings
from mtk_assets.segmenting.settings import WHISPER_FILES, WhisperFiles
from mtk_assets.segmenting.whisper import Transcript, Whisper
from tests.support.hub import published
from tests.support.talks import RATE, talk, write_talk


@pytest.fixture(scope="module")
def folder():
    return published("openai/whisper-base", WHISPER_FILES)


@pytest.fixture(scope="module")
def whisper(folder):
    return Whisper(WhisperFiles(folder, "whisper-base"), None, GpuSettings(device="cpu"))


def rows(path="clips.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def word_error_rate(expected, actual):
    expected, actual = (re.findall(r"[a-z']+", " ".join(texts).lower()) for texts in (expected, actual))
    distances = list(range(len(actual) + 1))
    for count, word in enumerate(expected, 1):
        above, distances = distances, [count]
        for index, heard in enumerate(actual):
            distances.append(min(above[index] + (word != heard), above[index + 1] + 1, distances[-1] + 1))
    return distances[-1] / len(expected)


@pytest.mark.parametrize(
    ("text", "confidence", "no_speech", "left_out"),
    [
        ("No, no, no, that is not what I meant.", 0.9, 0, ""),
        ("Okay.", 0.27, 0.1, "unsure"),
        ("Yes.", 0.9, 0.7, ""),
        ("you", 0.64, 0.93, "no_speech"),
        ("♪ ...", 0.9, 0, "no_speech"),
        ("So we went on, " + "and on, " * 8, 0.9, 0, "repeats"),
        ("ありがとう。" * 5, 0.9, 0, "repeats"),
    ],
)
def test_made_up_transcripts_are_told_from_real_ones(text, confidence, no_speech, left_out):
    assert Transcript(text, "en", confidence, no_speech, finished=True).left_out == left_out


@pytest.mark.parametrize(("singing", "left_out"), [(0.07, "singing"), (0.001, "")])
def test_lyrics_are_left_out_however_clearly_they_are_sung(singing, left_out):
    assert Transcript("Row your boat.", "en", 0.9, 0.1, finished=True, singing=singing).left_out == left_out


@pytest.mark.parametrize(("asr", "message"), [("raw", "is not a Whisper model"), ("no/such", "the hub did not serve")])
def test_a_model_that_is_not_there_stops_the_run(asr, message):
    write_talk("raw/a.wav", [1], seed=1)

    with pytest.raises(InputError, match=message):
        mtk_assets.segment("raw", "clips.jsonl", asr=asr)


@pytest.mark.slow
def test_the_clips_have_no_more_word_errors_than_the_true_sentences(folder, whisper):
    samples, sentences = talk(pauses := [1, 0.4, 2, 0.3])
    write_talk("talk.wav", pauses)
    true_clips = [samples[round(RATE * (each.start - 0.15)) : round(RATE * (each.end + 0.15))] for each in sentences]

    mtk_assets.segment("talk.wav", "clips.jsonl", asr=folder)

    said = [each.text for each in sentences]
    least = word_error_rate(said, [each.text for each in whisper.transcribe(true_clips)])
    assert word_error_rate(said, [row["text"] for row in rows()]) <= least + 0.02 < 0.25
    assert all((row["asr"], row["language"]) == (str(folder), "en") and row["asr_confidence"] > 0.5 for row in rows())


@pytest.mark.slow
def test_a_batch_gives_the_text_of_transformers_own_generate_and_silence_is_left_out(whisper):
    clips = [np.zeros(2 * RATE, np.float32), talk([0.2], seed=1)[0]]
    features = whisper.processor(clips[1], sampling_rate=RATE, return_tensors="pt").input_features
    with torch.inference_mode():
        expected = whisper.processor.decode(
            whisper.model.generate(features, language="en")[0], skip_special_tokens=True
        )

    silence, speech = whisper.transcribe(clips)

    assert (speech.text, speech.left_out, silence.left_out) == (expected.strip(), "", "no_speech")
    assert 0 < speech.singing < 0.001


@pytest.mark.slow
def test_a_killed_run_goes_on_within_its_recording_and_counts_what_is_left_out(folder, monkeypatch):
    write_talk("talk.wav", [1, 2, 2], seed=1)
    transcribe, calls = Whisper.transcribe, []

    def watched(self, clips, language):
        calls.append((len(clips[0]), language))
        if len(calls) == 3:
            raise KeyboardInterrupt
        (said,) = transcribe(self, clips, language)
        return [said._replace(text=said.text * 4) if len(calls) == 1 else said]

    monkeypatch.setattr(Whisper, "transcribe", watched)
    with pytest.raises(KeyboardInterrupt):
        mtk_assets.segment("talk.wav", "clips.jsonl", asr=folder, batch_size=1)
    assert rows() == []

    report = mtk_assets.segment("talk.wav", "clips.jsonl", asr=folder, batch_size=1)

    assert calls[3:] == [calls[2]]
    assert (report["clips"], report["left_out"]) == (2, {"repeats": 1})
    assert ["selfish" in row["text"] for row in rows()] == [True, False]
