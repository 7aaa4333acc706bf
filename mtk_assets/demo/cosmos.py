"""A stand-in Cosmos checkpoint, in the published file format."""

import warnings
from pathlib import Path

import torch
from torch import nn

from mtk_assets.demo import cosmos_network

WIDTH = 16


def build_stand_in(folder: Path) -> str:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for part in ("encoder", "decoder"):
            network = getattr(cosmos_network, part)(WIDTH)
            for layer in network.modules():
                if isinstance(layer, nn.Conv3d):  # torch's own start shrinks the signal until few ids are used
                    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
            save_trace(network, folder / f"{part}.jit")
    return "a narrow Cosmos network with random weights. Its ids mean nothing to a real model, and it decodes to noise."


def save_trace(network: nn.Module, path: Path) -> None:
    """Trace an encoder or a decoder in bfloat16, as the published files were."""
    is_encoder = hasattr(network, "encoder")
    example = torch.zeros(1, 3, 9, 16, 16).bfloat16() if is_encoder else torch.zeros(1, 2, 1, 1, dtype=torch.int32)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*torch.jit.*deprecated")
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="torch")  # its own size checks
        torch.jit.trace(network.bfloat16().eval(), example, check_trace=False).save(str(path))
