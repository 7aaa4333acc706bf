"""An export reuses only what is unchanged and sound, and is never published after Ctrl-C."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from megatron.energon import BaseWebdatasetFactory

import mtk_assets
from mtk_assets.dataset.export import shards
from mtk_assets.dataset.format import read_info
from mtk_assets.dataset.versions import INFO, META
from tests.support.corpora import Planned, files, put, stored_windows, tokenize
from tests.support.weights import GOLDENS


def run(out="out", **settings):
    return mtk_assets.export("media-speech", out, val_share=0, **settings)


def add(*names):
    for name in names:
        put(f"media/{name}.wav", speech=5)
    tokenize("media", ["speech"])


def flip(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("harm", [os.remove, flip])
@pytest.mark.parametrize("format", ["energon", "megatron", "parquet"])
def test_harm_to_any_file_is_found_and_repaired(mtk, format, harm):
    add("a")
    run(format=format)
    before = files("out")
    assert mtk("status", "--verify", "out").code == 0

    for name in before:
        harm(f"out/{name}")
        found = mtk("status", "--verify", "out")

        assert (found.code, name in found.out) == (1, True)
        assert not run(format=format)["reused"]
        assert files("out") == before
    assert run(format=format)["reused"]


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 600)])
def test_one_shard_of_several_is_repaired_and_a_users_files_stay(monkeypatch, harm):
    monkeypatch.setattr(shards, "SHARD_SAMPLES", 4)
    add(*range(10))
    run()
    Path("out/.nv-meta/mine.yaml").write_text("my own split")
    before = files("out")

    harm("out/train-00000-0001.tar")

    assert not run()["reused"]
    assert files("out") == before


def test_verify_finds_the_projects_dataset_and_takes_one_of_the_first_release(mtk):
    shutil.copytree(GOLDENS / "format-1", ".", symlinks=True, dirs_exist_ok=True)
    Path("mtk.toml").write_text('[training]\nout = "dataset"')
    assert "9 of 9 files" in mtk("status", "--verify").out

    flip("dataset/train-00000.tar")
    os.remove("dataset/.nv-meta/split.yaml")
    found = mtk("status", "--verify")

    assert found.code == 1
    assert "train-00000.tar is damaged.\n  .nv-meta/split.yaml is missing." in found.out


def test_corrected_ids_reach_the_next_export(monkeypatch):
    add("a")
    run()
    shutil.rmtree("media-speech")
    monkeypatch.setattr(Planned, "rows", lambda *_: [{"start": 0.0, "duration": 0.2, "ids": [1, 2, 3, 4, 5]}])
    add()

    assert not run()["reused"]
    assert stored_windows("out")[0].ids["speech"].tolist() == [1, 2, 3, 4, 5]


def test_a_file_that_rots_and_keeps_its_time_is_repaired_once_it_has_been_found(mtk):
    add("a")
    run(format="parquet")
    before = files("out")
    flip("out/train-00000.parquet")
    os.utime("out/train-00000.parquet", (0, 0))

    assert mtk("status", "--verify", "out").code == 1

    assert not run(format="parquet")["reused"]
    assert files("out") == before


def test_the_index_is_the_one_that_energon_would_write(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SAMPLES", 4)
    add(*range(10))
    run()
    assert not Path("out/.nv-meta/index.sqlite").exists()
    run(index=True)
    names = list(read_info("out").shards)
    os.mkdir("theirs")
    for name in names:
        shutil.copy(f"out/{name}", "theirs")
    patterns = [(split, f"{split}-.*") for split in ("train", "val", "test")]
    BaseWebdatasetFactory.prepare_dataset(Path("theirs").absolute(), names, split_parts_patterns=patterns, workers=1)

    def rows(folder):
        with closing(sqlite3.connect(f"{folder}/.nv-meta/index.sqlite")) as index:
            return sorted(index.iterdump())

    ours, theirs = files("out"), files("theirs")
    assert len(names) > 1
    assert rows("out") == rows("theirs")
    assert [name for name in theirs if theirs[name] != ours[name] and "index." not in name] == [
        f"{META}/split.yaml"
    ]  # Energon abbreviates the names


def test_shards_of_short_clips_stay_under_their_size(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    add(*range(100))

    run()

    sizes = [shard.bytes for shard in read_info("out").shards.values()]
    assert 40_000 < sum(sizes) / len(sizes) < 110_000


def test_ctrl_c_stops_an_export_even_if_a_library_swallows_it(mtk, monkeypatch):
    def swallowing(*arguments, real=shards.windows):
        with suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    add("a")
    monkeypatch.setattr(shards, "windows", swallowing)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        result = mtk("dataset", "export", "--table", "media-speech", "--out", "out", "--val-share", 0)
    finally:
        restored = signal.signal(signal.SIGINT, before)

    assert (result.code, restored) == (130, signal.default_int_handler)
    assert not Path("out", INFO).exists()
    assert sorted(os.listdir("out.versions")) == [".lock", ".survey"]
