"""The export for Qwen3-TTS's trainer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from mtk_assets import read_table
from tests.support.clips import write_wav
from tests.support.weights import GOLDENS


@pytest.fixture
def export(mtk, qwen3_checkpoint):
    """Tokenize a recording for each text, and export them."""

    def run(texts, *flags, seconds=0.3, ref="voice.wav"):
        for number, text in enumerate(texts):
            write_wav(f"in/{number}.wav", seconds=seconds, seed=number)
            Path(f"in/{number}.txt").write_text(text, encoding="utf-8")
        mtk("qwen3", "tokenize", "in", "--out", "tokens", "--checkpoint", qwen3_checkpoint, "--path", "reference")
        return run.again(*(["--ref-audio", ref] if ref else []), *flags)

    write_wav("voice.wav")
    run.again = lambda *flags: mtk(
        "dataset", "export", "--table", "tokens", "--format", "qwen3-tts", "--val-share", 0, "--out", "data", *flags
    )
    return run


def lines():
    return [json.loads(line) for line in Path("data/train.jsonl").read_text(encoding="ascii").splitlines()]


def test_a_line_holds_a_whole_source_and_names_the_reference_at_24_khz(export):
    voice = np.random.default_rng(0).normal(0, 0.1, (4410, 2)).astype(np.float32)
    soundfile.write("stereo.wav", voice, 44_100, "FLOAT")

    result = export(["你好\u2028world"], seconds=10, ref="stereo.wav")  # more ids than max_tokens

    (line,) = lines()
    assert (result.code, "no effect" in result.err) == (0, False)
    assert (line["audio"], line["text"].split()) == ("0.wav", ["你好", "world"])
    assert line["audio_codes"] == read_table("tokens").ids[0].reshape(125, 16).tolist()
    stored, rate = soundfile.read(line["ref_audio"])
    assert (rate, Path(line["ref_audio"]).parent) == (24_000, Path("data").absolute())
    np.testing.assert_allclose(stored, soxr.resample(voice.mean(1), 44_100, 24_000), atol=1e-6)

    assert json.loads(export.again("--ref-audio", "stereo.wav").out)["reused"]
    write_wav("stereo.wav")
    export.again("--ref-audio", "stereo.wav")
    assert soundfile.info(lines()[0]["ref_audio"]).frames != len(stored)


def test_sources_with_no_text_stop_the_export_until_they_are_left_out(export):
    result = export(["one", " "])

    assert (result.code, Path("data").exists()) == (2, False)
    assert "1.wav (1 of 2 sources) has no text." in result.err
    assert export.again("--ref-audio", "voice.wav", "--where", "text <> ''").code == 0
    assert [line["text"] for line in lines()] == ["one"]


@pytest.mark.parametrize(
    ("text", "flags", "ref", "message"),
    [
        ("one", [], None, "needs a reference recording"),
        ("one", [], "gone.wav", "gone.wav: No such file"),
        ("one", [], "short.wav", "short.wav: is too short"),
        ("one", [], "silent.wav", "silent.wav: is silent"),
        ("one", ["--no-text"], "voice.wav", "--no-text: cannot be used here"),
        ("one", ["--codebooks", 8], "voice.wav", "trains on all 16"),
        ("one<|im_end|>", [], "voice.wav", "0.wav (1 of 1 source) has a control token"),
        pytest.param("word " * 7000, [], "voice.wav", "exceeds the model's length", id="long"),
    ],
)
def test_what_the_trainer_cannot_take_is_refused(text, flags, ref, message, export):
    write_wav("short.wav", seconds=0.05)
    soundfile.write("silent.wav", np.zeros(24_000), 24_000)

    result = export([text], *flags, ref=ref)

    assert (result.code, Path("data").exists()) == (2, False)
    assert message in result.err


def test_every_kind_of_fault_is_told_at_once(export):
    result = export(["one", " ", "word " * 7000, "<|im_end|>"])

    assert all(fault in result.err for fault in ("has no text", "exceeds the model's length", "has a control token"))


def test_another_tokenizers_table_is_refused(export, mtk, mimi_checkpoint):
    write_wav("in/a.wav")
    mtk("mimi", "tokenize", "in", "--out", "tokens", "--checkpoint", mimi_checkpoint, "--path", "reference")

    assert "tokens: is a mimi table, but Qwen3-TTS trains only" in export.again("--ref-audio", "voice.wav").err


def test_a_stored_export_is_verified_with_its_reference(mtk):
    shutil.copytree(GOLDENS / "dataset-format-3-qwen3-tts", stored := Path("out.versions", "0" * 16))

    assert mtk("status", "--verify", stored).code == 0
    next(stored.glob("ref-*.wav")).write_bytes(b"")
    assert mtk("status", "--verify", stored).code == 1
