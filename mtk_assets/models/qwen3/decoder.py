"""From codes to audio: a quantizer and a transformer give latents, and a vocoder turns those into samples.

Activations are (time, channels), and attribute names are those of the checkpoint. Nothing looks ahead, and a layer
keeps what it needs of the past in a `State`, so a stream can be cut anywhere.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtk_assets.core.devices import exact_inference
from mtk_assets.models.qwen3.config import DILATIONS, KERNEL, CodecConfig, DecoderConfig

State = dict[nn.Module, Any]  # of one stream; empty at its start
# Frames at a time. They set speed and memory, and change the audio only by rounding.
LATENT_STEP = 256
VOCODER_STEP = 25


def _as_image(x: Tensor) -> Tensor:
    """A channels-last view, on which convolutions need no copy of their input."""
    return x[None, None].permute(0, 3, 1, 2)


def _with_past(layer: nn.Module, x: Tensor, steps: int, state: State) -> Tensor:
    """`x` after the steps that came before it, which are zeros at a stream's start."""
    if not steps:
        return x
    x = torch.cat([state[layer] if layer in state else x.new_zeros(steps, x.shape[1]), x])
    state[layer] = x[-steps:].clone()  # a view would keep the whole chunk alive
    return x


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, dilation: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, groups=groups)
        self.dilation, self.past = dilation, (kernel - 1) * dilation

    def forward(self, x: Tensor, state: State) -> Tensor:
        x, conv = _as_image(_with_past(self, x, self.past, state)), self.conv
        y = F.conv2d(x, conv.weight[:, :, None], conv.bias, dilation=(1, self.dilation), groups=conv.groups)
        return y[0, :, 0].T  # from (1, channels, 1, time)


class Upsample(nn.Module):
    """A transposed convolution, trimmed on the right only. Each input step writes `taps` strides of output."""

    def __init__(self, inputs: int, outputs: int, stride: int, taps: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose1d(inputs, outputs, taps * stride)
        self.stride, self.taps = stride, taps

    def forward(self, x: Tensor, state: State) -> Tensor:
        steps, weight, bias = len(x), self.conv.weight, self.conv.bias
        assert bias is not None
        y = _with_past(self, x, self.taps - 1, state) @ weight.flatten(1)
        y = y.unflatten(1, (-1, self.taps, self.stride)).permute(2, 0, 3, 1)  # (tap, time, stride, channels)
        out = bias.expand(steps, self.stride, -1).contiguous()
        for tap in range(self.taps):
            out += y[tap, self.taps - 1 - tap :][:steps]
        return out.flatten(0, 1)


class Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha, self.beta = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, state: State) -> Tensor:
        wave = (x * self.alpha.exp()).sin_().square_()
        return torch.addcmul(x, wave, 1 / (self.beta.exp() + 1e-9), out=wave)


class Chain(nn.ModuleList):
    def forward(self, x: Tensor, state: State) -> Tensor:
        for layer in self:
            x = layer(x, state)
        return x


