"""The kinds of model that people export, and the options that they need."""

import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from mtk_assets.config import load_config
from mtk_assets.engine.backends import cpu
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.model import read_model
from mtk_assets.engine.settings import EngineSettings, parse_size
from mtk_assets.errors import InputError
from mtk_assets.samples import SAMPLES
from tests.support.engine_builders import (
    EASY,
    detections,
    mixing_rows,
    option,
    quantized,
    saved,
    summary,
    with_sizes,
    write_model,
)
from tests.support.hub import published

KINDS = {
    "batch of 1": {"shape": (1, 3, 16, 16)},
    "batch of 2": {"shape": (2, 3, 16, 16)},
    "batch of 9": {"shape": (9, 3, 16, 16)},
    "extra input": with_sizes(),
    "extra input, batch of 1": {"shape": (1, 3, 16, 16), **with_sizes(shape=(1, 2))},
    "extra input with no batch": with_sizes(shape=(2,)),
    "NHWC": {"shape": ("n", 12, 16, 3)},
    "one channel": {"shape": ("n", 1, 12, 16)},
    "one channel, NHWC": {"shape": ("n", 12, 16, 1)},
    "detections": {"last": detections()},
    "detections, batch of 1": {"shape": (1, 3, 16, 16), "last": detections()},
    "detections, batch of 2": {"shape": (2, 3, 16, 16), "last": detections()},
    "int8": {"last": quantized()},
}


def production_config():
    (config,) = Path("out/production_engine").glob("config_infer_*")
    return config.read_text().splitlines()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_sized_on_the_cpu_and_passes_its_output_check(profile, kind):
    result = summary(profile(*EASY, onnx=write_model("kind.onnx", **KINDS[kind])))

    assert (result["bs_opt"], result["passed"]) == (3, True)
    report = saved("production_engine/report.json")
    assert report["outputs"]["error"] < 1e-5
    assert report["engine"]["precision"] == ("int8" if kind == "int8" else "fp32")


def test_a_detector_with_a_batch_of_1_is_checked_though_it_finds_nothing_in_the_first_frame(profile, monkeypatch):
    images = Clip.different_images

    def opening_with_black(*args):
        return np.concat([0 * images(*args)[:1], images(*args)[1:]])

    monkeypatch.setattr(Clip, "different_images", opening_with_black)

    assert summary(profile(*EASY, onnx=write_model("a.onnx", **KINDS["detections, batch of 1"])))["passed"]


def test_a_fixed_batch_that_mixes_rows_fails_the_output_check(profile):
    result = profile(*EASY, onnx=write_model("mixed.onnx", shape=(4, 3, 16, 16), last=mixing_rows()))

    assert "differ from the model's" in result.err


def test_a_fixed_batch_is_run_as_often_as_the_streams_need(profile, monkeypatch):
    model = write_model("two.onnx", shape=(2, 3, 16, 16))
    batches, infer, step_times = [], cpu.infer, cpu.step_times

    def counted(step, *args):
        batches.append(0)
        step()
        batches.append(0)
        return step_times(step, *args)

    def counting(session, inputs):
        batches[-1:] = [count + 1 for count in batches[-1:]]
        return infer(session, inputs)

    monkeypatch.setattr(cpu, "infer", counting)
    monkeypatch.setattr(cpu, "step_times", counted)

    summary(profile("--target-fps", "0.001", "--streams", 5, onnx=model))

    assert batches[::2] == [1, 3, 1, 0, 3]  # probe, search, probe, decoding alone, production


@pytest.mark.parametrize(("batch", "streams"), [(1, 16), (4, 24)])
def test_nvinfer_splits_the_streams_over_a_fixed_batch(profile, nvidia, batch, streams):
    system = {"engine": {"fixed_ms": 1, "per_image_ms": 1}, "gpu_extra_ms": 0, "stages": {}}  # 2 ms, and 5 ms for four
    nvidia.act(system=system, static=f"images:{batch}x3x16x16")

    result = summary(profile(onnx=write_model("fixed.onnx", shape=(batch, 3, 16, 16))))

    assert (result["bs_opt"], result["passed"], len(nvidia.calls("--onnx"))) == (streams, True, 1)
    assert f"batch-size={batch}" in production_config()
    assert "a dynamic batch" in saved()["bottleneck"]["summary"]


