"""Heavy steps on one device take turns, across runs and commands on one host.

The lock is the kernel's, so it ends with its process, however that ends. A Dagster pool would leak its slot.
"""

import fcntl
import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote

log = logging.getLogger(__name__)

_held: ContextVar[frozenset[str]] = ContextVar("held", default=frozenset())


@contextmanager
def take_turn(*devices: str) -> Iterator[None]:
    """Wait until no other step holds any of them. A step may take a turn that it has."""
    with ExitStack() as stack:
        for name in sorted(set(map(_on_this_host, devices)) - _held.get()):  # all in one order, so none deadlock
            stack.enter_context(_hold(name))
        yield


@contextmanager
def _hold(name: str) -> Iterator[None]:
    lock = Path(tempfile.gettempdir(), f"mtk-turn-{quote(name, safe='')}")
    lock.mkdir(exist_ok=True)  # a folder, since any user can open and lock one that another has made
    descriptor, held = os.open(lock, os.O_RDONLY), _held.get()
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another mtk step to finish on %s.", name)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _held.set(held | {name})
        yield
    finally:
        _held.set(held)
        if name != "cpu" and "torch" in sys.modules:  # the next step may need the memory that torch keeps
            gc.collect()
            sys.modules["torch"].cuda.empty_cache()
        os.close(descriptor)


def _on_this_host(device: str) -> str:
    """Processes that each see one GPU all call it cuda:0, so go by the host's number for it."""
    if device == "auto":
        from mtk_assets.core.devices import resolve_device

        device = str(resolve_device(device))
    kind, _, index = device.split(",")[0].strip().partition(":")
    if kind != "cuda":
        return "cpu"
    number, visible = int(index) if index.isdecimal() else 0, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"GPU {visible[number].strip() if visible[0] and number < len(visible) else number}"