class ResidualUnit(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.act1, self.conv1 = Snake(channels), Conv(channels, channels, KERNEL, dilation)
        self.act2, self.conv2 = Snake(channels), Conv(channels, channels, 1)

    def forward(self, x: Tensor, state: State) -> Tensor:
        y = self.conv1(self.act1(x, state), state)
        return self.conv2(self.act2(y, state), state).add_(x)


class ConvNeXt(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dwconv = Conv(channels, channels, KERNEL, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.gamma = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor, state: State) -> Tensor:
        return x + self.gamma * self.pwconv2(F.gelu(self.pwconv1(self.norm(self.dwconv(x, state)))))


class Attention(nn.Module):
    """Over a sliding window, with rotary positions that count from the stream's start."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        width = config.num_attention_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(config.hidden_size, width, bias=False) for _ in range(3))
        self.o_proj = nn.Linear(width, config.hidden_size, bias=False)

    def forward(self, x: Tensor, state: State) -> Tensor:
        size, window = self.config.head_dim, self.config.sliding_window
        q, k, v = (
            project(x).unflatten(1, (-1, size)).transpose(0, 1)  # (heads, time, size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        start, past_k, past_v = state.get(self, (0, k[:, :0], v[:, :0]))
        stop = start + len(x)
        positions = torch.arange(start - past_k.shape[1], stop, device=x.device)
        now = positions[-len(x) :, None]
        angles = now * (1 / self.config.rope_theta ** (torch.arange(0, size, 2, device=x.device) / size))
        k, v = torch.cat([past_k, _rotate(k, angles)], 1), torch.cat([past_v, v], 1)
        expired = max(len(positions) - (window - 1), 0)
        state[self] = stop, k[:, expired:], v[:, expired:]
        seen = (positions <= now) & (positions > now - window)
        y = F.scaled_dot_product_attention(_rotate(q, angles), k, v, attn_mask=seen)
        return self.o_proj(y.transpose(0, 1).flatten(1))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class TransformerLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.self_attn_layer_scale = nn.ParameterDict({"scale": torch.ones(width)})
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": nn.Linear(width, inner, bias=False),
                "up_proj": nn.Linear(width, inner, bias=False),
                "down_proj": nn.Linear(inner, width, bias=False),
            }
        )
        self.mlp_layer_scale = nn.ParameterDict({"scale": torch.ones(width)})

    def forward(self, x: Tensor, state: State) -> Tensor:
        x = x + self.self_attn_layer_scale["scale"] * self.self_attn(self.input_layernorm(x), state)
        y, mlp = self.post_attention_layernorm(x), self.mlp
        return x + self.mlp_layer_scale["scale"] * mlp["down_proj"](F.silu(mlp["gate_proj"](y)) * mlp["up_proj"](y))


class Codebooks(nn.Module):
    def __init__(self, count: int, config: DecoderConfig) -> None:
        super().__init__()
        size, width = config.codebook_size, config.codebook_dim // 2
        books = (
            nn.ParameterDict({"embedding_sum": torch.zeros(size, width), "cluster_usage": torch.ones(size)})
            for _ in range(count)
        )
        self.vq = nn.ModuleDict({"layers": nn.ModuleList(nn.ModuleDict({"_codebook": book}) for book in books)})
        self.output_proj = nn.Conv1d(width, config.codebook_dim, 1, bias=False)

    def forward(self, codes: Tensor) -> Tensor:  # (frames, count) to (frames, codebook_dim)
        books = [module for module in self.vq.modules() if isinstance(module, nn.ParameterDict)]
        vectors = [
            book["embedding_sum"][ids] / book["cluster_usage"][ids, None].clamp(min=1e-5)
            for book, ids in zip(books[: codes.shape[1]], codes.T, strict=True)
        ]
        return F.linear(torch.stack(vectors).sum(0), self.output_proj.weight[..., 0])


class Transformer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.input_proj = nn.Linear(config.latent_dim, config.hidden_size)
        self.layers = Chain(TransformerLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.output_proj = nn.Linear(config.hidden_size, config.latent_dim)

    def forward(self, x: Tensor, state: State) -> Tensor:
        return self.output_proj(self.norm(self.layers(self.input_proj(x), state)))


class Stage(nn.Module):
    """Raises the rate by `stride` and halves the channels."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        units = [ResidualUnit(channels // 2, dilation) for dilation in DILATIONS]
        self.block = Chain([Snake(channels), Upsample(channels, channels // 2, stride, taps=2), *units])

    def forward(self, x: Tensor, state: State) -> Tensor:
        return self.block(x, state)


class Decoder(nn.Module):
    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.config, sizes = config, config.decoder_config
        latent, wide, narrow = sizes.latent_dim, sizes.decoder_dim, sizes.decoder_dim >> len(sizes.upsample_rates)
        self.quantizer = nn.ModuleDict(
            {"rvq_first": Codebooks(1, sizes), "rvq_rest": Codebooks(sizes.num_quantizers - 1, sizes)}
        )
        self.pre_conv = Conv(sizes.codebook_dim, latent, 3)
        self.pre_transformer = Transformer(sizes)
        self.upsample = Chain(
            Chain([Upsample(latent, latent, stride, taps=1), ConvNeXt(latent)]) for stride in sizes.upsampling_ratios
        )
        stages = [Stage(wide >> i, stride) for i, stride in enumerate(sizes.upsample_rates)]
        self.decoder = Chain([Conv(latent, wide, KERNEL), *stages, Snake(narrow), Conv(narrow, 1, KERNEL)])

    def decode(self, codes: np.ndarray, chunk: int | None = None) -> np.ndarray:
        """The exact audio of `codes`, (frames, quantizers), in float32. `chunk` is how many frames go at a time."""
        return self.audio(self.latents(codes, chunk or LATENT_STEP), chunk or VOCODER_STEP)

    def blocks(self, codes: np.ndarray) -> Iterator[np.ndarray]:
        """The same audio a few seconds at a time, so that memory does not grow with the length."""
        state: State = {}
        for ids in self._ids(codes).split(VOCODER_STEP):
            with exact_inference():
                samples = self._audio(self._latents(ids, state), state)
            yield samples.numpy()

    def decode_with_context(self, codes: np.ndarray, start: int, stop: int, context: int) -> np.ndarray:
        """Frames `start` to `stop` as a stateless decoder gives them: afresh, from `context` frames earlier."""
        context = min(context, start)
        latents = self.latents(codes[start - context : stop])
        kept = min(context, self.config.vocoder_reach)  # the costly vocoder depends on no earlier frame
        return self.audio(latents[context - kept :])[kept * self.config.hop :]

    def latents(self, codes: np.ndarray, step: int = LATENT_STEP) -> Tensor:
        return _in_steps(self._latents, self._ids(codes), step)

    def audio(self, latents: Tensor, step: int = VOCODER_STEP) -> np.ndarray:
        return _in_steps(self._audio, latents, step).numpy()

    def quantized(self, ids: Tensor) -> Tensor:
        """The codebooks are residual, so the first few alone give a coarser sum."""
        first = self.quantizer["rvq_first"](ids[:, :1])
        return first + self.quantizer["rvq_rest"](ids[:, 1:]) if ids.shape[1] > 1 else first

    def _ids(self, codes: np.ndarray) -> Tensor:
        return torch.tensor(np.asarray(codes, np.int64), device=self.pre_conv.conv.weight.device)

    def _latents(self, ids: Tensor, state: State) -> Tensor:
        return self.pre_transformer(self.pre_conv(self.quantized(ids), state), state)

    def _audio(self, latents: Tensor, state: State) -> Tensor:
        return self.decoder(self.upsample(latents, state), state)[:, 0].clamp(-1, 1).cpu()


def _in_steps(run: Callable[[Tensor, State], Tensor], x: Tensor, step: int) -> Tensor:
    state: State = {}
    with exact_inference():
        return torch.cat([run(part, state) for part in x.split(step)])
