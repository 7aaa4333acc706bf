"""Read the tensors that decide the ids, and check each against the config."""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtk_assets.errors import InputError, brief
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
    """In float32, whatever the stored type."""
    with ExitStack() as stack:
        places: dict[str, tuple[Path, safe_open, str]] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except SafetensorError as error:
                raise InputError(path, f"is cut off or damaged ({brief(error)}). Download it again.") from None
            for key in file.keys():  # noqa: SIM118
                if (name := key.removeprefix(PREFIX)) in places:
                    raise InputError(path, f"repeats {name} of {places[name][0].name}. Keep one set of weights.")
                places[name] = path, file, key

        weights = {}
        for name, shape in tensor_shapes(config).items():
            if name not in places:
                raise InputError(folder, f"has no tensor {name}. Are all of its model*.safetensors files there?")
            path, file, key = places[name]
            tensor = file.get_tensor(key)
            if tensor.shape != shape:
                cause = f"has {name} of shape {tuple(tensor.shape)}, but config.json calls for {shape}."
                raise InputError(path, f"{cause} Use the files of one checkpoint.")
            # A copy, because the file is mapped: replacing it would change a model that is running.
            weights[name] = tensor.to(device, torch.float32, copy=True)
        return weights
