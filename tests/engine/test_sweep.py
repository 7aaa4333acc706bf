"""`mtk engine sweep` on fake tools. Each flaw of the original script has a test here."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.engine_builders import write_clip, write_model
from tests.support.engine_systems import GOLDENS, SYSTEMS


@pytest.fixture
def sweep(mtk, nvidia, model, clip):
    def run(*flags, video=clip, folder=Path(), template="template.txt", engine=None, **scenario):
        nvidia.act(**scenario)
        for name in ("parser.so", "labels.txt"):
            (folder / name).touch()
        if not (folder / template).exists():
            (folder / template).write_text("[property]\nonnx-file=model.onnx\nbatch-size=1\n")
        files = [folder / name for name in (template, "parser.so", "labels.txt", "engines", "configs")]
        own = nvidia.write_engine(folder / "dynamic.engine", **engine or {})
        return mtk("engine", "sweep", own, model, *files, video, *flags)

    return run


def answer(result):
    assert result.code == 0, result.err
    return int(result.out.splitlines()[-1])


def profile():
    return json.loads(Path("engines/profile.json").read_text())


def test_it_writes_the_original_scripts_files_and_closing_lines(sweep, nvidia):
    result = sweep()

    # The original script stopped at 16 streams, so only what it took from the probes can be the same.
    theirs = (GOLDENS / "original-bs_opt.txt").read_text().splitlines()
    ours = ["BS_OPT=21", "DS_FPS_PER_STREAM=31.3", "DS_IPS=658", *theirs[3:]]
    assert Path("engines/bs_opt.txt").read_text().splitlines() == ours
    closing = (GOLDENS / "original-stdout.txt").read_text().replace("728.6840", "728.684").splitlines()[-6:-1]
    assert result.out.splitlines()[-6:] == [*closing, "21"]
    assert "  BS_OPT         = 21\n" in result.out
    assert all("Throughput" in Path(f"engines/probe_bs{n}.log").read_text() for n in (1, 4, 8))
    assert "Use deserialized engine model" in Path("engines/ds_sweep_gst_errors.log").read_text()
    assert {21, 22} <= set(nvidia.pipelines())
    assert all(f"batch-size={n}\n" in Path(f"configs/config_infer_sweep_b{n}.txt").read_text() for n in (21, 22))
    assert nvidia.builds() == []


def test_it_takes_the_original_scripts_variables(sweep, model, monkeypatch):
    model.unlink()
    for name, value in {"INPUT_NAME": "input:0", "H": "24", "W": "40", "DS_ERR_LOG": "logs/gst.log"}.items():
        monkeypatch.setenv(name, value)

    assert answer(sweep(engine={"input": "input:0", "dims": [3, 24, 40]})) == 21
    assert "nvinfer" in Path("logs/gst.log").read_text()


@pytest.mark.parametrize(
    ("system", "streams", "stop"),
    [
        pytest.param("oom-at-23", 22, "crash", id="a crash is no pass"),
        pytest.param("thor-yolov8s", 31, "frame_rate", id="it looks upward"),
        pytest.param("above-128", 172, "frame_rate", id="it looks past 128"),
        pytest.param("t4-1080p-decode", 42, "frame_rate", id="it goes on after two misses"),
        pytest.param("segmenter-heavy", 3, "frame_rate", id="it looks below 8"),
        pytest.param("profile-max-8", 8, "engine_maximum", id="it stays within the engine"),
        pytest.param("transformer-large-fixed-cost", 11, "frame_rate", id="it leaves start-up out"),
    ],
)
def test_it_finds_the_true_answer(sweep, nvidia, system, streams, stop):
    result = sweep(system=system)

    assert (answer(result), profile()["stopped_by"]) == (streams, stop)
    assert ("lower bound" in result.err) == (stop == "engine_maximum")
    assert max(nvidia.pipelines()) <= SYSTEMS[system]["engine_max_batch"]


def test_if_one_stream_cannot_hold_the_rate_the_answer_is_0_and_it_exits_1(sweep):
    result = sweep(system="cannot-hold-one")

    assert (result.code, result.out.splitlines()[-1]) == (1, "0")
    assert "one stream ran at 18.7 fps" in result.err
    assert Path("engines/bs_opt.txt").read_text().startswith("BS_OPT=0\n")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no-start", "fails with a single stream"),
        ("no-plugin", 'no element "nvv4l2decoder"'),
        ("bad-config", "Failed to parse group property. Check the template"),
        ("rebuilt", "nvinfer refused the engine"),
        ("bad-parser", "Failed to parse bboxes"),
        ("interrupt", "interrupted"),
    ],
)
def test_a_pipeline_that_cannot_be_measured_gives_no_answer(sweep, fault, cause):
    result = sweep(fault=fault)

    assert (result.code, result.out) == (1, "")
    assert cause in result.err
    assert not Path("engines/bs_opt.txt").exists()


@pytest.mark.parametrize(("fault", "cause"), [("segfault", "signal 11"), ("short", "only 150 of 300 batches")])
def test_a_run_that_dies_or_ends_early_is_no_pass(sweep, fault, cause):
    result = sweep(fault=fault, fault_above=12)

    assert answer(result) == 12
    assert f"13 streams crashed ({cause}" in result.err.replace("it was killed by ", "")


@pytest.mark.slow
def test_a_run_that_hangs_is_stopped_and_is_no_pass(sweep, monkeypatch):
    monkeypatch.setenv("MTK_ENGINE_HANG_SECONDS", "3")

    result = sweep("--max-streams", 2, fault="hang", fault_above=1)

    assert answer(result) == 1
    assert "2 streams crashed (it hung" in result.err


def test_awkward_paths_work(sweep, clip):
    folder = Path('R&D "new" it\'s! é\\a=b,c')
    folder.mkdir()

    assert answer(sweep(folder=folder, video=shutil.copy(clip, folder / "my clip: 1.mp4"))) == 21


def test_a_yaml_template_is_written_as_yaml(sweep):
    Path("template.yaml").write_text("property:\n  batch-size: 1\n")

    assert answer(sweep(template="template.yaml")) == 21
    assert "  batch-size: 21\n" in Path("configs/config_infer_sweep_b21.yaml").read_text()


def test_a_template_for_another_gpu_is_run_on_the_engines(sweep):
    Path("template.txt").write_text("[property]\ngpu-id=1\n")

    result = sweep("--max-streams", 1)

    assert answer(result) == 1
    assert "CUDA_VISIBLE_DEVICES" in result.err


def test_a_five_second_clip_gives_the_same_answer_with_a_warning(sweep):
    result = sweep(video=write_clip("short.mp4", frames=150), frames=150)

    assert answer(result) == 21
    assert "has 150 frames" in result.err


def test_frames_are_counted_when_the_header_has_no_count(sweep):
    video = write_clip("clip.mkv", codec="libx265")

    assert answer(sweep(video=video, system="segmenter-heavy", source=["matroskademux", "h265parse"])) == 3
    assert (profile()["clip"]["declared_frames"], profile()["clip"]["frames"]) == (0, 300)


@pytest.mark.parametrize("change", [1.01, 0.998])
def test_flat_probes_do_not_break_the_search(sweep, change):
    flat = SYSTEMS["launch-bound-flat"]

    assert answer(sweep(system=flat | {"engine": flat["engine"] | {"slow": [[8, 8, 1 / change]]}})) == 85
    assert profile()["fit"]["predicted"] == 128


@pytest.mark.parametrize(("tensorrt", "terse"), [("8.6.1", False), ("10.3.0", True), ("11.1.0", False)])
def test_an_engine_whose_largest_batch_is_4_works_on_any_version(sweep, tensorrt, terse):
    assert answer(sweep(tensorrt=tensorrt, terse=terse, engine={"max": 4})) == 4
    assert [probe["batch"] for probe in profile()["probes"]] == [1, 4]


def test_it_needs_no_tool_but_the_two(sweep, nvidia):
    for tool in ("nvidia-smi", "deepstream-app"):
        (nvidia.folder / tool).unlink()

    assert answer(sweep()) == 21
    assert [name for name, version in profile()["tools"].items() if version == "unknown"] == ["deepstream", "driver"]


def test_the_new_muxer_is_given_no_size_and_a_config_that_makes_it_wait(sweep, monkeypatch):
    monkeypatch.setenv("USE_NEW_NVSTREAMMUX", "yes")

    assert answer(sweep()) == 21
    assert "does not scale" in sweep("--muxer-size", "640x360").err


def test_an_error_line_that_nvinfer_survives_is_a_note(sweep):
    result = sweep(fault="stale-name")

    assert answer(result) == 21
    assert "Every batch ran, but the pipeline logged: ERROR: [TRT]: 3: Cannot find binding" in result.err


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"tensorrt": "8.6.1"}, "Build it again here"),
        ({"gpu": "A100"}, "incompatible device"),
        ({"dims": [3, 32, 32]}, "Static dimension mismatch"),
        ({"input": "other"}, "Cannot find input tensor"),
        ({"min": 8, "max": 8}, "every batch from 1"),
    ],
)
def test_an_engine_that_cannot_be_swept_says_why(sweep, nvidia, engine, cause):
    result = sweep(engine=engine)

    assert (result.code, nvidia.pipelines()) == (1, [])
    assert "dynamic.engine" in result.err
    assert cause in result.err


def test_it_never_falls_back_to_the_cpu(sweep, nvidia):
    (nvidia.folder / "trtexec").unlink()

    result = sweep()

    assert result.code == 2
    assert "cannot find trtexec" in result.err


def test_a_dynamic_size_needs_h_and_w(sweep, model, monkeypatch):
    write_model(model, shape=("n", 3, "h", "w"))
    assert "variables H and W" in sweep().err

    monkeypatch.setenv("H", "16")
    monkeypatch.setenv("W", "16")
    assert answer(sweep()) == 21
