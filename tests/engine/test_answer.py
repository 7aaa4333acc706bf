"""What comes with the number: its bottleneck, headroom, whether N streams fit, and comparisons."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from mtk_assets.engine.backends import cpu
from mtk_assets.engine.backends.tools import OnnxRuntime
from mtk_assets.engine.clip import open_clip
from mtk_assets.engine.model import Model, read_model
from mtk_assets.engine.profile import Profile, limiting_stage
from mtk_assets.engine.search import Measurement
from mtk_assets.engine.settings import EngineSettings
from tests.support.engine_builders import EASY, saved, summary, write_clip, write_model
from tests.support.engine_systems import GOLDENS, SYSTEMS, engine_ms


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "raw.h264"])
def test_a_stream_can_start_at_any_frame(name):
    clip = open_clip(write_clip(name, 270))
    frames = list(clip.images(12, 16))

    assert len(clip.keyframes) > 1
    for start in (1, 130, clip.keyframes[-1], 269):
        np.testing.assert_array_equal(list(clip.images(12, 16, start=start)), frames[start:])


@pytest.mark.parametrize("streams", [1, 4, 10])
def test_a_run_on_the_cpu_times_every_frame_equally_often(model, monkeypatch, streams):
    clip, seen, inputs = open_clip(write_clip("clip.mp4", 40)), [], Model.inputs
    monkeypatch.setattr(Model, "inputs", lambda self, images: seen.append(images) or inputs(self, images))
    monkeypatch.setattr(cpu, "PIPELINE_SECONDS", (0, 0))
    monkeypatch.setattr(cpu, "LONGEST_SECONDS", 600)

    run = cpu.CpuBackend(read_model(model, EngineSettings()), clip, OnnxRuntime(), 60).run(model, streams, None)

    timed = islice(seen, 1 + cpu.QUEUED + 1, None)  # after the first step and the warm-up
    assert Counter(image.tobytes() for batch in timed for image in batch) == Counter(
        image.tobytes() for image in clip.images(16, 16)
    )
    assert run.note is None


def test_a_run_that_had_no_time_for_the_whole_clip_says_so(profile, monkeypatch):
    monkeypatch.setattr(cpu, "PIPELINE_SECONDS", (0, 0))
    monkeypatch.setattr(cpu, "LONGEST_SECONDS", 0)

    assert "played only part of the clip" in profile(*EASY).err


@pytest.mark.parametrize(
    ("decoding", "engine", "pipeline", "shared", "stage"),
    [
        (500, 1800, 390, True, "decoding"),
        (1800, 500, 390, True, "engine"),
        (800, 760, 390, True, "both"),
        (800, 760, 390, False, "neither"),
        (400, 1800, 390, False, "decoding"),
        (5000, 1800, 390, True, "neither"),
    ],
)
def test_the_limiting_stage(decoding, engine, pipeline, shared, stage):
    assert limiting_stage(decoding, engine, pipeline, shared) == stage


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "decoding", "stage", "words"),
    [
        ("thor-yolov7", 5000, "engine", "The model is the bottleneck: decoding alone gives 5,000 images/s"),
        ("t4-1080p-decode", 1300, "decoding", "a lower resolution or bit rate, or more decoders"),
        ("thor-yolov7", 0, None, "Decoding alone failed"),
    ],
)
def test_the_bottleneck_is_named_with_latency_and_memory(profile, nvidia, system, decoding, stage, words):
    nvidia.act(system=system, decoding=decoding)

    result = profile()

    found, ms = saved()["bottleneck"], engine_ms(SYSTEMS[system], saved()["bs_opt"])
    assert (summary(result)["bottleneck"], words in result.err) == (stage, True)
    assert [found["latency_p50_ms"], found["latency_p99_ms"]] == pytest.approx([ms, 1.1 * ms], rel=1e-4)
    assert found["memory_mib"] == 30 + 4 * saved()["engine"]["max_batch"]


@pytest.mark.slow
@pytest.mark.usefixtures("measuring_memory")
def test_peak_memory_on_the_cpu_grows_with_the_pipeline_and_not_with_this_process(model, clip):
    def peak(path):
        backend = cpu.CpuBackend(read_model(path, EngineSettings()), open_clip(clip), OnnxRuntime(), 60)
        return backend.peak_memory(path, 3)

    small = peak(model)
    ballast = np.ones(100 << 20, np.uint8)
    large = peak(write_model("large.onnx", shape=("n", 3, 512, 512)))

    assert 9 < large - small < ballast.nbytes >> 20  # one batch of its inputs takes 9 MiB


@pytest.mark.slow
def test_runs_that_contradict_each_other_are_reported(profile, nvidia):
    engine = {"fixed_ms": 1, "per_image_ms": 1, "slow": [[27, 27, 2]]}  # 27 is the first guess
    nvidia.act(system={"engine": engine, "gpu_extra_ms": 0, "stages": {}})

    result = profile("--max-streams", 32)

    assert (summary(result)["bs_opt"], summary(result)["steady"]) == (32, False)
    assert "The answer is unsteady: 32 streams held the rate, but 27 ran at only 17.9 fps" in result.err


def test_an_answer_of_0_gives_the_rate_that_decided_it_and_not_the_last_one(profile, monkeypatch):
    rates = iter([28.5, 31, 500])  # two runs of the pipeline, and decoding alone
    monkeypatch.setattr(cpu.CpuBackend, "run", lambda self, engine, streams, folders: Measurement(streams, next(rates)))

    assert "one stream ran at 29.8 fps, and needs 30 fps" in profile("--max-streams", 1).err


def test_headroom_is_the_least_margin(profile, nvidia):
    result = profile("--headroom", "20%")

    assert summary(result)["bs_opt"] == 18
    assert saved()["margin"] >= 0.2
    assert "19 streams did not hold 36 fps (the target with 20% headroom)" in result.err
    assert saved("production_engine/report.json")["frame_rate"]["needed_fps"] == pytest.approx(36 * 0.95)


def test_streams_that_fit_take_one_run_and_get_their_engine(profile, nvidia):
    result = profile("--streams", 16)

    assert (summary(result)["fits"], nvidia.pipelines(), nvidia.builds()[-1]) == (True, [16, 16], (16, 16))
    assert "16 streams can be served" in result.err
    assert "lower bound" not in result.err


def test_streams_that_do_not_fit_exit_1_with_the_number_that_does(profile, nvidia):
    result = profile("--streams", 24)

    assert [summary(result, code=1)[key] for key in ("fits", "bs_opt", "engine")] == [False, 21, None]
    assert "24 streams cannot be served. bs_opt is 21" in result.err


def test_streams_beyond_the_users_engine_are_not_said_to_miss(profile, nvidia):
    result = profile("--streams", 16, "--engine", nvidia.write_engine("mine.engine", max=8))

    assert result.code == 1
    assert "16 streams could not be tried" in result.err


def test_a_profile_outlives_that_of_another_size_and_is_replaced_by_its_own_kind(profile):
    model = write_model("open.onnx", shape=("n", 3, "h", "w"))

    kept = [summary(profile(*EASY, "--height", n, "--width", n, onnx=model))["kept_profile"] for n in (8, 12, 8)]

    assert [json.loads(Path(name).read_text())["model"]["height"] for name in kept] == [8, 12, 8]
    assert sorted(map(str, Path("out/bs_opt/profiles").absolute().glob("*.json"))) == sorted(kept[:2])


def test_models_and_sizes_give_one_table(mtk, clip):
    models = write_model("any|size.onnx", shape=("n", 3, "h", "w")), write_model("fixed.onnx")

    result = mtk("engine", "compare", *models, clip, "--size", 8, "--size", "20x12", *EASY)

    rows = [[cell.strip() for cell in line[2:].split(" | ")[:4]] for line in result.out.splitlines()[2:]]
    assert rows == [
        [r"any\|size.onnx", "8x8", "cpu fp32", "3+"],
        [r"any\|size.onnx", "20x12", "cpu fp32", "3+"],
        ["fixed.onnx", "16x16", "cpu fp32", "3+"],
    ]
    assert Path("comparison/bs_opt/comparison.md").read_text() == result.out
    assert len(list(Path("comparison/bs_opt/profiles").glob("*.json"))) == 3


def test_a_comparison_checks_every_model_before_it_builds_one(mtk, model, clip, nvidia):
    result = mtk("engine", "compare", model, write_model("bad.onnx", name="a,b"), clip)

    assert (result.code, nvidia.builds(), "bad.onnx: " in result.err) == (2, [], True)


@pytest.mark.slow
def test_a_comparison_exits_1_if_nothing_serves_the_streams(mtk, model, clip, nvidia):
    result = mtk("engine", "compare", model, clip, "--streams", 24)

    assert (result.code, "| 21 " in result.out) == (1, True)


def test_a_profile_of_the_first_release_opens_whole():
    stored = json.loads((GOLDENS / "profile-format-1.json").read_text())

    def holds(new, old):
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return all(holds(new[key], old[key]) for key in old) if isinstance(old, dict) else new == old

    profile = Profile.model_validate(stored)

    assert holds(profile.model_dump(mode="json"), stored)
    assert profile.verdict.startswith("bs_opt is 3 on the cpu back end")
