"""What a version says of itself, and what it costs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mtk_assets import InputError, read_table
from mtk_assets.core.store import Store
from mtk_assets.sources import partitions
from mtk_assets.tables import heartbeat
from mtk_assets.tables.table import Table
from mtk_assets.tables.verify import verify
from tests.support.rounding import Rounding, draw_ids, write_values
from tests.support.tokenizers import counts

GC = ("gc", "out", "--keep", 1, "--days", 0)


def test_the_digest_changes_with_the_ids_and_not_with_how_they_are_stored(tokenize, monkeypatch):
    wrong = tokenize(Rounding(offset=1)).manifest
    shutil.rmtree("out/cache")
    corrected = tokenize().manifest
    write_values("in/d.wav", [7])
    whole = tokenize().manifest
    monkeypatch.setattr(partitions, "GROUP_SOURCES", 1)
    divided = tokenize().manifest

    assert wrong.recipe == corrected.recipe
    assert len({wrong.digest, corrected.digest, whole.digest}) == 3
    assert (len(whole.partitions), len(divided.partitions)) == (1, 4)
    assert whole.digest == divided.digest == tokenize(out="at-once").manifest.digest


def test_another_folder_replaces_a_table_with_a_warning_that_counts(tokenize, caplog):
    tokenize()
    write_values("other/a.wav", [7])
    shutil.copy("in/b.wav", "other/renamed.wav")

    tokenize(root="other")

    (record,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert f"was the table of {Path('in').absolute()}" in record.message
    assert "It had 3 sources: 1 dropped, 1 replaced" in record.message


def test_a_version_cites_only_checks_of_the_ids_that_it_holds(tokenize, mtk, monkeypatch):
    monkeypatch.setattr("mtk_assets.pipeline.verifier.TIME_SHARE", 0)
    write_values("in/d.wav", range(10))
    write_values("in/e.wav", range(20))
    assert tokenize().manifest.agreement.ids == 170  # the first three, and the last

    os.remove("in/a.wav")
    assert tokenize().manifest.agreement.ids == 120
    for name in "bce":
        os.remove(f"in/{name}.wav")
    tokenize()

    assert "on sources that this version does not hold" in mtk("status", "out").out


@pytest.mark.parametrize("others", [0, 2])
def test_a_job_that_is_paused_over_a_gc_commits_no_version_without_rows(others, tokenize, mtk, monkeypatch):
    tokenize()
    write_values("in/d.wav", [7])
    create = Store.create

    def paused(store, name, data):
        monkeypatch.setattr(Store, "create", create)
        for number in range(others):
            write_values(f"in/{number}.wav", [number])
            tokenize()
        monkeypatch.setattr(heartbeat, "DEAD_SECONDS", 0)
        mtk(*GC)
        create(store, name, data)

    monkeypatch.setattr(Store, "create", paused)
    tokenize()

    assert verify(Table("out"))[1] == {}
    assert len(read_table("out")) == 4 + others


def test_verify_reads_a_partition_once_however_many_versions_have_it(tokenize, monkeypatch):
    monkeypatch.setattr(partitions, "GROUP_SOURCES", 1)
    monkeypatch.setattr("mtk_assets.core.digests.SETTLED_NS", 0)
    for version in range(5):
        write_values(f"in/z{version}.wav", draw_ids(20, version))
        tokenize()
    names, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda store, name: names.append(name) or read(store, name))

    assert verify(Table("out"))[1] == {}
    assert sum("/rows/" in name for name in names) == 8


def test_some_columns_and_sources_can_be_read(tokenize):
    tokenize()

    rows = read_table("out", columns=["ids", "start"], sources=["c.wav", "a.wav"])

    assert rows.columns.tolist() == ["ids", "start"]
    assert [ids[0] for ids in rows.ids] == [0, 2]
    assert read_table("out", columns="source", sources="b.wav").source.tolist() == ["b.wav"]
    with pytest.raises(InputError, match="has no column 'id'"):
        read_table("out", columns=["id"])
    with pytest.raises(InputError, match=r"has no source 'z\.wav'"):
        read_table("out", sources=["z.wav"])


def test_a_table_of_over_two_billion_ids_can_be_read(tokenize, monkeypatch):
    assert tokenize().counts == counts(encoded=3)
    ids = pa.ListArray.from_arrays([0, 2**23], np.zeros(2**23, np.int32))  # which all the parts share
    parts = [pa.table({"source": [f"{-number % 257:03d}"], "index": [0], "ids": ids}) for number in range(257)]
    monkeypatch.setattr(Table, "parts", lambda *_: iter(parts))

    rows = read_table("out")

    assert rows.ids.map(len).sum() > 2**31
    assert rows.source.is_monotonic_increasing
