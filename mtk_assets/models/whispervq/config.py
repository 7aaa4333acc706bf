"""The sizes and variant of a WhisperVQ checkpoint, from its two JSON files."""

from dataclasses import dataclass, fields
from pathlib import Path

from mtk_assets.checkpoints.checkpoint import read_json
from mtk_assets.errors import InputError

SAMPLE_RATE = 16_000
WINDOW_SECONDS = 30
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
FFT_SIZE, HOP = 400, 160
FRAME_SAMPLES = 2 * HOP  # the second convolution has stride 2
WINDOW_FRAMES = WINDOW_SAMPLES // FRAME_SAMPLES


@dataclass(frozen=True)
class WhisperVQConfig:
    """The names and defaults are those of config.json."""

    num_mel_bins: int
    d_model: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    quantize_vocab_size: int
    max_source_positions: int = 1500
    quantize_position: int = 16  # the number of layers that are run
    pooling_kernel_size: int = 1
    pooling_type: str = "max"
    pooling_position: int = 0  # counted from 1
    quantize_causal_block_size: int = 0
    encoder_causal_convolution: bool = False
    encoder_causal_attention: bool = False
    quantize_causal_encoder: bool = False
    activation_function: str = "gelu"

    @property
    def samples_per_id(self) -> int:
        return FRAME_SAMPLES * self.pooling_kernel_size

    @property
    def strictly_causal(self) -> bool:
        return self.encoder_causal_attention or self.quantize_causal_encoder


def read_config(folder: Path) -> WhisperVQConfig:
    path = folder / "config.json"
    given = {key: value for key, value in read_json(path).items() if value is not None}
    for field in fields(WhisperVQConfig):
        value = given.setdefault(field.name, field.default)
        least = 0 if field.default == 0 else 1
        if type(value) is not field.type or (type(value) is int and value < least):
            raise InputError(path, f"has no usable {field.name}. Is it the config of a WhisperVQ speech tokenizer?")
    config = WhisperVQConfig(**{field.name: given[field.name] for field in fields(WhisperVQConfig)})

    k, pooled = config.pooling_kernel_size, config.pooling_kernel_size > 1
    supported = {
        "activation_function": config.activation_function == "gelu",
        "encoder_attention_heads": config.d_model % config.encoder_attention_heads == 0,
        "max_source_positions": config.max_source_positions >= WINDOW_FRAMES,
        "pooling_kernel_size": WINDOW_FRAMES % k == 0,
        "pooling_position": not pooled or 1 <= config.pooling_position <= config.quantize_position,
        "pooling_type": config.pooling_type in ("avg", "max"),
        "quantize_causal_block_size": not 0 < config.quantize_causal_block_size < k,
    }
    for key, fine in supported.items():
        if not fine:
            raise InputError(path, f"has {key} = {given[key]!r}, which mtk cannot run. Use a published config.")
    _check_preprocessor(folder / "preprocessor_config.json", config.num_mel_bins)
    return config


def _check_preprocessor(path: Path, mel_bins: int) -> None:
    needed = {"sampling_rate": SAMPLE_RATE, "n_fft": FFT_SIZE, "hop_length": HOP, "chunk_length": WINDOW_SECONDS}
    needed |= {"dither": 0, "padding_value": 0}
    given = {**needed, "feature_size": 80, **read_json(path)}  # WhisperFeatureExtractor's defaults
    for key, value in (needed | {"feature_size": mel_bins}).items():
        if given[key] != value:
            raise InputError(path, f"has {key} = {given[key]!r}, but this model needs {value}. Use its own file.")
