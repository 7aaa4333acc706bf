"""The fast path: the frames of many windows packed into one matrix, with no padding.

Short clips alone leave the matrix products too thin to run at speed. Only the spectrogram, the convolutions and
attention look along time, and they see one window at a time, so a window's ids do not depend on its neighbours.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.devices import exact_inference
from mtk_assets.encoded import Encoded
from mtk_assets.kernels import Linear
from mtk_assets.whispervq.config import FRAME_SAMPLES, WhisperVQConfig, read_config
from mtk_assets.whispervq.mel import log_mel, mel_filters
from mtk_assets.whispervq.weights import read_weights

SEARCH_ROWS = 512  # scored against the codebook at once, which bounds the memory


@dataclass(frozen=True)
class Span:
    """One window's rows in the pack."""

    frames: int
    keys: int  # the frames that may be looked at. The rest are padding, but still count toward the last id.
    mask: Tensor | None

    @classmethod
    def of(cls, frames: int, real: int, block: int, config: WhisperVQConfig, device: torch.device) -> "Span":
        if config.strictly_causal:
            return cls(frames, frames, None)
        if not block or frames <= block:
            return cls(frames, real, None)
        blocks = torch.arange(frames, device=device) // block
        return cls(frames, real, blocks[:real] <= blocks[:, None])


class Layer:
    def __init__(self, weights: dict[str, Tensor], name: str, config: WhisperVQConfig, dtype: torch.dtype) -> None:
        def take(part: str) -> tuple[Tensor, Tensor]:
            weight = weights.pop(f"{name}.{part}.weight")
            return weight, weights.pop(f"{name}.{part}.bias", weight.new_zeros(len(weight)))  # keys have no bias

        def linear(*parts: str) -> Linear:
            weight, bias = (torch.cat(tensors).to(dtype) for tensors in zip(*map(take, parts), strict=True))
            return Linear(weight, bias)

        self.heads, self.causal = config.encoder_attention_heads, config.strictly_causal
        self.attention_norm, self.final_norm = take("self_attn_layer_norm"), take("final_layer_norm")
        self.qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.project, self.fc1, self.fc2 = linear("self_attn.out_proj"), linear("fc1"), linear("fc2")

    def __call__(self, h: Tensor, spans: list[Span]) -> Tensor:
        """(frames, width), in and out. It stays float32 whatever the precision: in bf16 a fifth of ids would change."""
        qkv = self.qkv(F.layer_norm(h, h.shape[1:], *self.attention_norm)).view(len(h), 3, self.heads, -1)
        attended = []
        for span, rows in zip(spans, qkv.split([span.frames for span in spans]), strict=True):
            q, k, v = rows.permute(1, 2, 0, 3)[:, None]  # each (1, heads, frames, head width)
            k, v = k[:, :, : span.keys], v[:, :, : span.keys]
            mixed = F.scaled_dot_product_attention(q, k, v, span.mask, is_causal=self.causal)
            attended.append(mixed[0].transpose(0, 1).flatten(1))
        h = h + self.project(torch.cat(attended))
        return h.add_(self.fc2(F.gelu(self.fc1(F.layer_norm(h, h.shape[1:], *self.final_norm)))))


class FastEncoder:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config = read_config(folder)
        self.device = device
        weights = read_weights(folder, config, device)
        self.filters = mel_filters(config.num_mel_bins).to(device)
        self.convs = [Linear(weights.pop(f"conv{i}.weight").flatten(1), weights[f"conv{i}.bias"]) for i in (1, 2)]
        self.positions = weights["embed_positions.weight"]
        self.layers = [Layer(weights, f"layers.{i}", config, dtype) for i in range(config.quantize_position)]
        codes = weights["codebook.weight"]
        self.score = Linear(codes, codes.square().sum(1) / -2)  # h·c - |c|²/2 is greatest for the nearest code

    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        """Each item is one window of float32 samples at 16 kHz."""
        config, k = self.config, self.config.pooling_kernel_size
        real = [-(-len(samples) // FRAME_SAMPLES) for samples in batch]
        counts = [-(-frames // k) for frames in real]
        with exact_inference():
            h = self._embed(self._mels(batch))
            block = config.quantize_causal_block_size
            spans = [Span.of(n * k, v, block, config, self.device) for n, v in zip(counts, real, strict=True)]
            for number, layer in enumerate(self.layers, start=1):
                h = layer(h, spans)
                if number == config.pooling_position and k > 1:  # each window's frames are a multiple of k
                    h = h.unflatten(0, (-1, k))
                    h = h.mean(1) if config.pooling_type == "avg" else h.amax(1)
                    spans = [Span.of(n, n, block // k, config, self.device) for n in counts]
            ids = torch.cat([self.score(rows).argmax(1) for rows in h.split(SEARCH_ROWS)]).int()
            pairs = zip(ids.cpu().split(counts), h.cpu().split(counts), strict=True)
            return [Encoded(ids.numpy(), latents.numpy()) for ids, latents in pairs]

    def _mels(self, batch: list[np.ndarray]) -> list[Tensor]:
        windows = (torch.tensor(samples, device=self.device) for samples in batch)
        return [log_mel(window, self.filters, self.config.samples_per_id) for window in windows]

    def _embed(self, mels: list[Tensor]) -> Tensor:
        """The two convolutions, as matrix products over each window's own patches, and then the positions."""
        padding = (0, 0, 2, 0) if self.config.encoder_causal_convolution else (0, 0, 1, 1)
        windows = [mel.T for mel in mels]
        for conv, stride in zip(self.convs, (1, 2), strict=True):
            patches = [F.pad(window, padding).unfold(0, 3, stride).flatten(1) for window in windows]
            windows = list(F.gelu(conv(torch.cat(patches))).split([len(rows) for rows in patches]))
        return torch.cat([window + self.positions[: len(window)] for window in windows])
