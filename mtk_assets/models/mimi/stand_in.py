"""A stand-in Mimi checkpoint: the published file format, rates, codebooks and window, with narrow, seeded layers."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mtk_assets.models.mimi.config import MimiConfig, Shapes, all_shapes

CONFIG = MimiConfig(
    num_filters=4,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    codebook_dim=8,
    vector_quantization_hidden_dimension=8,
    upsample_groups=32,
)
# The encoder's gain lifts speech, which is far below full scale, over the biases. The decoder's keeps its noise quiet.
GAINS = {"encoder.layers.0.conv.weight": 20, "decoder.layers.14.conv.weight": 0.05}


def build_stand_in(folder: Path, config: MimiConfig = CONFIG) -> str:
    save_file(draw_tensors(all_shapes(config)), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "mimi", **asdict(config)}, indent=1))
    return "a small Mimi with random weights. Its ids mean nothing to a real model, and decode to noise."


def draw_tensors(shapes: Shapes) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {name: _draw(name, shape, random).astype(np.float32) for name, shape in shapes.items()}


def _draw(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    normal = random.standard_normal(shape)
    if name.endswith("embed_sum"):  # codes of one length are chosen by direction, so all are used at any loudness
        return normal / np.linalg.norm(normal, axis=1, keepdims=True) * 0.9 ** int(name.split(".")[3])
    if name.endswith("bias"):
        return normal / 50
    if len(shape) == 1:  # scales and counts
        return 1 + normal / 50
    return normal * GAINS.get(name, 1) / math.sqrt(math.prod(shape[1:]))
