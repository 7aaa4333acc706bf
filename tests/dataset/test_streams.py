"""Streams and codebooks are data: any tokenizer's table reaches a batch."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from mtk_assets.dataset import AVLMDataModule, add_media_tokens
from mtk_assets.dataset.format import read_info
from mtk_assets.models import registry
from mtk_assets.tables.table import read_table
from tests.support.corpora import PlannedFrames, byte_tokenizer, put, stored_windows, tokenize


def export(mtk, *tables, out="out", flags=()):
    return mtk("dataset", "export", *(f"--table={table}" for table in tables), "--out", out, "--val-share", 0, *flags)


def spelled_rows(path="out", **arguments):
    module = AVLMDataModule(path, num_workers=0, **arguments)
    return [module.vocabulary.decode(batch["tokens"][0]) for batch in module.read_split("train")]


def test_each_stream_follows_the_chunk_that_it_starts_in(mtk):
    put("media/a.mp4", chunks=3, speech=20)
    Path("media/a.txt").write_text("words")
    tokenize("media", ["video", "speech", "mimi"])

    assert export(mtk, "media-mimi", "media-speech", "media-video").code == 0

    (window,) = stored_windows("out")
    blocks = [[["video", 1], ["speech", speech], ["mimi", mimi]] for speech, mimi in ((7, 4), (7, 3), (6, 3))]
    assert window.sequence == [["text", "words"], *(block for step in blocks for block in step)]
    assert window.ids["mimi"].tolist() == read_table("media-mimi").ids[0].reshape(10, 4).tolist()
    assert (read_info("out").format_version, read_info("out").spelling.streams) == (3, ["video", "speech", "mimi"])
    assert re.search(r"\n  <mimi>(<mimi_\d+>){3} \.\.\. 13 more </mimi>", mtk("dataset", "preview", "out").out)


def test_two_audio_streams_are_cut_at_the_same_time(mtk):
    put("media/a.wav", speech=1000, speech_start=2.0)
    tokenize("media", ["speech", "mimi"])

    export(mtk, "media-mimi", "media-speech", flags=["--max-tokens", 305])

    ends = np.cumsum([[len(w.ids["speech"]) / 25, len(w.ids["mimi"]) / 12.5] for w in stored_windows("out")], axis=0)
    assert len(ends) == 10
    assert np.abs(ends[:, 0] - ends[:, 1]).max() < 0.081


def test_rows_hold_whole_frames_with_numbers_past_16_bits_and_need_no_registry(mtk, monkeypatch):
    put("media/a.wav", speech=60)
    tokenize("media", ["mimi"], mimi=PlannedFrames(24_000, codebooks=3))
    export(mtk, "media-mimi", flags=["--max-tokens", 40])
    monkeypatch.setattr(registry, "TOKENIZERS", ())

    rows = [[int(number) for number in re.findall(r"<mimi_(\d+)>", row)] for row in spelled_rows(seq_length=17)]

    expected = read_table("media-mimi").ids[0].reshape(-1, 3) + np.array([0, 24_000, 48_000])
    assert [number for row in rows for number in row] == expected.ravel().tolist()
    assert expected.max() > 2**16
    assert [len(row) for row in rows] == [15, 15, 6] * 2 + [15, 3]


def test_exports_of_different_streams_blend_with_a_users_tokenizer(mtk):
    put("media/a.wav", speech=8)
    tokenize("media", ["speech", "mimi"])
    export(mtk, "media-speech", out="one")
    export(mtk, "media-mimi", out="two")
    Path("blend.yaml").write_text(
        "__module__: megatron.energon\n__class__: MetadatasetV2\nsplits: {train: {blend: [{path: one}, {path: two}]}}"
    )
    tokenizer = byte_tokenizer()

    assert [add_media_tokens(tokenizer, name) for name in ("one", "two")] == [302, 202]
    assert add_media_tokens(byte_tokenizer(), "blend.yaml") == 302 + 202
    assert spelled_rows("blend.yaml", tokenizer=tokenizer) == spelled_rows("one") + spelled_rows("two")


def test_any_number_of_tables_at_any_version(mtk):
    for name in ("first/a.wav", "second/b.wav", "second/a.wav"):
        put(name, speech=6)
    tokenize("first", ["speech"])
    tokenize("second", ["speech"])
    put("first/late.wav", speech=6)
    tokenize("first", ["speech"])
    os.rename("second-speech", "named@2")

    result = mtk(*"dataset export --table first-speech@1 --table named@2 --out out --val-share 0".split())

    assert sorted(window.source for window in stored_windows("out")) == ["a.wav", "b.wav"]
    assert json.loads(result.out)["duplicates"] == 1
    assert {name: table.version for name, table in read_info("out").tables.items()} == {"speech": 1, "speech.2": 1}


@pytest.mark.parametrize(
    ("other", "cause"), [({"codebooks": 2}, "another number of codebooks"), ({"checkpoint": "x"}, "another checkpoint")]
)
def test_tables_whose_vocabularies_clash_are_refused(mtk, other, cause):
    for root, plan in (("first", {}), ("second", other)):
        put(f"{root}/{root}.wav", speech=6)
        tokenize(root, ["mimi"], mimi=PlannedFrames(50, **plan))

    result = export(mtk, "first-mimi", "second-mimi")

    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err


def test_an_export_takes_the_first_codebooks(mtk):
    put("media/a.wav", speech=20)
    tokenize("media", ["mimi"])
    export(mtk, "media-mimi")

    export(mtk, "media-mimi", flags=["--codebooks", 2])

    (window,), info = stored_windows("out"), read_info("out")
    assert window.ids["mimi"].tolist() == read_table("media-mimi").ids[0].reshape(10, 4)[:, :2].tolist()
    assert (info.spelling.sizes["mimi"], info.recipes["mimi"].codebooks) == (100, 2)
    assert "has 4 codebooks, but the export asks for 5" in export(mtk, "media-mimi", flags=["--codebooks", 5]).err
