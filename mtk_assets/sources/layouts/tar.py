"""Read a tar in place, as WebDataset writes it or as a packed folder. Members' names are never used as paths."""

import bz2
import gzip
import hashlib
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from mtk_assets.core.digests import Fault
from mtk_assets.core.files import File, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.fields import MAX_MEMBER_BYTES, too_large
from mtk_assets.sources.listing import is_animated
from mtk_assets.sources.names import MAYBE_ANIMATED, SIDECARS, SOURCES, spelled, split
from mtk_assets.sources.sidecars import Sidecars, require_small, sidecar_row, text_of
from mtk_assets.sources.source import Member, Modality, Row
from mtk_assets.sources.texts import MAX_LINE_BYTES

CHUNK = 1 << 20
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_BAD_TAR = (tarfile.TarError, EOFError, RecursionError, ValueError)


class _Stream:
    """A tar's bytes. tarfile takes a cut or a damaged header for the end, and believes any header's length."""

    def __init__(self, file: Any) -> None:
        self.file, self.seek, self.tell = file, file.seek, file.tell
        self.at_end_mark = False

    def read(self, count: int) -> bytes:
        if not 0 <= count <= MAX_LINE_BYTES:
            raise tarfile.ReadError(f"a header claims {count:,} bytes")
        data = self.file.read(count)
        self.at_end_mark = count == tarfile.BLOCKSIZE and data == bytes(count)
        return data

    def chunks(self, position: int, size: int) -> Iterator[bytes]:
        self.seek(position)
        for done in range(0, size, CHUNK):
            if len(chunk := self.file.read(min(CHUNK, size - done))) < min(CHUNK, size - done):
                raise tarfile.ReadError("unexpected end of data")
            yield chunk

    def has_more_headers(self) -> bool:
        """Reads to the end, which is where gzip compares its checksum."""
        found = False
        while chunk := self.file.read(CHUNK):
            found |= b"ustar" in chunk
        return found


def index(file: File, modality: Modality, chosen: str | None) -> list[Row]:
    """Reads it once, in order. `chosen` is the suffix of the media, where a sample has several."""
    with _opened(file) as stream:
        try:
            rows, texts, fault = _read_members(stream, modality, chosen)
        except (OSError, zlib.error, lzma.LZMAError) as error:
            if not _is_bad_compression(error):
                raise
            return [Row(fault=f"is damaged ({brief(error)}). Any of its members could be wrong, so none is kept.")]
    sidecars, newest = Sidecars(texts, (row.name for row in rows)), {row.name: row for row in rows}
    for number, row in enumerate(rows):
        if newest[row.name] is not row:  # as in unpacking
            rows[number] = Row(f"{row.name}#{number}", fault="is replaced by a later member of its name.")
            continue
        folder, slash, base = row.name.rpartition("/")
        key = folder + slash + base.partition(".")[0]  # WebDataset's name for the sample
        beside = sidecar_row(row.name, sidecars.of(row.name, key), texts, f"{file.location}/")
        rows[number] = replace(beside, name=row.name, member=row.member, fault=row.fault)
    return [*rows, Row(fault=fault)] if fault else rows


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """Each member's bytes. They are in the order of their positions, so it only reads forwards."""

    def chunks(member: Member) -> Iterator[bytes]:
        try:
            yield from stream.chunks(member.position, member.size)
        except (*_BAD_TAR, zlib.error, lzma.LZMAError):
            raise OSError("changed while it was read") from None

    with _opened(file) as stream:
        yield from map(chunks, members)


@contextmanager
def _opened(file: File) -> Iterator[_Stream]:
    with open_file(file.location, buffered=True) as stored:
        head = stored.read(tarfile.BLOCKSIZE)
        stored.seek(0)
        unpack = None if head[257:262] == b"ustar" else _UNPACKERS.get(head[:3])
        yield _Stream(unpack(stored) if unpack else stored)


def _read_members(
    stream: _Stream, modality: Modality, chosen: str | None
) -> tuple[list[Row], dict[str, str | Fault], str]:
    """The media, the text files by name, and what is wrong with the tar, if anything."""
    wanted = (f".{chosen.lower().lstrip('.')}",) if chosen else tuple(SOURCES[modality])
    rows, texts, last = list[Row](), dict[str, str | Fault](), ""
    try:
        for entry in _entries(stream):
            name = posixpath.normpath(f"/{spelled(entry.name)}").lstrip("/")
            if entry.isdir() or posixpath.basename(name).startswith("."):
                continue
            suffix, is_wanted = split(name)[1], name.lower().endswith(wanted)
            if suffix in SIDECARS:
                texts[name] = _text(stream, entry, name)
            elif is_wanted or (modality == "video" and not chosen and suffix in MAYBE_ANIMATED):
                rows += _media(stream, entry, name, suffix, only_animated=not is_wanted)
            last = name
        if not stream.at_end_mark:
            raise tarfile.ReadError("it has no end mark")
        if stream.has_more_headers():
            return rows, texts, "has more members after its end mark, which are not read. Join tars with tar -A."
    except _BAD_TAR as error:
        if not last:
            return [], {}, f"is cut off, damaged or not a tar file ({brief(error)})."
        with suppress(EOFError):
            stream.has_more_headers()  # a wrong checksum would show that the damage may lie anywhere
        return rows, texts, f"is cut off or damaged after {last} ({brief(error)}). The members up to there are kept."
    return rows, texts, ""


def _is_bad_compression(error: Exception) -> bool:
    """bz2 reports it as a bare OSError."""
    return isinstance(error, gzip.BadGzipFile | zlib.error | lzma.LZMAError) or str(error) == "Invalid data stream"


def _entries(stream: Any) -> Iterator[tarfile.TarInfo]:
    tar: Any = tarfile.TarFile(fileobj=stream)
    while entry := tar.next():
        tar.members.clear()
        if entry.size < 0:
            raise tarfile.ReadError("a header claims a negative size")
        yield entry


def _media(stream: _Stream, entry: tarfile.TarInfo, name: str, suffix: str, only_animated: bool) -> list[Row]:
    if not entry.isreg() or entry.issparse():
        return [Row(name, fault="is a link or a sparse file. Pack it with tar --dereference --hard-dereference.")]
    if entry.size > MAX_MEMBER_BYTES:
        return [Row(name, fault=too_large(entry.size))]
    digest = hashlib.sha256()
    for chunk in stream.chunks(entry.offset_data, entry.size):
        if only_animated and not is_animated(chunk[:32]):
            return []
        only_animated = False
        digest.update(chunk)
    return [Row(name, member=Member(entry.offset_data, entry.size, suffix, digest.hexdigest()))]


def _text(stream: _Stream, entry: tarfile.TarInfo, name: str) -> str | InputError:
    try:
        if not entry.isreg():
            raise InputError(name, "is not a regular file.")
        require_small(name, entry.size)
        return text_of(b"".join(stream.chunks(entry.offset_data, entry.size)), name)
    except InputError as error:
        return error
