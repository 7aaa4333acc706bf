"""Choosing a torch device, and keeping fp32 arithmetic exact on it."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mtk_assets.core.machine import processor_name
from mtk_assets.errors import InputError, brief

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def cuda_fault() -> str | None:
    """Why torch cannot use this host's GPUs. It counts them through NVML, which answers even under too old a driver."""
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = brief(error).partition(". ")[0]
        way_out = f"This torch needs a driver for CUDA {torch.version.cuda}. Check it, or install another torch."
        return f"torch finds a GPU but cannot start CUDA: {cause}. {way_out}"
    return None


def usable_gpus() -> int:
    return 0 if cuda_fault() else torch.cuda.device_count()


def resolve_devices(names: str) -> list[torch.device]:
    """Where workers run. "cuda" is every GPU that torch can use. "auto" is the same, or the CPU if there is none."""
    if names == "auto":
        if fault := cuda_fault():
            _warn_once(f"Using the CPU: {fault}")
        names = "cuda" if usable_gpus() else "cpu"
    if names == "cuda":
        return [_resolve(f"cuda:{index}") for index in range(usable_gpus())] or [_resolve(names)]
    return [_resolve(name.strip()) for name in names.split(",")]


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def resolve_device(names: str) -> torch.device:
    """Where work runs that needs one device: the first."""
    return resolve_devices(names)[0]


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()}, {torch.get_num_threads()} threads"


def _resolve(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise InputError(f"device {name!r}", 'is not one of "auto", "cpu", "cuda" and "cuda:N".')
    if fault := cuda_fault():
        raise InputError(f"device {name!r}", f"cannot be used: {fault} Until then, use --device cpu.")
    index, found = int(match[1] or 0), torch.cuda.device_count()
    if index >= found:
        raise InputError(
            f"device {name!r}",
            f"is absent: torch sees {found} CUDA devices. Check the driver and CUDA_VISIBLE_DEVICES, "
            'or use --device cpu (the setting gpu.device = "cpu").',
        )
    return torch.device("cuda", index)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """An array on the device. From pinned memory, the copy is queued and the host does not wait for it."""
    if device.type != "cuda":
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def download(tensors: list[torch.Tensor]) -> Callable[[], list[np.ndarray]]:
    """Queue copies to the host. The function that it returns waits for them, and not for work that is queued later."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def arrays() -> list[np.ndarray]:
        if copied:
            copied.synchronize()
        return [copy.numpy() for copy in copies]

    return arrays


@contextmanager
def without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def exact_inference() -> Iterator[None]:
    """Inference in the types that the model asks for, whatever the caller has switched on.

    torch allows TF32 in CUDA convolutions by default, and a caller's autocast would reach every layer. Both change
    ids. cuDNN's attention is left out, since it makes a new plan for each shape and mtk's shapes keep changing.
    """
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    try:
        with torch.inference_mode(), attention, without_autocast():
            yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
