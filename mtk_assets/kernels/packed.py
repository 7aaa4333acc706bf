"""Two kernels for a CPU, whose weights are laid out for oneDNN or MKL once, where torch would do it at each call.

These operators of torch's are private. The probe drops a kernel if a release changes them.
"""

from functools import partial

import torch
from torch import Tensor

from mtk_assets.kernels.plain import ConvInTime, Kernel

TYPICAL_ROWS = 1024


class OneDnnLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS), bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, "none", [], "")


class Conv1d:
    """Time is one row of pixels, with the channels last."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int) -> None:
        self.bias, self.geometry = bias, ([0, 0], [1, stride], [1, 1], 1)  # padding, stride, dilation and groups
        image = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        typical = [1, weight.shape[1], 1, TYPICAL_ROWS * stride]
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(image, *self.geometry, typical)

    def __call__(self, x: Tensor) -> Tensor:
        image = x[None, None].permute(0, 3, 1, 2)
        y = torch.ops.mkldnn._convolution_pointwise(image, self.weight, self.bias, *self.geometry, "none", [], "")
        return y[0, :, 0].T


class MklLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.packed, self.bias = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS), bias
        self.shaped = weight.new_zeros(()).expand(weight.shape)  # torch reads only the shape of the original

    def __call__(self, x: Tensor) -> Tensor:
        # torch uses the packed weight only for as many rows as it is told it was packed for. It serves any number.
        return torch.ops.mkl._mkl_linear(x.contiguous(), self.packed, self.shaped, self.bias, x.shape[:-1].numel())


ONEDNN = Kernel(OneDnnLinear, Conv1d, conv_in_time=partial(ConvInTime, linear=OneDnnLinear))
MKL = Kernel(MklLinear, Conv1d, conv_in_time=partial(ConvInTime, linear=MklLinear))  # its convolutions are oneDNN's
