"""The fast path: the frames of many windows packed into one matrix, with no padding.

Short clips alone leave the matrix products too thin to run at speed. Only the spectrogram, the convolutions and
attention look along time, and never across a join, so a window's ids do not depend on its neighbours.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.core.devices import exact_inference, upload
from mtk_assets.models.kernels import Linear
from mtk_assets.models.whispervq.config import FRAME_SAMPLES, WhisperVQConfig, read_config
from mtk_assets.models.whispervq.mel import log_mel, mel_filters
from mtk_assets.models.whispervq.weights import read_weights
from mtk_assets.pipeline.encoded import Encoded

ALIKE_FRAMES = 32  # windows share an attention call when their lengths fall in one step of this size
SEARCH_ROWS = 512  # scored against the codebook at once, which bounds the memory


class PackedAttention:
    """Attention within each window of a pack.

    Windows of nearly one length share a call, since a GPU would wait for the host to launch one for each short clip.
    """

    def __init__(self, frames: list[int], real: list[int], block: int, causal: bool, device: torch.device) -> None:
        """Frames past a window's real ones are padding. They are hidden as keys, but count toward its last id."""
        self.causal = causal
        self.groups: list[tuple[Tensor, Tensor | None]] = []  # each one's rows in the pack, and its mask
        lengths, keys, starts = np.array(frames), np.array(real), np.cumsum([0, *frames[:-1]])
        places, taken = np.empty(sum(frames), np.int64), 0
        for size in np.unique(lengths // ALIKE_FRAMES):
            alike = lengths // ALIKE_FRAMES == size
            step = np.arange(lengths[alike].max())
            inside = step < lengths[alike, None]
            rows = starts[alike, None] + step * inside  # a shorter window is filled out with its own first frame
            places[rows[inside]] = taken + np.flatnonzero(inside)
            taken += rows.size
            seen = (step < keys[alike, None])[:, None, None]  # (windows, 1, queries or 1, keys)
            if block:
                seen = seen & (step // block <= step[:, None] // block)
            self.groups.append((upload(rows, device), None if causal or seen.all() else upload(seen, device)))
        self.places = upload(places, device)  # of the pack's rows among the groups' results

    def __call__(self, qkv: Tensor) -> Tensor:
        """(frames, 3, heads, head width) to (frames, width)."""
        results = []
        for rows, mask in self.groups:
            q, k, v = qkv.index_select(0, rows.flatten()).unflatten(0, rows.shape).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
            results.append(mixed.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(results).index_select(0, self.places)


class Layer:
    def __init__(self, weights: dict[str, Tensor], name: str, config: WhisperVQConfig, dtype: torch.dtype) -> None:
        def take(part: str) -> tuple[Tensor, Tensor]:
            weight = weights.pop(f"{name}.{part}.weight")
            return weight, weights.pop(f"{name}.{part}.bias", weight.new_zeros(len(weight)))  # keys have no bias

        def linear(*parts: str) -> Linear:
            weight, bias = (torch.cat(tensors).to(dtype) for tensors in zip(*map(take, parts), strict=True))
            return Linear(weight, bias)

        self.heads = config.encoder_attention_heads
        self.attention_norm, self.final_norm = take("self_attn_layer_norm"), take("final_layer_norm")
        self.qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.project, self.fc1, self.fc2 = linear("self_attn.out_proj"), linear("fc1"), linear("fc2")

    def __call__(self, h: Tensor, attend: PackedAttention) -> Tensor:
        """(frames, width), changed in place. It stays float32, since bf16 here would change a fifth of ids."""
        qkv = self.qkv(F.layer_norm(h, h.shape[1:], *self.attention_norm)).view(len(h), 3, self.heads, -1)
        h.add_(self.project(attend(qkv)))
        wide = self.fc1(F.layer_norm(h, h.shape[1:], *self.final_norm))
        return h.add_(self.fc2(torch.ops.aten.gelu_(wide)))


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
            block, causal = config.quantize_causal_block_size, config.strictly_causal
            attend = PackedAttention([n * k for n in counts], real, block, causal, self.device)
            for number, layer in enumerate(self.layers, start=1):
                h = layer(h, attend)
                if number == config.pooling_position and k > 1:  # each window's frames are a multiple of k
                    h = h.unflatten(0, (-1, k))
                    h = h.mean(1) if config.pooling_type == "avg" else h.amax(1)
                    attend = PackedAttention(counts, counts, block // k, causal, self.device)
            ids = torch.cat([self.score(rows).argmax(1) for rows in h.split(SEARCH_ROWS)]).int()
            pairs = zip(ids.cpu().split(counts), h.cpu().split(counts), strict=True)
            return [Encoded(ids.numpy(), latents.numpy()) for ids, latents in pairs]

    def _mels(self, batch: list[np.ndarray]) -> list[Tensor]:
        windows = upload(np.concatenate(batch), self.device).split([len(samples) for samples in batch])
        return [log_mel(window, self.filters, self.config.samples_per_id) for window in windows]

    def _embed(self, mels: list[Tensor]) -> Tensor:
        """The two convolutions, as matrix products over each window's own patches, and then the positions."""
        padding = (0, 0, 2, 0) if self.config.encoder_causal_convolution else (0, 0, 1, 1)
        windows = [mel.T for mel in mels]
        for conv, stride in zip(self.convs, (1, 2), strict=True):
            patches = [F.pad(window, padding).unfold(0, 3, stride).flatten(1) for window in windows]
            h = F.gelu(conv(torch.cat(patches)))
            windows = list(h.split([len(rows) for rows in patches]))
        return h + torch.cat([self.positions[: len(window)] for window in windows])
