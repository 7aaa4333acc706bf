"""Decode a source in a child process. Decoders are C code, and an odd file can crash or hang them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from mtk_assets.core.child import Child
from mtk_assets.core.files import File, is_url, open_file
from mtk_assets.errors import InputError
from mtk_assets.media.limits import Limits
from mtk_assets.sources.listing import Source

T = TypeVar("T")

_idle: SimpleQueue[Child] = SimpleQueue()  # one takes half a second to start


def decode(function: Callable[..., Iterable[T]], source: Source, limits: Limits, *args: Any) -> Iterator[T]:
    """What `function(source, limits, *args)` yields. It is given a source that is on this machine's disk."""
    child = _take_child()
    try:
        with _on_disk(source) as local:
            yield from child.stream(function, local, limits, *args, timeout=limits.timeout_seconds)
    except ChildProcessError as error:
        raise OSError(f"its decoder {error}") from None
    except InputError as error:
        raise type(error)(source.location, error.cause) from None
    finally:
        _idle.put(child)


def _take_child() -> Child:
    try:
        while not (child := _idle.get_nowait()).alive:
            pass
    except Empty:
        return Child()
    return child


@contextmanager
def _on_disk(source: Source) -> Iterator[Source]:
    """Decoders seek to and fro, which over a network is slower than one download."""
    if not is_url(source.location):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="mtk-") as folder:
        copies = [File(f"{folder}/{n}{os.path.splitext(file.name)[1]}") for n, file in enumerate(source.files)]
        for file, copy in zip(source.files, copies, strict=True):
            with open_file(file.location) as remote, open(copy.location, "wb") as local:
                shutil.copyfileobj(remote, local, 1 << 20)
        yield replace(source, location=folder if source.is_folder else copies[0].location, files=tuple(copies))
