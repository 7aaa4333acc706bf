"""What both paths need to know of Mimi: its config.json, the tensors in the published file, and an encoder's input."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from mtk_assets.checkpoints.checkpoint import read_json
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
CPU_LAYER = 256, 512  # the rows and width of a typical product on a CPU, on which the kernels are timed
# transformers' models that hold Mimi, and how many codebooks each takes unless its config says otherwise.
BUILT_ON_MIMI = {"csm": 32, "kyutai_speech_to_text": 32, "moshi": 8}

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


def require_mimi(name: object, folder: Path) -> None:
    """Refuses another model by its config.json alone, and tells one that is built on Mimi what to use."""
    if not (path := folder / "config.json").exists():
        way_out = "Use kyutai/mimi, or a checkpoint in its format. For Moshi, use kyutai/mimi with 8 codebooks."
        raise InputError(name, f"holds no config.json. {way_out}")
    try:
        given = read_json(path)
    except InputError:  # a damaged file is reported when the model is opened
        return
    _require_mimi(name, given)


def _require_mimi(name: object, given: dict[str, Any]) -> None:
    match given:
        case {"model_type": "mimi"}:
            return
        case {"mimi_name": str(), "n_q": int(streams), "dep_q": int(generated)}:  # Kyutai's own format
            codebooks = max(generated, streams - generated)  # a dialogue model has streams for each side
        case {"model_type": str(kind)} if kind in BUILT_ON_MIMI:
            codebooks = given.get("num_codebooks", BUILT_ON_MIMI[kind])
        case _:
            cause = f"has model_type = {given.get('model_type')!r}, so it is not Mimi."
            raise InputError(f"{name}/config.json", f"{cause} Use kyutai/mimi, or a checkpoint in its format.")
    way_out = f"Use kyutai/mimi with {codebooks!r} codebooks: --checkpoint kyutai/mimi --codebooks {codebooks!r}."
    raise InputError(name, f"is a larger model that holds Mimi. {way_out}")


def read_settings(folder: Path, part: str = "") -> dict[str, Any]:
    """Mimi's keys of config.json. A checkpoint that holds it as `part` has them under PART_config."""
    given = read_json(path := folder / "config.json")
    if not part:
        _require_mimi(folder, given)
    elif not isinstance(given := given.get(key := f"{part}_config") or {}, dict):
        raise InputError(path, f"has {key}, which is not an object. Use a published config.")
    return given


def read_config(folder: Path, codebooks: int = 1, part: str = "") -> MimiConfig:
    """Refuses another model, a variant that mtk cannot run, and a number of codebooks that the checkpoint lacks."""
    path, given = folder / "config.json", read_settings(folder, part)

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
    need("_frame_rate", given.get("_frame_rate") in (ARCHITECTURE["frame_rate"], None))
    need("num_quantizers", config.num_quantizers > 1)
    if not 1 <= codebooks <= config.num_quantizers:
        raise InputError(
            f"codebooks = {codebooks}", f"must be from 1 to {config.num_quantizers}, as many as {folder} has."
        )
    return config


Shapes = dict[str, tuple[int, ...]]  # of the published file's tensors, by name


def branches(codebooks: int) -> dict[str, int]:
    """The quantizer's branches, and how many of the first `codebooks` each holds."""
    counts = {"semantic": 1, "acoustic": codebooks - 1}
    return {f"quantizer.{name}_residual_vector_quantizer": count for name, count in counts.items() if count}