@pytest.mark.parametrize("kind", ["NHWC", "one channel"])
def test_nvinfer_is_told_the_layout(profile, nvidia, kind):
    assert summary(profile(*EASY, onnx=write_model("kind.onnx", **KINDS[kind])))["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("tensorrt", ["8.6.1", "10.3.0"])
def test_nvinfer_takes_extra_inputs_with_a_library_that_fills_them(profile, nvidia, tensorrt):
    nvidia.act(tensorrt=tensorrt)
    Path("parser.so").write_bytes(b"\x7fELF\0NvDsInferInitializeInputLayers\0")

    assert summary(profile(*EASY, "--parser", "parser.so", onnx=write_model("a.onnx", **with_sizes())))["passed"]
    assert option(nvidia.calls("--onnx")[0], "maxShapes") == "images:3x3x16x16,orig_target_sizes:3x2"


@pytest.mark.parametrize(("given", "fed"), [(None, [40, 24]), (["orig_target_sizes=7"], [7, 7])])
def test_what_an_extra_input_is_fed(given, fed):
    path = write_model("a.onnx", shape=("n", 3, 24, 40), **with_sizes())

    inputs = read_model(path, EngineSettings(constants=given)).inputs(np.zeros((3, 24, 40, 3), np.uint8))

    assert (inputs["orig_target_sizes"].tolist(), inputs["orig_target_sizes"].dtype) == ([fed] * 3, np.int64)


@pytest.mark.parametrize(
    ("kind", "fits", "unfit"),
    [("INT64", -3, 0.25), ("UINT8", 255, 300), ("BOOL", 1, 2), ("FLOAT16", 0.1, 1e5)],
)
def test_a_constant_that_its_input_cannot_hold_is_refused(kind, fits, unfit):
    path = write_model("a.onnx", extra={"gain": (getattr(TensorProto, kind), ("n", 1))})

    (constant,) = read_model(path, EngineSettings(constants={"gain": fits})).constants

    assert float(constant.tensor(1)[0, 0]) == pytest.approx(fits, rel=1e-3)
    with pytest.raises(InputError, match=f"is {kind.lower()}, which cannot hold {unfit:g}"):
        read_model(path, EngineSettings(constants={"gain": unfit}))


def test_a_mask_takes_the_images_size(profile):
    last = [helper.make_node("Flatten", ["pooled"], ["scores"])]
    mask = {"pixel_mask": (TensorProto.INT64, ("n", "h", "w"))}
    path = write_model("detr.onnx", shape=("n", 3, "h", "w"), last=last, extra=mask)

    engine = summary(profile(*EASY, "--height", 8, "--width", 12, onnx=path))["engine"]

    assert onnxruntime.InferenceSession(engine).get_inputs()[1].shape == [3, 8, 12]


@pytest.mark.parametrize("typed", ["a=1,2 b=0.5", "a=1, 2  b=.5", ["a=1,2", "b=0.5"], {"a": [1, 2], "b": 0.5}])
def test_constants_as_people_type_them(typed):
    assert EngineSettings(constants=typed).constants == {"a": [1, 2], "b": [0.5]}


@given(st.integers(1, 16384), st.integers(1, 16384), st.sampled_from(["x", "X", " x ", "\u00d7"]))
def test_a_size_is_width_then_height(width, height, times):
    assert (parse_size(f"{width}{times}{height}"), parse_size(str(width))) == ((width, height), (width, width))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensorrt", "model", "arguments", "precision", "flags"),
    [
        ("10.3.0", {"last": quantized()}, "", "int8", {"--fp16", "--int8"}),
        ("11.1.0", {"last": quantized()}, "", "int8", set()),
        ("10.3.0", {}, "--int8 --fp16 --calib='my scales.cache'", "int8", {"--fp16", "--int8"}),
        ("10.3.0", {}, "--stronglyTyped", "fp32", set()),
    ],
)
def test_the_precision_on_record_is_the_one_that_was_built(
    profile, nvidia, tensorrt, model, arguments, precision, flags
):
    nvidia.act(tensorrt=tensorrt)
    Path("my scales.cache").touch()

    summary(profile(*EASY, f"--trtexec-args={arguments}", onnx=write_model("a.onnx", **model)))

    assert saved("production_engine/report.json")["engine"]["precision"] == precision
    assert [{"--fp16", "--int8"} & set(call) for call in nvidia.calls("--onnx")] == [flags] * 2


