"""File locks. They are the kernel's, so each ends with its process, however that ends."""

import fcntl
import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote

log = logging.getLogger(__name__)

_held: ContextVar[frozenset[str]] = ContextVar("held", default=frozenset())


@contextmanager
def exclusive_lock(path: Path, waiting: str = "") -> Iterator[None]:
    """Lock an existing file or folder, however long that takes. `waiting` is logged if someone else holds it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_flock(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            if waiting:
                log.info("%s", waiting)
            stack.enter_context(_flock(path, fcntl.LOCK_EX))
        yield


@contextmanager
def shared_lock(path: Path) -> Iterator[None]:
    """Mark a file as in use. Some cluster file systems have no locks, and there this does nothing."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(_flock(path, fcntl.LOCK_SH))
        yield


def is_locked(path: Path) -> bool:
    """Whether anyone holds a lock on it. Raises OSError where the file system cannot tell."""
    try:
        with _flock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False


@contextmanager
def _flock(path: Path, operation: int) -> Iterator[None]:
    writing = operation & fcntl.LOCK_EX and not path.is_dir()  # NFS grants an exclusive lock only to a writer
    descriptor = os.open(path, os.O_RDWR if writing else os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def device_lock(*devices: str) -> Iterator[None]:
    """Wait until no other step on this host holds any of these devices. The lock is re-entrant.

    A Dagster pool would not cover the commands, and would leak its slot when a run is killed.
    """
    with ExitStack() as stack:
        for name in sorted(set(map(_on_this_host, devices)) - _held.get()):  # one order prevents deadlock
            stack.enter_context(_hold_device(name))
        yield


def cluster_lock(address: str) -> AbstractContextManager[None]:
    """Wait until no other step on this host is the driver of that Ray cluster."""
    return _hold_device(f"Ray {address}")


@contextmanager
def _hold_device(name: str) -> Iterator[None]:
    lock = Path(tempfile.gettempdir(), f"mtk-device-{quote(name, safe='')}")
    with suppress(FileExistsError):
        lock.mkdir()  # a folder, since any user can open and lock one that another has made
        lock.chmod(0o755)  # whatever this user's umask
    with exclusive_lock(lock, f"Waiting for another mtk step to finish on {name}."):
        _held.set((held := _held.get()) | {name})
        try:
            yield
        finally:
            _held.set(held)
            if name.startswith("GPU") and "torch" in sys.modules:  # the next step may need the memory that torch keeps
                gc.collect()
                sys.modules["torch"].cuda.empty_cache()


def _on_this_host(device: str) -> str:
    """Under a scheduler's limits each job calls its own GPU number 0, so a GPU goes by its UUID."""
    kind, _, index = device.split(",")[0].strip().partition(":")
    if kind not in ("auto", "cuda"):
        return "cpu"
    import torch

    from mtk_assets.core.devices import usable_gpus

    if (number := int(index) if index.isdecimal() else 0) < usable_gpus():
        return f"GPU {torch.cuda.get_device_properties(number).uuid}"
    return "cpu" if kind == "auto" else f"GPU {number}"  # NVIDIA's tools may see one that this torch cannot
