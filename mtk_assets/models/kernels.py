"""Faster forms of plain torch operations, for the fast paths. Each falls back to the plain one."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


def _on_cpu_in_fp32(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32


@functools.cache
def can_pack() -> bool:
    """Whether oneDNN's packed layers work. Their operators are private, so any release may change them."""
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(torch.eye(2), 2)
        product = torch.ops.mkldnn._linear_pointwise(torch.ones(1, 2), packed, torch.ones(2), "none", [], "")
        convolved = _packed_conv(torch.ones(1, 2), _pack_conv(torch.eye(2)[..., None], 1), torch.ones(2), 1)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return product.tolist() == convolved.tolist() == [[2, 2]]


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
        return F.linear(x.to(self.dtype).contiguous(), self.weight, self.bias)


def _pack_conv(weight: Tensor, stride: int) -> Tensor:
    as_image = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    typical = [1, weight.shape[1], 1, Linear.TYPICAL_ROWS * stride]
    return torch.ops.mkldnn._reorder_convolution_weight(as_image, [0, 0], [1, stride], [1, 1], 1, typical)


def _packed_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    image = x[None, None].permute(0, 3, 1, 2)  # one row of pixels, channels last
    y = torch.ops.mkldnn._convolution_pointwise(image, weight, bias, [0, 0], [1, stride], [1, 1], 1, "none", [], "")
    return y[0, :, 0].T


class Conv1d:
    """F.conv1d with no padding, on (time, channels), in the weight's precision.

    On a CPU the weight is laid out for oneDNN once. Elsewhere it is a matrix product over the input's windows, which
    needs no new plan for each new length, as cuDNN does.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int) -> None:
        self.bias, self.width, self.stride = bias, weight.shape[2], stride
        self.packed = _on_cpu_in_fp32(weight) and can_pack()
        self.weight = _pack_conv(weight, stride) if self.packed else weight.transpose(1, 2).flatten(1)

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed:
            return _packed_conv(x, self.weight, self.bias, self.stride)
        windows = x.to(self.weight.dtype).unfold(0, self.width, self.stride).transpose(1, 2)
        return F.linear(windows.flatten(1).contiguous(), self.weight, self.bias)


def elu(x: Tensor, out: Tensor) -> Tensor:
    """F.elu, written to `out`, which must not overlap `x`. On a CPU, exp is six times as fast as ELU's own expm1."""
    if not _on_cpu_in_fp32(x):
        return torch.ops.aten.elu.out(x, out=out)
    # exp(x) - 1 is never below x, so ELU is the point between the two that is nearest to 0.
    return torch.clamp(x.new_zeros(()), x, torch.exp(x, out=out).sub_(1), out=out)


def argmax(scores: Tensor) -> Tensor:
    """The place of each row's greatest score. On a CPU, numpy's search is vectorized and torch's is not."""
    return torch.from_numpy(scores.numpy().argmax(1)) if _on_cpu_in_fp32(scores) else scores.argmax(1)


# Winograd's F(4, 3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015): the transforms
# of the input (Bᵀ), of the filter (G) and of the output (Aᵀ). Each is applied along both sides of a tile.
# fmt: off
_INPUT, _FILTER, _OUTPUT = (torch.kron(*[torch.tensor(rows, dtype=torch.float64)] * 2) for rows in (
    [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
     [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
    [[1/4, 0, 0], [-1/6, -1/6, -1/6], [-1/6, 1/6, -1/6], [1/24, 1/12, 1/6], [1/24, -1/12, 1/6], [0, 0, 1]],
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
))
# fmt: on
_TILE, _POINTS = 4, 36
_BIAS_POINT = 7  # every output of a tile takes this point once


class _TileTransform:
    """A small matrix applied to every tile. As one sparse product, it pads, gathers and lays out with no copy.

    `sources` and `targets` are (tiles, places): the row at each place of a tile, or -1 where it lies outside a frame.
    """

    def __init__(self, matrix: Tensor, sources: Tensor, targets: Tensor) -> None:
        to, of = matrix.nonzero().T
        sources, targets = sources[:, of], targets[:, to]
        inside = (sources >= 0) & (targets >= 0)
        rows, order = targets[inside].sort(stable=True)
        self.sources = sources[inside][order].int()
        self.factors = matrix[to, of].float().expand_as(inside)[inside][order]
        self.starts = torch.searchsorted(rows, torch.arange(int(targets.max()) + 1)).int()

    def __call__(self, x: Tensor) -> Tensor:  # (rows, channels), in and out
        return F.embedding_bag(self.sources, x, self.starts, mode="sum", per_sample_weights=self.factors)


@functools.lru_cache(maxsize=32)
def _tile_transforms(frames: int, height: int, width: int) -> tuple[_TileTransform, _TileTransform]:
    """From pixels to (point, tile), and back. Tiles of 6x6 give 4x4, and the last may hang over the edge."""
    pixels = torch.arange(frames * height * width).view(frames, height, width)
    pixels = F.pad(pixels, (1, 1 + -width % _TILE, 1, 1 + -height % _TILE), value=-1)
    tiles = pixels.unfold(1, _TILE + 2, _TILE).unfold(2, _TILE + 2, _TILE).flatten(0, 2)
    points = torch.arange(tiles.numel()).view(_POINTS, -1).T
    return (
        _TileTransform(_INPUT, tiles.flatten(1), points),
        _TileTransform(_OUTPUT, points, tiles[:, 1:-1, 1:-1].flatten(1)),
    )


class Conv3x3:
    """A 3x3 convolution with zero padding, on (frames, height, width, channels).

    On a CPU, where plain convolution already runs near the matmul peak, Winograd's method needs a quarter of the
    multiplications. It loses too many bits for 16-bit types.
    """

    # Whole frames, of about this many pixels. malloc reuses small buffers, and takes fresh pages for large ones.
    PIXELS_AT_ONCE = 4096

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias

    def __call__(self, x: Tensor) -> Tensor:
        if not _on_cpu_in_fp32(self.weight):
            return F.conv2d(x.permute(0, 3, 1, 2), self.weight, self.bias, padding=1).permute(0, 2, 3, 1)
        at_once = max(1, self.PIXELS_AT_ONCE // (x.shape[1] * x.shape[2]))
        parts = [self._winograd(frames) for frames in x.split(at_once)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _winograd(self, x: Tensor) -> Tensor:
        into, out_of = _tile_transforms(*x.shape[:3])
        products = torch.bmm(into(x.flatten(0, 2)).unflatten(0, (_POINTS, -1)), self._filters)
        products[_BIAS_POINT] += self.bias
        return out_of(products.flatten(0, 1)).unflatten(0, x.shape[:3])

    @functools.cached_property
    def _filters(self) -> Tensor:  # (points, in channels, out channels)
        taps = self.weight.permute(2, 3, 1, 0).flatten(0, 1)
        return torch.tensordot(_FILTER.float(), taps, dims=1)
