"""Faster forms of plain torch operations, for the fast paths. Each falls back to the plain one."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


def _on_cpu_in_fp32(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32


@functools.cache
def can_pack() -> bool:
    """Whether oneDNN's packed linear layers work. Their operators are private, so any release may change them."""
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(torch.eye(2), 2)
        product = torch.ops.mkldnn._linear_pointwise(torch.ones(1, 2), packed, torch.ones(2), "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return product.tolist() == [[2, 2]]


class Linear:
    """F.linear in the weight's precision. On a CPU the weight is laid out for oneDNN once, not at each call."""

    TYPICAL_ROWS = 1024

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.dtype, self.bias = weight.dtype, None if bias is None else bias.clone()
        self.packed = _on_cpu_in_fp32(weight) and can_pack()
        weight = weight.contiguous()
        self.weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, self.TYPICAL_ROWS) if self.packed else weight.clone()
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, "none", [], "")
        return F.linear(x.to(self.dtype), self.weight, self.bias)


# Winograd's F(m, 3) for tiles of m = 2 and 4, as in Lavin and Gray, "Fast Algorithms for Convolutional Neural
# Networks" (2015): the transforms of the input (Bᵀ), of the filter (G) and of the output (Aᵀ).
# fmt: off
_WINOGRAD: dict[int, tuple[list[list[float]], ...]] = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1/2, 1/2, 1/2], [1/2, -1/2, 1/2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
         [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
        [[1/4, 0, 0], [-1/6, -1/6, -1/6], [-1/6, 1/6, -1/6], [1/24, 1/12, 1/6], [1/24, -1/12, 1/6], [0, 0, 1]],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
# fmt: on


class Conv3x3:
    """A 3x3 convolution with zero padding, on (frames, height, width, channels).

    On a CPU, where plain convolution already runs near the matmul peak, Winograd's method needs as little as a
    quarter of the multiplications. It loses too many bits for 16-bit types.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias
        self._transforms: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        frames, height, width, channels = x.shape
        m = next((m for m in (4, 2) if height % m == width % m == 0), None)
        if m is None or not _on_cpu_in_fp32(self.weight):
            return F.conv2d(x.permute(0, 3, 1, 2), self.weight, self.bias, padding=1).permute(0, 2, 3, 1)

        into, filters, out_of = self._transforms.get(m) or self._prepare(m)
        points = (m + 2) ** 2
        tiles = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, m + 2, m).unfold(2, m + 2, m)
        tiles = into @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(points, -1)
        products = torch.bmm(tiles.view(points, -1, channels), filters)  # (points, tiles, out channels)
        y = (out_of @ products.view(points, -1)).view(m, m, frames, height // m, width // m, -1)
        return y.permute(2, 3, 0, 4, 1, 5).reshape(frames, height, width, -1).add_(self.bias)

    def _prepare(self, m: int) -> tuple[Tensor, Tensor, Tensor]:
        into, g, out_of = (torch.tensor(rows, dtype=torch.float64) for rows in _WINOGRAD[m])
        filters = torch.kron(g, g) @ self.weight.double().permute(2, 3, 1, 0).reshape(9, -1)
        filters = filters.float().view(-1, self.weight.shape[1], self.weight.shape[0])
        self._transforms[m] = torch.kron(into, into).float(), filters, torch.kron(out_of, out_of).float()
        return self._transforms[m]
