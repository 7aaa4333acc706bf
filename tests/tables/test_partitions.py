"""A partition is kept only while building it again would give the same, and a fault of the machine takes none of it."""

import errno
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mtk_assets import InputError, read_rejects, read_sources, read_table
from mtk_assets.core import digests
from mtk_assets.sources import corpus, sidecars
from mtk_assets.sources.partitions import WHOLE, Partition
from mtk_assets.sources.source import ReadOptions
from mtk_assets.tables.build import Builder
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import fill_share, update_table
from tests.support.clips import write_wav
from tests.support.layouts import put, tar
from tests.support.rounding import Rounding, write_values
from tests.support.tokenizers import before_reading, counts, fail, producer_of

EIO = OSError(errno.EIO, "Input/output error")


@pytest.fixture(autouse=True)
def _no_file_is_too_fresh_to_remember(monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)


@pytest.fixture
def scans(monkeypatch):
    """The name of each partition, each time that it is scanned."""
    names, scan = [], Partition.scan
    monkeypatch.setattr(Partition, "scan", lambda self, *args: names.append(self.name) or scan(self, *args))
    return names


def shard(number, **columns):
    members = {"a.wav": np.full(50, float(number)).tobytes(), "a.json": json.dumps({"text": "Hello."} | columns)}
    return tar(f"in/{number}.tar", members)


def producer(model=None, **options):
    return replace(producer_of(model or Rounding(), locks_devices=False), options=ReadOptions(**options))


def run(**options):
    return update_table(Table("out"), "in", producer(**options))


def break_stat(monkeypatch, name):
    stat = os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **how: fail(EIO) if Path(str(path)).name == name else stat(path, **how)
    )


def test_another_mtk_reads_the_texts_again_and_encodes_nothing(tokenize, monkeypatch):
    put("in/a.txt", "hello")
    tokenize()
    monkeypatch.setattr(sidecars, "text_of", lambda data, _: data.decode().upper())
    monkeypatch.setattr("mtk_assets.tables.stamps.reader_version", lambda: "newer")

    assert tokenize().counts == counts(reused=3)
    assert read_sources("out").text[0] == "HELLO"


@pytest.mark.parametrize("only_commit", [True, False])
def test_a_reject_that_a_job_has_read_at_last_is_published(only_commit, tokenize):
    tokenize(before_reading(Rounding(), "b.wav", lambda: fail(InputError("b.wav", "is damaged."))))

    fill_share(Table("out"), "in", producer_of(Rounding(), locks_devices=False), WHOLE, retry_rejects=True)

    assert tokenize(only_commit=only_commit).counts == counts(reused=3)


def test_a_job_opens_no_shard_that_is_published(scans):
    shard(0)
    run()
    shard(1)

    assert fill_share(Table("out"), "in", producer(), WHOLE) == counts(encoded=1, reused=1) | {"retry": 0}
    assert scans == ["0.tar", "1.tar"]


@pytest.mark.parametrize("where", [None, "text <> ''"])
@pytest.mark.parametrize("call", ["open", "stat"])
@pytest.mark.parametrize(("name", "content"), [("a.txt", "Hello."), ("a.json", '{"text": "Hello."}')])
def test_a_text_that_meets_an_io_error_is_kept(name, content, call, where, monkeypatch):
    write_values("in/a.wav", range(50))
    put(f"in/{name}", content)
    run(where=where)
    write_values("in/b.wav", range(60))
    put("in/b.txt", "Bye.")
    with monkeypatch.context() as patch:
        if call == "stat":
            break_stat(patch, name)
        else:
            real = sidecars.open_file
            patch.setattr(sidecars, "open_file", lambda path: fail(EIO) if path.endswith(name) else real(path))
        run(where=where)

    assert read_sources("out").text.tolist() == ["Hello.", "Bye."]
    assert f"Input/output error, in {name}" in read_rejects("out").cause[0]
    assert run(where=where).counts == counts(reused=2)


