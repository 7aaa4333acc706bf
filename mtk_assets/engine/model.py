"""The ONNX model to size: read it, and refuse what cannot be batched before anything is built."""

import re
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
from mtk_assets.engine.backends.tools import OnnxRuntime
from mtk_assets.engine.layout import ordinary_file
from mtk_assets.engine.settings import EngineSettings
from mtk_assets.errors import InputError, MtkError, brief

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Outputs = dict[str, np.ndarray]

MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF
MAX_PIXELS = 4096 * 4096  # of the input. Trying a larger one could use up the machine's memory.

_Type = onnx.TensorProto
_INPUT_TYPES: dict[int, str] = {_Type.FLOAT: "float32", _Type.FLOAT16: "float16", _Type.UINT8: "uint8"}
_WEIGHT_TYPES = {_Type.FLOAT: "fp32", _Type.FLOAT16: "fp16", _Type.BFLOAT16: "bf16"}
_EXPORT_AGAIN = "Export it again with a dynamic batch axis."


class UnknownOperator(InputError):
    """A valid model that ONNX Runtime cannot run, such as one that uses a TensorRT plugin."""


@dataclass(frozen=True)
class Model:
    path: Path
    digest: str
    input_name: str
    height: int
    width: int
    input_type: str = "float32"
    weight_type: str = "unknown"  # that of most of them
    files: tuple[Path, ...] = ()  # the graph's, and those of weights kept beside it
    stand_in: bool = False

    @property
    def label(self) -> str:
        return f"stand-in ({self.path})" if self.stand_in else str(self.path)

    def require_unchanged(self) -> None:
        if _digest(self.files) != self.digest:
            raise MtkError(f"{self.path}: changed while an engine was being built from it. Run again.")

    def shape(self, batch: int) -> tuple[int, int, int, int]:
        return batch, 3, self.height, self.width

    def tensor(self, images: np.ndarray) -> np.ndarray:
        """From uint8 (batch, height, width, 3) to the model's input. Floats run from 0 to 1."""
        planes = images.transpose(0, 3, 1, 2).astype(self.input_type, order="C")
        if planes.dtype != np.uint8:
            planes /= 255
        return planes

    def infer(self, session: "InferenceSession", inputs: np.ndarray) -> Outputs:
        values = session.run(None, {self.input_name: inputs})
        return {output.name: np.asarray(value) for output, value in zip(session.get_outputs(), values, strict=True)}

    def with_shape(self, batch: int | None) -> bytes:
        """The whole model, with its height and width fixed, and its batch too if one is given."""
        proto = onnx.load(self.path, format="protobuf")
        dims = next(value for value in proto.graph.input if value.name == self.input_name).type.tensor_type.shape.dim
        dims[2].dim_value, dims[3].dim_value = self.height, self.width
        if batch:
            dims[0].dim_value = batch
        # Shapes that the exporter noted may be those of its example. The runtime infers them afresh.
        del proto.graph.value_info[:]
        for output in proto.graph.output:
            output.type.tensor_type.ClearField("shape")
        return proto.SerializeToString()


def read_model(path: Path, settings: EngineSettings) -> Model:
    if ordinary_file(path).stat().st_size > MAX_BYTES:
        raise InputError(path, "is over 2 GiB, which no ONNX file can be. Export it with its weights as external data.")
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not (graph.node and graph.output):
        raise InputError(path, "is not an ONNX model, or is corrupt or cut short.")

    image = _image_input(path, graph, settings.input_name)
    tensor = image.type.tensor_type
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]  # some exporters write -1
    if len(dims) != 4 or dims[1] not in (3, None):
        shape = "x".join(str(dim or "?") for dim in dims) or "unknown"
        raise InputError(path, f"its input {image.name} has the shape {shape}, not batch x 3 x height x width.")
    if dims[0]:
        raise InputError(path, f"its batch dimension is fixed at {dims[0]}, so no other can be tried. {_EXPORT_AGAIN}")
    if tensor.elem_type not in _INPUT_TYPES:
        kind = _Type.DataType.Name(tensor.elem_type).lower()
        raise InputError(path, f"its input {image.name} is {kind}, not one of {', '.join(_INPUT_TYPES.values())}.")
    height, width = _side(path, "height", dims[2], settings.height), _side(path, "width", dims[3], settings.width)
    if height * width > MAX_PIXELS:
        raise InputError(path, f"its input of {width}x{height} has more pixels than 4096x4096, which is the limit.")

    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    beside = {entry.value for weight in tensors for entry in weight.external_data if entry.key == "location"}
    files = (path, *(ordinary_file(path.parent / name) for name in sorted(beside)))
    sizes: Counter[str] = Counter()
    for weight in graph.initializer:
        if weight.data_type in _WEIGHT_TYPES:
            sizes[_WEIGHT_TYPES[weight.data_type]] += prod(weight.dims)
    return Model(
        path,
        digest=_digest(files),
        input_name=image.name,
        height=height,
        width=width,
        input_type=_INPUT_TYPES[tensor.elem_type],
        weight_type=max(sizes, key=sizes.__getitem__, default="unknown"),
        files=files,
        stand_in=path.with_name(STAND_IN_NOTE).exists(),
    )


def _digest(files: tuple[Path, ...]) -> str:
    digests = [file_digest(file) for file in files]
    return digest_of(digests) if files[1:] else digests[0]


def _image_input(path: Path, graph: onnx.GraphProto, name: str | None) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}  # old exporters list them among the inputs
    inputs = [value for value in graph.input if value.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs)
        raise InputError(path, f"has {len(inputs)} inputs ({names}), but a pipeline feeds exactly one, the image.")
    if name not in (None, inputs[0].name):
        raise InputError(path, f"has no input named {name}. Its input is {inputs[0].name}.")
    return inputs[0]


def _side(path: Path, side: str, fixed: int | None, given: int | None) -> int:
    if fixed and given and fixed != given:
        raise InputError(path, f"its {side} is fixed at {fixed}, so it cannot be {given}.")
    if size := fixed or given:
        return size
    raise InputError(
        path,
        f"its input's {side} is dynamic. Give the size: --height and --width (or the variables H and W) "
        "for a command, engine.height and engine.width in mtk.toml.",
    )


def open_source(model: Model, runtime: OnnxRuntime) -> "InferenceSession":
    """The model as its file has it, with no optimization."""
    try:
        return runtime.session(model.path)
    except Exception as error:  # ONNX Runtime's errors share no narrower class
        unknown = re.search("No Op registered|not a registered|NOT_IMPLEMENTED|Unsupported model IR|opset", str(error))
        kind = UnknownOperator if unknown else InputError
        raise kind(model.path, f"ONNX Runtime cannot load it: {brief(error)}.") from None


def require_any_batch(model: Model, runtime: OnnxRuntime) -> None:
    """Run batches of 1 and 3. A graph can declare a dynamic batch and still hold a constant Reshape."""
    session = open_source(model, runtime)
    for batch in (1, 3):
        try:
            outputs = model.infer(session, np.zeros(model.shape(batch), model.input_type))
        except Exception as error:
            advice = f"The graph fixes the batch somewhere. {_EXPORT_AGAIN}" if batch > 1 else "Check the size."
            shape = "x".join(map(str, model.shape(batch)))
            raise InputError(model.path, f"does not run on an input of {shape}: {brief(error)}. {advice}") from None
        for name, value in outputs.items():
            if value.shape[:1] != (batch,):
                cause = (
                    f"for a batch of {batch} its output {name} has the shape {value.shape}, not a row for each image."
                )
                raise InputError(model.path, f"{cause} {_EXPORT_AGAIN}")
