"""The ONNX model to size: which input is the image, what the others are fed, and the stand-in model."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, helper

from mtk_assets.checkpoints.checkpoint import STAND_IN_NOTE
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.core.settings import STAND_IN
from mtk_assets.engine.layout import ordinary_file
from mtk_assets.engine.settings import MAX_BATCH, EngineSettings
from mtk_assets.errors import InputError, MtkError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

log = logging.getLogger(__name__)

CHANNELS = (1, 3)
MAX_CONSTANT_SIZE = 4096 * 4096  # numbers for each image

Tensors = dict[str, np.ndarray]

MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF
MAX_PIXELS = 4096 * 4096  # of the input. Trying a larger one could use up the machine's memory.

_Type = onnx.TensorProto
_INPUT_TYPES: dict[int, str] = {_Type.FLOAT: "float32", _Type.FLOAT16: "float16", _Type.UINT8: "uint8"}
_FLOAT_TYPES: dict[int, str] = {_Type.FLOAT: "fp32", _Type.FLOAT16: "fp16", _Type.BFLOAT16: "bf16"}
_NARROW_TYPES: dict[int, str] = {_Type.FLOAT8E4M3FN: "fp8", _Type.INT4: "int4"}

STAND_IN_FILE = "shufflenet_v2_x0_5.onnx"


class ImageShape(NamedTuple):
    fixed_batch: int | None
    height: int
    width: int
    channels: int
    channels_last: bool


@dataclass(frozen=True)
class Constant:
    """An input besides the image. Every image gets the same values."""

    name: str
    type: str
    shape: tuple[int | None, ...]  # None is the batch
    values: tuple[float, ...]  # one for the whole tensor, or one for each place on its last axis

    def shape_at(self, batch: int) -> tuple[int, ...]:
        return tuple(size or batch for size in self.shape)

    def tensor(self, batch: int) -> np.ndarray:
        return np.full(self.shape_at(batch), np.squeeze(self.values), self.type)


def is_dynamic(value: ValueInfoProto) -> bool:
    return None in _sizes(value)


def find_image(path: Path, inputs: Sequence[ValueInfoProto], name: str | None) -> ValueInfoProto:
    if name:
        found = [value for value in inputs if value.name == name]
    else:
        found = [value for value in inputs if len(inputs) == 1 or len(_sizes(value)) == 4]
    if len(found) == 1:
        return found[0]
    names = ", ".join(value.name for value in inputs) or "none"
    if name:
        raise InputError(path, f"has no input named {name}. Its inputs: {names}.")
    raise InputError(path, f"has {len(inputs)} inputs ({names}). Name the image with --input-name.")


def read_image_shape(
    path: Path, image: ValueInfoProto, settings: EngineSettings, size: tuple[int, int] | None
) -> ImageShape:
    sizes = _sizes(image)
    if len(sizes) != 4 or not (sizes[1] in (*CHANNELS, None) or sizes[3] in CHANNELS):
        wanted = "a batch of images with 1 or 3 channels, as NCHW or NHWC"
        raise InputError(path, f"its input {image.name} has the shape {_spelled(sizes)}, which is not {wanted}.")
    batch, channels, height, width = sizes
    if channels_last := sizes[1] not in CHANNELS and sizes[3] in CHANNELS:
        batch, height, width, channels = sizes
    if size:
        return ImageShape(batch, height or size[1], width or size[0], channels or 3, channels_last)
    height, width = _side(path, "height", height, settings.height), _side(path, "width", width, settings.width)
    return ImageShape(batch, height, width, channels or 3, channels_last)


def read_constants(
    path: Path,
    inputs: Sequence[ValueInfoProto],
    image: ValueInfoProto,
    shape: ImageShape,
    given: Mapping[str, Sequence[float]],
) -> tuple[Constant, ...]:
    others = [value for value in inputs if value is not image]
    for name in sorted(given.keys() - {value.name for value in others}):
        log.warning("%s: has no extra input named %s, so that constant is not used.", path, name)
    # What the usual detectors take besides the image: RT-DETR and D-FINE, PaddleDetection, YOLOv3 and DETR.
    usual: dict[str, Sequence[float]] = {
        "orig_target_sizes": (shape.width, shape.height),
        "im_shape": (shape.height, shape.width),
        "scale_factor": (1,),
        "image_shape": (shape.height, shape.width),
        "pixel_mask": (1,),
    }
    # An axis that shares its name with one of the image's, as a mask's does, has that size.
    axes = image.type.tensor_type.shape.dim[1:3] if shape.channels_last else image.type.tensor_type.shape.dim[2:]
    named = {dim.dim_param: size for dim, size in zip(axes, (shape.height, shape.width), strict=True) if dim.dim_param}

    constants = []
    for value in others:
        name, tensor = value.name, value.type.tensor_type
        sizes = [size or named.get(dim.dim_param) for size, dim in zip(_sizes(value), tensor.shape.dim, strict=True)]
        subject = f"its extra input {name}, of shape {_spelled(sizes)},"
        if not tensor.elem_type or None in sizes[1:] or prod(filter(None, sizes)) > MAX_CONSTANT_SIZE:
            cause = f"must be a tensor of up to {MAX_CONSTANT_SIZE:,} numbers, fixed in size but for the batch."
            raise InputError(path, f"{subject} {cause}")
        if not (values := given.get(name) or usual.get(name)):
            raise InputError(path, f"{subject} needs a value: --constant {name}=1,2, or engine.constants in mtk.toml.")
        if len(values) not in (1, *sizes[-1:]):
            raise InputError(path, f"{subject} cannot take {len(values)} values. Give one, or a whole last axis.")
        kind = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if unfit := [number for number in values if not _holds(kind, number)]:
            raise InputError(path, f"{subject} is {kind.name}, which cannot hold {unfit[0]:g}.")
        constants.append(Constant(name, kind.name, tuple(sizes), tuple(map(float, values))))
    return tuple(constants)


def _holds(kind: np.dtype, number: float) -> bool:
    """A float may be rounded, but not overflow. Any other type must keep the number as it is."""
    with np.errstate(all="ignore"):
        stored = np.float64(number).astype(kind)
    return bool(np.isfinite(stored) if kind.kind == "f" else stored == number)


def _sizes(value: ValueInfoProto) -> list[int | None]:
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else None for dim in dims]  # some exporters write -1


def _spelled(sizes: Sequence[int | None]) -> str:
    return "x".join(str(size or "?") for size in sizes) or "()"


def _side(path: Path, side: str, fixed: int | None, given: int | None) -> int:
    if fixed and given and fixed != given:
        raise InputError(path, f"its {side} is fixed at {fixed}, so it cannot be {given}.")
    if size := fixed or given:
        return size
    raise InputError(
        path,
        f"its input's {side} is dynamic. Give the size: --height and --width (or the variables H and W), "
        "--size for `mtk engine compare`, or engine.height and engine.width in mtk.toml.",
    )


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


def find_model(settings: EngineSettings, hub: HubClient, size: tuple[int, int] | None = None) -> Model:
    assert settings.model
    if settings.model == STAND_IN:
        return read_model(find_checkpoint(STAND_IN, None, SHUFFLENET, hub).files[0], settings, size)
    return read_model(Path(settings.model), settings, size)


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


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    """ShuffleNet V2 x0.5 with seeded weights. Speed does not depend on them."""
    import torch
    from torchvision.models import shufflenet_v2_x0_5

    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        model = shufflenet_v2_x0_5()
        # Untrained, its outputs would all but ignore the input, and any engine would match them.
        # One pass that sets the normalization statistics keeps the signal alive through the layers.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        images = torch.nn.functional.interpolate(torch.rand(8, 3, 14, 14), size=224, mode="bilinear")
        model.train()(images)
        torch.onnx.export(
            model.eval(),
            (images[:2],),
            folder / STAND_IN_FILE,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,  # the newer exporter needs onnxscript
        )
    return "ShuffleNet V2 x0.5 with seeded random weights. Its speed is real, and its outputs mean nothing."


SHUFFLENET = Layout(files=(STAND_IN_FILE,), stand_in="shufflenet-1", build_stand_in=_build_stand_in)
