"""Read a tar in place, as WebDataset writes it or as a packed folder. Members' names are never used as paths."""

import bz2
import gzip
import hashlib
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mtk_assets.core.digests import Fault
from mtk_assets.core.files import File, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.layouts.fields import MAX_MEMBER_BYTES, too_large
from mtk_assets.sources.listing import is_animated
from mtk_assets.sources.source import Member, Modality, Row
from mtk_assets.sources.suffixes import MAYBE_ANIMATED, SIDECARS, SOURCES, spelled, split
from mtk_assets.sources.texts import MAX_LINE_BYTES, Sidecars, require_small, text_of

CHUNK = 1 << 20
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_DAMAGE = (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, RecursionError, ValueError)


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


def index(file: File, modality: Modality, chosen: str | None) -> list[Row]:
    """Reads it once, in order. `chosen` is the suffix of the media, where a sample has several."""
    wanted = {f".{chosen.lower().lstrip('.')}"} if chosen else SOURCES[modality]
    rows: list[Row] = []
    texts: dict[str, str | Fault] = {}
    last = fault = ""
    with _opened(file) as stream:
        try:
            for entry in _entries(stream):
                name = posixpath.normpath(f"/{spelled(entry.name)}").lstrip("/")
                if entry.isdir() or posixpath.basename(name).startswith("."):
                    continue
                if (suffix := split(name)[1]) in SIDECARS:
                    texts[name] = _text(stream, entry, name)
                elif suffix in wanted or (modality == "video" and not chosen and suffix in MAYBE_ANIMATED):
                    rows += _media(stream, entry, name, suffix, only_animated=suffix not in wanted)
                last = name
            fault = "" if stream.at_end_mark else "it has no end mark"
        except _DAMAGE as error:
            fault = brief(error)
    sidecars, newest = Sidecars(texts, (row.name for row in rows)), {row.name: row for row in rows}
    for number, row in enumerate(rows):
        if newest[row.name] is not row:  # as in unpacking
            row.name, row.member, row.fault = f"{row.name}#{number}", None, "is replaced by a later member of its name."
            continue
        folder, slash, base = row.name.rpartition("/")
        own = sidecars.row(row.name, texts, file.location, key=folder + slash + base.partition(".")[0])
        row.text, row.subtitles, row.columns, row.text_fault = own.text, own.subtitles, own.columns, own.text_fault
    if fault and last:
        rows.append(Row(fault=f"is cut off or damaged after {last} ({fault}). The members up to there are kept."))
    elif fault:
        rows.append(Row(fault=f"is cut off, damaged or not a tar file ({fault})."))
    return rows


def extract(file: File, members: Sequence[Member]) -> Iterator[Iterator[bytes]]:
    """Each member's bytes. They are in the order of their positions, so it only reads forwards."""

    def chunks(member: Member) -> Iterator[bytes]:
        try:
            yield from stream.chunks(member.position, member.size)
        except _DAMAGE:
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
