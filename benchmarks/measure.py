"""What the two tokenizer benchmarks share. It needs only what the models need."""

import math
import platform
import re
import statistics
import time
import wave
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from mtk_assets.core.devices import exact_inference
from mtk_assets.models.kernels import Linear
from mtk_assets.models.whispervq.config import SAMPLE_RATE
from mtk_assets.samples import SAMPLES
from tests.support.checkpoints import write_cosmos, write_whispervq

SIZES = ("full", "narrow")


class Case(NamedTuple):
    title: str
    model: str


CASES = {
    "square": Case("Cosmos, `square`", "cosmos"),
    "aspect": Case("Cosmos, `aspect`", "cosmos"),
    "short": Case("WhisperVQ, clips under 3 s", "whispervq"),
    "long": Case("WhisperVQ, clips of 10 and 14 s", "whispervq"),
    "whole": Case("WhisperVQ, whole 30 s windows", "whispervq"),
}
USUAL_CASES = ["square", "aspect", "short", "long"]


def random_checkpoint(model: str, size: str, scratch: Path) -> Path:
    """Written on first use. "full" has the published sizes."""
    if (folder := scratch / model).exists():
        return folder
    return write_cosmos(folder, size, ["encoder"]) if model == "cosmos" else write_whispervq(folder, f"tts-{size}")


def speech_clips(seconds: Sequence[float]) -> list[np.ndarray]:
    """The sample recordings, end to end and over again, cut to these lengths."""
    recordings = []
    for path in sorted(SAMPLES.glob("speech/*.wav")):
        with wave.open(str(path)) as file:
            recordings.append(np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15))
    ends = (np.cumsum(seconds) * SAMPLE_RATE).astype(int)
    return np.split(np.resize(np.concatenate(recordings), ends[-1]), ends[:-1])


def flop_counter() -> FlopCounterMode:
    """Counts two for each multiply-add of the matrix products, convolutions and attention that really run."""

    def linear(x, weight, *_, **__) -> int:
        return 2 * math.prod(x) * weight[0]

    def attention(q, k, *_, **__) -> int:
        return 4 * math.prod(q) * k[-2]

    unknown_to_torch = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with suppress(AttributeError):
        unknown_to_torch[torch.ops.mkldnn._linear_pointwise] = linear
    return FlopCounterMode(display=False, custom_mapping=unknown_to_torch)


def matmul_peak(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s: the best that a large product reaches in a second of tries, by either of torch's kernels."""
    side = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    kernels, times = (matrix.matmul, Linear(matrix, None)), []
    with exact_inference():
        while sum(times) < 1 or len(times) < 2 * len(kernels):
            began = time.perf_counter()
            kernels[len(times) % len(kernels)](matrix)[0, 0].item()  # waits for the device
            times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))
