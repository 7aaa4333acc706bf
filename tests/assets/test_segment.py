from pathlib import Path

import dagster as dg
import pytest

from mtk_assets import InputError, read_sources
from mtk_assets.assets.factory import AssetFactory
from mtk_assets.assets.scope import TOP_LEVEL
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from tests.support.talks import write_talk

CLIPS, SOURCES, TOKENS = (dg.AssetKey(["talks", name]) for name in ("clips", "audio_sources", "whispervq_tokens"))


@pytest.fixture
def config(whispervq_checkpoint):
    write_talk("raw/a.wav")
    speech = {"sources": "clips.jsonl", "checkpoint": whispervq_checkpoint, "deps": ["downloads"]}
    talks = {"segment": {"sources": "raw"}, "speech": speech}
    return load_config({"segment": {"asr": "none"}, "automation": {"settle_seconds": 0}, "corpus": {"talks": talks}})


def test_one_setting_puts_the_clips_before_the_sources_and_a_new_recording_makes_them_stale(config):
    factory = AssetFactory(config, TOP_LEVEL)
    deps, before = {asset.key: asset.dependency_keys for asset in factory.assets()}, factory.fingerprints()
    write_talk("raw/b.wav")

    assert (set(deps[CLIPS]), set(deps[SOURCES])) == ({dg.AssetKey("downloads")}, {CLIPS})
    assert [key for key, value in factory.fingerprints().items() if value != before[key]] == [CLIPS]


def test_the_clips_need_a_manifest_to_go_to():
    config = load_config({"segment": {"sources": "raw"}, "mimi": {"sources": "raw"}})

    with pytest.raises(InputError, match="have no place to go"):
        AssetFactory(config, TOP_LEVEL).assets()


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[SOURCES, TOKENS], [CLIPS, SOURCES, TOKENS]])
def test_the_tokens_follow_the_recordings_and_the_corrections_whatever_is_selected(keys, config):
    job = build_definitions(lambda: config).resolve_implicit_global_asset_job_def()
    with dg.DagsterInstance.ephemeral() as instance:
        job.execute_in_process(instance=instance, asset_selection=keys)
        Path("clips.jsonl").write_text(Path("clips.jsonl").read_text().replace('"asr"', '"text": "Mine.", "asr"'))
        write_talk("raw/b.wav", [1])
        job.execute_in_process(instance=instance, asset_selection=keys)
        shown = instance.get_latest_materialization_event(CLIPS).asset_materialization.metadata

    assert list(read_sources("mtk-data/talks/whispervq_tokens").text) == ["Mine.", "Mine.", ""]
    assert (shown["dagster/row_count"].value, shown["new"].value) == (3, 1)
