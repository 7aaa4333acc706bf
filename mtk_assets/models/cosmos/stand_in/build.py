"""A stand-in Cosmos checkpoint, in the published file format."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from mtk_assets.models.cosmos.stand_in import network as cosmos_network

WIDTH = 16
WEIGHTS = Path(__file__).with_name("weights.safetensors")  # written by fit.py


def build_stand_in(folder: Path) -> str:
    weights = load_file(WEIGHTS)
    for part in ("encoder", "decoder"):
        network = getattr(cosmos_network, part)(WIDTH)
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        save_trace(network, folder / f"{part}.jit")
    return "a narrow Cosmos network, fitted to the sample clips. Its ids mean nothing to a real model."


def save_trace(network: nn.Module, path: Path) -> None:
    """Trace an encoder or a decoder in bfloat16, as the published files were."""
    is_encoder = hasattr(network, "encoder")
    example = torch.zeros(1, 3, 9, 16, 16).bfloat16() if is_encoder else torch.zeros(1, 2, 1, 1, dtype=torch.int32)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*torch.jit.*deprecated")
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="torch")  # its own size checks
        torch.jit.trace(network.bfloat16().eval(), example, check_trace=False).save(str(path))
