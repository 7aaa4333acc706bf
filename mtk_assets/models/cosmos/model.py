"""The fast path: DV8x16x16, written out, with the weights of the checkpoint's files.

Activations are (batch, time, height, width, channels), so most layers are one matmul. Each layer takes the file's
weights, its own name in them and its input's width, and has `out`, its output's width.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.checkpoints.tensors import load_jit
from mtk_assets.core.devices import download, exact_inference, upload
from mtk_assets.errors import WORKAROUND, InputError
from mtk_assets.kernels.plain import PLAIN, Kernel, Linear
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.ids import CHUNK_FRAMES, grid_of
from mtk_assets.pipeline.encoded import Encoded, Pending

HAAR_TAP = 0.70703125  # the root of 1/2 in bfloat16. The exact root changes 0.2% of ids.

_BUFFERS = re.compile(
    r"(encoder\.patcher3d|decoder\.unpatcher3d)\.(wavelets|_arange|patch_size_buffer)"
    r"|(inv_quant\.)?quantizer\.(_levels|_basis|implicit_codebook)"
)
PATCH = 4
BANDS = 3 * PATCH**3


def _names_read(module: torch.jit.ScriptModule) -> set[str]:
    """The full names of the attributes that a trace's graph reads."""
    names: dict[Any, str] = {}
    graph: Any = module.inlined_graph  # torch's stubs lack its methods
    for node in graph.findAllNodes("prim::GetAttr"):
        names[node.output().unique()] = f"{names.get(node.input().unique(), '')}.{node.s('name')}".lstrip(".")
    return set(names.values())


