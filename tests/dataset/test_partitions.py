"""An export follows its tables' partitions: they change no sample, and only those that changed are read."""

import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mtk_assets
from mtk_assets.dataset.export import shards
from mtk_assets.dataset.export.tables import InputPartition
from mtk_assets.dataset.format import read_info
from mtk_assets.errors import InputError
from mtk_assets.sources import partitions
from tests.support.corpora import Planned, files, put, stored, tokenize, write_tar


@pytest.fixture
def add_tar(monkeypatch):
    """Adds a tar to the corpus and tokenizes it. It takes each member's columns by its content."""
    monkeypatch.setattr(shards, "GROUP_SOURCES", 8)
    monkeypatch.setattr(
        Planned, "plan", lambda _, source: {"speech": 5, "speech_start": 0.0, "seed": list(source.digest.encode())}
    )

    def add(**tars):
        Path("media").mkdir(exist_ok=True)
        for name, members in tars.items():
            parts = {key: {"wav": key.encode(), "json": json.dumps(own).encode()} for key, own in members.items()}
            write_tar(f"media/{name}.tar", parts)
        tokenize("media", ["speech"])

    return add


def clips(prefix, count=8, **columns):
    return {f"{prefix}{n}": {"text": f"{prefix} {n}", **columns} for n in range(count)}


def run(out="out", format="parquet", val_share=0, **settings):
    return mtk_assets.export("media-speech", out, format=format, val_share=val_share, **settings)


def rows(folder="out"):
    found = [row for shard in Path(folder).glob("*.parquet") for row in pq.read_table(shard).to_pylist()]
    return sorted(found, key=lambda row: row["key"])


@pytest.mark.parametrize("format", ["energon", "parquet"])
def test_one_more_tar_opens_that_tar_alone_and_gives_the_bytes_of_a_fresh_export(add_tar, monkeypatch, format):
    add_tar(**{name: clips(name) for name in "bcdef"})
    run(format=format)
    add_tar(a=clips("a"))
    opened = set()
    monkeypatch.setattr(
        InputPartition, "entries", lambda self, real=InputPartition.entries: opened.add(self.stored.name) or real(self)
    )

    summary = run(format=format)

    assert (summary["sources"], summary["shards"]) == (48, 6)
    assert opened == {"a.tar"}
    assert sum(Path("out", name).stat().st_nlink == 2 for name in read_info("out").shards) == 5
    run("fresh", format=format)
    assert files("out") == files("fresh")


def test_val_and_small_tars_share_shards(add_tar):
    add_tar(**{name: clips(name) for name in "abcdefgh"}, **{f"small{n}": clips(f"s{n}-", 1) for n in range(16)})

    summary = run(val_share=0.2)

    names = list(read_info("out").shards)
    assert summary["train"] + summary["val"] == len(rows()) == 80
    assert (
        sum(name.startswith("val") for name in names) <= 5 < 8 <= sum(name.startswith("train") for name in names) < 20
    )


def test_a_copy_in_another_tar_counts_once_and_stays_when_the_first_goes(add_tar):
    add_tar(a=clips("a") | {"copy": {}}, b=clips("b") | {"copy": {"text": "only here"}}, c=clips("c"))

    assert run()["duplicates"] == 1
    assert [(row["source"], row["text"]) for row in rows() if "copy" in row["source"]] == [
        ("a.tar/copy.wav", "only here")
    ]

    add_tar(b=clips("b") | {"copy": {"text": "edited"}})
    run()
    assert [row["text"] for row in rows() if "copy" in row["source"]] == ["edited"]

    add_tar(a=clips("a"))
    assert run()["duplicates"] == 0
    assert [row["source"] for row in rows() if "copy" in row["source"]] == ["b.tar/copy.wav"]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_partitions_change_no_sample(monkeypatch, seed):
    draw = random.Random(seed)
    for n in range(16):
        for suffix in draw.sample(["mp4", "mov", "wav", "flac"], 2):
            content = draw.randrange(8)  # so that there are copies
            is_video = suffix in ("mp4", "mov")
            speech = 6 * (content % 2 or not is_video)
            put(f"media/{n}.{suffix}", chunks=2 * is_video, speech=speech, seed=f"{content} {n % 3}")
        Path(f"media/{n}.txt").write_text(f"text {n}")

    def samples(out):
        tables = [table.store.location for table in tokenize("media").values()]
        summary = mtk_assets.export(tables, out, format="parquet", val_share=0.3, where="text != 'text 3'")
        for table in tables:
            shutil.rmtree(table)
        return rows(out), {name: summary[name] for name in summary.keys() - {"shards", "digest", "folder"}}

    whole = samples("whole")
    monkeypatch.setattr(partitions, "GROUP_SOURCES", 2)
    monkeypatch.setattr(shards, "GROUP_SOURCES", 4)

    assert samples("divided") == whole
    assert len(read_info("divided").shards) > 2
    assert whole[1]["duplicates"]


def test_a_damaged_survey_is_made_again(add_tar):
    add_tar(a=clips("a"), b=clips("a"))
    before = run()
    for summary in Path("out.versions/.survey").iterdir():
        summary.write_bytes(summary.read_bytes()[:-16])

    assert run() == before | {"reused": True}


def test_a_column_has_one_type_in_every_tar(add_tar):
    add_tar(a=clips("a", speaker=19, mos=3), b=clips("b", speaker="x7", mos=3.5, tags={"mood": "calm"}), c=clips("c"))

    run()
    chosen = run("chosen", where="speaker = 'x7' AND tags.mood = 'calm'")

    (schema,) = {pq.read_schema(shard) for shard in Path("out").glob("*.parquet")}
    assert [schema.field(name).type for name in ("speaker", "mos")] == [pa.string(), pa.float64()]
    assert {row["speaker"] for row in rows()} == {"19", "x7", None}
    assert (chosen["sources"], chosen["left_out"]) == (8, 16)


def test_keys_that_few_sources_have_share_one_column(add_tar):
    add_tar(a={f"k{n}": {"lang": "en", f"own{n}": n, "scores": {f"own{n}": n}} for n in range(210)})

    run()

    row = next(row for row in rows() if row["source"] == "a.tar/k7.wav")
    assert (row["lang"], row["scores"], row["other_columns"], len(row)) == ("en", '{"own7": 7}', '{"own7": 7}', 11)
    assert run(where="own7 = 7")["sources"] == 1


def test_a_group_in_two_splits_is_found_across_tars(add_tar):
    add_tar(a=clips("a", speaker=1, split="train"), b=clips("b", speaker=1, split="test"))

    with pytest.raises(InputError, match="puts the speaker '1' in both test and train"):
        run(split_column="split", group_by="speaker")


def test_megatron_holds_every_tar_in_one_file_for_each_split(add_tar, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SAMPLES", 3)
    add_tar(**{name: clips(name) for name in "abc"})

    summary = run(format="megatron", val_share=0.4)

    assert list(read_info("out").shards) == ["train.bin", "val.bin"]
    assert (summary["train"] + summary["val"], summary["speech_ids"]) == (24, 120)


def test_a_text_that_could_not_be_read_stops_an_export_unless_it_wants_none():
    put("media/a.wav", speech=4)
    Path("media/a.txt").write_bytes(b"caf\xe9")
    tokenize("media", ["speech"], allow_missing_text=True)
    shutil.rmtree("media")

    with pytest.raises(InputError, match=r"a\.txt: is not UTF-8.*--no-text"):
        run(format="energon")
    run(format="energon", text=False)
    assert len(stored("out")) == 1
