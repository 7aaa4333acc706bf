"""No loader parts a sample's text from its media, and each says at the start what would fit."""

import re
from pathlib import Path

import pytest

import mtk_assets
from mtk_assets.dataset import AVLMDataModule, TokenDataset, add_media_tokens
from mtk_assets.dataset.loading import exported
from mtk_assets.errors import InputError, MtkError
from tests.support.corpora import byte_tokenizer, put, tokenize

TEXT = "the same few words"


@pytest.fixture
def talks():
    """Recordings of 2, 4 and 6 frames, of 4 ids each."""
    for frames in (2, 4, 6):
        put(f"media/{frames}.wav", speech=2 * frames)
        Path(f"media/{frames}.txt").write_text(TEXT)
    tokenize("media", ["mimi"])
    mtk_assets.export("media-mimi", "out", val_share=0)


def rows(path, tokenizer=None, **arguments):
    module = AVLMDataModule(path, tokenizer, num_workers=0, **arguments)
    return [batch.get("tokens", batch.get("input_ids"))[0] for batch in module.read_split("train")]


@pytest.mark.parametrize(("batch_format", "end_token"), [("mtk", 0), ("transformers", 1)])
def test_the_length_that_it_advises_is_the_least_that_keeps_every_sample_whole(talks, batch_format, end_token):
    add_media_tokens(tokenizer := byte_tokenizer([TEXT]), "out")
    fits = len(TEXT.split()) + 6 * 4 + 2 + end_token

    for seq_length in (12, fits - 1):
        with pytest.raises(InputError, match=rf"6.wav: has a sample of {fits} tokens.*Raise seq_length to {fits}\."):
            AVLMDataModule("out", tokenizer, seq_length=seq_length, batch_format=batch_format)

    lengths = map(len, rows("out", tokenizer, seq_length=fits, batch_format=batch_format))
    assert sorted(lengths) == [fits - 16, fits - 8, fits]


def test_the_filter_that_it_advises_falls_between_the_recordings_that_fit_and_the_others(talks):
    with pytest.raises(InputError, match=r'--where "seconds <= 0.24"'):  # 4 frames are 0.24 to 0.32 s
        TokenDataset("out", seq_length=len(TEXT) + 4 * 4)


def test_the_max_tokens_that_it_advises_makes_a_captioned_video_fit():
    put("media/a.mp4", chunks=9)
    Path("media/a.txt").write_text(TEXT)
    tokenize("media", ["video"])
    mtk_assets.export("media-video", "out", val_share=0)
    with pytest.raises(InputError) as refusal:
        AVLMDataModule("out", seq_length=len(TEXT) + 30)

    mtk_assets.export("media-video", "out", val_share=0, max_tokens=re.search(r"tokens (\d+)", str(refusal.value))[1])

    assert [len(row) for row in rows("out", seq_length=len(TEXT) + 30)] == [len(TEXT) + 30] * 3


def test_a_sample_that_was_not_measured_at_the_start_is_still_never_parted(talks, monkeypatch):
    monkeypatch.setattr(exported, "MEASURED_SAMPLES", 0)

    with pytest.raises(MtkError, match="would part its text"):
        rows("out", seq_length=30)
    with pytest.raises(InputError, match="would part its text"):
        list(TokenDataset("out", seq_length=30))
