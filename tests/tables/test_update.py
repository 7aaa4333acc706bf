import errno
import json
import os
import shutil
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

from mtk_assets import InputError, MtkError, WhisperVQ, read_rejects, read_sources, read_table
from mtk_assets.core import digests
from mtk_assets.sources import partitions
from mtk_assets.tables import cache
from mtk_assets.tables.changes import describe_changes
from mtk_assets.tables.table import Table
from tests.support.checkpoints import write_whispervq
from tests.support.clips import cut_off, numbered, write_video, write_wav
from tests.support.rounding import Rounding, write_values
from tests.support.tokenizers import before_reading, counts, fail, ids_by_source


def test_the_table_holds_each_sources_own_ids_and_pandas_reads_it_unaided(update, whispervq_checkpoint):
    write_wav("in/long/talk.wav", seconds=31, seed=9)

    update()

    rows, model = pd.read_parquet("out/current"), WhisperVQ(whispervq_checkpoint)
    names = ["a.wav", "b.wav", "c.wav", "long/talk.wav"]
    assert ids_by_source(rows) == {name: model.encode(f"in/{name}").tolist() for name in names}
    assert rows[rows.source == "long/talk.wav"][["start", "duration"]].values.tolist() == [[0, 30], [30, 1]]
    assert not rows.stand_in.any()


def test_a_second_run_loads_no_model_and_publishes_nothing(update, speech):
    first, model = update(), speech()
    model.load = None
    os.utime("in/a.wav")

    second = update(model)

    assert (first.counts, second.counts) == (counts(encoded=3), counts(reused=3))
    assert second.manifest == first.manifest


def test_adding_a_file_encodes_it_alone_and_links_the_other_partitions(update, monkeypatch):
    monkeypatch.setattr(partitions, "GROUP_SOURCES", 1)
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    first = update().manifest
    write_wav("in/d.wav", seed=7)

    run = update()

    assert run.counts == counts(encoded=1, reused=3)
    assert run.manifest.partitions[:3] == first.partitions
    for name in (name for partition in first.partitions for name in partition.files):
        assert Path("out", run.manifest.folder, name).samefile(Path("out", first.folder, name))
    assert read_table("out").source.tolist() == ["a.wav", "b.wav", "c.wav", "d.wav"]


