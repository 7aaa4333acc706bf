"""The stand-in checkpoint: a narrow encoder and decoder with random weights, and captures made with them."""

import json
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile
import torch
from safetensors.torch import save_file

from mtk_assets.models.mimi import stand_in as mimi
from mtk_assets.models.mimi.config import encoder_shapes
from mtk_assets.models.qwen3.config import CODEBOOKS, CONFIG, MODEL_TYPE, WEIGHTS, CodecConfig, DecoderConfig
from mtk_assets.models.qwen3.decoder import Decoder

# The published frame rate, codebooks and attention window, in a hundredth of the weights.
STAND_IN = CodecConfig(
    output_sample_rate=24000,
    decoder_config=DecoderConfig(
        codebook_size=2048,
        codebook_dim=32,
        num_quantizers=16,
        latent_dim=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        head_dim=16,
        sliding_window=72,
        upsampling_ratios=(2, 2),
        upsample_rates=(8, 5, 4, 3),
        decoder_dim=128,
    ),
)
CHUNK = 25


def build_stand_in(folder: Path) -> str:
    """Beside the checkpoint, `captures` holds streams that pass and `faulty` streams that do not."""
    rng = np.random.default_rng(0)
    decoder, hop = write_checkpoint(folder, rng), STAND_IN.hop
    for i, frames in enumerate((200, 110, 40)):
        codes = rng.integers(2048, size=(frames, 16))
        client, server = _streamed(decoder, codes, context=140), decoder.decode(codes)
        _write_capture(folder / "captures", i, codes, client, server)
        if i == 0:
            client = _streamed(decoder, codes, context=25)
        elif i == 1:
            server = np.delete(server, slice(60 * hop, 61 * hop))
        _write_capture(folder / "faulty", i, codes, client, server)
    return "a narrow codec with random weights. Its ids mean nothing to Qwen3-TTS, and its audio is noise."


def write_checkpoint(folder: Path, rng: np.random.Generator) -> Decoder:
    decoder, encoder = _random_decoder(rng), mimi.draw_tensors(encoder_shapes(mimi.CONFIG, CODEBOOKS))
    tensors = {f"decoder.{name}": tensor for name, tensor in decoder.state_dict().items()}
    tensors |= {f"encoder.{name}": torch.from_numpy(array) for name, array in encoder.items()}
    save_file(tensors, folder / WEIGHTS)
    config = {"model_type": MODEL_TYPE, "encoder_config": asdict(mimi.CONFIG), **STAND_IN.model_dump()}
    (folder / CONFIG).write_text(json.dumps(config, indent=1))
    return decoder


def _random_decoder(rng: np.random.Generator) -> Decoder:
    with torch.device("meta"):
        decoder = Decoder(STAND_IN)
    weights = {}
    for name, tensor in decoder.state_dict().items():
        if name.endswith("bias"):
            mean, deviation = 0.0, 0.002
        elif name.endswith(("scale", "gamma")):
            mean, deviation = 0.3, 0.05
        elif tensor.ndim == 1:
            mean, deviation = 1.0, 0.1
        else:
            mean, deviation = 0.0, tensor[0].numel() ** -0.5
        weights[name] = torch.from_numpy(rng.normal(mean, deviation, tensor.shape)).float()
    decoder.load_state_dict(weights, assign=True)
    decoder.requires_grad_(False)
    # Start far under the clamp, then bring the level to that of speech.
    last = weights["decoder.6.conv.weight"].mul_(1e-3)
    last.mul_(0.1 / decoder.decode(rng.integers(2048, size=(8, 16))).std())
    return decoder


def _streamed(decoder: Decoder, codes: np.ndarray, context: int) -> np.ndarray:
    starts = range(0, len(codes), CHUNK)
    return np.concatenate([decoder.decode_with_context(codes, start, start + CHUNK, context) for start in starts])


def _write_capture(folder: Path, i: int, codes: np.ndarray, client: np.ndarray, server: np.ndarray) -> None:
    folder.mkdir(exist_ok=True)
    np.save(folder / f"client_{i}.codes.npy", codes)
    soundfile.write(folder / f"client_{i}.wav", client, STAND_IN.output_sample_rate)
    soundfile.write(folder / f"full_{i}.wav", server, STAND_IN.output_sample_rate)
    chunks = [{"frames": stop - start} for start, stop in pairwise([*range(0, len(codes), CHUNK), len(codes)])]
    (folder / f"client_{i}.json").write_text(json.dumps({"chunks": chunks}))
