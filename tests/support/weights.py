"""The weights on which the goldens were made. They are drawn from each tensor's name, so none is stored."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

GOLDENS = Path(__file__).parents[1] / "goldens"


def draw_weights(manifest, salt=""):
    """Each tensor of a manifest, uniform with its mean and deviation. A salt gives other weights of the same kind."""
    weights = {}
    for name, tensor in json.loads(Path(manifest).read_text())["tensors"].items():
        key = hashlib.sha256((salt + name).encode()).digest()
        # The generator's raw output is the one stream that NumPy promises never to change.
        raw = np.random.PCG64(int.from_bytes(key[:8], "little")).random_raw(int(np.prod(tensor["shape"])))
        unit = np.ldexp((raw >> 40).astype(np.float64), -23) - 1
        values = tensor["mean"] + tensor["std"] * np.sqrt(3.0) * unit
        weights[name] = torch.from_numpy(values.astype(np.float32).reshape(tensor["shape"]))
    return weights