def test_an_edited_text_makes_a_version_and_encodes_nothing(tokenize, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    Path("in/a.txt").write_text("old")
    first = tokenize().manifest
    Path("in/a.txt").write_text("newer")

    run = tokenize()

    assert (run.counts, read_sources("out").text[0], read_sources("out", 1).text[0]) == (
        counts(reused=3),
        "newer",
        "old",
    )
    assert run.manifest.digest != first.digest
    assert describe_changes(Table("out"), first, run.manifest) == "the text or columns of 1 source edited"


def test_finished_sources_are_saved_while_a_long_one_is_under_way(tokenize, monkeypatch):
    def fault(batch):
        if batch[0].max() == 299:
            monkeypatch.setattr(cache, "SHARD_SECONDS", 0)
        return fail(SystemExit) if batch[0].max() == 499 else batch

    write_values("in/long.wav", range(500))
    with pytest.raises(SystemExit):
        tokenize(Rounding(fault=fault))

    assert tokenize().counts == counts(encoded=1, reused=3)


def test_stand_in_ids_do_not_replace_real_ones(tokenize):
    real = Rounding()
    real.checkpoint = replace(real.checkpoint, stand_in=False)
    tokenize(real)

    with pytest.raises(InputError, match="stand-in ids would replace them"):
        tokenize()


def test_renaming_copying_and_deleting_encode_nothing(update):
    update()
    old = ids_by_source(read_table("out"))
    os.rename("in/a.wav", "in/z [1].wav")
    shutil.copy("in/b.wav", "in/twin.wav")
    os.remove("in/c.wav")

    assert update().counts == counts(reused=3)
    assert ids_by_source(read_table("out")) == {
        "z [1].wav": old["a.wav"],
        "b.wav": old["b.wav"],
        "twin.wav": old["b.wav"],
    }


def test_a_new_checkpoint_encodes_all_and_the_old_one_costs_nothing(update, speech):
    update()
    old = read_table("out")

    assert update(speech(checkpoint=write_whispervq(Path("other"), salt="other"))).counts == counts(encoded=3)
    new = read_table("out")
    assert ids_by_source(new) != ids_by_source(old)
    assert set(new.recipe).isdisjoint(old.recipe)
    pd.testing.assert_frame_equal(read_table("out", version=1), old)

    assert update().counts == counts(reused=3)
    pd.testing.assert_frame_equal(read_table("out"), old)


def test_the_paths_share_a_recipe_only_in_fp32(speech):
    recipes = [speech(path=path, precision=p).recipe.digest for p in ("fp32", "bf16") for path in ("fast", "reference")]

    assert recipes[0] == recipes[1]
    assert len(set(recipes)) == 3


def test_bad_files_become_rejects_and_the_run_goes_on(update):
    Path("in/empty.wav").touch()
    Path("in/text.mp3").write_text("not sound")
    cut_off(write_wav("in/cut.wav", seconds=70))
    soundfile.write("in/nan.wav", np.array([0.1, np.nan]), 16000, subtype="FLOAT")
    os.mkfifo("in/pipe.wav")
    Path("in/gone.wav").symlink_to("nowhere")
    write_video("in/silent.mp4", numbered(3))

    assert update().counts == counts(encoded=3, skipped=1, rejected=6)

    causes = dict(pd.read_parquet("out/rejects.parquet")[["source", "cause"]].values)
    expected = {"cut": "cut off", "empty": "is empty", "gone": "No such file", "nan": "not finite"}
    expected |= {"pipe": "not a regular file", "text": "not media"}
    assert {Path(name).stem: expected[Path(name).stem] in cause for name, cause in causes.items()} == dict.fromkeys(
        expected, True
    )
    assert read_table("out").source.tolist() == ["a.wav", "b.wav", "c.wav"]


def test_a_reject_is_tried_again_only_by_another_decoder(update, speech, monkeypatch):
    Path("in/bad.wav").write_text("not sound")
    update()
    tried = []

    update(before_reading(speech(), "bad.wav", lambda: tried.append("same")))
    monkeypatch.setattr("mtk_assets.media.limits.RULES", "newer")
    update(before_reading(speech(), "bad.wav", lambda: tried.append("newer")))

    assert tried == ["newer"]


def test_an_io_error_keeps_the_earlier_rows_and_is_tried_again(update, speech):
    update()
    old = ids_by_source(read_table("out"))
    write_wav("in/a.wav", seed=8)

    run = update(before_reading(speech(), "a.wav", lambda: fail(OSError(errno.EIO, "Input/output error"))))

    assert run.counts == counts(reused=2, rejected=1)
    assert read_rejects("out").retry.tolist() == [True]
    assert ids_by_source(read_table("out")) == old
    assert update().counts == counts(encoded=1, reused=2)


@pytest.mark.parametrize("call", ["scandir", "stat"])
def test_a_folder_that_cannot_be_listed_keeps_its_rows(call, update, monkeypatch):
    write_wav("in/locked/d.wav", seed=5)
    update()
    real, stale = getattr(os, call), OSError(errno.ESTALE, "Stale file handle")
    monkeypatch.setattr(
        os, call, lambda path, **how: fail(stale) if str(path).endswith("locked") else real(path, **how)
    )

    update()

    assert "locked/d.wav" in read_table("out").source.tolist()
    assert read_rejects("out").source.tolist() == ["locked", "locked/d.wav"]


def test_ids_are_never_filed_under_the_digest_of_other_content(update, speech):
    run = update(before_reading(speech(), "b.wav", lambda: write_wav("in/b.wav", seconds=2, seed=8)))

    assert run.counts == counts(encoded=2, rejected=1)
    assert "changed while it was read" in read_rejects("out").cause[0]


def test_a_checkpoint_that_is_replaced_before_it_loads_stops_the_run(update, speech):
    model = speech(checkpoint=write_whispervq(Path("weights")))
    write_whispervq(Path("weights"), salt="new")

    with pytest.raises(MtkError, match="changed while it was in use"):
        update(model)


def test_a_run_that_dies_keeps_its_closed_shards(update, speech, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_IDS", 1)
    for name in "de":
        write_wav(f"in/{name}.wav", seconds=29.9, seed=ord(name))
    write_wav("in/f.wav", seed=6)

    with pytest.raises(SystemExit):
        update(before_reading(speech(), "f.wav", lambda: fail(SystemExit)))

    assert Table("out").versions() == []
    assert update().counts == counts(encoded=2, reused=4)


def test_a_writer_that_loses_the_commit_plans_again(update, speech):
    def other_writer():
        write_wav("in/d.wav", seed=5)
        update(locks_devices=False)  # as on another host

    run = update(before_reading(speech(), "c.wav", other_writer))

    assert run.manifest.rows == 4
    assert len(list(Path("out/versions").iterdir())) == len(Table("out").versions())
    assert sorted(pd.read_parquet("out/current").source) == ["a.wav", "b.wav", "c.wav", "d.wav"]


def test_losing_many_sources_needs_consent_but_moving_them_does_not(update):
    for number in range(11):
        write_wav(f"in/mount/{number}.wav", seconds=0.05, seed=10 + number)
    update()
    os.rename("in/mount", "in/moved")
    assert update().counts == counts(reused=14)
    shutil.rmtree("in/moved")

    with pytest.raises(InputError, match=r"11 of the table's 14 sources are gone.*--allow-shrink"):
        update()

    assert len(read_table("out")) == 14
    assert update(allow_shrink=True).manifest.rows == 3


def test_a_table_with_no_rows_still_has_its_columns(update):
    shutil.rmtree("in")
    write_video("in/silent.mp4", numbered(3))

    assert update().counts == counts(skipped=1)
    assert {"source", "digest", "start", "ids"} <= set(pd.read_parquet("out/current").columns)


def test_a_table_can_live_at_a_url(update):
    url = f"memory://{uuid.uuid4().hex}/table"
    update(), update(out=url)
    write_wav("in/d.wav", seed=7)
    update()

    assert update(out=url).counts == counts(encoded=1, reused=3)
    pd.testing.assert_frame_equal(read_table(url), read_table("out"))


def test_what_cannot_be_read_as_a_table_is_explained(update):
    update()
    with pytest.raises(InputError, match="holds no published table"):
        read_table("in")
    with pytest.raises(InputError, match="has no version 2"):
        read_table("out", version=2)

    manifest = Path("out/manifests/000001.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade mtk"):
        read_table("out")


def test_rejects_are_tried_again_on_request_and_the_new_outcome_stands(tokenize, mtk):
    for cause in ("is cut off.", "is damaged."):
        tokenize(before_reading(Rounding(), "b.wav", partial(fail, InputError("b.wav", cause))), retry_rejects=True)
        mtk("gc", "out")
        assert tokenize().counts == counts(reused=2, rejected=1)
        assert read_rejects("out").cause.tolist() == [cause]

    assert tokenize(retry_rejects=True).counts == counts(encoded=1, reused=2)
    assert tokenize().counts == counts(reused=3)
