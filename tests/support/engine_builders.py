"""Small models and clips, and a machine with fake NVIDIA tools."""

import json
import re
import shlex
import sys
from pathlib import Path

import av
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.engine_systems import SYSTEMS

# Any machine holds this rate, so no result depends on its speed.
EASY = ("--target-fps", "0.001", "--max-streams", "3")


def saved(name="bs_opt/profile.json"):
    return json.loads(Path("out", name).read_text())


def summary(result, code=0):
    assert result.code == code, result.err
    return json.loads(result.out)


def write_model(path, shape=("n", 3, 16, 16), name="images", seed=0, last=None, kind=TensorProto.FLOAT, extra=None):
    """A convolution, pooled to four numbers an image.

    `last` replaces the closing Flatten, and `extra` gives the type and shape of each further input.
    """
    order = (0, 3, 1, 2) if shape[3] in (1, 3) else (0, 1, 2, 3)
    weights = np.random.default_rng(seed).normal(size=(4, shape[order[1]], 3, 3)).astype(np.float32)
    nodes = [
        helper.make_node("Cast", [name], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=order),
        helper.make_node("Conv", ["planes", "weights"], ["features"]),
        helper.make_node("GlobalMaxPool", ["features"], ["pooled"]),
        *(last or [helper.make_node("Flatten", ["pooled"], ["scores"])]),
    ]
    inputs = [helper.make_tensor_value_info(name, kind, shape)]
    inputs += [helper.make_tensor_value_info(other, *facts) for other, facts in (extra or {}).items()]
    outputs = [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "small", inputs, outputs, [numpy_helper.from_array(weights, "weights")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("trt.plugins", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return Path(path).absolute()


def reshape_to(*shape):
    return [
        helper.make_node("Constant", [], ["shape"], value_ints=list(shape)),
        helper.make_node("Reshape", ["pooled", "shape"], ["scores"]),
    ]


def mixing_rows():
    return [
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Softmax", ["flat"], ["scores"], axis=0),
    ]


def with_sizes(name="orig_target_sizes", shape=("n", 2)):
    """Arguments of write_model for boxes that are scaled by a second input, as RT-DETR's are."""
    last = [
        helper.make_node("Flatten", ["pooled"], ["boxes"]),
        helper.make_node("Cast", [name], ["size"], to=TensorProto.FLOAT),
        helper.make_node("Concat", ["size", "size"], ["corners"], axis=-1),
        helper.make_node("Mul", ["boxes", "corners"], ["scores"]),
    ]
    return {"last": last, "extra": {name: (TensorProto.INT64, shape)}}


def constant(name, value, dtype=np.float32):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, dtype)))


def detections(threshold=0.5):
    """A row of (image, class, box, score) for each score over the threshold, by real NMS, as YOLOv7 exports."""
    return [
        constant("shape", [0, 4, 1], np.int64),
        constant("limit", [5], np.int64),
        constant("overlap", [0.5]),
        constant("threshold", [threshold]),
        constant("last_axis", [1], np.int64),
        helper.make_node("Reshape", ["pooled", "shape"], ["by_class"]),
        helper.make_node("Transpose", ["by_class"], ["boxes"], perm=(0, 2, 1)),
        helper.make_node("NonMaxSuppression", ["boxes", "by_class", "limit", "overlap", "threshold"], ["kept"]),
        helper.make_node("GatherND", ["by_class", "kept"], ["score"]),
        helper.make_node("Unsqueeze", ["score", "last_axis"], ["column"]),
        helper.make_node("Cast", ["kept"], ["indices"], to=TensorProto.FLOAT),
        helper.make_node("Concat", ["indices", "column"], ["scores"], axis=1),
    ]


def quantized():
    return [
        constant("scale", 0.05),
        constant("zero", 0, np.int8),
        helper.make_node("QuantizeLinear", ["pooled", "scale", "zero"], ["bytes"]),
        helper.make_node("DequantizeLinear", ["bytes", "scale", "zero"], ["rounded"]),
        helper.make_node("Flatten", ["rounded"], ["scores"]),
    ]


def plugin():
    return [helper.make_node("EfficientNMS_TRT", ["pooled"], ["scores"], domain="trt.plugins")]


def write_clip(path, frames=300, codec="libx264", options=None):
    image = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(Path(path).absolute()), "w", options=options) as container:
        stream = container.add_stream(codec, 30, width=64, height=48, options={"x265-params": "log-level=none"})
        for index in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(image, index, axis=1), format="rgb24")))
        container.mux(stream.encode())
    return Path(path).absolute()


class FakeNvidia:
    """A folder for PATH, with the programs of nvidia_fakes.py."""

    def __init__(self, folder):
        self.folder, self.scenario = folder, {}
        folder.mkdir()
        # A sweep starts these many times. Without site, and as a compiled module, each takes a few milliseconds.
        start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import nvidia_fakes"
        for tool in ("trtexec", "gst-launch-1.0"):
            command = shlex.join([sys.executable, "-I", "-S", "-c", start, str(folder), tool])
            self.install(tool, f'exec {command} "$@"')
        # GStreamer 1.22 answers --exists with 1 for nvinfer, whose version has only two parts.
        self.install("gst-inspect-1.0", 'test "$1" = nvinfer')
        self.install("nvidia-smi", "echo 550.54")
        self.install("deepstream-app", "echo deepstream-app version 7.1.0; echo DeepStreamSDK 7.1.0")
        self.act(system="thor-yolov7", tensorrt="10.3.0", gpu="Tesla T4", frames=300)

    def install(self, tool, script):
        (self.folder / tool).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / tool).chmod(0o755)

    def act(self, **scenario):
        """Change the scenario. `system` is a simulated system, or its name."""
        if isinstance(scenario.get("system"), str):
            scenario["system"] = SYSTEMS[scenario["system"]]
        self.scenario |= scenario
        (self.folder / "scenario.json").write_text(json.dumps(self.scenario))

    def write_engine(self, path, **changes):
        """An engine that the user built."""
        engine = {"input": "images", "min": 1, "max": self.scenario["system"]["engine_max_batch"], "dims": [3, 16, 16]}
        Path(path).write_text(json.dumps(engine | {key: self.scenario[key] for key in ("tensorrt", "gpu")} | changes))
        return Path(path).absolute()

    def calls(self, holding):
        """The command lines so far that have an argument which starts so."""
        log = self.folder / "calls.jsonl"
        lines = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [line for line in lines if any(argument.startswith(holding) for argument in line)]

    def builds(self):
        """The smallest and largest batch of each that was given shapes."""
        return [
            tuple(int(re.findall(r":(\d+)x", option(call, key))[0]) for key in ("minShapes", "maxShapes"))
            for call in self.calls("--minShapes")
        ]

    def pipelines(self):
        """The stream count of each that has nvinfer."""
        return [call.count("filesrc") for call in self.calls("nvinfer")]


def option(call, key):
    return next(argument.partition("=")[2] for argument in call if argument.startswith(f"--{key}="))
