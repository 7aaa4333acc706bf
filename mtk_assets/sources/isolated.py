"""Decode a source in a child process. Decoders are C code, and an odd file can crash or hang them."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, TypeVar

from mtk_assets.core.child import Child, NotStarted, Raised
from mtk_assets.core.files import File, is_url, open_file, os_errors, using_tmpdir
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.media.limits import Limits
from mtk_assets.sources.shards import extract
from mtk_assets.sources.source import Source

T = TypeVar("T")

DECODERS = ("av", "PIL", "soundfile")  # an odd file can make these raise anything, as it can crash them
MISUSE = ("AttributeError", "ImportError", "ModuleNotFoundError", "NameError", "TypeError")

_idle: SimpleQueue[Child] = SimpleQueue()  # one takes half a second to start


def decode(function: Callable[..., Iterable[T]], source: Source, limits: Limits, *args: Any) -> Iterator[T]:
    """What `function(source, limits, *args)` yields. It is given a source that is on this machine's disk.

    InputError is the file's fault, and OSError the machine's. Any other MtkError is mtk's own, and ends the run.
    """
    with ExitStack() as stack:
        session = source.session or stack.enter_context(closing(Session(source)))
        try:
            yield from session.child().stream(
                function, session.local(source), limits, *args, timeout=limits.timeout_seconds
            )
        except ChildProcessError as error:
            raise _explained(source, error) from None
        except InputError as error:
            raise type(error)(source.location, error.cause) from None


def local_copy(source: Source) -> Source:
    """A source that any number of processes can decode at once, for as long as its session lasts."""
    return source.session.local(source) if source.session else source


class Session:
    """One file's or member's copy on this machine, and one decoder process, for all its segments and channels."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.fault: OSError | None = None  # an error from copying it
        self._copies: list[str] = []
        self._files = None if source.member or is_url(source.location) else source.files
        self._child: Child | None = None

    def child(self) -> Child:
        while not (self._child and self._child.alive):
            try:
                self._child = _idle.get_nowait()
            except Empty:
                try:
                    self._child = Child(OPENBLAS_NUM_THREADS="1")  # else each has a thread for each core
                except OSError as error:
                    raise _explained(self.source, NotStarted(f"failed ({brief(error)})")) from error
                break
        return self._child

    def local(self, source: Source) -> Source:
        """The source as a decoder gets it, on this disk. Decoders seek a lot, so one download is faster than a URL."""
        if self.fault:
            raise self.fault
        if self._files is None and source.member:
            members = extract(source.files[0], [source.member])  # the shard is open while this lives
            self.take(next(members, iter(())))
        elif self._files is None:
            self._files = tuple(map(self._download, source.files))
        assert self._files is not None
        location = source.location if source.is_folder else self._files[0].location
        local = Source(source.name, location, self._files, source.note, span=source.span, channel=source.channel)
        local.next_offset = source.next_offset
        return local

    def take(self, chunks: Iterator[bytes]) -> None:
        """Copy the member's bytes from an open shard, and check their digest."""
        member, digest = self.source.member, hashlib.sha256()
        assert member
        with using_tmpdir(), os_errors(self.source.location), self._new_copy(member.suffix) as copy:
            for chunk in chunks:
                digest.update(chunk)
                copy.write(chunk)
        if digest.hexdigest() != member.digest:
            raise OSError("changed while it was read")
        self._files = (File(copy.name),)

    def close(self) -> None:
        if self._child:
            _idle.put(self._child)
        for path in self._copies:
            with suppress(OSError):
                os.remove(path)
        self._child, self._copies = None, []

    def _download(self, file: File) -> File:
        suffix = os.path.splitext(file.name)[1]
        with using_tmpdir(), open_file(file.location) as remote, self._new_copy(suffix) as copy:
            shutil.copyfileobj(remote, copy, 1 << 20)
        return File(copy.name)

    def _new_copy(self, suffix: str) -> IO[bytes]:
        """A temporary file with no folder of its own, since removing a folder can take longer than reading a member."""
        copy = tempfile.NamedTemporaryFile(prefix="mtk-", suffix=suffix, delete=False)  # noqa: SIM115
        self._copies.append(copy.name)
        return copy


def _explained(source: Source, error: ChildProcessError) -> Exception:
    is_ours = isinstance(error, Raised) and (error.package not in DECODERS or error.kind in MISUSE)
    if isinstance(error, NotStarted):
        fault = MtkError(f"A decoder process cannot start: it {error}. No source is to blame.")
    elif is_ours:
        fault = MtkError(f"{source.location}: mtk's decoding code {error}. This is a bug in mtk, not in the file.")
    else:
        return OSError(f"its decoder {error}")
    for note in getattr(error, "__notes__", ()):
        fault.add_note(note)
    return fault
