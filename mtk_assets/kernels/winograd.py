"""Convolutions with fewer multiplications, for a CPU in fp32. They lose too many bits for 16."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """From pixels to (tile, point), and back. Tiles of 6x6 give 4x4, and the last may hang over the edge."""
    pixels = torch.arange(frames * height * width).view(frames, height, width)
    pixels = F.pad(pixels, (1, 1 + -width % _TILE, 1, 1 + -height % _TILE), value=-1)
    tiles = pixels.unfold(1, _TILE + 2, _TILE).unfold(2, _TILE + 2, _TILE).flatten(0, 2)
    points = torch.arange(tiles.numel()).view(-1, _POINTS)
    return (
        _TileTransform(_INPUT, tiles.flatten(1), points),
        _TileTransform(_OUTPUT, points, tiles[:, 1:-1, 1:-1].flatten(1)),
    )


class Winograd:
    """A 3x3 convolution with zero padding, on (batch, time, height, width, channels), with a kernel's `products`."""

    # malloc reuses small buffers, and takes fresh pages for large ones.
    PIXELS_AT_ONCE = 5000

    def __init__(self, weight: Tensor, bias: Tensor, products: Callable[..., Callable[[Tensor], Tensor]]) -> None:
        biases = bias.new_zeros(_POINTS, len(bias))
        biases[_BIAS_POINT] = bias
        self.products = products(torch.tensordot(_FILTER.float(), weight.permute(2, 3, 0, 1).flatten(0, 1), 1), biases)

    def __call__(self, x: Tensor) -> Tensor:
        """Takes a clip at a time, or else a frame, so the products keep their shape whatever the batch."""
        pieces = x if x.shape[1:4].numel() <= self.PIXELS_AT_ONCE else x.flatten(0, 1)[:, None]
        parts = [self._convolve(frames) for frames in pieces]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).unflatten(0, x.shape[:2])

    def _convolve(self, x: Tensor) -> Tensor:
        into, out_of = _tile_transforms(*x.shape[:3])
        products = self.products(into(x.flatten(0, 2)).unflatten(0, (-1, _POINTS)))
        return out_of(products.flatten(0, 1)).unflatten(0, x.shape[:3])


class WinogradOverPhases:
    """A convolution of (time, channels) whose width is twice its stride.

    With a stride's steps side by side as channels, its width is 2. F(3, 2) then gives three outputs from four
    products, in place of six.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, linear: Callable[..., Callable]) -> None:
        first, second = weight.mT.reshape(len(weight), 2, -1).unbind(1)
        filters = first, (first + second) / 2, (first - second) / 2, second
        self.stride, self.linears = stride, [linear(taps, bias if i == 1 else None) for i, taps in enumerate(filters)]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = len(x) // self.stride - 1
        x = x[: (outputs + 1) * self.stride].reshape(outputs + 1, -1)
        if outputs % 3:
            x = F.pad(x, (0, 0, 0, -outputs % 3))
        x0, x1, x2, x3 = x[:-1:3], x[1::3], x[2::3], x[3::3]
        m0, m1 = self.linears[0](x0 - x2), self.linears[1](x1 + x2)
        m2, m3 = self.linears[2](x2 - x1), self.linears[3](x3 - x1)
        y = m0.new_empty(len(m0), 3, m0.shape[1])
        torch.sub(m1, m2, out=y[:, 1])
        torch.add(m0, m1.add_(m2), out=y[:, 0])
        torch.add(m1, m3, out=y[:, 2])
        return y.flatten(0, 1)[:outputs]
