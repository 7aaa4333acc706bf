"""The inputs of an ONNX graph: which is the image, its layout, and what the others are fed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper

from mtk_assets.engine.settings import EngineSettings
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)

CHANNELS = (1, 3)
MAX_CONSTANT_SIZE = 4096 * 4096  # numbers for each image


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
