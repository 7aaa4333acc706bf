import json
import threading
from pathlib import Path

import dagster as dg
import numpy as np
import pytest

from mtk_assets import read_table
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO
from mtk_assets.models.cosmos import frame_sets
from mtk_assets.models.cosmos.decoder import Decoder
from mtk_assets.models.whispervq.model import FastEncoder
from mtk_assets.sources.isolated import decode
from mtk_assets.tables.table import Table
from tests.support.clips import noise, tone, write_video, write_wav

VIDEO = ["cosmos_checkpoint", "video_sources", "frame_sets", "cosmos_tokens"]
SPEECH = ["whispervq_checkpoint", "audio_sources", "whispervq_tokens", "whispervq_reference_ids"]


@pytest.fixture
def materialize(cosmos_checkpoint, whispervq_checkpoint):
    write_video("in/clip.mkv", noise(10), rate=25, sound=tone(0.4, 48000))
    write_wav("in/talk.wav")
    config = load_config(
        {
            "storage": {"root": "out"},
            "video": {"sources": "in", "checkpoint": cosmos_checkpoint},
            "speech": {"sources": "in", "checkpoint": whispervq_checkpoint, "reference_sample": 2},
        }
    )
    defs = build_definitions(lambda: config)
    return lambda *keys: dg.materialize(defs.assets, resources=defs.resources, selection=keys, raise_on_error=False)


def data_versions(result):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {event.asset_key.to_user_string(): event.tags["dagster/data_version"] for event in events}


@pytest.mark.slow
@pytest.mark.parametrize("key", VIDEO + SPEECH)
def test_each_asset_works_with_nothing_materialized(key, materialize):
    result = materialize(key)

    assert list(data_versions(result)) == [key]
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True, True] * key.endswith("_tokens")


@pytest.mark.slow
def test_data_versions_follow_content(materialize):
    first = data_versions(materialize(*VIDEO, *SPEECH))
    write_wav("in/talk.wav", seed=1)

    second = data_versions(materialize(*VIDEO, *SPEECH))

    assert {key for key in VIDEO + SPEECH if first[key] != second[key]} == set(SPEECH[1:])


def test_frame_sets_describe_the_chunks_that_are_encoded(materialize):
    materialize("frame_sets", "cosmos_tokens")

    sets, tokens = read_table("out/frame_sets"), read_table("out/cosmos_tokens")

    assert sets[["source", "start", "duration"]].equals(tokens[["source", "start", "duration"]])
    np.testing.assert_allclose(sets.frame_times[0] - sets.start[0], np.array([0, 1, 2, 2, 3, 4, 5, 6]) / 25)


def test_a_table_shows_what_it_holds_and_a_rerun_loads_no_decoder(materialize, monkeypatch):
    def shown(key):
        (event,) = materialize(key).get_asset_materialization_events()
        return {name: entry.value for name, entry in event.materialization.metadata.items()}

    first = shown("cosmos_tokens")
    monkeypatch.setattr(Decoder, "__init__", None)

    rows = read_table("out/cosmos_tokens")
    assert round(first["codebook_share"] * 64_000) == len(np.unique(np.concatenate(rows.ids.tolist())))
    assert [column.name for column in first["dagster/column_schema"].columns] == list(rows.columns)
    assert (first["dagster/row_count"], first["rows_per_second"] > 0) == (2, True)
    assert shown("cosmos_tokens")["psnr_db"] == first["psnr_db"]
    assert "data:image/jpeg" in shown("frame_sets")["contact_sheet"]


def test_every_asset_describes_itself():
    specs = build_definitions(lambda: load_config(DEMO)).resolve_all_asset_specs()

    assert len(specs) == 20
    assert [
        s.key for s in specs if not (s.description and s.kinds and s.code_version and s.group_name != "default")
    ] == []


def test_reference_ids_are_the_tables_and_follow_the_sources(materialize):
    Path("in/broken.wav").write_text("not sound")
    materialize("whispervq_reference_ids")
    Path("in/talk.wav").rename("in/renamed.wav")

    materialize("whispervq_tokens", "whispervq_reference_ids")

    files = {path.stem: json.loads(path.read_text()) for path in Path("out/whispervq_reference_ids/ids").iterdir()}
    rows = read_table("out/whispervq_tokens")
    assert files == {row.source: {"count": len(row.ids), "ids": row.ids.tolist()} for row in rows.itertuples()}


def test_reference_ids_take_the_longest_name_and_leave_other_files_alone(materialize):
    write_wav(f"in/{'é' * 124}.wav", seed=3)
    Path("in/talk.wav").unlink()
    notes = write_wav("out/whispervq_reference_ids/ids/mine.wav")

    assert materialize("whispervq_reference_ids").success

    assert len(list(notes.parent.glob("éé*.json"))) == 1
    assert notes.exists()


def test_frame_sets_are_planned_by_several_decoders_at_once(materialize, monkeypatch):
    write_video("in/other.mkv", noise(9), rate=25)
    both = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(frame_sets, "usable_cpus", lambda: 2)
    monkeypatch.setattr(frame_sets, "decode", lambda *args: (both.wait(), decode(*args))[1])

    assert materialize("frame_sets").success


def test_a_mismatch_fails_the_blocking_check_and_records_no_materialization(materialize, monkeypatch):
    embed = FastEncoder._embed
    monkeypatch.setattr(FastEncoder, "_embed", lambda *args: embed(*args) * 1.01)

    result = materialize("whispervq_tokens")

    (check,) = result.get_asset_check_evaluations()
    assert (check.check_name, check.passed, check.blocking) == ("matches_reference", False, True)
    assert (result.success, data_versions(result), Table("out/whispervq_tokens").versions()) == (False, {}, [])


def test_a_group_with_no_sources_is_left_out():
    graph = build_definitions(lambda: load_config({"speech": {"sources": "in"}})).resolve_asset_graph()

    keys = {key.to_user_string() for key in graph.get_all_asset_keys()}
    assert keys >= set(SPEECH)
    assert keys.isdisjoint(VIDEO)
