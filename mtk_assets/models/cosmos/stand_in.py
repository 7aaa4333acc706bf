"""A stand-in checkpoint: DV8x16x16 in plain torch modules, traced into the published file format.

It shares no code with the fast path, so checking one against the other means something. Shapes are
(batch, channels, time, height, width), and no step depends on a size, since a trace would freeze it.
"""

import warnings
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

WIDTH = 16
WEIGHTS = Path(__file__).with_suffix(".safetensors")  # written by fit_stand_in.py
LEVELS = [8, 8, 8, 5, 5, 5]
POINT, SPACE, TIME = (1, 1, 1), (1, 3, 3), (3, 1, 1)


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Conv(nn.Module):
    def __init__(self, ins: int, outs: int, kernel: tuple[int, int, int], stride: tuple[int, int, int] = POINT) -> None:
        super().__init__()
        self.causal = kernel == TIME
        self.conv3d = nn.Conv3d(ins, outs, kernel, stride, (0, 1, 1) if (kernel, stride) == (SPACE, POINT) else 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3d(torch.cat([x[:, :, :1], x[:, :, :1], x], dim=2) if self.causal else x)


def factorized(ins: int, outs: int) -> nn.Module:
    return nn.Sequential(Conv(ins, outs, SPACE), Conv(outs, outs, TIME))


class Norm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(1, channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        frames = x.transpose(1, 2)
        return self.norm(frames.flatten(0, 1)).reshape_as(frames).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(ins), factorized(ins, outs)
        self.norm2, self.conv2 = Norm(outs), factorized(outs, outs)
        self.nin_shortcut = nn.Identity() if ins == outs else Conv(ins, outs, POINT)

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


def blocks(ins: int, outs: int, count: int) -> nn.Module:
    return nn.Sequential(*(Block(outs if i else ins, outs) for i in range(count)))


class Attention(nn.Module):
    def __init__(self, channels: int, over_time: bool) -> None:
        super().__init__()
        self.norm, self.over_time, self.scale = Norm(channels), over_time, channels**-0.5
        self.q, self.k, self.v, self.proj_out = (Conv(channels, channels, POINT) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (layer(normed).flatten(3) for layer in (self.q, self.k, self.v))
        if self.over_time:
            scores = torch.einsum("bctp,bcsp->bpts", q, k) * self.scale
            scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf)
            mixed = torch.einsum("bpts,bcsp->bctp", scores.softmax(-1), v)
        else:
            scores = torch.einsum("bctp,bctq->btpq", q, k) * self.scale
            mixed = torch.einsum("btpq,bctq->bctp", scores.softmax(-1), v)
        return x + self.proj_out(mixed.reshape_as(x))


def middle(channels: int) -> nn.Module:
    attention = nn.Sequential(Attention(channels, over_time=False), Attention(channels, over_time=True))
    return named(block_1=Block(channels, channels), attn_1=attention, block_2=Block(channels, channels))


class Down(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.conv1 = Conv(channels, channels, SPACE, (1, 2, 2))
        self.conv2 = Conv(channels, channels, TIME, (2, 1, 1)) if in_time else None
        self.conv3 = Conv(channels, channels, POINT)

    def forward(self, x: Tensor) -> Tensor:
        # Means of pairs, since a CPU has no avg_pool3d in bfloat16.
        x = self.conv1(F.pad(x, (0, 1, 0, 1))) + x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).mean((4, 6))
        if self.conv2:
            x = self.conv2(x) + torch.cat([x[:, :, :1], x], dim=2).unflatten(2, (-1, 2)).mean(3)
        return self.conv3(x)


class Up(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.conv1 = Conv(channels, channels, TIME) if in_time else None
        self.conv2, self.conv3 = Conv(channels, channels, SPACE), Conv(channels, channels, POINT)

    def forward(self, x: Tensor) -> Tensor:
        if self.conv1:
            x = x.repeat_interleave(2, dim=2)[:, :, 1:]
            x = x + self.conv1(x)
        x = x.repeat_interleave(2, dim=3).repeat_interleave(2, dim=4)
        return self.conv3(x + self.conv2(x))


class Haar(nn.Module):
    """Two levels of the wavelet transform, or their inverse."""

    wavelets: Tensor

    def __init__(self, inverse: bool) -> None:
        super().__init__()
        self.inverse = inverse
        self.register_buffer("wavelets", torch.full((2,), 0.5**0.5), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        taps = torch.stack([self.wavelets, torch.cat([self.wavelets[:1], -self.wavelets[1:]])])
        bands = torch.einsum("at,by,cx->abctyx", taps, taps, taps).reshape(8, 1, 2, 2, 2)
        if self.inverse:
            for colours in (24, 3):
                x = x.unflatten(1, (8, colours)).transpose(1, 2).flatten(0, 1)
                x = F.conv_transpose3d(x, bands, stride=2)[:, 0].unflatten(0, (-1, colours)) * 8**0.5
            return x[:, :, 3:]
        x = torch.cat([x[:, :, :1]] * 3 + [x], dim=2).to(self.wavelets.dtype)
        x = torch.cat([x, x[:, :, -2:-1]], dim=2)  # a reflected frame, which only a clip of eight reaches
        for colours in (3, 24):
            x = F.conv3d(x.flatten(0, 1)[:, None], bands, stride=2) / 8**0.5
            x = x.unflatten(0, (-1, colours)).transpose(1, 2).flatten(1, 2)
        return x


class Quantizer(nn.Module):
    _levels: Tensor
    _basis: Tensor

    def __init__(self, inverse: bool) -> None:
        super().__init__()
        self.inverse = inverse
        self.register_buffer("_levels", torch.tensor(LEVELS).view(6, 1, 1, 1), persistent=False)
        self.register_buffer("_basis", torch.tensor([1, *LEVELS[:-1]]).cumprod(0).view(6, 1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        centre = self._levels // 2
        if self.inverse:
            return ((x[:, None] // self._basis % self._levels - centre) / centre).to(torch.bfloat16)
        half, offset = (self._levels - 1) * 1.001 / 2, (1 - self._levels % 2) / 2
        steps = (half * torch.tanh(x + torch.atanh(offset / half)) - offset).round()
        ids = ((steps + centre) * self._basis).sum(1).to(torch.int32)
        return ids, (steps / centre).to(torch.bfloat16), torch.zeros_like(x).mean()


def encoder(width: int) -> nn.Sequential:
    """The published width is 128."""
    down = nn.Sequential(
        named(block=blocks(width, 2 * width, 2), downsample=Down(2 * width, in_time=True)),
        named(block=blocks(2 * width, 4 * width, 2), downsample=Down(4 * width, in_time=False)),
        named(block=blocks(4 * width, 4 * width, 2)),
    )
    body = named(
        patcher3d=Haar(inverse=False),
        conv_in=factorized(192, width),
        down=down,
        mid=middle(4 * width),
        norm_out=Norm(4 * width),
        silu=nn.SiLU(),
        conv_out=factorized(4 * width, 16),
    )
    return named(encoder=body, quant_conv=Conv(16, 6, POINT), quantizer=Quantizer(inverse=False))


def decoder(width: int, legacy: bool = False) -> nn.Sequential:
    levels = {
        "2": named(block=blocks(4 * width, 4 * width, 3), upsample=Up(4 * width, in_time=legacy)),
        "1": named(block=blocks(4 * width, 4 * width, 3), upsample=Up(4 * width, in_time=not legacy)),
        "0": named(block=blocks(4 * width, 2 * width, 3)),
    }
    body = named(
        conv_in=factorized(16, 4 * width),
        mid=middle(4 * width),
        up=named(**levels),
        norm_out=Norm(2 * width),
        silu=nn.SiLU(),
        conv_out=factorized(2 * width, 192),
        unpatcher3d=Haar(inverse=True),
    )
    return named(inv_quant=named(quantizer=Quantizer(inverse=True)), post_quant_conv=Conv(6, 16, POINT), decoder=body)


def build_stand_in(folder: Path) -> str:
    weights = load_file(WEIGHTS)
    for part, network in {"encoder": encoder(WIDTH), "decoder": decoder(WIDTH)}.items():
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        save_trace(network, folder / f"{part}.jit")
    return "a narrow Cosmos network, fitted to the sample clips. Its ids mean nothing to a real model."


def save_trace(network: nn.Module, path: Path) -> None:
    """Trace an encoder or a decoder in bfloat16, as the published files were."""
    is_encoder = hasattr(network, "encoder")
    example = torch.zeros(1, 3, 9, 16, 16).bfloat16() if is_encoder else torch.zeros(1, 2, 1, 1, dtype=torch.int32)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*torch.jit.*deprecated")
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="torch")  # its own size checks
        torch.jit.trace(network.bfloat16().eval(), example, check_trace=False).save(str(path))
