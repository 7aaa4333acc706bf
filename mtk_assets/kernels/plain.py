"""The layers in plain torch, for any device and precision. Each computes in its weight's precision."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.core.devices import upload
from mtk_assets.kernels.winograd import Winograd

Layer = Callable[[Tensor], Tensor]

QUERIES_AT_ONCE = {"cpu": 64, "cuda": 512}  # fewer waste less on masked keys, and more need fewer calls


def _on_cpu_in_fp32(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight.contiguous(), bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype).contiguous(), self.weight, self.bias)


class Conv1d:
    """A convolution with no padding, on (time, channels).

    It is a matrix product over the input's windows, which needs no new plan for each new length, as cuDNN does.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, linear: Callable[..., Layer] = Linear) -> None:
        self.linear, self.width, self.stride = linear(weight.transpose(1, 2).flatten(1), bias), weight.shape[2], stride

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.unfold(0, self.width, self.stride).transpose(1, 2).flatten(1))


class Products:
    """A linear layer for each group: (rows, groups, in) by weights (groups, out, in), to (rows, groups, out)."""

    def __init__(self, weights: Tensor, biases: Tensor) -> None:
        self.weights, self.biases = weights.mT.contiguous(), biases

    def __call__(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), *self.biases.shape)
        torch.baddbmm(self.biases[:, None], x.transpose(0, 1), self.weights, out=y.transpose(0, 1))
        return y


def conv3x3(weight: Tensor, bias: Tensor, stride: int = 1, products: Callable[..., Layer] = Products) -> Layer:
    """A convolution of each frame of (batch, time, height, width, channels).

    Zeros surround the frame. With a stride of 2, they lie only below it and at its right.
    """
    if stride == 1 and _on_cpu_in_fp32(weight):
        return Winograd(weight, bias, products)
    weight = weight.contiguous(memory_format=torch.channels_last)

    def convolve(x: Tensor) -> Tensor:
        frames, padding = (x.flatten(0, 1), 1) if stride == 1 else (F.pad(x.flatten(0, 1), (0, 0, 0, 1, 0, 1)), 0)
        y = F.conv2d(frames.permute(0, 3, 1, 2), weight, bias, stride, padding)
        return y.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])

    return convolve


class ConvInTime:
    """A causal convolution over three steps of (batch, time, height, width, channels). Earlier steps repeat the first.

    So y[t] is y[0] plus the taps times each step's change from x[0], and that change is zero up to step 0. A chunk of
    video has two or three steps, which then take 2 or 4 matrix products in place of 6 or 9.
    """

    def __init__(self, weight: Tensor, bias: Tensor, linear: Callable[..., Layer] = Linear) -> None:
        self.still = linear(weight.sum(2), bias)
        self.by_lag = [linear(weight[..., 2 - lag], None) for lag in range(3)]

    def __call__(self, x: Tensor) -> Tensor:
        steps = x.shape[1]
        y = self.still(x[:, :1]).repeat(1, steps, 1, 1, 1)
        change = x[:, 1:] - x[:, :1]
        for lag, tap in enumerate(self.by_lag[: steps - 1]):
            y[:, 1 + lag :].add_(tap(change[:, : steps - 1 - lag]))
        return y


def frame_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float, silu: bool) -> Tensor:
    """Normalize each whole frame of (batch, time, height, width, channels), in float32. Then SiLU, if asked for."""
    # Not F.layer_norm, which gives a whole frame to one thread, or to one block of a GPU.
    frame = (2, 3, 4)
    y = x - x.mean(frame, keepdim=True, dtype=torch.float32)
    variance = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square().mean(frame, keepdim=True) / len(scale)
    torch.addcmul(shift, y, scale * (variance + eps).rsqrt(), out=y)
    return (F.silu(y, inplace=True) if silu else y).to(x.dtype)


class Attention:
    """Attention in which query i sees the keys from first[i] to last[i]. Neither falls as i grows.

    That covers clips packed end to end, causal blocks and sliding windows. Neighbouring queries share a call, over the
    keys that any of them sees.
    """

    def __init__(self, first: np.ndarray, last: np.ndarray, device: torch.device) -> None:
        # Queries with the same keys need no mask, so they stay together however many they are.
        ends = [*np.flatnonzero(np.diff(first) | np.diff(last)) + 1, len(first)]
        self.blocks: list[tuple[slice, slice, Tensor | None]] = []
        start = 0
        for end, next_end in zip(ends, [*ends[1:], np.inf], strict=True):
            if next_end - start > QUERIES_AT_ONCE[device.type]:
                queries, keys = slice(start, end), np.arange(first[start], last[end - 1] + 1)
                alike = (first[start], last[start]) == (first[end - 1], last[end - 1])
                mask = None if alike else upload((first[queries, None] <= keys) & (keys <= last[queries, None]), device)
                self.blocks.append((queries, slice(keys[0], keys[-1] + 1), mask))
                start = end

    def __call__(self, q: Tensor, kv: Tensor) -> Tensor:
        """(queries, heads, head width) and (keys, 2, heads, head width), to (queries, width)."""
        q, (k, v) = q[None].transpose(1, 2), kv[None].permute(2, 0, 3, 1, 4)
        mixed = [
            F.scaled_dot_product_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask)[0].transpose(0, 1)
            for queries, keys, mask in self.blocks
        ]
        return torch.cat(mixed).flatten(1)


def elu(x: Tensor, out: Tensor) -> Tensor:
    """F.elu, written to `out`, which must not overlap `x`. On a CPU, exp2 is four times as fast as ELU's own expm1."""
    if not _on_cpu_in_fp32(x):
        return torch.ops.aten.elu.out(x, out=out)
    torch.clamp(x, max=0, out=out).mul_(math.log2(math.e)).exp2_().sub_(1)
    return torch.maximum(x, out, out=out)  # exp(x) - 1 is never below x


def best_codes(scores: Tensor, latents: Tensor) -> Tensor:
    """The place of each row's greatest score. If its scores overflowed, its latents become NaN, which a run notices."""
    latents.add_(scores[:, :1] * 0)
    # On a CPU, numpy's search is vectorized and torch's is not.
    return torch.from_numpy(scores.numpy().argmax(1)) if _on_cpu_in_fp32(scores) else scores.argmax(1)


class Kernel(NamedTuple):
    """What a model builds its layers from. Each takes what the plain one takes."""

    linear: Callable[..., Layer] = Linear
    conv1d: Callable[..., Layer] = Conv1d
    conv3x3: Callable[..., Layer] = conv3x3
    conv_in_time: Callable[..., Layer] = ConvInTime
    frame_norm: Callable[..., Tensor] = frame_norm
    attention: Callable[..., Callable[[Tensor, Tensor], Tensor]] = Attention


PLAIN = Kernel()