class Weights:
    """Hands out the tensors that encoder.jit or decoder.jit uses. None may be missing, misshapen or left over.

    Upstream also saves layers that it never calls, so only the graph tells DV8x16x16 from DV8x8x8.
    """

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype, kernel: Kernel) -> None:
        self.path, self.device, self.dtype, self.kernel = path, device, dtype, kernel
        module = load_jit(path, torch.device("cpu"))
        stored, used = module.state_dict(), _names_read(module)
        self.left = {name: tensor for name, tensor in stored.items() if name in used}
        taps = [tensor for name, tensor in stored.items() if name.endswith("patcher3d.wavelets")]
        self.tap = float(taps[0][0]) if taps else HAAR_TAP

    def has(self, conv: str) -> bool:
        return f"{conv}.conv3d.weight" in self.left

    def conv(self, name: str, channels: int, taps: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        """The weight (out, in, *taps) and bias. The file decides the number of outputs."""
        stored = self.left.get(f"{name}.conv3d.weight", torch.empty(0))
        outputs = stored.shape[:1]
        weight = self._take(f"{name}.conv3d.weight", *outputs, channels, *taps)
        return weight.to(self.dtype), self._take(f"{name}.conv3d.bias", *outputs).to(self.dtype)

    def norm(self, name: str, channels: int) -> tuple[Tensor, Tensor]:
        return self._take(f"{name}.norm.weight", channels), self._take(f"{name}.norm.bias", channels)

    def finish(self, outputs: int, expected: int) -> None:
        if unknown := [name for name in self.left if not _BUFFERS.fullmatch(name)]:
            raise self._refusal(f"holds {len(unknown)} unknown tensors, such as {unknown[0]}")
        if outputs != expected:
            raise self._refusal(f"ends in {outputs} channels, not {expected}")

    def _take(self, name: str, *shape: int) -> Tensor:
        if name not in self.left:
            raise self._refusal(f"uses no tensor {name}")
        tensor = self.left.pop(name)
        if tensor.shape != shape:
            raise self._refusal(f"has {name} of shape {tuple(tensor.shape)}, not {shape}")
        return tensor.detach().to(self.device, torch.float32)

    def _refusal(self, cause: str) -> InputError:
        return InputError(self.path, f"{cause}, so the fast path cannot load it. Is it DV8x16x16? {WORKAROUND}")


class Pointwise:
    def __init__(self, weights: Weights, name: str, channels: int) -> None:
        weight, bias = weights.conv(name, channels, (1, 1, 1))
        self.conv, self.out = weights.kernel.linear(weight.flatten(1), bias), len(bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Spatial:
    def __init__(self, weights: Weights, name: str, channels: int, stride: int = 1) -> None:
        weight, bias = weights.conv(name, channels, (1, 3, 3))
        self.conv, self.out = weights.kernel.conv3x3(weight[:, :, 0], bias, stride), len(bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Temporal:
    def __init__(self, weights: Weights, name: str, channels: int) -> None:
        weight, bias = weights.conv(name, channels, (3, 1, 1))
        self.conv, self.out = weights.kernel.conv_in_time(weight[..., 0, 0], bias), len(bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Factorized:
    def __init__(self, weights: Weights, name: str, channels: int) -> None:
        self.spatial = Spatial(weights, f"{name}.0", channels)
        self.temporal = Temporal(weights, f"{name}.1", self.spatial.out)
        self.out = self.temporal.out

    def __call__(self, x: Tensor) -> Tensor:
        return self.temporal(self.spatial(x))


class Norm:
    """Normalizes each whole frame, so that no step depends on a later one."""

    def __init__(self, weights: Weights, name: str, channels: int, silu: bool = True) -> None:
        self.scale, self.shift = weights.norm(name, channels)
        self.normalize, self.silu, self.out = weights.kernel.frame_norm, silu, channels

    def __call__(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.scale, self.shift, 1e-6, self.silu)


class Residual:
    def __init__(self, weights: Weights, name: str, channels: int) -> None:
        self.norm1 = Norm(weights, f"{name}.norm1", channels)
        self.conv1 = Factorized(weights, f"{name}.conv1", channels)
        self.out = self.conv1.out
        self.norm2 = Norm(weights, f"{name}.norm2", self.out)
        self.conv2 = Factorized(weights, f"{name}.conv2", self.out)
        self.skip = Pointwise(weights, f"{name}.nin_shortcut", channels) if self.out != channels else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv2(self.norm2(self.conv1(self.norm1(x)))).add_(self.skip(x) if self.skip else x)


class Attention:
    """One head: within each frame, or causally over time at each pixel."""

    def __init__(self, weights: Weights, name: str, channels: int, over_time: bool = False) -> None:
        self.norm = Norm(weights, f"{name}.norm", channels, silu=False)
        self.qkv = [Pointwise(weights, f"{name}.{part}", channels) for part in "qkv"]
        self.project = Pointwise(weights, f"{name}.proj_out", channels)
        self.over_time, self.out = over_time, channels

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.norm(x).flatten(2, 3)  # (batch, time, pixels, channels)
        if self.over_time:
            normed = normed.transpose(1, 2).contiguous()
        q, k, v = (layer(normed) for layer in self.qkv)
        mixed = self.project(F.scaled_dot_product_attention(q, k, v, is_causal=self.over_time))
        return x + (mixed.transpose(1, 2) if self.over_time else mixed).reshape(x.shape)


class Downsample:
    def __init__(self, weights: Weights, name: str, channels: int, in_time: bool = False) -> None:
        self.spatial = Spatial(weights, f"{name}.conv1", channels, stride=2)
        self.temporal = Temporal(weights, f"{name}.conv2", channels) if in_time else None
        self.mix, self.out = Pointwise(weights, f"{name}.conv3", channels), channels

    def __call__(self, x: Tensor) -> Tensor:
        pooled = F.avg_pool2d(x.flatten(0, 1).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        x = self.spatial(x).add_(pooled.unflatten(0, x.shape[:2]))
        if self.temporal:
            before = torch.cat([x[:, :1], x[:, 1:-1:2]], dim=1)
            x = self.temporal(x)[:, ::2] + (before + x[:, ::2]) / 2
        return self.mix(x)


class Upsample:
    def __init__(self, weights: Weights, name: str, channels: int, in_time: bool = False) -> None:
        self.temporal = Temporal(weights, f"{name}.conv1", channels) if in_time else None
        self.spatial = Spatial(weights, f"{name}.conv2", channels)
        self.mix, self.out = Pointwise(weights, f"{name}.conv3", channels), channels

    def __call__(self, x: Tensor) -> Tensor:
        if self.temporal:
            x = x.repeat_interleave(2, dim=1)[:, 1:]
            x = x + self.temporal(x)
        x = x.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
        return self.mix(x + self.spatial(x))


def haar_signs() -> Tensor:
    """Two levels of the Haar transform as one matrix: rows are (band 2, band 1, colour), columns (t, y, x, colour)."""
    rows = []
    for band2, band1 in product(range(8), repeat=2):
        row = []
        for t, y, x in product(range(PATCH), repeat=3):
            fine, coarse = 4 * (t % 2) + 2 * (y % 2) + x % 2, 4 * (t // 2) + 2 * (y // 2) + x // 2
            row.append((-1.0) ** ((band1 & fine).bit_count() + (band2 & coarse).bit_count()))
        rows.append(row)
    return torch.kron(torch.tensor(rows), torch.eye(3))


class _Stack:
    """Layers in a row, each as wide as the one before leaves it."""

    def __init__(self, weights: Weights, channels: int) -> None:
        self.weights, self.channels = weights, channels
        self.layers: list[Callable[[Tensor], Tensor]] = []

    def add(self, kind: Any, *names: str, **options: bool) -> None:
        for name in names:
            layer = kind(self.weights, name, self.channels, **options)
            self.layers.append(layer)
            self.channels = layer.out

    def add_middle(self, name: str) -> None:
        self.add(Residual, f"{name}.block_1")
        self.add(Attention, f"{name}.attn_1.0")
        self.add(Attention, f"{name}.attn_1.1", over_time=True)
        self.add(Residual, f"{name}.block_2")

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.weights.dtype)
        for layer in self.layers:
            x = layer(x)
        return x.float()


class FastEncoder:
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype, kernel: Kernel = PLAIN) -> None:
        weights = Weights(path, device, dtype, kernel)
        self.device = device
        self.patcher = kernel.linear(haar_signs().to(device) * (weights.tap**6 / 8), None)
        self.stack = stack = _Stack(weights, BANDS)
        stack.add(Factorized, "encoder.conv_in")
        for level in range(3):
            stack.add(Residual, *(f"encoder.down.{level}.block.{i}" for i in range(2)))
            if level < 2:
                stack.add(Downsample, f"encoder.down.{level}.downsample", in_time=level == 0)
        stack.add_middle("encoder.mid")
        stack.add(Norm, "encoder.norm_out")
        stack.add(Factorized, "encoder.conv_out")
        stack.add(Pointwise, "quant_conv")
        weights.finish(stack.channels, len(fsq.LEVELS))

    def encode(self, batch: list[np.ndarray]) -> Sequence[Encoded]:
        """Each item is uint8 (time, height, width, 3). All items of one shape run together."""
        by_shape: dict[tuple[int, ...], list[np.ndarray]] = {}
        for clip in batch:
            by_shape.setdefault(clip.shape, []).append(clip)
        with exact_inference():
            arrays = download([self._latents(np.stack(clips)) for clips in by_shape.values()])

        def results() -> list[Encoded]:
            latents = dict(zip(by_shape, map(iter, arrays()), strict=True))
            return [Encoded(fsq.quantize(z), z) for z in (next(latents[clip.shape]) for clip in batch)]

        return Pending(results)

    def _latents(self, clips: np.ndarray) -> Tensor:
        batch, frames, height, width, _ = clips.shape
        grid_of(frames, height, width)
        x = upload(clips, self.device)
        # The first frame fills a patch of its own. The ninth of eight is what the wavelet's reflection would give.
        x = torch.cat([x[:, :1]] * (PATCH - 1) + [x] + ([x[:, -2:-1]] if frames == CHUNK_FRAMES else []), dim=1)
        x = x.view(batch, -1, PATCH, height // PATCH, PATCH, width // PATCH, PATCH, 3)
        x = x.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4)
        return self.stack(self.patcher((x.float() / 255 - 0.5) / 0.5))


class FastDecoder:
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        weights = Weights(path, device, dtype, PLAIN)
        self.device = device
        self.unpatcher = Linear(haar_signs().T.to(device) * (weights.tap**6 * 8), None)
        # Upstream's "legacy" decoders double time one level earlier, and have no temporal layer at level 1.
        doubles_time = 1 if weights.has("decoder.up.1.upsample.conv1") else 2
        self.stack = stack = _Stack(weights, len(fsq.LEVELS))
        stack.add(Pointwise, "post_quant_conv")
        stack.add(Factorized, "decoder.conv_in")
        stack.add_middle("decoder.mid")
        for level in (2, 1, 0):
            stack.add(Residual, *(f"decoder.up.{level}.block.{i}" for i in range(3)))
            if level > 0:
                stack.add(Upsample, f"decoder.up.{level}.upsample", in_time=level == doubles_time)
        stack.add(Norm, "decoder.norm_out")
        stack.add(Factorized, "decoder.conv_out")
        weights.finish(stack.channels, BANDS)

    def decode(self, ids: np.ndarray) -> np.ndarray:
        """(steps, rows, columns) to float32 (time, height, width, 3), with black at -1 and white at 1."""
        with exact_inference():
            x = self.unpatcher(self.stack(torch.from_numpy(fsq.codes(ids)).to(self.device)[None]))[0]
            x = x.unflatten(-1, (PATCH, PATCH, PATCH, 3)).permute(0, 3, 1, 4, 2, 5, 6)
            return x.flatten(4, 5).flatten(2, 3).flatten(0, 1)[PATCH - 1 :].cpu().numpy()
