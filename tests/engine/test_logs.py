"""The parsers, on what the real tools print."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.core.process import Finished
from mtk_assets.engine.backends import trtexec
from mtk_assets.engine.backends.deepstream import judge
from mtk_assets.errors import MtkError
from tests.support.engine_systems import GOLDENS


def log(*names):
    return "".join((GOLDENS / "logs" / f"{name}.txt").read_text() for name in names)


@pytest.mark.parametrize(
    ("name", "version", "qps"), [("trtexec-8.6-pass", "8.6.1", 116.432), ("trtexec-10.10-pass", "10.10.0", 120.031)]
)
def test_a_good_probe(name, version, qps):
    text = "[V] Throughput: the observed throughput computed by dividing\n" + log(name)

    assert trtexec.fault(Finished(0, text, "")) is None
    assert (trtexec.parse_version(text), trtexec.parse_qps(text)) == (version, qps)


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("trtexec-8.6-bad-shape", "Static dimension mismatch"),
        ("trtexec-10.3-static-onnx", "Static model does not take explicit shapes"),
        ("trtexec-10.0-foreign-engine", "incompatible serialization version"),
        ("trtexec-other-gpu", "incompatible device"),
    ],
)
def test_a_failure_gives_its_first_cause_whatever_the_exit_code(name, cause, code):
    assert cause in trtexec.fault(Finished(code, "", log(name)))


def test_a_run_passes_only_with_both_exit_0_and_its_closing_line():
    passed = log("trtexec-8.6-pass")

    assert trtexec.fault(Finished(0, passed, "[E] Error Code 1: Cuda Runtime (stream is capturing)")) is None
    assert trtexec.fault(Finished(0, passed.replace("&&&& PASSED", ""), "")) == "it did not print PASSED"
    assert trtexec.fault(Finished(1, passed, ""))


def test_latency_is_the_whole_batchs_and_not_that_of_a_copy():
    assert trtexec.parse_latency(log("trtexec-8.6-pass")) == [9.4397, 9.48938]
    assert trtexec.parse_latency(log("trtexec-10.10-pass").replace("] Latency", "] Other")) == []


@pytest.mark.parametrize(("now", "memory"), [(106, 106), (0, None)])
def test_memory_is_all_that_tensorrt_holds(now, memory):
    line = f"TensorRT-managed allocation in IExecutionContext creation: CPU +0, GPU +8, now: CPU 0, GPU {now} (MiB)"

    assert trtexec.parse_memory(line) == memory


def test_both_wordings_of_an_engines_limit():
    old, new = log("tensorrt-outside-profile").replace("..[1,", "..[12,").split("\n)\n")

    assert (trtexec.parse_largest_batch(old), trtexec.parse_largest_batch(new)) == (1, 12)


@given(st.floats(1e-3, 1e9))
def test_any_throughput_as_cpp_prints_it(qps):
    assert trtexec.parse_qps(f"[I] Throughput: {qps:g} qps") == pytest.approx(qps, rel=1e-5)


@given(st.lists(st.floats(width=32), min_size=1, max_size=20))
def test_exported_outputs_may_hold_values_that_json_lacks(values):
    numbers = ", ".join(f"{value:g}" for value in values)
    shape = f"1x{len(values) + 1}"
    text = f'[\n  {{ "name" : "a/nan"\n  , "dimensions" : "{shape}"\n  , "values" : [ {numbers}, -nan ]\n  }}\n]\n'

    np.testing.assert_allclose(trtexec.parse_outputs(text.encode())["a/nan"], [[*values, np.nan]], 1e-5, 1e-44)


def test_a_pipelines_rate_is_its_frames_over_its_own_clock():
    run = judge(Finished(0, log("gst-1.22-pass"), log("nvinfer-6.1-loaded")), streams=3, frames=5)

    assert (run.fault, run.fps) == (None, pytest.approx(5 / 0.000265937))


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("ERROR: [TRT]: INVALID_ARGUMENT: Cannot find binding of given name: output_bbox/BiasAdd", True),
        ("ERROR: [TRT]: 3: [engine.cpp::getProfileDimensions::1154] Error Code 3: API Usage Error", True),
        ("ERROR: [TRT]: 1: Error Code 1: Cuda Runtime (an illegal memory access was encountered)", False),
        ("ERROR: [TRT]: IExecutionContext::enqueueV3: Error Code 3: API Usage Error", False),
    ],
)
def test_an_error_line_spoils_a_whole_run_only_if_inference_may_have_failed(line, counts):
    run = judge(Finished(0, log("gst-1.22-pass"), line), streams=3, frames=5)

    assert (run.fps > 0, line in (run.note if counts else run.fault)) == (counts, True)


def test_an_engine_whose_input_nvinfer_would_overrun_is_an_error():
    with pytest.raises(MtkError, match="must be float32"):
        judge(
            Finished(0, log("nvinfer-6.1-loaded", "gst-1.22-pass").replace("INPUT  kFLOAT", "INPUT  kHALF "), ""), 3, 5
        )


def test_the_clock_has_hours_and_minutes():
    text = log("gst-1.22-pass").replace("0:00:00.000265937", "1:02:03.500000000")

    assert judge(Finished(0, text, ""), 1, 5).fps == pytest.approx(5 / 3723.5)


@pytest.mark.parametrize(
    ("name", "code", "frames", "cause"),
    [
        ("gst-1.22-pass", 0, 6, "only 5 of 6"),
        ("gst-1.22-pass", -11, 5, "signal 11"),
        ("gst-1.22-pass", None, 5, "hung"),
        ("gst-1.22-error-midway", 1, 5, "Failed after iterations"),
        ("gst-1.22-missing-file", 255, 5, "Resource not found"),
        ("gst-1.22-wrong-codec", 1, 5, "Internal data stream error"),
        ("nvinfer-6.1-loaded", 0, 5, "before the end"),
    ],
)
def test_a_run_that_did_not_finish_has_no_rate(name, code, frames, cause):
    run = judge(Finished(code, log(name), ""), 3, frames)

    assert run.fps == 0
    assert cause in run.fault


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gst-1.22-no-element", 'no element "nvv4l2decoder"'),
        ("nvinfer-6.1-rebuilt", "Trying to create engine"),
        ("nvinfer-batch-too-large", "maxBatchSize 1 whereas 3"),
    ],
)
def test_a_wrong_set_up_is_an_error_even_if_the_run_ends_well(name, cause):
    with pytest.raises(MtkError, match=cause):
        judge(Finished(0, log("gst-1.22-pass"), log(name)), 3, 5)
