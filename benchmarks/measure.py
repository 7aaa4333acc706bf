"""What several benchmarks measure: FLOPs, memory and the hardware."""

import math
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from mtk_assets.core.devices import describe_device
from mtk_assets.kernels.probe import kernel_speeds


def flop_counter() -> FlopCounterMode:
    """Counts two for each multiply-add of the matrix products, convolutions and attention that really run."""

    def attention(q: torch.Size, k: torch.Size, *_: object, **__: object) -> int:
        return 4 * math.prod(q) * k[-2]

    unknown_to_torch = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    return FlopCounterMode(display=False, custom_mapping=unknown_to_torch)


def matmul_peak(device: torch.device) -> float:
    """FLOP/s of the fastest kernel, as the probe measures it."""
    return max(kernel_speeds(device).values())


def memory(process: psutil.Process) -> int:
    """The resident bytes of a process and all below it. 0 if one of them ends meanwhile."""
    with suppress(psutil.Error):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def run_command(command: list[str | Path]) -> tuple[bytes, float, float]:
    """Its output, which must fit in a pipe, its seconds and its peak GiB."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, memory(process))
            time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return process.stdout.read(), time.perf_counter() - began, peak / 2**30


def hardware(device: torch.device) -> str:
    return f"{describe_device(device)}, torch {torch.__version__}"
