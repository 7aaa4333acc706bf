"""The fast path: the frames of many windows packed into one matrix, with no padding.

Short clips alone leave the matrix products too thin to run at speed. Only the spectrogram, the convolutions and
attention look along time, and never across a join, so a window's ids do not depend on its neighbours.
No operation is made once for each window, since on a GPU the launches would take longer than the work.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.core.devices import download, exact_inference, upload
from mtk_assets.kernels.plain import PLAIN, Kernel, best_codes
from mtk_assets.models.whispervq.config import FFT_SIZE, FRAME_SAMPLES, HOP, SAMPLE_RATE, WhisperVQConfig, read_config
from mtk_assets.models.whispervq.weights import read_weights
from mtk_assets.pipeline.encoded import Encoded, Pending, split_rows

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27
SEARCH_ROWS = {"cpu": 512, "cuda": 8192}  # scored against the codebook at once, which bounds the memory


def mel_filters(bins: int) -> Tensor:
    """Triangles of equal area up to half the sample rate, (bins, frequencies)."""
    top = _KNEE_MELS + math.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP
    mels = torch.linspace(0, top, bins + 2, dtype=torch.float64)
    edges = _KNEE_HZ * torch.where(mels < _KNEE_MELS, mels / _KNEE_MELS, torch.exp((mels - _KNEE_MELS) * _LOG_STEP))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


def _places(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a pack whose windows have these lengths: its window, and its place in that window."""
    window = np.repeat(np.arange(len(lengths)), lengths)
    return window, np.arange(len(window)) - (np.cumsum(lengths) - lengths)[window]


