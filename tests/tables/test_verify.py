"""Damage on the disk is found, named and mended."""

import errno
import json
from pathlib import Path
from unittest import mock

import pytest

from mtk_assets import InputError, read_table
from mtk_assets.core.store import Store
from mtk_assets.tables.shards import read_metadata
from mtk_assets.tables.table import Table
from tests.support.clips import cut_off, write_wav
from tests.support.rounding import write_values
from tests.support.tokenizers import content, counts, fail


@pytest.fixture
def speech(loudness):
    return loudness


def flip_a_bit(file):
    with file.open("r+b") as opened:
        byte = opened.read()[middle := file.stat().st_size // 2]
        opened.seek(middle)
        opened.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("harm", [flip_a_bit, cut_off, Path.unlink])
@pytest.mark.parametrize(
    "pattern", ["versions/*/rows/*", "versions/*/sources.*/*", "versions/*/rejects.*", "cache/*/*.parquet"]
)
def test_verify_names_a_damaged_file_and_the_next_run_rebuilds_it(pattern, harm, update, mtk):
    update()
    good = content("out")
    assert mtk("status", "--verify", "out")[:2] == (0, "out: 4 of 4 files are as they were written.\n")
    (file,) = Path("out").glob(pattern)
    harm(file)

    found = mtk("status", "--verify", "out")

    assert found.code == 1
    assert file.name in found.out
    assert update().counts == (counts(encoded=3) if pattern.startswith("cache") else counts(reused=3))
    assert content("out") == good
    assert mtk("status", "--verify", "out").code == 0


def test_damaged_shard_metadata_is_found_too(update, mtk):
    run = update()
    cut_off(*Path("out/cache", run.manifest.recipe.digest).glob("*.json"))

    assert "has damaged metadata" in mtk("status", "--verify", "out").out
    assert update().counts == counts(encoded=3)
    assert mtk("status", "--verify", "out").code == 0


def test_a_part_that_is_cut_off_stops_a_reader_and_is_rebuilt_unasked(update):
    update()
    good = content("out")
    part = cut_off(*Path("out/current").iterdir())

    with pytest.raises(InputError, match=f"{part.name}: cannot be read"):
        read_table("out")

    assert update().counts == counts(reused=3)
    assert content("out") == good


def test_a_damaged_shard_never_reaches_a_version(update):
    update()
    flip_a_bit(*Path("out").glob("cache/*/*.parquet"))
    Path("in/a.wav").rename("in/z.wav")
    write_wav("in/d.wav", seed=7)

    assert update().counts == counts(encoded=4)

    update(out="clean")
    assert content("out") == content("clean")
    assert Table("out").versions() == [1, 2]


def test_a_bad_sector_in_an_earlier_recipes_shard_is_found_and_cleared(update, speech, mtk, monkeypatch):
    update(speech(precision="bf16"))
    (shard,), read = Path("out").glob("cache/*/*.parquet"), Store.read
    with monkeypatch.context() as patch:
        bad = OSError(errno.EIO, "Input/output error")
        patch.setattr(Store, "read", lambda store, name: fail(bad) if shard.name in name else read(store, name))
        assert f"{shard.name} cannot be read" in mtk("status", "--verify", "out").out

    update()

    assert not shard.exists()


def test_every_flipped_bit_in_a_shards_metadata_is_found(tokenize):
    shard = f"cache/{tokenize().manifest.recipe.digest}"
    (file,) = Path("out", shard).glob("*.json")
    data = file.read_bytes()

    for place in range(len(data)):
        file.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        assert read_metadata(Store("out"), f"{shard}/{file.stem}") is None


def test_metadata_with_no_checksum_is_compared_with_its_rows(tokenize, mtk):
    (file,) = Path("out/cache", tokenize().manifest.recipe.digest).glob("*.json")
    metadata = json.loads(file.read_text())
    del metadata["sha256"]
    metadata["outcomes"][0]["rows"] += 1
    file.write_text(json.dumps(metadata))

    assert mtk("status", "--verify", "out").code == 1
    assert tokenize().manifest.rows == 3


def test_verify_and_gc_list_the_manifests_no_more_often_for_more_versions(tokenize, mtk):
    def listings_after(versions):
        for number in versions:
            write_values("in/a.wav", [number])
            tokenize()
        with mock.patch.object(Store, "names", autospec=True, side_effect=Store.names) as names:
            assert mtk("status", "--verify", "out").code == mtk("gc", "out", "--dry-run").code == 0
        return sum(call.args[1] == "manifests" for call in names.call_args_list)

    assert listings_after(range(2)) == listings_after(range(2, 6)) > 0
