"""Find the kernel that is the fastest on a device."""

import logging
import time
from pkgutil import resolve_name

import torch
import torch.nn.functional as F

from mtk_assets.core.devices import exact_inference
from mtk_assets.errors import brief
from mtk_assets.kernels.plain import Kernel

log = logging.getLogger(__name__)

# Imported on first use, since two of them need libraries that a machine may lack.
KERNELS = {
    "onednn": "packed:ONEDNN",
    "mkl": "packed:MKL",
    "onnxruntime": "onnxruntime:KERNEL",
    "split": "split:KERNEL",
    "plain": "plain:PLAIN",
}
NAMES = {"cpu": ("onednn", "mkl", "onnxruntime", "plain"), "cuda": ("split", "plain")}
NEEDS = {"split": " It needs Triton, a C compiler and Python's headers: on Debian, gcc and python3-dev."}
# The rows and width of a large model's layer. Which kernel is the fastest depends on them.
USUAL_LAYER = {"cpu": (1536, 1536), "cuda": (8192, 1536)}
ROUNDS, SMALL_ROUNDS = 3, 20


def load_kernel(name: str) -> Kernel:
    return resolve_name(f"mtk_assets.kernels.{KERNELS[name]}")


def kernel_speeds(device: torch.device, cpu_layer: tuple[int, int] | None = None) -> dict[str, float]:
    """FLOP/s of each kernel that works here, on a transformer's MLP. They take turns, and the best round counts.

    Real batches would need the whole model in memory once for each kernel. The MLP's activation shows what a kernel
    loses where its threads take turns with torch's. `cpu_layer` is the rows and width of a smaller model's layer.
    """
    rows, width = cpu_layer if cpu_layer and device.type == "cpu" else USUAL_LAYER[device.type]
    random = torch.Generator().manual_seed(0)
    shapes = (rows, width), (2 * width, width), (width, 2 * width)
    x, up, down = ((torch.randn(shape, generator=random) / shape[1] ** 0.25).to(device) for shape in shapes)
    layers = {}
    with exact_inference():
        expected = F.gelu(x @ up.T) @ down.T
        for name in NAMES[device.type]:
            try:
                first, second = (load_kernel(name).linear(weight, None) for weight in (up, down))
                if not (second(F.gelu(first(x))) - expected).norm() < 1e-5 * expected.norm():
                    raise ArithmeticError("its products are wrong")
                layers[name] = first, second
            except Exception as error:  # a missing library, a private operator that changed, a GPU that is too old
                level = logging.WARNING if device.type == "cuda" else logging.INFO  # a CPU has others nearly as fast
                log.log(level, "The %s kernel cannot be used here: %s.%s", name, brief(error), NEEDS.get(name, ""))
        seconds = dict.fromkeys(layers, float("inf"))
        for name, (first, second) in [*layers.items()] * (SMALL_ROUNDS if cpu_layer else ROUNDS):
            began = time.perf_counter()
            second(F.gelu(first(x)))[0, 0].item()  # waits for the device
            seconds[name] = min(seconds[name], time.perf_counter() - began)
    return {name: 4 * len(x) * up.numel() / best for name, best in seconds.items()}


def fastest_kernel(device: torch.device, cpu_layer: tuple[int, int] | None = None) -> str:
    speeds = kernel_speeds(device, cpu_layer)
    log.debug("GFLOP/s by kernel: %s.", ", ".join(f"{name} {speed / 1e9:,.0f}" for name, speed in speeds.items()))
    return max(speeds, key=speeds.__getitem__, default="plain")
