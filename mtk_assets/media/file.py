"""The file that a decoder reads. Decoders take a failed read for the end of the file, or for damage."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mtk_assets.errors import InputError

Media = Path | bytes  # a file, or its content

# Telephone audio has no header, so its suffix gives FFmpeg's format and the sample rate. It has one channel.
HEADERLESS = {
    **dict.fromkeys([".mulaw", ".pcmu", ".ul", ".ulaw"], ("mulaw", 8000)),
    **dict.fromkeys([".al", ".alaw", ".pcma"], ("alaw", 8000)),
    ".g722": ("g722", 16000),
    ".gsm": ("gsm", 8000),
    ".sln": ("s16le", 8000),
    ".sln16": ("s16le", 16000),
}


def describe(media: Media) -> str:
    return f"{len(media)} bytes of media" if isinstance(media, bytes) else str(media)


class MediaFile(io.RawIOBase):
    """Remembers a failed read, since an exception does not pass through C code."""

    def __init__(self, content: bytes | int, name: str) -> None:
        self.content, self.name = content, name  # FFmpeg takes the name's suffix as a hint
        self.size = len(content) if isinstance(content, bytes) else os.fstat(content).st_size
        self.position = 0
        self.fault: OSError | None = None
        self._tail = b""

    def replace_from(self, start: int, tail: bytes = b"") -> None:
        """Show `tail` in place of all from `start` on."""
        self.size, self._tail = start + len(tail), tail

    def read(self, count: int | None = -1) -> bytes:
        start, tail_start = self.position, self.size - len(self._tail)
        end = self.size if count is None or count < 0 else min(start + count, self.size)
        if not 0 <= start < end:
            return b""
        self.position = end  # after a fault too, since libsndfile reads on until it is at the end
        if self.fault:
            return b""
        try:
            data = self._stored(start, min(end, tail_start)) if start < tail_start else b""
        except OSError as error:
            self.fault = OSError(error.errno, error.strerror, self.name)
            return b""
        return data + self._tail[max(start - tail_start, 0) : max(end - tail_start, 0)]

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _stored(self, start: int, end: int) -> bytes:
        if isinstance(self.content, bytes):
            return self.content[start:end]
        data = b""
        while missing := end - start - len(data):
            if not (more := os.pread(self.content, missing, start + len(data))):
                raise OSError(None, "changed while it was read")
            data += more
        return data


@contextmanager
def open_media(media: Media) -> Iterator[MediaFile]:
    """If a read failed, its OSError is raised in place of whatever the decoder made of it."""
    with nullcontext() if isinstance(media, bytes) else media.open("rb", buffering=0) as stored:
        content = stored.fileno() if stored else bytes(media)
        file = MediaFile(content, str(media.absolute()) if isinstance(media, Path) else "bytes")
        if not file.size:
            raise InputError(describe(media), "is empty.")
        try:
            yield file
        except Exception:
            if not file.fault:
                raise
        if file.fault:
            raise file.fault
