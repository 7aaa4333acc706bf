"""Megatron's files and Parquet, each read by the library that trainers use, and templates."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import mtk_assets
from mtk_assets.dataset import AVLMDataModule, add_media_tokens
from mtk_assets.dataset.export import megatron, parquet
from mtk_assets.errors import CheckFailed, InputError
from tests.support.corpora import byte_tokenizer, put, stored, stored_windows, tokenize

CHAT = "<|start|>user\\n{audio}<|eos|>{{x}}<|start|>{text}"


@pytest.fixture
def streams():
    for n in range(6):
        put(f"media/{n}.mp4", chunks=n, speech=30 + 8 * n)
        Path(f"media/{n}.txt").write_text(f"text {n}")
    return [table.store.location for table in tokenize("media", ["video", "mimi"]).values()]


def spelled(streams):
    """The samples of the Energon export, which stock Energon's tests cover."""
    mtk_assets.export(streams, "energon", val_share=0.4, max_tokens=62)
    return sorted(gzip.decompress(parts["txt.gz"]).decode() for parts in stored("energon").values())


@pytest.mark.slow
def test_megatron_reads_every_sample_as_a_document_and_makes_batches(streams):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.tokenizers import MegatronTokenizer
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer

    byte_tokenizer(["text"]).save_pretrained("text")
    mtk_assets.export(streams, "out", format="megatron", tokenizer="text", val_share=0.4, max_tokens=62)

    saved, splits = (
        AutoTokenizer.from_pretrained("out/tokenizer"),
        [IndexedDataset(f"out/{s}") for s in ("train", "val")],
    )
    documents = [split[n].tolist() for split in splits for n in range(len(split))]
    assert sorted(map(saved.decode, documents)) == sorted(text + "<|eos|>" for text in spelled(streams))
    assert splits[0].document_indices.tolist() == list(range(len(splits[0]) + 1))

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=32,
        blend_per_split=[(["out/train"], None), (["out/val"], None), None],
        path_to_cache="cache",
        tokenizer=MegatronTokenizer.from_pretrained("out/tokenizer", {"library": "huggingface"}),
        reset_position_ids=True,
        reset_attention_mask=True,
        eod_mask_loss=False,
    )
    train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [8, 2, None], lambda: True, config).build()
    batch = next(iter(DataLoader(train, batch_size=4)))
    assert batch["tokens"].shape == (4, 32)
    assert batch["tokens"][:, 1:].tolist() == batch["labels"][:, :-1].tolist()
    assert set(batch["tokens"].flatten().tolist()) <= {token for document in documents for token in document}


def test_megatron_with_no_tokenizer_lists_its_vocabulary_and_takes_ids_past_16_bits():
    put("media/a.wav", speech=400)
    Path("media/a.txt").write_text("A")
    tokenize("media", ["speech"], sizes=(1, 70_000))

    mtk_assets.export("media-speech", "out", format="megatron", val_share=0)

    names, ids = json.loads(Path("out/vocabulary.json").read_text()), mtk_assets.read_table("media-speech").ids[0]
    expected = ["<0x41>", "<|begin_of_audio|>", *(f"<|audio_{n}|>" for n in ids), "<|end_of_audio|>", "<end>"]
    assert [names[token] for token in np.fromfile("out/train.bin", "<i4")] == expected
    assert ids.max() > 2**16


@pytest.mark.slow
def test_datasets_loads_parquet_with_its_splits(streams):
    import datasets

    mtk_assets.export(streams, "out", format="parquet", val_share=0.4, max_tokens=62)

    loaded = datasets.load_dataset("out", cache_dir="cache")
    rows = sorted((row for split in loaded.values() for row in split), key=lambda row: row["key"])
    assert set(loaded) == {"train", "validation"}
    assert sorted(row["spelled"] for row in rows) == spelled(streams)
    assert {row["text"] for row in rows if row["source"] == "5.mp4"} == {"text 5"}
    for table, column in zip(streams, ("video_ids", "mimi_ids"), strict=True):
        expected = np.concatenate(list(mtk_assets.read_table(table).sort_values(["digest", "index"]).ids))
        assert [n for row in rows for n in row[column]] == expected.tolist()