def log_mels(windows: list[np.ndarray], filters: Tensor, multiple: int) -> Tensor:
    """The windows' spectrograms end to end, as (frames, bins). Each window is padded with zeros to a multiple.

    The reflection at a window's ends and its floor are its own. The FFT is in float64: in float32, two libraries round
    a quiet clip with a DC offset so differently that the latents fail the gate.
    """
    device, edge, gap = filters.device, FFT_SIZE // 2, -(-FFT_SIZE // HOP)  # the frames in a gap are dropped
    frames = np.array([-(-len(samples) // multiple) * multiple // HOP for samples in windows])
    starts = np.cumsum([0, *frames + gap])
    audio = np.zeros(starts[-1] * HOP, np.float32)
    for samples, start, count in zip(windows, starts * HOP, frames, strict=False):
        own = audio[start : start + count * HOP + 2 * edge]
        own[edge : edge + len(samples)] = samples
        own[:edge], own[-edge:] = own[2 * edge : edge : -1], own[-edge - 2 : -2 * edge - 2 : -1]

    window, place = _places(frames)
    owner, wanted = upload(np.stack([window, starts[window] + place]), device)
    hann = torch.hann_window(FFT_SIZE, dtype=torch.float64, device=device)
    spectrum = torch.fft.rfft(upload(audio, device).unfold(0, FFT_SIZE, HOP).index_select(0, wanted) * hann)
    real, imaginary = torch.view_as_real(spectrum).float().square().unbind(2)
    level = ((real + imaginary) @ filters.T).clamp(min=1e-10).log10()
    tops = level.new_zeros(len(windows)).scatter_reduce(0, owner, level.amax(1), "amax", include_self=False)
    return (torch.maximum(level, tops.index_select(0, owner)[:, None] - 8) + 4) / 4


def visible_keys(frames: list[int], real: list[int], block: int, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """The first and last key of each frame of a pack.

    A window's frames past its real ones are padding. They are hidden as keys, but count toward its last id.
    """
    _, step = _places(frames)
    first = np.arange(len(step)) - step
    if causal:
        return first, first + step
    ends = np.repeat(real, frames)
    return first, first + (np.minimum(ends, (step // block + 1) * block) if block else ends) - 1


class Layer:
    """Its products are plain. A level of Strassen's method costs 75% more memory, and gains 4% at best."""

    def __init__(
        self, weights: dict[str, Tensor], name: str, config: WhisperVQConfig, dtype: torch.dtype, kernel: Kernel
    ) -> None:
        def take(part: str) -> tuple[Tensor, Tensor]:
            weight = weights.pop(f"{name}.{part}.weight")
            return weight, weights.pop(f"{name}.{part}.bias", weight.new_zeros(len(weight)))  # keys have no bias

        def linear(*parts: str) -> Callable[[Tensor], Tensor]:
            weight, bias = (torch.cat(tensors).to(dtype) for tensors in zip(*map(take, parts), strict=True))
            return kernel.linear(weight, bias)

        self.heads = config.encoder_attention_heads
        self.attention_norm, self.final_norm = take("self_attn_layer_norm"), take("final_layer_norm")
        self.qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.project, self.fc1, self.fc2 = linear("self_attn.out_proj"), linear("fc1"), linear("fc2")

    def __call__(self, h: Tensor, attend: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """(frames, width), changed in place. It stays float32, since bf16 here would change a fifth of ids."""
        qkv = self.qkv(F.layer_norm(h, h.shape[1:], *self.attention_norm)).view(len(h), 3, self.heads, -1)
        h.add_(self.project(attend(qkv[:, 0], qkv[:, 1:])))
        wide = self.fc1(F.layer_norm(h, h.shape[1:], *self.final_norm))
        return h.add_(self.fc2(torch.ops.aten.gelu_(wide)))


class FastEncoder:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype, kernel: Kernel = PLAIN) -> None:
        self.config = config = read_config(folder)
        self.device, self.kernel = device, kernel
        weights = read_weights(folder, config, device)
        self.filters = mel_filters(config.num_mel_bins).to(device)
        self.convs = [
            kernel.linear(weights.pop(f"conv{i}.weight").mT.flatten(1), weights[f"conv{i}.bias"]) for i in (1, 2)
        ]
        self.positions = weights["embed_positions.weight"]
        self.layers = [Layer(weights, f"layers.{i}", config, dtype, kernel) for i in range(config.quantize_position)]
        codes = weights["codebook.weight"]
        # h·c - |c|²/2 is greatest for the nearest code
        self.score = kernel.linear(codes, codes.square().sum(1) / -2)

    def encode(self, batch: list[np.ndarray]) -> Sequence[Encoded]:
        """Each item is one window of float32 samples at 16 kHz."""
        config, k = self.config, self.config.pooling_kernel_size
        real = [-(-len(samples) // FRAME_SAMPLES) for samples in batch]
        counts = [-(-frames // k) for frames in real]
        frames = [count * k for count in counts]
        with exact_inference():
            h = self._embed(log_mels(batch, self.filters, config.samples_per_id), frames)
            block, causal = config.quantize_causal_block_size, config.strictly_causal
            attend = self.kernel.attention(*visible_keys(frames, real, block, causal), self.device)
            for number, layer in enumerate(self.layers, start=1):
                h = layer(h, attend)
                if number == config.pooling_position and k > 1:  # each window's frames are a multiple of k
                    h = h.unflatten(0, (-1, k))
                    h = h.mean(1) if config.pooling_type == "avg" else h.amax(1)
                    attend = self.kernel.attention(*visible_keys(counts, counts, block // k, causal), self.device)
            ids = torch.cat([best_codes(self.score(rows), rows) for rows in h.split(SEARCH_ROWS[self.device.type])])
            arrays = download([ids.int(), h])
        return Pending(lambda: split_rows(arrays(), counts))

    def _embed(self, x: Tensor, frames: list[int]) -> Tensor:
        """The two convolutions, as matrix products over each window's own patches, and then the positions."""
        lengths = 2 * np.array(frames)
        window, place = _places(lengths)
        offsets = np.arange(3) - (2 if self.config.encoder_causal_convolution else 1)
        inside = (place[:, None] + offsets >= 0) & (place[:, None] + offsets < lengths[window, None])
        patches = upload(np.where(inside, np.arange(len(x))[:, None] + offsets, len(x)), self.device)
        for conv, stride in zip(self.convs, (1, 2), strict=True):
            x = F.gelu(conv(F.embedding(patches[::stride], F.pad(x, (0, 0, 0, 1))).flatten(1)))  # the last row is zeros
        return x + self.positions.index_select(0, upload(place[::2] // 2, self.device))
