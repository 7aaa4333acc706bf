import re
from pathlib import Path

import dagster as dg
import pytest
import soundfile

from mtk_assets import read_table
from mtk_assets.cli.demo import for_samples
from mtk_assets.config import load_config
from mtk_assets.demo import config_or_demo
from mtk_assets.samples import SAMPLES
from tests.support.clips import write_wav
from tests.support.hub import hub_server, put_in_hub_cache


@pytest.mark.slow
def test_a_users_folder_runs_through_dagster_on_labelled_stand_ins(mtk, monkeypatch):
    write_wav('my "talks"/a.wav')

    result = mtk("demo", "--media", 'my "talks"', "--stand-ins")

    assert result.code == 0
    assert "Using stand-in weights: random weights, since openai/whisper-base could not be fetched" in result.err
    settings = Path(re.search(r"MTK_CONFIG='(.*mtk\.toml)'", result.out)[1])
    assert read_table(f"{load_config(settings).storage.root}/whispervq_tokens").stand_in.tolist() == [True]
    with dg.DagsterInstance.from_config(".dagster") as instance:
        assert [run.is_success for run in instance.get_runs()] == [True]

    monkeypatch.setenv("MTK_CONFIG", str(settings))
    status = mtk("status").out
    assert "The video group is off" in status
    assert re.search(r"1 row, 13 ids\n.*weights  stand-in .*13 of 13 ids equal", status, re.DOTALL)


def test_a_users_folder_takes_the_published_checkpoints_and_says_so_once(mtk):
    write_wav("talks/a.wav")

    result = mtk("demo", "--media", "talks")

    assert result.code == 2
    assert result.err.count("zai-org/GLM-TTS: is no local folder") == 1
    assert "Traceback" not in result.err


@pytest.mark.slow
def test_silent_films_alone_pass_and_the_stand_in_rebuilds_their_picture(mtk):
    Path("films").mkdir()
    Path("films/city.mp4").symlink_to(SAMPLES / "video/city_portrait_226x402_2997fps.mp4")

    assert mtk("demo", "--media", "films", "--stand-ins").code == 0

    with dg.DagsterInstance.from_config(".dagster") as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey("cosmos_tokens"))
    assert event.asset_materialization.metadata["psnr_db"].value > 18


@pytest.mark.slow
def test_a_users_folder_gets_the_tokenizers_that_can_be_had_and_the_rest_are_named(mtk, mimi_checkpoint, monkeypatch):
    write_wav("talks/a.wav")
    put_in_hub_cache("kyutai/mimi", mimi_checkpoint)
    monkeypatch.setenv("MTK_HUB_CACHE_DIR", "hub")

    result = mtk("demo", "--media", "talks")

    assert result.code == 0
    assert "Skipped, with no checkpoint: WhisperVQ." in result.out
    assert "WhisperVQ is left out. zai-org/GLM-TTS: is no local folder" in result.err
    assert soundfile.info(re.search(r"To hear a\.wav decoded.* play (.*)", result.out)[1]).frames == 7 * 1920


def test_the_demo_takes_the_published_mimi_if_it_can_be_had_and_else_says_so(mimi_checkpoint, monkeypatch, caplog):
    monkeypatch.setenv("MTK_HUB_CACHE_DIR", "hub")
    assert load_config(for_samples()).mimi.checkpoint == config_or_demo().mimi.checkpoint == "stand-in"
    assert "The demo uses a stand-in for Mimi" in caplog.text
    caplog.clear()

    files = {name: (mimi_checkpoint / name).read_bytes() for name in ("config.json", "model.safetensors")}
    with hub_server({"kyutai/mimi": files}, monkeypatch):
        settings = for_samples()

    assert load_config(settings).mimi.checkpoint == config_or_demo().mimi.checkpoint == "kyutai/mimi"
    assert "stand-in" not in caplog.text


def test_a_folder_with_no_media_is_refused(mtk):
    Path("empty").mkdir()

    assert mtk("demo", "--media", "empty").code == 2