@pytest.mark.slow
def test_a_plugin_reaches_every_tool_and_a_change_to_it_builds_again(profile, nvidia):
    nvidia.act(plugin=True)
    assert "--trtexec-args=--staticPlugins=FILE" in profile(*EASY).err

    engines = set()
    for content in ("old", "newer"):
        Path("plugin.so").write_text(content)
        engines.add(summary(profile(*EASY, "--trtexec-args=--staticPlugins=plugin.so"))["engine"])

    assert len(engines) == 2
    assert all(option(call, "staticPlugins") == str(Path("plugin.so").absolute()) for call in nvidia.calls("--shapes"))


@pytest.mark.slow
def test_a_dla_core_and_the_muxers_size_reach_the_pipeline(profile, nvidia):
    nvidia.act(static="images:2x3x16x16")
    flags = ["--trtexec-args", "--useDLACore=1 --allowGPUFallback", "--muxer-size", "1920x1080"]

    summary(profile(*EASY, *flags, onnx=write_model("two.onnx", shape=(2, 3, 16, 16))))

    assert {"enable-dla=1", "use-dla-core=1"} <= set(production_config())
    assert all({"width=1920", "height=1080"} <= set(call) for call in nvidia.calls("filesrc"))


def test_a_file_in_the_settings_is_found_beside_them():
    Path("project").mkdir()
    Path("project/mtk.toml").write_text('[engine]\ntrtexec_args = ["--int8", "--calib=scales.cache"]')

    settings = load_config(Path("project/mtk.toml").absolute()).engine

    assert settings.trtexec_args == ["--int8", f"--calib={Path('project/scales.cache').absolute()}"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trtexec-args=--saveEngine=x", "mtk decides --saveEngine itself"),
        ("--trtexec-args='--calib x'", "must be a path"),
        ("--trtexec-args=int8", "is not one --option"),
        ("--trtexec-args=--calib=absent.cache", "absent.cache: cannot be read"),
        ("--trtexec-args=--useDLACore=0", "a DLA takes only fixed shapes"),
        ("--trtexec-args=--int8 --backend cpu", "is for the NVIDIA back end"),
        ("--muxer-size 0x720", "such as 1280x720"),
        ("--constant sizes", "must be NAME=VALUES"),
        ("--constant sizes=nan", "finite"),
        ("--headroom 20", "less than 1"),
        ("--streams 9 --max-streams 8", "max_streams is only 8"),
    ],
)
def test_a_bad_option_is_refused_before_any_build(profile, nvidia, flags, cause):
    result = profile(*shlex.split(flags))

    assert (result.code, nvidia.calls("--onnx")) == (2, [])
    assert cause in result.err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the newer exporter needs onnxscript
def test_a_trained_resnet_is_sized_and_passes_its_output_check(profile):
    import torch
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    network = resnet18().eval()  # timm's has the same layers, under the same names
    network.load_state_dict(load_file(published("timm/resnet18.a1_in1k", ["model.safetensors"]) / "model.safetensors"))
    axes = {"images": {0: "batch"}, "logits": {0: "batch"}}
    names = {"input_names": ["images"], "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(network, (torch.zeros(2, 3, 224, 224),), "resnet18.onnx", dynamo=False, **names)

    result = summary(profile(*EASY, onnx="resnet18.onnx", video=SAMPLES / "video/city_480x270_25fps.mp4"))

    outputs = saved("production_engine/report.json")["outputs"]
    assert (result["bs_opt"], result["passed"]) == (3, True)
    assert outputs["error"] < 1e-4 < 0.05 < outputs["spread"]
