"""A folder as users really have one, through the commands."""

import json
from pathlib import Path

import numpy as np
import pytest

from mtk_assets import read_table
from tests.support.clips import numbered, tone, write_audio, write_video

SOUND = {
    "Take 1.WAV": "pcm_s16le",
    "größer/naïve café.flac": "flac",
    "播客.Mp3": "libmp3lame",
    "it's 100%.opus": "libopus",
    "-memo:2.M4A": "aac",
    "call.webm": "libopus",
}
VIDEO = {"IMG 0001.MOV": "libx264", "film.MP4": "libx264", "größer/é.mkv": "libx264", "screen.WebM": "libvpx-vp9"}


@pytest.fixture
def tokenize(mtk):
    Path("my média/größer").mkdir(parents=True)
    Path("my média/größer/loop").symlink_to("..")
    Path("my média/.DS_Store").write_bytes(b"\0")
    for number, (name, codec) in enumerate(SOUND.items()):
        write_audio(Path("my média", name), np.stack([tone(1, 48000, number)] * 2), 48000, codec)
    for number, (name, codec) in enumerate(VIDEO.items()):
        write_video(Path("my média", name), numbered(16 + number)[number:], codec=codec)

    def run(tokenizer, checkpoint):
        found = mtk(tokenizer, "tokenize", "my média/", "--out", "out", "--checkpoint", checkpoint)
        assert (found.code, json.loads(found.out)["rejected"]) == (0, 0)
        return read_table("out")

    return run


def test_every_kind_of_recording_gives_a_second_of_ids(tokenize, whispervq_checkpoint):
    rows = tokenize("whispervq", whispervq_checkpoint)

    assert rows.source.tolist() == sorted(SOUND)
    assert set(rows.ids.map(len)) <= {25, 26}  # AAC pads its last frame


def test_every_kind_of_video_gives_its_two_chunks(tokenize, cosmos_checkpoint):
    assert tokenize("cosmos", cosmos_checkpoint).source.tolist() == sorted([*VIDEO] * 2)
