"""A trial: Cosmos's 3x3 convolutions on matrix units, with ids as exact as fp32's.

The file's weights are exact in bf16, so only a convolution's input loses bits there. It goes in as two parts that
each fit, and the two results are added in fp32. The other layers, about a fifth of the work, stay in fp32.
"""

from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.models.cosmos import layers
from mtk_assets.models.cosmos.model import FastEncoder
from mtk_assets.models.kernels import Conv3x3


def has_matrix_units(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_amx_tile_supported()


def rounded(x: Tensor, dropped_bits: int) -> Tensor:
    return ((x.view(torch.int32) + (1 << dropped_bits - 1)) & -(1 << dropped_bits)).view(torch.float32)


class SplitConv3x3(Conv3x3):
    def __call__(self, x: Tensor) -> Tensor:
        # Under these switches a convolution takes and gives fp32, and multiplies in the shorter type if the hardware
        # can. Both parts are rounded here, so hardware that cannot loses the same bits.
        switch, kind, dropped_bits = (
            (torch.backends.cudnn.conv, "tf32", 13) if x.is_cuda else (torch.backends.mkldnn.conv, "bf16", 16)
        )
        high = rounded(x, dropped_bits)
        parts = torch.cat([high, rounded(x - high, dropped_bits)])
        before, switch.fp32_precision = switch.fp32_precision, kind
        try:
            high, low = F.conv2d(parts.permute(0, 3, 1, 2), self.weight, padding=1).permute(0, 2, 3, 1).chunk(2)
        finally:
            switch.fp32_precision = before
        return (high + low).add_(self.bias)


def split_encoder(path: Path, device: torch.device, dtype: torch.dtype) -> FastEncoder:
    with mock.patch.object(layers, "Conv3x3", SplitConv3x3):
        return FastEncoder(path, device, dtype)
