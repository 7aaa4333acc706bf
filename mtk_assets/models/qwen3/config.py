"""A checkpoint's config.json: the decoder's sizes, and what it must say of the encoder."""

import math
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from mtk_assets.checkpoints.checkpoint import read_json
from mtk_assets.core.files import read_text
from mtk_assets.errors import InputError
from mtk_assets.models.mimi.config import FRAME_SAMPLES, SAMPLE_RATE

CONFIG, WEIGHTS = "config.json", "model.safetensors"
CODEBOOKS = 16
KERNEL = 7
DILATIONS = (1, 3, 9)
MODEL_TYPE = "qwen3_tts_tokenizer_12hz"
# What the encoder takes for granted. Each is also upstream's default, so a config may leave it out.
ENCODING = {
    "encoder_valid_num_quantizers": CODEBOOKS,
    "input_sample_rate": SAMPLE_RATE,
    "encode_downsample_rate": FRAME_SAMPLES,
}


def require_encoder(file: Path) -> None:
    """Refuses another model, and a variant whose ids mtk would get wrong."""
    given = read_json(file)
    if given.get("model_type") != MODEL_TYPE:
        cause = f"has model_type = {given.get('model_type')!r}, so it is not the Qwen3-TTS 12 Hz tokenizer."
        raise InputError(file, f"{cause} Use Qwen/Qwen3-TTS-Tokenizer-12Hz, or a model's speech_tokenizer folder.")
    for key, value in ENCODING.items():
        if given.get(key, value) != value:
            raise InputError(file, f"has {key} = {given[key]!r}, which mtk cannot run. Use a published config.")


class DecoderConfig(BaseModel, frozen=True):
    codebook_size: PositiveInt
    codebook_dim: PositiveInt
    num_quantizers: PositiveInt
    latent_dim: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    head_dim: PositiveInt
    sliding_window: PositiveInt
    upsampling_ratios: tuple[PositiveInt, ...]
    upsample_rates: tuple[PositiveInt, ...]
    decoder_dim: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10000.0
    # Other values would load without complaint and give other audio.
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False


class CodecConfig(BaseModel, frozen=True):
    output_sample_rate: PositiveInt
    decoder_config: DecoderConfig

    @classmethod
    def read(cls, file: Path) -> "CodecConfig":
        try:
            return cls.model_validate_json(read_text(file))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
            raise InputError(file, f"is not the config of a Qwen3-TTS 12 Hz speech tokenizer ({cause}).") from None

    @property
    def hop(self) -> int:
        """Samples in a frame."""
        return math.prod(self.decoder_config.upsampling_ratios + self.decoder_config.upsample_rates)

    @property
    def vocoder_reach(self) -> int:
        """How many earlier frames of latents a frame's audio depends on."""
        steps = KERNEL - 1  # followed from the output back to the latents, at each layer's own rate
        for stride in reversed(self.decoder_config.upsample_rates):
            steps = math.ceil((steps + (KERNEL - 1) * sum(DILATIONS)) / stride) + 1
        steps += KERNEL - 1
        for stride in reversed(self.decoder_config.upsampling_ratios):
            steps = math.ceil((steps + KERNEL - 1) / stride)
        return steps

    @property
    def reach(self) -> int:
        """How many earlier frames of codes a frame's audio depends on."""
        sizes = self.decoder_config
        return 2 + (sizes.sliding_window - 1) * sizes.num_hidden_layers + self.vocoder_reach