def test_a_manifest_that_meets_an_io_error_is_not_taken_for_another_file(tokenize, monkeypatch):
    put("in/said.tsv", "path\ttext\na.wav\tOne.\nb.wav\tTwo.\nc.wav\tThree.\n")
    tokenize()
    break_stat(monkeypatch, "said.tsv")

    with pytest.raises(OSError, match="Input/output error"):
        tokenize()

    assert read_sources("out").text.tolist() == ["One.", "Two.", "Three."]


@pytest.mark.parametrize("fault", ["stat", "link"])
def test_a_shard_that_is_out_of_reach_keeps_its_rows(fault, monkeypatch):
    shard(0), shard(1)
    run()
    if fault == "stat":
        break_stat(monkeypatch, "1.tar")
    else:
        os.remove("in/1.tar")
        Path("in/1.tar").symlink_to("unmounted/1.tar")

    run()

    assert read_table("out").source.tolist() == ["0.tar/a.wav", "1.tar/a.wav"]


def test_an_io_error_lets_no_source_past_a_new_filter(monkeypatch):
    shard(0, consent=True), shard(1, consent=False)
    run()
    os.utime("in/1.tar")
    monkeypatch.setattr("mtk_assets.sources.layouts.tar.open_file", lambda *_, **__: fail(EIO))

    run(where="consent")

    assert read_table("out").source.tolist() == ["0.tar/a.wav"]


def test_what_a_lost_worker_wrote_is_no_part_of_the_version(tokenize, monkeypatch):
    build = Builder.build

    def build_twice(self, partition, scanned, fill):
        build(self, partition, replace(scanned, sources=scanned.sources[:2]), fill)
        return build(self, partition, scanned, fill)

    monkeypatch.setattr(Builder, "build", build_twice)
    tokenize()

    assert sorted(pd.read_parquet("out/current").source) == ["a.wav", "b.wav", "c.wav"]


def test_a_slow_listing_does_not_undo_what_another_writer_has_published(tokenize, monkeypatch):
    list_folder = corpus.list_folder

    def slow(*args):
        monkeypatch.setattr(corpus, "list_folder", list_folder)
        listed = list_folder(*args)
        write_values("in/d.wav", range(60))
        tokenize()
        return listed

    monkeypatch.setattr(corpus, "list_folder", slow)
    tokenize()

    assert read_table("out").source.tolist() == ["a.wav", "b.wav", "c.wav", "d.wav"]


@pytest.mark.parametrize(("column", "limit"), [("dnsmso", None), ("quality", None), ("dnsmso", 1)])
def test_a_misspelt_column_stops_the_run_at_the_first_shard(column, limit, scans):
    for number in range(3):
        shard(number, dnsmos=3.5)

    with pytest.raises(InputError, match=rf"0\.tar has no column {column}\. It has .*dnsmos.*double quotes"):
        run(where=f"{column} > 3", limit=limit)

    assert scans == ["0.tar"]


@pytest.mark.parametrize("where", ['"score_b" > 3', 'coalesce("score_b", score_a) > 3'])
def test_a_column_of_later_shards_can_be_named_in_double_quotes(where):
    shard(0, score_a=1), shard(1, score_b=4)

    run(where=where)

    assert read_table("out").source.tolist() == ["1.tar/a.wav"]


def test_a_clip_that_has_the_times_of_its_recording_keeps_its_rows_after_an_io_error(loudness, monkeypatch):
    write_wav("in/a.wav", seconds=0.5)
    put("in/clips.jsonl", json.dumps({"audio_filepath": "a.wav", "offset": 30, "duration": 0.5, "text": "Hello."}))
    update_table(Table("out"), "in/clips.jsonl", producer_of(loudness(), locks_devices=False))
    break_stat(monkeypatch, "a.wav")

    update_table(Table("out"), "in/clips.jsonl", producer_of(loudness(), locks_devices=False))

    assert read_rejects("out").retry.all()
    assert read_sources("out")[["source", "text"]].values.tolist() == [["a.wav", "Hello."]]
