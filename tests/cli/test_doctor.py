import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from mtk_assets.core.digests import user_cache
from mtk_assets.core.locks import is_locked
from mtk_assets.models import benchmark
from tests.support.doctor import facts
from tests.support.hub import put_in_hub_cache

pytestmark = pytest.mark.usefixtures("quick_engines")


def test_a_plain_machine_is_healthy_and_nothing_is_built(mtk, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MTK_GPU_DEVICE", "cpu")

    result = mtk("doctor")

    found = facts(result)
    assert result.code == 0
    assert (found["trtexec"], found["engine.backend"], found["torch"]) == ("not found", "cpu", version("torch"))
    assert found["device"].startswith("cpu")
    assert all(found[name].startswith("stand-in") for name in ("video.checkpoint", "speech.checkpoint", "engine.model"))
    assert not (user_cache() / "stand-ins").exists()


def test_it_reports_nvidias_tools_checkpoints_and_groups_that_are_off(mtk, nvidia, tmp_path):
    Path("cosmos").mkdir()
    Path("cosmos/encoder.jit").write_text("weights")
    Path("mtk.toml").write_text('[video]\ncheckpoint = "cosmos"')

    result = mtk("doctor")

    found = facts(result)
    assert (result.code, found["engine.backend"], found["trtexec"]) == (0, "nvidia", str(nvidia.folder / "trtexec"))
    assert (found["tensorrt"], found["deepstream"], found["driver"]) == ("10.3.0", "7.1.0", "550.54")
    assert found["trtexec's GPU"].startswith("Tesla T4")
    assert found["video.checkpoint"].startswith(f"{tmp_path / 'cosmos'}, digest ")
    assert found["speech.checkpoint"] == "zai-org/GLM-TTS, not downloaded yet"
    assert found["engine group"] == "off: set model and video under [engine]"


def test_a_downloaded_checkpoint_that_breaks_its_pin_is_a_problem(mtk, whispervq_checkpoint):
    put_in_hub_cache("zai-org/GLM-TTS", whispervq_checkpoint, "speech_tokenizer")
    Path("mtk.toml").write_text(f'[hub]\ncache_dir = "hub"\n[speech]\ndigest = "{"0" * 16}"')

    result = mtk("doctor")

    assert result.code == 1
    assert "not the pinned" in facts(result)["speech.checkpoint"]


def test_it_lists_every_setting_that_cannot_work_and_exits_1(mtk):
    Path("mtk.toml").write_text(
        '[gpu]\ndevice = "cuda:99"\n[video]\ncheckpoint = "./gone"\n'
        '[engine]\nbackend = "nvidia"\nmodel = "gone.onnx"\nvideo = "gone.mp4"'
    )

    result = mtk("doctor")

    assert result.code == 1
    assert "device, video.checkpoint, engine.backend, engine.model, engine.video" in result.err


@pytest.mark.slow
def test_the_benchmark_races_the_chosen_model_and_its_contenders_agree(mtk, monkeypatch):
    monkeypatch.setattr(benchmark, "Race", partial(benchmark.Race, rounds=1, size="narrow"))
    monkeypatch.setattr(benchmark, "USUAL_CASES", ["square", "short"])
    monkeypatch.setenv("MTK_GPU_DEVICE", "cpu")

    result = mtk("doctor", "--benchmark", "cosmos")

    rows = [line.strip("| ").split(" | ") for line in result.out.splitlines() if line.startswith("| ")][1:]
    assert "Weights: random" in result.out
    assert [row[1].split(",")[0] for row in rows] == ["reference", "ONNX Runtime", "fast"]
    assert all(float(row[-1]) < 2e-4 for row in rows)


def test_the_benchmark_holds_the_device_lock_and_says_what_to_do_if_memory_runs_out(mtk, monkeypatch):
    found = []

    def run(race, cases):
        found.append((is_locked(Path(tempfile.gettempdir(), "mtk-device-cpu")), race.batch_sizes))
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(benchmark.Race, "run", run)
    monkeypatch.setenv("MTK_GPU_DEVICE", "cpu")
    monkeypatch.setenv("MTK_GPU_BATCH_SIZE", "8")

    result = mtk("doctor", "--benchmark")

    assert (result.code, found) == (1, [(True, [8])])
    assert "smaller batch_size" in result.err