def encoder_shapes(config: MimiConfig, codebooks: int) -> Shapes:
    """The tensors that decide the ids of the first `codebooks`."""
    channels, d = config.num_filters, config.hidden_size
    shapes = _conv("encoder.layers.0", channels, 1, 7)
    for stage, stride in enumerate(STRIDES):
        shapes |= _residual_block(f"encoder.layers.{3 * stage + 1}", channels)
        shapes |= _conv(f"encoder.layers.{3 * stage + 3}", 2 * channels, channels, 2 * stride)
        channels *= 2
    shapes |= _conv("encoder.layers.14", d, channels, 3) | _transformer("encoder_transformer", config)
    shapes["downsample.conv.weight"] = (d, d, 4)
    for branch, count in branches(codebooks).items():
        shapes[f"{branch}.input_proj.weight"] = (config.codebook_dim, d, 1)
        for i in range(count):
            shapes[f"{branch}.layers.{i}.codebook.embed_sum"] = (CODEBOOK_SIZE, config.codebook_dim)
            shapes[f"{branch}.layers.{i}.codebook.cluster_usage"] = (CODEBOOK_SIZE,)
    return shapes


def all_shapes(config: MimiConfig) -> Shapes:
    channels, d = config.num_filters << len(STRIDES), config.hidden_size
    shapes = encoder_shapes(config, config.num_quantizers)
    for branch, count in branches(config.num_quantizers).items():
        shapes[f"{branch}.output_proj.weight"] = (d, config.codebook_dim, 1)
        shapes |= {f"{branch}.layers.{i}.codebook.initialized": (1,) for i in range(count)}
    shapes["upsample.conv.weight"] = (d, d // config.upsample_groups, 4)
    shapes |= _transformer("decoder_transformer", config) | _conv("decoder.layers.0", channels, d, 7)
    for stage, stride in enumerate(reversed(STRIDES)):
        channels //= 2
        shapes[f"decoder.layers.{3 * stage + 2}.conv.weight"] = (2 * channels, channels, 2 * stride)  # transposed
        shapes[f"decoder.layers.{3 * stage + 2}.conv.bias"] = (channels,)
        shapes |= _residual_block(f"decoder.layers.{3 * stage + 3}", channels)
    return shapes | _conv("decoder.layers.14", 1, channels, 3)


def _conv(name: str, outputs: int, inputs: int, width: int) -> Shapes:
    return {f"{name}.conv.weight": (outputs, inputs, width), f"{name}.conv.bias": (outputs,)}


def _residual_block(name: str, channels: int) -> Shapes:
    return _conv(f"{name}.block.1", channels // 2, channels, 3) | _conv(f"{name}.block.3", channels, channels // 2, 1)


def _transformer(name: str, config: MimiConfig) -> Shapes:
    d, wide = config.hidden_size, config.intermediate_size
    layer: Shapes = {"mlp.fc1.weight": (wide, d), "mlp.fc2.weight": (d, wide)}
    layer |= {f"self_attn.{part}_proj.weight": (d, d) for part in "qkvo"}
    layer |= {f"{part}_layer_scale.scale": (d,) for part in ("self_attn", "mlp")}
    layer |= {f"{part}_layernorm.{kind}": (d,) for part in ("input", "post_attention") for kind in ("weight", "bias")}
    return {
        f"{name}.layers.{i}.{part}": shape for i in range(config.num_hidden_layers) for part, shape in layer.items()
    }


@dataclass(frozen=True, eq=False)
class Row:
    """A stretch of one source, as float32 samples at 24 kHz. Only a source's last row may end inside a frame."""

    samples: np.ndarray
    start: int = 0  # in frames
    context: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # the whole frames just before it
    # Where each fast encoder keeps its state. A source's rows share one, so the state is freed with the last of them.
    carried: dict[object, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    @property
    def frames(self) -> int:
        return -(-len(self.samples) // FRAME_SAMPLES)

    def padded(self) -> np.ndarray:
        """The samples, with zeros to the end of the last frame, as Kyutai's code pads them."""
        return np.pad(self.samples, (0, -len(self.samples) % FRAME_SAMPLES))

    def followed_by(self, samples: np.ndarray, context_samples: int) -> "Row":
        """The source's next row."""
        context = np.concatenate([self.context, self.samples])[-context_samples:]
        return Row(samples, self.start + self.frames, context, self.carried)
