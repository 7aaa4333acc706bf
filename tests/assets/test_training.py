import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from mtk_assets.config import load_config
from mtk_assets.dataset.format import Window, read_info
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO
from mtk_assets.samples import SAMPLES
from mtk_assets.tables.table import read_table
from tests.support.clips import write_wav
from tests.support.corpora import stored_windows

KEY = dg.AssetKey("energon_dataset")


def materialize(sections, key=KEY):
    job = build_definitions(lambda: load_config(sections)).resolve_implicit_global_asset_job_def()
    return job.execute_in_process(asset_selection=[key], raise_on_error=False)


@pytest.mark.parametrize("groups", [[], ["video"], ["speech"], ["video", "speech"]])
def test_it_depends_on_the_groups_that_are_on(groups):
    graph = build_definitions(lambda: load_config({group: DEMO[group] for group in groups})).resolve_asset_graph()
    tables = {"video": "cosmos_tokens", "speech": "whispervq_tokens"}

    assert graph.has(KEY) == bool(groups)
    assert not groups or graph.get(KEY).parent_keys == {dg.AssetKey(tables[group]) for group in groups}


@pytest.mark.slow
def test_it_runs_alone_guards_itself_and_feeds_the_example(monkeypatch):
    os.mkdir("media")
    for name in ("video/bunny_640x360_25fps_audio.mp4", "speech/austen-0880.wav", "speech/austen-0880.txt"):
        shutil.copy(SAMPLES / name, "media")
    sections = {group: {"sources": "media", "checkpoint": "stand-in"} for group in ("video", "speech")}

    first, second = materialize(sections), materialize(sections)

    info = read_info("mtk-data/energon_dataset")
    for result, reused in ((first, False), (second, True)):
        made = result.asset_materializations_for_node("energon_dataset")[-1]
        check = result.get_asset_check_evaluations()[-1]
        assert (check.passed, check.blocking, made.metadata["reused"].value) == (True, True, reused)
        assert (made.tags["dagster/data_version"], made.metadata["weights"].value) == (info.digest, "stand-in")
    windows = stored_windows("mtk-data/energon_dataset")
    assert sum(len(window.ids.get("speech", ())) for window in windows) == sum(
        map(len, read_table("mtk-data/whispervq_tokens").ids)
    )
    assert any({"video", "speech"} <= set(window.ids) for window in windows)

    monkeypatch.setattr(Window, "spelled", lambda *_: "other")
    failed = materialize(sections | {"training": {"max_tokens": 500}})
    assert [check.passed for check in failed.get_asset_check_evaluations()] == [True] * 4 + [False]
    assert not failed.success
    assert read_info("mtk-data/energon_dataset") == info

    assert loss_falls("mtk-data/energon_dataset")


def loss_falls(dataset):
    example = Path(__file__).parents[2] / "examples/train.py"
    command = [sys.executable, example, dataset, "--steps", "20", "--seq-length", "512"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (.*)", printed)]
    return losses[-1] < losses[0] - 1


def test_another_format_adds_its_asset():
    sections = {"speech": DEMO["speech"], "training": {"format": "parquet", "out": "data"}}
    graph = build_definitions(lambda: load_config(sections)).resolve_asset_graph()

    assert graph.has(KEY)
    assert graph.get(dg.AssetKey("parquet_dataset")).parent_keys == {dg.AssetKey("whispervq_tokens")}


@pytest.mark.slow
@pytest.mark.parametrize(("format", "file"), [("megatron", "train.idx"), ("parquet", "train-00000.parquet")])
def test_the_other_formats_run_alone(format, file, whispervq_checkpoint):
    write_wav("media/a.wav")
    sections = {"speech": {"sources": "media", "checkpoint": str(whispervq_checkpoint)}}

    result = materialize(sections | {"training": {"format": format, "val_share": 0}}, dg.AssetKey(f"{format}_dataset"))

    assert result.success
    assert ("reads_back", True) in [(check.check_name, check.passed) for check in result.get_asset_check_evaluations()]
    assert Path(f"mtk-data/{format}_dataset", file).exists()


@pytest.mark.slow
def test_the_qwen3_tts_dataset_runs_alone_and_takes_only_its_own_table(qwen3_checkpoint):
    write_wav("media/a.wav")
    Path("media/a.txt").write_text("one")
    sections = {"qwen3": {"sources": "media", "checkpoint": str(qwen3_checkpoint)}, "mimi": {"sources": "media"}}
    training = {"format": "qwen3-tts", "ref_audio": "media/a.wav", "val_share": 0}

    assert materialize(sections | {"training": training}, dg.AssetKey("qwen3_tts_dataset")).success

    info = read_info("mtk-data/qwen3_tts_dataset")
    assert (list(info.tables), list(info.shards)) == (["qwen3"], ["train.jsonl"])
