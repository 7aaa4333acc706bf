"""Exports of formats 2 and 3, as their first releases wrote them, open whole. Their ids are seeded random numbers."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mtk_assets
from mtk_assets.dataset import AVLMDataModule, add_media_tokens
from tests.support.corpora import byte_tokenizer, put, stored, tokenize
from tests.support.weights import GOLDENS

# What the Megatron and the Parquet export both hold, by split.
FILM = (
    "a film<cosmos><cosmos_6><cosmos_6><cosmos_4><cosmos_6></cosmos>"
    "<mimi><mimi_7><mimi_11><mimi_9><mimi_17><mimi_6><mimi_17><mimi_2><mimi_15></mimi>"
    "<cosmos><cosmos_14><cosmos_13><cosmos_3><cosmos_2></cosmos>"
)
TALK = "número dos<mimi><mimi_1><mimi_18><mimi_2><mimi_10><mimi_6><mimi_11></mimi>"
SAMPLES = {"train": [TALK, FILM], "val": ["held out<mimi><mimi_0><mimi_12></mimi>"]}


def test_the_energon_export_loads():
    shutil.copytree(GOLDENS / "dataset-format-2", "old")
    expected = [gzip.decompress(parts["txt.gz"]).decode() for parts in stored("old").values()]

    module = AVLMDataModule("old", num_workers=0)

    assert sorted(module.vocabulary.decode(b["tokens"][0]) for b in module.read_split("train")) == sorted(expected)
    assert sum(text.count("<mimi_") for text in expected) == 64


@pytest.mark.slow
@pytest.mark.parametrize("split", SAMPLES)
def test_megatron_reads_the_megatron_export(split):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    folder = GOLDENS / "dataset-format-2-megatron"
    names = json.loads((folder / "vocabulary.json").read_text())

    dataset = IndexedDataset(str(folder / split))

    documents = ["".join(names[token] for token in document) for document in dataset[:]]
    texts = [re.sub("(<0x..>)+", lambda run: bytes.fromhex(re.sub("<0x|>", "", run[0])).decode(), d) for d in documents]
    assert texts == [f"{sample}<end>" for sample in SAMPLES[split]]


def test_the_energon_export_of_format_3_loads_from_all_its_shards():
    shutil.copytree(GOLDENS / "dataset-format-3", "old")

    module = AVLMDataModule("old", num_workers=0)

    assert [module.vocabulary.decode(batch["tokens"][0]) for batch in module.read_split("train")] == SAMPLES["train"]


def test_the_parquet_export_holds_its_ids_and_columns():
    folder = GOLDENS / "dataset-format-2-parquet"

    rows = {split: pq.read_table(folder / f"{split}-00000.parquet").to_pylist() for split in SAMPLES}

    assert {split: [row["spelled"] for row in rows[split]] for split in rows} == SAMPLES
    film = rows["train"][1]
    assert (film["source"], film["text"], film["speaker"], film["end"]) == ("film.mp4", "a film", "ann", 0.533333)
    assert (film["video_ids"], film["mimi_ids"]) == ([6, 6, 4, 6, 14, 13, 3, 2], [7, 1, 9, 7, 6, 7, 2, 5])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("format", ["megatron", "parquet"])
def test_mtk_verifies_it_gives_its_tokens_and_exports_over_it(mtk, format, version):
    shutil.copytree(GOLDENS / f"dataset-format-{version}-{format}", old := Path("out.versions", "0" * 16))
    Path("out").symlink_to(old)
    assert add_media_tokens(byte_tokenizer(), "out") == 4 + 20 + 2 * 10
    put("media/a.wav", speech=4)
    tokenize("media", ["mimi"])

    assert mtk_assets.export("media-mimi", "out", format=format, val_share=0)["train"] == 1

    assert mtk("status", "--verify", old).code == 0
    next(old.glob("train*")).write_bytes(b"")
    assert mtk("status", "--verify", old).code == 1
