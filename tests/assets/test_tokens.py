"""The UI never disagrees with the disk."""

import tarfile
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.definitions.data_version import extract_data_provenance_from_entry

from mtk_assets.assets.metadata import table_metadata
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.models.whispervq.model import FastEncoder
from mtk_assets.sources import partitions
from mtk_assets.tables.table import Table
from mtk_resources import Storage
from tests.support.clips import write_wav
from tests.support.corpora import stored_windows
from tests.support.staleness import sync_statuses

TOKENS, SWEEP, DATASET = "whispervq_tokens", "token_parity_report", "energon_dataset"
TABLE = f"out/{TOKENS}"


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def job(whispervq_checkpoint):
    write_wav("in/a.wav", seconds=0.3)
    speech = {"sources": "in", "checkpoint": whispervq_checkpoint}

    def make(**sections):
        config = load_config({"storage": {"root": "out"}, "speech": speech, "training": {"val_share": 0}} | sections)
        return build_definitions(lambda: config).resolve_implicit_global_asset_job_def()

    return make


@pytest.fixture
def materialize(job, instance):
    def run(*keys, run_config=None, **sections):
        selection = list(map(dg.AssetKey, keys))
        return job(**sections).execute_in_process(run_config, instance, asset_selection=selection, raise_on_error=False)

    return run


def checks(result):
    return {check.check_name: check.passed for check in result.get_asset_check_evaluations()}


@pytest.mark.parametrize("key", [SWEEP, DATASET])
def test_a_table_that_another_asset_builds_is_recorded_with_its_checks(key, job, materialize, instance):
    result = materialize(key)

    table, own = (instance.get_latest_materialization_event(dg.AssetKey(name)) for name in (TOKENS, key))
    digest = Table(TABLE).manifest().digest
    assert table.asset_materialization.tags["dagster/data_version"] == digest
    assert table.asset_materialization.metadata["dagster/row_count"].value == 1
    assert checks(result).items() > {("matches_reference", True), ("rejected_share", True)}
    assert extract_data_provenance_from_entry(own).input_data_versions[dg.AssetKey(TOKENS)].value == digest
    assert sync_statuses(instance, job().asset_layer.asset_graph.assets_defs, [TOKENS, key]) == ["FRESH"] * 2


def test_a_table_that_another_asset_finds_as_the_ui_shows_it_is_not_recorded_again(materialize):
    def made(key):
        return [event.asset_key.to_user_string() for event in materialize(key).get_asset_materialization_events()]

    materialize(TOKENS)
    assert made(DATASET) == [DATASET]
    write_wav("in/b.wav", seed=1)
    assert made(DATASET) == [TOKENS, DATASET]


def test_an_asset_that_is_called_as_a_function_remembers_nothing(job):
    asset = job().asset_layer.get(dg.AssetKey("audio_sources")).assets_def

    def count():
        return asset(dg.build_asset_context(), storage=Storage(root="out")).metadata["dagster/row_count"]

    first = count()
    write_wav("in/b.wav")

    assert (first, count()) == (1, 2)


def test_the_sweep_publishes_no_version(materialize):
    materialize(TOKENS)
    write_wav("in/b.wav", seed=1)

    assert checks(materialize(SWEEP)) == {"ids_agree": True}
    assert Table(TABLE).versions() == [1]


@pytest.mark.parametrize("keys", [[TOKENS], [DATASET], [TOKENS, DATASET], [SWEEP, DATASET]])
def test_too_many_rejects_fail_the_run_and_publish_no_dataset(keys, materialize):
    Path("in/broken.wav").touch()

    result = materialize(*keys)

    assert not result.success
    assert checks(result).items() >= {("matches_reference", True), ("rejected_share", False)}
    assert (Table(TABLE).manifest().rows, Path("out", DATASET).exists()) == (1, False)


def test_a_mismatch_under_another_asset_fails_the_tables_own_check(materialize, monkeypatch):
    embed = FastEncoder._embed
    monkeypatch.setattr(FastEncoder, "_embed", lambda *args: embed(*args) * 1.01)

    result = materialize(DATASET)

    (check,) = result.get_asset_check_evaluations()
    assert (result.success, check.asset_key.path, check.passed) == (False, [TOKENS], False)


def test_a_run_exports_the_version_that_it_checked(materialize, monkeypatch):
    def then_a_file_arrives(*args):
        write_wav("in/late.wav", seed=1)
        return table_metadata(*args)

    monkeypatch.setattr("mtk_assets.assets.tokens.table_metadata", then_a_file_arrives)

    result = materialize(TOKENS, DATASET)

    assert (result.success, len(result.get_asset_check_evaluations()), Table(TABLE).versions()) == (True, 3, [1])


def test_only_the_table_reads_every_shard(materialize, monkeypatch):
    for number in range(6):
        with tarfile.open(f"in/{number}.tar", "w") as tar:
            tar.add(write_wav("clip.wav", seconds=0.3, seed=number), "clip.wav")
    Path("in/a.wav").unlink()
    opened, index = [], partitions.index_shard
    monkeypatch.setattr(partitions, "index_shard", lambda *args: opened.append(args[-1]) or index(*args))

    (listed,) = materialize("audio_sources").get_asset_materialization_events()
    assert (listed.materialization.metadata["shards"].value, opened) == (6, [])

    assert materialize("whispervq_reference_ids").success
    assert len(opened) == 4  # the size of the sample


def test_an_edited_text_reaches_the_dataset_and_encodes_nothing(materialize):
    Path("in/a.txt").write_text("first")
    materialize(DATASET)
    Path("in/a.txt").write_text("second")

    table, _ = materialize(DATASET).get_asset_materialization_events()

    assert table.materialization.metadata["encoded"].value == 0
    assert [window.text for window in stored_windows(f"out/{DATASET}")] == ["second"]


def test_a_launchpad_from_before_an_edit_is_refused_and_an_override_is_logged(job, materialize, caplog):
    loaded = job().resource_defs["storage"].config_schema.as_field().default_value
    filled = {"resources": {"storage": {"config": dict(loaded)}}}

    stale = materialize("audio_sources", run_config=filled, storage={"root": "moved"})

    (failure,) = stale.get_step_failure_events()
    said = failure.step_failure_data.user_failure_data.description
    assert f"storage.root is '{Path('out').absolute()}' in this run, and '{Path('moved').absolute()}' in the" in said
    filled["resources"]["storage"]["config"]["root"] = "elsewhere"
    assert materialize("audio_sources", run_config=filled).success
    assert "storage.root is 'elsewhere' in this run" in caplog.text
