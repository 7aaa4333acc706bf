"""Two kernels for a CPU, whose weights are laid out for oneDNN or MKL once, where torch would do it at each call.

These operators of torch's are private. The probe drops a kernel if a release changes them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mtk_assets.kernels.plain import Conv1d, ConvInTime, Kernel, Layer, conv3x3
from mtk_assets.kernels.winograd import WinogradOverPhases

TYPICAL_ROWS = 1024
SMALL_WEIGHT = 100_000


class OneDnnLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS), bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, "none", [], "")


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, groups: int = 1) -> Tensor:
    """(time, channels), in and out. To oneDNN, time is one row of pixels."""
    image, geometry = x[None, None].permute(0, 3, 1, 2), ([0, 0], [1, stride], [1, 1], groups)
    return torch.ops.mkldnn._convolution_pointwise(image, weight, bias, *geometry, "none", [], "")[0, :, 0].T


def conv1d(weight: Tensor, bias: Tensor | None, stride: int, linear: Callable[..., Layer]) -> Layer:
    """oneDNN lays out a convolution's weight anew for each length, so all but the small run as matrix products."""
    if weight.shape[2] == 2 * stride:
        return WinogradOverPhases(weight, bias, stride, linear)
    if weight.shape[2] == 1 or weight.numel() > SMALL_WEIGHT:
        return Conv1d(weight, bias, stride, linear)
    image = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    return partial(_convolve, weight=image, bias=bias, stride=stride)


class Products:
    """As one grouped convolution of width 1. torch's bmm would go to MKL, which is slow on some AMD cores."""

    def __init__(self, weights: Tensor, biases: Tensor) -> None:
        self.weight, self.bias, self.rows = weights.flatten(0, 1)[..., None, None], biases.flatten(), 0

    def __call__(self, x: Tensor) -> Tensor:
        rows, groups, channels = x.shape
        if rows != self.rows:  # the layout depends on it, and oneDNN is very slow to go from one layout to another
            geometry = [0, 0], [1, 1], [1, 1], groups, [1, groups * channels, 1, rows]
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight.to_dense(), *geometry)
            self.rows = rows
        return _convolve(x.flatten(1), self.weight, self.bias, groups=groups).unflatten(1, (groups, -1))


class MklLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.packed, self.bias = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS), bias
        self.shaped = weight.new_zeros(()).expand(weight.shape)  # torch reads only the shape of the original

    def __call__(self, x: Tensor) -> Tensor:
        # torch uses the packed weight only for as many rows as it is told it was packed for. It serves any number.
        return torch.ops.mkl._mkl_linear(x.contiguous(), self.packed, self.shaped, self.bias, x.shape[:-1].numel())


def kernel_with(linear: Callable[..., Layer]) -> Kernel:
    """These matrix products, and oneDNN's convolutions."""
    return Kernel(
        linear, partial(conv1d, linear=linear), partial(conv3x3, products=Products), partial(ConvInTime, linear=linear)
    )


ONEDNN, MKL = kernel_with(OneDnnLinear), kernel_with(MklLinear)
