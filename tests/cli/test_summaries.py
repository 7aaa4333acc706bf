"""The lines for a person with which `tokenize` and `export` end."""

import json
from pathlib import Path

import pytest

from mtk_assets.cli.summaries import NEXT_AFTER_EXPORT
from mtk_assets.dataset.settings import FORMATS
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


@pytest.mark.parametrize(("convention", "exported"), [("square", "0.8 s of video as 600"), ("aspect", "512")])
def test_a_videos_length_is_given_wherever_the_counts_tell_it(convention, exported, mtk, cosmos_checkpoint):
    Path("in").mkdir()
    write_video("in/clip.mp4", noise(24, 16, 16))
    flags = ["--checkpoint", cosmos_checkpoint, "--convention", convention, "--path", "reference"]

    assert ": 0.8 s of video as " in mtk("cosmos", "tokenize", "in", "--out", "out", *flags).err
    export = ["dataset", "export", "--table", "out", "--out", "data", "--format", "parquet", "--val-share", 0]
    assert f"format: {exported} " in mtk(*export).err


def test_export_counts_only_the_audio_and_codebooks_that_it_took(tokenize, mtk):
    tokenize()
    flags = ["--format", "parquet", "--val-share", 0, "--codebooks", 2, "--where", "source = 'a.wav'"]

    result = mtk("dataset", "export", "--table", "my tokens", "--out", "data", *flags)

    assert result.err.replace("stand-in ", "").splitlines()[-3:] == [
        "Dataset data, in the parquet format: 0.8 s of audio as 20 Mimi ids.",
        "Samples: 1 in train, 0 in val. Sources with text: 1 of 1.",
        "Next: in Python, datasets.load_dataset('data')",
    ]
    assert json.loads(result.out)["mimi_ids"] == 20


def test_every_format_has_a_next_step():
    assert set(NEXT_AFTER_EXPORT) == set(FORMATS)
