"""Small models and clips, and a machine with fake NVIDIA tools."""

import json
import shlex
import sys
from pathlib import Path

import av
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.engine_systems import SYSTEMS


def write_model(path, shape=("n", 3, 16, 16), name="images", seed=0, last=None, kind=TensorProto.FLOAT, extra=()):
    """A convolution, pooled to four numbers an image. `last` replaces the closing Flatten."""
    weights = np.random.default_rng(seed).normal(size=(4, 3, 3, 3)).astype(np.float32)
    nodes = [
        helper.make_node("Cast", [name], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Conv", ["floats", "weights"], ["features"]),
        helper.make_node("GlobalMaxPool", ["features"], ["pooled"]),
        *(last or [helper.make_node("Flatten", ["pooled"], ["scores"])]),
    ]
    inputs = [helper.make_tensor_value_info(name, kind, shape)]
    inputs += [helper.make_tensor_value_info(other, TensorProto.FLOAT, weights.shape) for other in extra]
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
        """The smallest and largest batch of each."""
        return [
            tuple(int(option(call, key).rpartition(":")[2].partition("x")[0]) for key in ("minShapes", "maxShapes"))
            for call in self.calls("--onnx")
        ]

    def pipelines(self):
        """The stream count of each."""
        return [call.count("filesrc") for call in self.calls("filesrc")]


def option(call, key):
    return next(argument.partition("=")[2] for argument in call if argument.startswith(f"--{key}="))
