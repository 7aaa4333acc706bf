"""The contenders of benchmarks/mimi.py. The rivals take the place of the reference encoder in mtk's own run, so all
read, resample and write alike."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.contenders import Setup, Timing, timed_run
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.devices import exact_inference
from mtk_assets.core.settings import GpuSettings
from mtk_assets.models.mimi.config import MAX_CODEBOOKS, Row
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Model

# From transformers' names to moshi's, applied in order.
RENAMES = {
    r"^(..coder)\.layers": r"\1.model",
    r"^(decoder\.model\.(?:2|5|8|11))\.conv": r"\1.convtr.convtr",
    r"^upsample\.conv": "upsample.convtr.convtr.convtr",
    r"^downsample": "downsample.conv",
    r"\.conv\.(weight|bias)$": r".conv.conv.\1",
    r"_transformer": "_transformer.transformer",
    r"o_proj": "out_projs.0",
    r"q_proj": "in_projs.0",
    r"mlp\.fc": "linear",
    r"input_layernorm": "norm1",
    r"post_attention_layernorm": "norm2",
    r"self_attn_layer_scale": "layer_scale_1",
    r"mlp_layer_scale": "layer_scale_2",
    r"semantic_residual_vector_quantizer": "rvq_first",
    r"acoustic_residual_vector_quantizer": "rvq_rest",
    r"layers\.(\d+)\.codebook": r"vq.layers.\1._codebook",
    r"embed_sum": "embedding_sum",
    r"initialized": "_initialized",
}


class OnePass:
    """A library's `encode`, as its users call it: one whole clip at a time."""

    def __init__(self, encode: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self.run, self.device = encode, device

    def encode(self, batch: list[Row]) -> list[Encoded]:
        with exact_inference():
            codes = [self.run(torch.from_numpy(row.padded()).to(self.device)[None, None]) for row in batch]
            return [Encoded(ids[0].T.int().cpu().numpy(), np.zeros(0)) for ids in codes]


def _transformers(folder: Path, device: torch.device) -> OnePass:
    from mtk_assets.models.mimi.reference import load_model

    model = load_model(folder, device)
    return OnePass(lambda samples: model.encode(samples).audio_codes, device)


def _moshi(folder: Path, device: torch.device) -> OnePass:
    os.environ["NO_TORCH_COMPILE"] = "1"  # it would compile its RoPE for new lengths while it is timed
    from moshi.models.loaders import get_mimi

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        q, k, v = (tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv")
        # moshi's RoPE turns neighbouring channels, and transformers' the two halves of each of the 8 heads.
        tensors[name] = torch.cat([*(w.unflatten(0, (8, 2, -1)).transpose(1, 2).flatten(0, 2) for w in (q, k)), v])
    for pattern, replacement in RENAMES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    model = get_mimi(None, device=device, num_codebooks=MAX_CODEBOOKS)
    model.load_state_dict(tensors)
    return OnePass(model.encode, device)


RIVALS = {"transformers": _transformers, "moshi": _moshi}


@functools.cache
def model_for(name: str, setup: Setup) -> Model:
    settings = MIMI.settings(checkpoint=setup.checkpoint, path=setup.path, codebooks=MAX_CODEBOOKS)
    model = MIMI.open(settings, GpuSettings(device=setup.device, batch_size=setup.batch_size), HubClient())
    load = (lambda path, dtype: RIVALS[name](setup.checkpoint, model.device)) if name in RIVALS else model.load
    model.load = functools.cache(load)  # a run would drop its encoders at its end
    return model


def run(name: str, setup: Setup, media: Path, out: Path) -> Iterator[Timing]:
    yield timed_run(model_for(name, setup), media, out)
