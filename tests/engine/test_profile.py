"""`mtk engine profile`, from an ONNX file to a checked engine, on each back end."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from mtk_assets.engine import clip as clips
from mtk_assets.engine.clip import Clip
from tests.support.engine_builders import (
    EASY,
    detections,
    mixing_rows,
    option,
    plugin,
    reshape_to,
    saved,
    summary,
    with_sizes,
    write_clip,
    write_model,
)


@pytest.mark.parametrize(
    "tensorrt", ["8.6.1", "10.16.0", "11.1.0", *(pytest.param(v, marks=pytest.mark.slow) for v in ("10.0.1", "11.0.0"))]
)
def test_the_whole_chain_on_each_tensorrt(profile, nvidia, tensorrt):
    nvidia.act(tensorrt=tensorrt)

    result = summary(profile())

    assert (result["backend"], result["bs_opt"], result["passed"]) == ("nvidia", 21, True)
    assert nvidia.builds() == [(1, 32), (21, 21)]
    (cache,) = {option(call, "timingCacheFile") for call in nvidia.calls("--onnx")}
    assert Path(cache).read_text().split() == ["32", "21"]
    precision = "fp32" if tensorrt.startswith("11") else "fp16"
    assert len(nvidia.calls("--fp16")) == (2 if precision == "fp16" else 0)
    assert saved("production_engine/report.json")["engine"]["precision"] == precision
    assert saved()["tools"] == {"tensorrt": tensorrt, "deepstream": "7.1.0", "gstreamer": "1.22.0", "driver": "550.54"}
    assert saved()["hardware"]["gpu"] == "Tesla T4, compute capability 7.5"
    config = Path("out/production_engine/config_infer_production_b21.txt").read_text()
    assert f"model-engine-file={result['engine']}\n" in config
    assert Path("out/production_engine/current.engine").samefile(result["engine"])


def test_an_engine_that_caps_the_answer_is_widened(profile, nvidia):
    nvidia.act(system="above-128")

    assert summary(profile())["bs_opt"] == 172
    assert nvidia.builds() == [(1, 32), (1, 256), (172, 172)]
    assert [run["streams"] for run in saved()["runs"]] == nvidia.pipelines()[:-1]


@pytest.mark.slow
def test_if_no_wider_engine_can_be_built_the_answer_is_a_lower_bound(profile, nvidia):
    nvidia.act(system="above-128", build_limit=100)

    result = profile()

    assert (summary(result)["bs_opt"], saved()["stopped_by"]) == (64, "engine_maximum")
    assert [largest for _, largest in nvidia.builds()] == [32, 256, 128, 64, 64]
    assert "OutOfMemory" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speed", "cause"), [(0.6, "It held only"), pytest.param(0, "fails with a single stream", marks=pytest.mark.slow)]
)
def test_a_wider_engine_that_does_worse_costs_neither_the_answer_nor_the_next_run(profile, nvidia, speed, cause):
    nvidia.act(system="t4-yolov8s", wide_speed=speed)

    result = profile()

    assert (summary(result)["bs_opt"], saved()["stopped_by"]) == (32, "engine_maximum")
    assert cause in saved()["notes"][-1]
    assert [str(path.absolute()) for path in Path("out/dynamic_engine").glob("*.engine")] == [saved()["engine"]["path"]]


def test_a_model_that_is_replaced_during_a_build_leaves_no_engine(profile, nvidia):
    nvidia.act(build="replaces-the-model", other_model=str(write_model("other.onnx", seed=1)))

    result = profile()

    assert (result.code, list(Path("out").rglob("*.engine"))) == (1, [])
    assert "model.onnx: changed while" in result.err


def test_with_a_supplied_engine_a_bad_model_is_still_refused_at_once(profile, nvidia):
    result = profile("--engine", nvidia.write_engine("mine.engine"), onnx=write_model("a.onnx", last=reshape_to(1, 4)))

    assert (result.code, nvidia.pipelines()) == (2, [])
    assert "fixes the batch somewhere" in result.err


def test_a_url_is_not_taken_for_a_folder(profile):
    result = profile("--out", "s3://bucket/out")

    assert result.code == 2
    assert "s3://bucket/out: is not on a disk" in result.err


def test_a_supplied_engine_is_the_one_that_is_measured_checked_and_deployed(profile, nvidia):
    engine = nvidia.write_engine("mine.engine", max=8, onnx=str(Path("model.onnx").absolute()))
    before = engine.read_bytes()

    assert summary(profile("--engine", engine))["stopped_by"] == "engine_maximum"
    assert (engine.read_bytes(), nvidia.builds()) == (before, [])
    assert Path("out/production_engine/current.engine").read_bytes() == before
    (checked,) = nvidia.calls("--exportOutput")
    assert Path(option(checked, "loadEngine")).read_bytes() == before


@pytest.mark.parametrize(
    ("build", "cause"),
    [("static-onnx", "Static model"), ("passed-with-error", "Saving engine"), ("abort", "Cuda failure")],
)
def test_a_failed_build_leaves_no_engine(profile, nvidia, build, cause):
    nvidia.act(build=build)

    result = profile()

    assert result.code == 1
    assert cause in result.err
    assert list(Path("out").rglob("*.engine")) == []


@pytest.mark.parametrize(("version", "has_graphs"), [("10.3.0", False), ("11.1.0", True)])
def test_runs_that_log_errors_and_pass_are_good_and_use_no_cuda_graph(profile, nvidia, version, has_graphs):
    nvidia.act(build="skips-a-kernel", load="retries-an-allocation", tensorrt=version)

    assert summary(profile(*EASY))["passed"]
    assert {"--noCudaGraph" in call for call in nvidia.calls("--shapes")} == {has_graphs}


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ({"outputs": "nan"}, "try FP32"),
        ({"outputs": "first-row"}, "differ from the model's"),
        ({"static_speed": 0.9}, "28.2 fps a stream"),
    ],
)
def test_a_bad_production_engine_fails_its_check_and_is_not_made_current(profile, nvidia, scenario, cause):
    nvidia.act(**scenario)

    result = profile()

    assert summary(result, code=1)["passed"] is False
    assert cause in result.err.splitlines()[-1]
    assert not Path("out/production_engine/current.engine").exists()


@pytest.mark.slow
def test_a_miss_within_the_allowance_passes(profile, nvidia):
    nvidia.act(static_speed=0.92)

    assert summary(profile())["passed"]
    assert 28.5 < saved("production_engine/report.json")["frame_rate"]["fps"] < 30


def test_a_model_with_a_tensorrt_plugin_is_sized_but_its_outputs_are_not_called_right(profile, nvidia):
    result = profile(onnx=write_model("nms.onnx", last=plugin()))

    assert summary(result, code=1)["bs_opt"] == 21
    assert "not compared" in result.err.splitlines()[-1]


@pytest.mark.usefixtures("drawing")
def test_without_nvidias_tools_the_cpu_builds_a_graph_with_the_batch_fixed(profile):
    model = write_model('R&D\'s "model"!.onnx', shape=("n", 3, "side", "side"))

    result = summary(profile(*EASY, "--height", 24, "--width", 40, onnx=model))

    assert (result["backend"], result["bs_opt"], result["stopped_by"]) == ("cpu", 3, "max_streams")
    assert onnxruntime.InferenceSession(result["engine"]).get_inputs()[0].shape == [3, 3, 24, 40]
    assert saved("production_engine/report.json")["outputs"]["spread"] > 0.05
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mtk-stream")]


@pytest.mark.parametrize("kind", [TensorProto.UINT8, TensorProto.FLOAT16])
def test_other_input_types_and_weights_kept_beside_the_model(profile, kind):
    path = write_model(
        "other.onnx", shape=(-1, 3, 16, 16), kind=kind, extra={"weights": (TensorProto.FLOAT, (4, 3, 3, 3))}
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    first = summary(profile(*EASY, onnx=path))["engine"]

    np.ones(108, np.float32).tofile("weights.bin")

    assert summary(profile(*EASY, onnx=path))["engine"] != first


def test_a_graph_optimized_for_another_vector_width_is_not_reused(profile, monkeypatch):
    monkeypatch.setattr("mtk_assets.core.machine.CPU_INFO", Path("cpuinfo"))
    engines = set()
    for flags in ("sse avx2", "sse avx2 avx512f"):
        Path("cpuinfo").write_text(f"model name\t: AMD EPYC\nflags\t\t: {flags}\n")
        engines.add(summary(profile(*EASY))["engine"])

    assert len(engines) == 2


def test_a_model_that_mixes_rows_fails_the_output_check(profile):
    result = profile(*EASY, onnx=write_model("mixed.onnx", last=mixing_rows()))

    assert result.code == 1
    assert "differ from the model's" in result.err


@pytest.mark.usefixtures("drawing")
def test_a_rate_that_one_stream_cannot_hold_builds_nothing_and_exits_1(profile):
    result = summary(profile("--target-fps", "1e9"), code=1)

    assert (result["bs_opt"], result["engine"], saved()["stopped_by"]) == (0, None, "nothing_holds")


@pytest.mark.usefixtures("drawing")
def test_a_decoder_that_fails_on_the_cpu_is_no_pass(profile, monkeypatch):
    images = Clip.images

    def failing(*args):
        if threading.current_thread().name == "mtk-stream_2":
            raise MemoryError
        return images(*args)

    monkeypatch.setattr(Clip, "images", failing)

    result = summary(profile(*EASY))

    assert (result["bs_opt"], result["stopped_by"]) == (2, "crash")


def test_the_cpu_can_be_chosen_over_nvidia(profile, nvidia):
    assert summary(profile(*EASY, "--backend", "cpu"))["backend"] == "cpu"
    assert nvidia.calls("") == []


def test_gstreamer_without_deepstream_does_not_count_as_nvidias_tools(profile, nvidia):
    nvidia.install("gst-inspect-1.0", """echo "No such element or plugin '$1'" >&2; exit 255""")

    assert summary(profile(*EASY))["backend"] == "cpu"


@pytest.mark.parametrize("flags", [("--backend", "nvidia"), ("--engine", "mine.engine")])
def test_a_back_end_that_was_asked_for_and_is_missing_is_an_error(profile, flags):
    result = profile(*flags)

    assert result.code == 2
    assert "cannot find trtexec or gst-launch-1.0" in result.err


def test_settings_for_another_model_do_not_reach_the_command(profile):
    Path("mtk.toml").write_text('[engine]\nmodel = "a.onnx"\nvideo = "a.mp4"\nheight = 640\ndynamic_engine = "a.plan"')

    assert summary(profile(*EASY))["passed"]


def cut(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    return path


def grown(path, size):
    os.truncate(path, size)
    return path


def pipe(path):
    os.mkfifo(path)
    return path


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path, "No such file"),
        (pipe, "not a file"),
        (lambda path: grown(write_model(path), 1 << 40), "over 2 GiB"),
        (lambda path: write_model(path, shape=("n", 3, 10**5, 10**5)), "more pixels than"),
        (lambda path: cut(write_model(path), 0.5), "corrupt"),
        (lambda path: cut(write_model(path), 0), "corrupt"),
        (lambda path: write_model(path, shape=("n", 3, "h", "w")), "height is dynamic"),
        (lambda path: write_model(path, shape=(2000, 3, 16, 16)), "batch is fixed at 2000"),
        (lambda path: write_model(path, shape=("n", 4, 16, 16)), "with 1 or 3 channels"),
        (lambda path: write_model(path, kind=TensorProto.FLOAT16), "Export it with a float32 input"),
        (lambda path: write_model(path, kind=TensorProto.UINT8), "nvinfer writes float32"),
        (lambda path: write_model(path, last=detections()), "padded to batch x limit x values"),
        (lambda path: write_model(path, **with_sizes()), "--parser that has NvDsInferInitializeInputLayers"),
        (lambda path: write_model(path, **with_sizes(shape=[2])), "a batch axis on each of the others"),
        (lambda path: write_model(path, **with_sizes("gain")), "needs a value: --constant gain="),
        (lambda path: write_model(path, **with_sizes(shape=["n", "k"])), "fixed in size but for the batch"),
        (
            lambda path: write_model(path, extra={"second": (TensorProto.FLOAT, (4, 3, 3, 3))}),
            "Name the image with --input-name",
        ),
        (lambda path: write_model(path, kind=TensorProto.INT64), "is int64"),
        (lambda path: write_model(path, name="a,b"), "input name"),
        (lambda path: write_model(path, last=reshape_to(1, 4)), "fixes the batch somewhere"),
        (lambda path: write_model(path, last=reshape_to(1, -1)), "not a row for each image"),
        (lambda path: write_model(path, last=[helper.make_node("Relu", ["gone"], ["scores"])]), "cannot load"),
    ],
)
def test_a_bad_model_is_refused_before_any_build(profile, nvidia, make, cause):
    result = profile(onnx=make(Path("bad.onnx")))

    assert (result.code, nvidia.builds()) == (2, [])
    assert "bad.onnx: " in result.err
    assert cause in result.err


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path, "No such file"),
        (pipe, "not a file"),
        (lambda path: cut(write_clip(path, 40), 0), "is empty"),
        (lambda path: cut(write_clip(path, 40), 0.5), "damaged"),
        (lambda path: write_clip(path, 10), "too few frames"),
        (lambda path: write_clip(path, 40, codec="mpeg4"), "is mpeg4 in mov"),
    ],
)
def test_a_bad_video_is_refused_before_any_build(profile, nvidia, make, cause):
    result = profile(video=make(Path("bad.mp4")))

    assert (result.code, nvidia.builds()) == (2, [])
    assert "bad.mp4: " in result.err
    assert cause in result.err


@pytest.mark.parametrize(
    ("limit", "name", "cause"),
    [
        ("MAX_PIXELS", "big.mp4", "is 64x48, and the limit"),
        ("MAX_FRAMES", "counted.mp4", "more than 39 frames"),
        ("MAX_FRAMES", "timed.mkv", "more than 39 frames"),
    ],
)
def test_a_clip_past_a_limit_is_refused_before_it_is_read(profile, monkeypatch, limit, name, cause):
    monkeypatch.setattr(clips, limit, 39)
    monkeypatch.delattr(clips, "file_digest")

    result = profile(video=write_clip(name, 40))

    assert result.code == 2
    assert cause in result.err


def test_a_long_clip_that_declares_no_length_is_refused_too(profile, monkeypatch):
    monkeypatch.setattr(clips, "MAX_FRAMES", 39)

    assert "more than 39 frames" in profile(video=write_clip("raw.h264", 40)).err


def test_a_clip_that_was_cut_short_counts_for_the_frames_it_has(profile):
    result = profile(*EASY, video=cut(write_clip("cut.mp4", options={"movflags": "faststart"}), 0.8))

    assert summary(result)["passed"]
    assert 0 < saved()["clip"]["frames"] < saved()["clip"]["declared_frames"] == 300
    assert "of its 300 frames" in result.err


@pytest.mark.slow
def test_the_commands_need_no_dagster(model, clip):
    script = "import sys; sys.modules['dagster'] = None; from mtk_assets.cli import main; sys.exit(main())"

    subprocess.run([sys.executable, "-c", script, "engine", "profile", model, clip, *EASY], check=True)
