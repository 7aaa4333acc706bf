"""The sizes of a Mimi checkpoint, from its config.json."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

from mtk_assets.checkpoints.configs import read_json
from mtk_assets.errors import InputError

SAMPLE_RATE = 24_000
STRIDES = (4, 5, 6, 8)  # of the convolutions' stages, which give the transformer 25 steps a second
STEPS_PER_FRAME = 2
STEP_SAMPLES = math.prod(STRIDES)
FRAME_SAMPLES = STEPS_PER_FRAME * STEP_SAMPLES
CODEBOOK_SIZE = 2048
MAX_CODEBOOKS = 32
ROPE_BASE = 10_000
NORM_EPS = 1e-5

# What the fast path takes for granted. Each is also transformers' default, so a config may leave it out.
ARCHITECTURE = {
    "attention_bias": False,
    "audio_channels": 1,
    "codebook_size": CODEBOOK_SIZE,
    "compress": 2,
    "frame_rate": SAMPLE_RATE / FRAME_SAMPLES,
    "hidden_act": "gelu",
    "kernel_size": 7,
    "last_kernel_size": 3,
    "norm_eps": NORM_EPS,
    "num_residual_layers": 1,
    "num_semantic_quantizers": 1,
    "pad_mode": "constant",
    "residual_kernel_size": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
    "rope_scaling": None,
    "rope_theta": ROPE_BASE,
    "sampling_rate": SAMPLE_RATE,
    "trim_right_ratio": 1,
    "upsampling_ratios": list(reversed(STRIDES)),
    "use_causal_conv": True,
    "use_conv_shortcut": False,
}


@dataclass(frozen=True)
class MimiConfig:
    """The names and defaults are those of config.json."""

    num_filters: int = 64
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int = 8
    sliding_window: int = 250  # the steps that one step sees, itself included
    codebook_dim: int = 256
    vector_quantization_hidden_dimension: int = 256
    num_quantizers: int = MAX_CODEBOOKS
    upsample_groups: int = 512

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def context_samples(self) -> int:
        """The receptive field, in whole frames: no earlier sample can change a frame."""
        # The convolutions look back under 4 steps, and the downsampling 2.
        steps = 4 + self.num_hidden_layers * (self.sliding_window - 1) + 2
        return math.ceil(steps / STEPS_PER_FRAME) * FRAME_SAMPLES


def read_config(folder: Path, codebooks: int = 1) -> MimiConfig:
    """Refuses another model, a variant that mtk cannot run, and a number of codebooks that the checkpoint lacks."""
    path = folder / "config.json"
    given = read_json(path)
    if given.get("model_type") != "mimi":
        cause = f"has model_type = {given.get('model_type')!r}, so it is not Mimi."
        raise InputError(path, f"{cause} Use kyutai/mimi, or a checkpoint in its format.")

    def need(key: str, fine: bool) -> None:
        if not fine:
            raise InputError(path, f"has {key} = {given.get(key)!r}, which mtk cannot run. Use a published config.")

    for key, value in ARCHITECTURE.items():
        need(key, given.get(key, value) == value)
    sizes = {field.name: given.get(field.name, field.default) for field in fields(MimiConfig)}
    for key, size in sizes.items():
        need(key, type(size) is int and size > 0)
    config = MimiConfig(**sizes)
    need("num_attention_heads", config.hidden_size % (2 * config.num_attention_heads) == 0)
    need("num_key_value_heads", config.num_key_value_heads == config.num_attention_heads)
    need("head_dim", given.get("head_dim") in (config.head_dim, None))
    need("codebook_dim", config.codebook_dim == config.vector_quantization_hidden_dimension != config.hidden_size)
    need("num_quantizers", config.num_quantizers > 1)
    if not 1 <= codebooks <= config.num_quantizers:
        raise InputError(
            f"codebooks = {codebooks}", f"must be from 1 to {config.num_quantizers}, as many as {folder} has."
        )
    return config
