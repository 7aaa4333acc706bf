"""The tensors that decide the ids."""

from pathlib import Path

import torch
from torch import Tensor

from mtk_assets.checkpoints.tensors import read_tensors
from mtk_assets.models.whispervq.config import WhisperVQConfig

PREFIX = "model.encoder."  # in GLM-TTS; GLM-4-Voice has none


def tensor_shapes(config: WhisperVQConfig) -> dict[str, tuple[int, ...]]:
    d, ffn = config.d_model, config.encoder_ffn_dim
    weights: dict[str, tuple[int, ...]] = {"conv1": (d, config.num_mel_bins, 3), "conv2": (d, d, 3)}
    for i in range(config.quantize_position):
        layer = {"self_attn_layer_norm": (d,), "final_layer_norm": (d,), "fc1": (ffn, d), "fc2": (d, ffn)}
        layer |= {f"self_attn.{part}_proj": (d, d) for part in ("q", "k", "v", "out")}
        weights |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    return {
        **{f"{name}.weight": shape for name, shape in weights.items()},
        **{f"{name}.bias": shape[:1] for name, shape in weights.items() if not name.endswith("k_proj")},
        "embed_positions.weight": (config.max_source_positions, d),
        "codebook.weight": (config.quantize_vocab_size, d),
    }


def read_weights(folder: Path, config: WhisperVQConfig, device: torch.device) -> dict[str, Tensor]:
    return read_tensors(folder, tensor_shapes(config), device, files="model*.safetensors", optional_prefix=PREFIX)
