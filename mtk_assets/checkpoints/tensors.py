"""Read a model's weights from safetensors or TorchScript files."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtk_assets.errors import InputError, brief


def read_tensors(
    folder: Path,
    shapes: Mapping[str, Sequence[int]],
    device: torch.device,
    *,
    files: str = "model.safetensors",
    optional_prefix: str = "",
) -> dict[str, Tensor]:
    """The tensors named in `shapes`, in float32, from the `files` that match. Others are ignored."""
    with ExitStack() as stack:
        stored: dict[str, tuple[Path, safe_open, str]] = {}
        for path in sorted(folder.glob(files)):
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except SafetensorError as error:
                raise InputError(path, f"is cut off or damaged ({brief(error)}). Download it again.") from None
            for key in file.keys():  # noqa: SIM118
                if (name := key.removeprefix(optional_prefix)) in stored:
                    raise InputError(path, f"repeats {name} of {stored[name][0].name}. Keep one set of weights.")
                stored[name] = path, file, key

        tensors = {}
        for name, shape in shapes.items():
            if name not in stored:
                raise InputError(folder / files, f"has no tensor {name}. Use all the files of one checkpoint.")
            path, file, key = stored[name]
            tensor = file.get_tensor(key)
            if tensor.shape != tuple(shape):
                cause = f"has {name} of shape {tuple(tensor.shape)}, but config.json calls for {tuple(shape)}."
                raise InputError(path, f"{cause} Use the files of one checkpoint.")
            # A copy, because the file is mapped: replacing it would change a model that is running.
            tensors[name] = tensor.to(device, torch.float32, copy=True)
        return tensors


def load_jit(path: Path, device: torch.device) -> torch.jit.ScriptModule:
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", ".*torch.jit.load.*deprecated")
            return torch.jit.load(file, map_location=device).eval()
    except (RuntimeError, ValueError) as error:
        if device.type != "cpu":
            load_jit(path, torch.device("cpu"))
            raise  # the file is whole, so the fault is the device's
        cause = brief(error).partition(". ")[0]
        raise InputError(path, f"is cut off, damaged or not TorchScript ({cause}). Download it again.") from None