@pytest.mark.parametrize("format", ["megatron", "parquet"])
def test_a_faulty_file_is_not_published(streams, monkeypatch, format):
    mtk_assets.export(streams, "out", format=format, val_share=0)
    good = os.readlink("out")
    monkeypatch.setattr(megatron, "encode_spans", lambda *a, real=megatron.encode_spans: real(*a)[:-1])
    writer = parquet.ParquetWriter
    monkeypatch.setattr(
        writer, "_row", lambda *a, real=writer._row: (r := real(*a)) | {"mimi_ids": r["mimi_ids"][::-1]}
    )

    with pytest.raises(CheckFailed, match="mimi ids of"):
        mtk_assets.export(streams, "out", format=format, val_share=0, max_tokens=100)
    assert os.readlink("out") == good
    with pytest.raises(InputError, match=f"is a {format} export"):
        AVLMDataModule("out")


def test_a_template_frames_a_sample_and_the_users_text_stays_text():
    put("media/a.wav", speech=4)
    Path("media/a.txt").write_text("{audio} <|eos|><mimi_1>")
    tokenize("media", ["mimi"])
    mtk_assets.export("media-mimi", "out", template=CHAT, val_share=0)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|start|>"], special_tokens=True)
    add_media_tokens(tokenizer, "out")

    (batch,) = AVLMDataModule("out", tokenizer, num_workers=0, loss_on="text").read_split("train")

    tokens, block = batch["tokens"][0].tolist(), stored_windows("out")[0].ids["mimi"] + np.arange(4) * 50
    framed = f"<|start|>user\n<mimi>{''.join(f'<mimi_{n}>' for n in block.ravel())}</mimi><|eos|>{{x}}<|start|>"
    assert tokenizer.decode(tokens) == framed + "{audio} <|eos|><mimi_1>"
    assert sum(token >= tokenizer.vocab_size for token in tokens) == 3 + 10
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "{audio} <|eos|><mimi_1><|eos|>"
    assert [gzip.decompress(parts["txt.gz"]).decode() for parts in stored("out").values()] == [framed]


def test_a_template_can_set_the_streams_apart(streams):
    mtk_assets.export(streams, "out", format="parquet", template="{mimi}:{text}:{media}", val_share=0)

    rows = {row["source"]: row["spelled"] for row in pq.read_table("out/train-00000.parquet").to_pylist()}
    audio, text, video = rows["3.mp4"].split(":")
    assert (audio.count("<mimi_"), text, video.count("<cosmos>"), "mimi" in video) == (108, "text 3", 3, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--template {text}", "has 0 places for the video ids"),
        ("--template {audio}{mimi}{video}", "has 2 places for the mimi ids"),
        ("--template {media}{text.__class__}", "not one of {text}, {media}, {audio}, {video}, {mimi}"),
        ("--template {media", "cannot be read"),
        ("--template <mimi>{media}", "holds the media token <mimi>"),
        ("--format megatron --tokenizer ./nowhere", "nowhere: is no folder"),
        ("--format megatron --tokenizer media", "cannot be loaded as a Hugging Face tokenizer"),
        ("--format megatron --tokenizer no/such", "no/such: cannot be loaded"),
        ("--table media-mimi@9", "has no version 9"),
    ],
)
def test_bad_input_gets_one_message_and_the_last_export_stays(mtk, streams, monkeypatch, flags, cause):
    monkeypatch.setenv("MTK_HUB_OFFLINE", "true")
    last = mtk_assets.export(streams, "out", format="parquet", val_share=0)["folder"]

    result = mtk("dataset", "export", *(f"--table={table}" for table in streams), "--out", "out", *flags.split())

    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
    assert os.path.realpath("out") == last


def test_a_text_that_alone_exceeds_a_sample_is_counted(caplog):
    put("media/a.wav", speech=4)
    Path("media/a.txt").write_text("word " * 500)
    tokenize("media", ["speech"])

    assert mtk_assets.export("media-speech", "out", val_share=0, max_tokens=1920)["texts_too_long"] == 1
    assert "1 of 1 sources have a text of more bytes than max_tokens" in caplog.text
