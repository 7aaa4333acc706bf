"""The reference path: one window at a time, on transformers' own spectrogram and encoder layers."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.audio_utils import spectrogram, window_function
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from mtk_assets.core.devices import exact_inference
from mtk_assets.models.whispervq.config import FFT_SIZE, FRAME_SAMPLES, HOP, read_config
from mtk_assets.models.whispervq.weights import read_weights
from mtk_assets.pipeline.encoded import Encoded, margins


class ReferenceEncoder:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config = read_config(folder)
        self.device, self.dtype = device, dtype
        self.weights = read_weights(folder, config, device)
        self.codebook = self.weights["codebook.weight"].cpu().numpy()
        self.filters = WhisperFeatureExtractor(feature_size=config.num_mel_bins).mel_filters
        sizes = WhisperConfig(
            d_model=config.d_model,
            encoder_attention_heads=config.encoder_attention_heads,
            encoder_ffn_dim=config.encoder_ffn_dim,
        )
        sizes._attn_implementation = "sdpa"
        with torch.device("meta"):
            self.layers = torch.nn.ModuleList(WhisperEncoderLayer(sizes) for _ in range(config.quantize_position))
        in_layers = {name.removeprefix("layers."): w for name, w in self.weights.items() if name.startswith("layers.")}
        self.layers.load_state_dict(in_layers, assign=True)
        self.layers.eval()

    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        return [self._encode(samples) for samples in batch]

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        return margins(expected.latents, expected.ids, ids, self.codebook)

    def own_distances(self, encoded: Encoded) -> np.ndarray:
        nearest = (np.einsum("ij,ij->i", self.codebook, self.codebook) - 2 * encoded.latents @ self.codebook.T).argmin(
            1
        )
        return margins(encoded.latents, nearest, encoded.ids, self.codebook)

    def mel(self, samples: np.ndarray) -> np.ndarray:
        """The log-mel spectrogram that the layers get, (bins, frames).

        The feature extractor's own FFT is in float32, whose rounding can move a quiet clip's latents past the gate.
        """
        padded, hann = np.pad(samples, (0, -len(samples) % self.config.samples_per_id)), window_function(FFT_SIZE)
        level = spectrogram(padded, hann, FFT_SIZE, HOP, power=2, mel_filters=self.filters, log_mel="log10")[:, :-1]
        return (np.maximum(level, level.max() - 8) + 4) / 4

    def features(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        """The spectrogram (1, bins, frames), and which of the layers' frames are not padding."""
        mel = torch.from_numpy(self.mel(samples))
        return mel[None], torch.arange(mel.shape[1] // 2) * FRAME_SAMPLES < len(samples)

    def _encode(self, samples: np.ndarray) -> Encoded:
        with exact_inference():
            mel, real = (tensor.to(self.device) for tensor in self.features(samples))
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                hidden = self.hidden(mel, real).float()
            codes = self.weights["codebook.weight"]
            distances = hidden.square().sum(1, keepdim=True) + codes.square().sum(1) - 2 * hidden @ codes.T
            return Encoded(distances.argmin(1).int().cpu().numpy(), hidden.cpu().numpy())

    def hidden(self, x: Tensor, real: Tensor) -> Tensor:
        """From the features, the latents (ids, width)."""
        config, weights = self.config, self.weights
        for name, stride in (("conv1", 1), ("conv2", 2)):
            x = F.pad(x, (2, 0) if config.encoder_causal_convolution else (1, 1))
            x = F.gelu(F.conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride))
        x = x.transpose(1, 2) + weights["embed_positions.weight"][: x.shape[2]]

        k, block = config.pooling_kernel_size, config.quantize_causal_block_size
        for number, layer in enumerate(self.layers, start=1):
            x = layer(x, self._mask(real, block))
            if number == config.pooling_position and k > 1:
                pool = F.avg_pool1d if config.pooling_type == "avg" else F.max_pool1d
                x, real, block = pool(x.transpose(1, 2), k).transpose(1, 2), real[::k], block // k
        return x[0]

    def _mask(self, real: Tensor, block: int) -> Tensor:
        """(1, 1, query or 1, key), true where the query may look."""
        key = torch.arange(real.shape[0], device=self.device)
        query = key[:, None]
        if self.config.strictly_causal:
            return (key <= query)[None, None]
        return (real & (key // block <= query // block) if block else real[None])[None, None]
