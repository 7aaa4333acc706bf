"""The ONNX model to size: read its inputs, and turn images into them."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from mtk_assets.checkpoints.checkpoint import STAND_IN_NOTE
from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.engine.inputs import Constant, find_image, is_dynamic, read_constants, read_image_shape
from mtk_assets.engine.layout import ordinary_file
from mtk_assets.engine.settings import MAX_BATCH, EngineSettings
from mtk_assets.errors import InputError, MtkError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Tensors = dict[str, np.ndarray]

MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF
MAX_PIXELS = 4096 * 4096  # of the input. Trying a larger one could use up the machine's memory.

_Type = onnx.TensorProto
_INPUT_TYPES: dict[int, str] = {_Type.FLOAT: "float32", _Type.FLOAT16: "float16", _Type.UINT8: "uint8"}
_FLOAT_TYPES: dict[int, str] = {_Type.FLOAT: "fp32", _Type.FLOAT16: "fp16", _Type.BFLOAT16: "bf16"}
_NARROW_TYPES: dict[int, str] = {_Type.FLOAT8E4M3FN: "fp8", _Type.INT4: "int4"}


@dataclass(frozen=True)
class Model:
    path: Path
    digest: str
    input_name: str
    height: int
    width: int
    input_type: str = "float32"
    weight_type: str = "unknown"  # that of most of them, or the type that they are quantized to
    files: tuple[Path, ...] = ()  # the graph's, and those of weights kept beside it
    stand_in: bool = False
    channels: int = 3
    channels_last: bool = False
    fixed_batch: int | None = None
    constants: tuple[Constant, ...] = ()
    static_inputs: tuple[str, ...] = ()  # those whose whole shape the file fixes
    image_is_first: bool = True

    @property
    def label(self) -> str:
        return f"stand-in ({self.path})" if self.stand_in else str(self.path)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def require_unchanged(self) -> None:
        if _digest(self.files) != self.digest:
            raise MtkError(f"{self.path}: changed while an engine was being built from it. Run again.")

    def batch_for(self, streams: int) -> int:
        """The batch that the engine is given. A fixed one is padded, or run several times."""
        return self.fixed_batch or streams

    def shapes(self, batch: int) -> dict[str, tuple[int, ...]]:
        """Of every input, the image first."""
        image = self.image_shape if self.channels_last else (self.channels, self.height, self.width)
        return {self.input_name: (batch, *image)} | {each.name: each.shape_at(batch) for each in self.constants}

    def inputs(self, images: np.ndarray) -> Tensors:
        """From uint8 (batch, height, width, channels). Floats run from 0 to 1."""
        pixels = (images if self.channels_last else images.transpose(0, 3, 1, 2)).astype(self.input_type, order="C")
        if pixels.dtype != np.uint8:
            pixels /= 255
        return {self.input_name: pixels} | {each.name: each.tensor(len(images)) for each in self.constants}

    def with_shape(self, batch: int | None) -> bytes:
        """The whole model, with the shapes of its inputs fixed. A `batch` of None leaves that axis as it is."""
        proto, shapes = onnx.load(self.path, format="protobuf"), self.shapes(batch or 0)
        for value in proto.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
                if size:
                    dim.dim_value = size
        # Shapes that the exporter noted may be those of its example. The runtime infers them afresh.
        del proto.graph.value_info[:]
        for output in proto.graph.output:
            output.type.tensor_type.ClearField("shape")
        return proto.SerializeToString()


def infer(session: "InferenceSession", inputs: Tensors) -> Tensors:
    values = session.run(None, inputs)
    return {output.name: np.atleast_1d(value) for output, value in zip(session.get_outputs(), values, strict=True)}


def read_model(path: Path, settings: EngineSettings, size: tuple[int, int] | None = None) -> Model:
    """`size` is a width and height, which count only where the file leaves them dynamic."""
    if ordinary_file(path).stat().st_size > MAX_BYTES:
        raise InputError(path, "is over 2 GiB, which no ONNX file can be. Export it with its weights as external data.")
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not (graph.node and graph.output):
        raise InputError(path, "is not an ONNX model, or is corrupt or cut short.")

    weights = {tensor.name for tensor in graph.initializer}  # old exporters list them among the inputs
    inputs = [value for value in graph.input if value.name not in weights]
    image = find_image(path, inputs, settings.input_name)
    shape, elem_type = read_image_shape(path, image, settings, size), image.type.tensor_type.elem_type
    if elem_type not in _INPUT_TYPES:
        kind = _Type.DataType.Name(elem_type).lower()
        raise InputError(path, f"its input {image.name} is {kind}, not one of {', '.join(_INPUT_TYPES.values())}.")
    if shape.height * shape.width > MAX_PIXELS:
        cause = f"its input of {shape.width}x{shape.height} has more pixels than 4096x4096, which is the limit."
        raise InputError(path, cause)
    if (shape.fixed_batch or 1) > MAX_BATCH:
        raise InputError(path, f"its batch is fixed at {shape.fixed_batch}, and the limit is {MAX_BATCH}.")

    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    beside = {entry.value for weight in tensors for entry in weight.external_data if entry.key == "location"}
    files = (path, *(ordinary_file(path.parent / name) for name in sorted(beside)))
    return Model(
        path,
        digest=_digest(files),
        input_name=image.name,
        input_type=_INPUT_TYPES[elem_type],
        weight_type=_weight_type(graph, tensors),
        files=files,
        stand_in=path.with_name(STAND_IN_NOTE).exists(),
        constants=read_constants(path, inputs, image, shape, settings.constants or {}),
        static_inputs=tuple(value.name for value in inputs if not is_dynamic(value)),
        image_is_first=image is inputs[0],
        **shape._asdict(),
    )


def _weight_type(graph: onnx.GraphProto, tensors: list[onnx.TensorProto]) -> str:
    # A quantized model may keep float weights, and quantize them in its graph.
    if any("quantizelinear" in node.op_type.lower() for node in graph.node):
        return next((_NARROW_TYPES[each.data_type] for each in tensors if each.data_type in _NARROW_TYPES), "int8")
    sizes: Counter[str] = Counter()
    for weight in graph.initializer:
        if weight.data_type in _FLOAT_TYPES:
            sizes[_FLOAT_TYPES[weight.data_type]] += prod(weight.dims)
    return max(sizes, key=sizes.__getitem__, default="unknown")


def _digest(files: tuple[Path, ...]) -> str:
    digests = [file_digest(file) for file in files]
    return digest_of(digests) if files[1:] else digests[0]
