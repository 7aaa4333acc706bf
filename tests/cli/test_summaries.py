"""The lines for a person with which `tokenize` and `export` end."""

import json
from pathlib import Path

import pytest

from tests.support.clips import noise, write_video, write_wav


@pytest.fixture
def tokenize(mtk, mimi_checkpoint):
    write_wav("in/a.wav", seconds=0.8)
    write_wav("in/b.wav", seconds=0.4, seed=1)
    Path("in/a.txt").write_text("Hello.")
    flags = ["--checkpoint", mimi_checkpoint, "--codebooks", 4, "--path", "reference"]
    return lambda: mtk("mimi", "tokenize", "in", "--out", "my tokens", *flags)


def test_tokenize_says_what_it_made_and_what_comes_next(tokenize):
    result = tokenize()

    made, sources, check, step = result.err.splitlines()[-4:]
    assert made.replace("stand-in ", "") == "Table my tokens, version 1: 1.2 s of audio as 60 Mimi ids."
    assert sources == "Sources: 2 encoded. With text: 1 of 2."
    assert check == "Check: made by the reference path."
    assert step == "Next: mtk inspect 'my tokens', or mtk dataset export --table 'my tokens' --out data"
    assert json.loads(result.out)["ids"] == 60


def test_a_run_that_fails_for_its_rejects_suggests_no_export(tokenize):
    Path("in/bad.wav").write_bytes(b"no audio")

    result = tokenize()

    assert result.code == 1
    assert "Sources: 2 encoded, 1 rejected. With text: 1 of 2." in result.err
    assert "Next:" not in result.err


@pytest.mark.parametrize("convention", ["square", "aspect"])
def test_a_video_lasts_as_long_in_either_convention(convention, mtk, cosmos_checkpoint):
    Path("in").mkdir()
    write_video("in/clip.mp4", noise(24, 16, 16))
    flags = ["--checkpoint", cosmos_checkpoint, "--convention", convention, "--path", "reference"]

    assert ": 0.8 s of video as " in mtk("cosmos", "tokenize", "in", "--out", "out", *flags).err
