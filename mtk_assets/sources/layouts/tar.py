"""Read a tar in place, as WebDataset writes it or as a packed folder. Members' names are never used as paths."""

import bz2
import gzip
import hashlib
import io
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO

from mtk_assets.core.digests import Fault
from mtk_assets.core.files import File, open_file
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.discovery import PREVIEW_BYTES, find_manifests, find_unused_transcripts, preview_text
from mtk_assets.sources.findings import Findings
from mtk_assets.sources.join import read_found
from mtk_assets.sources.layouts.fields import MAX_MEMBER_BYTES, too_large
from mtk_assets.sources.listing import is_animated
from mtk_assets.sources.names import IMAGES, MAYBE_ANIMATED, MEDIA, SIDECARS, SOURCES, may_hold_text, spelled, split
from mtk_assets.sources.sidecars import Sidecars, require_small, sidecar_row, text_of
from mtk_assets.sources.source import Member, Modality, ReadOptions, Row
from mtk_assets.sources.texts import MAX_LINE_BYTES, require_little_text

CHUNK = 1 << 20
MOST_TEXT_BYTES = 4 << 30  # in one tar, with its manifests
_OPTIONS = ReadOptions(channel="auto")  # An index is reused by later runs, so it cannot depend on this run's options.
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_BAD_TAR = (tarfile.TarError, EOFError, RecursionError, ValueError)


@dataclass
class Index:
    """What one reading of a shard gives."""

    rows: list[Row]  # its media, with what the members beside each say
    manifests: dict[str, list[Row]] = field(default_factory=dict)  # those inside it, by name
    unused: str = ""  # a message about a member whose transcripts could not be used


class _Stream:
    """A tar's bytes, with two checks that tarfile lacks: that the end mark is there, and that no header is huge."""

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


class _Texts:
    """The members that may hold text. They wait in a temporary file until the media's names are known."""

    def __init__(self, where: str) -> None:
        self.where, self.spool = where, SpooledTemporaryFile(32 << 20)  # noqa: SIM115
        self.places: dict[str, tuple[int, int] | InputError] = {}  # each one's offset and size
        self.small_bytes = 0

    def add(self, stream: _Stream, entry: tarfile.TarInfo, name: str) -> None:
        if not entry.isreg():
            self.places[name] = InputError(name, "is not a regular file.")
            return
        chunks = stream.chunks(entry.offset_data, entry.size)
        first, is_sidecar = next(chunks, b""), split(name)[1] in SIDECARS
        if first and not is_sidecar and not preview_text(name, first[:PREVIEW_BYTES]):  # binary, such as KEY.npy
            return
        if is_sidecar and entry.size <= MAX_LINE_BYTES:
            self.small_bytes += entry.size
            require_little_text(self.where, self.small_bytes, len(self.places))
        if (offset := self.spool.tell()) + entry.size > MOST_TEXT_BYTES:
            self.places[name] = InputError(name, f"is past the limit of {MOST_TEXT_BYTES:,} bytes of text in a tar.")
            return
        for chunk in chain([first], chunks):
            self.spool.write(chunk)
        self.places[name] = offset, entry.size

    def read(self, name: str, count: int = MOST_TEXT_BYTES) -> bytes:
        if isinstance(place := self.places[name], InputError):
            raise InputError(f"{self.where}/{name}", place.cause)
        self.spool.seek(place[0])
        return self.spool.read(min(count, place[1]))

    def preview(self, name: str) -> str:
        return preview_text(name, self.read(name, PREVIEW_BYTES)) if isinstance(self.places.get(name), tuple) else ""

    def open(self, location: str) -> BinaryIO:
        if (name := location.removeprefix(f"{self.where}/")) not in self.places:
            raise FileNotFoundError(location)
        return io.BytesIO(self.read(name))

    def text(self, name: str) -> str | Fault:
        try:
            if isinstance(place := self.places[name], tuple):
                require_small(name, place[1])
            return text_of(self.read(name), name)
        except InputError as error:
            return error


def index(file: File, modality: Modality, chosen: str | None) -> Index:
    """List and hash a tar's media and read its texts, in one pass. `chosen` is the suffix of the wanted media."""
    part, texts = f".{chosen.lower().lstrip('.')}" if chosen else "", _Texts(file.location)
    with _opened(file) as stream, texts.spool:
        try:
            rows, others, fault = _read_members(stream, texts, modality, part)
        except (OSError, zlib.error, lzma.LZMAError) as error:
            if not _is_bad_compression(error):
                raise
            cause = f"is damaged ({brief(error)}). Any of its members could be wrong, so none is kept."
            return Index([Row(fault=cause)])
        newest, text = {row.name: row for row in rows}, lru_cache(8)(texts.text)
        sidecars = Sidecars(others, newest)
        for number, row in enumerate(rows):
            if newest[row.name] is not row:  # Unpacking would overwrite it too.
                rows[number] = Row(f"{row.name}#{number}", fault="is replaced by a later member of its name.")
                continue
            own = sidecars.of(row.name, part)
            beside = sidecar_row(row.name, own, {name: text(name) for _, name in own}, f"{file.location}/")
            rows[number] = replace(beside, name=row.name, member=row.member, fault=row.fault)
        findings, unclaimed, manifests = Findings(), sidecars.unclaimed(part), {}
        for name in find_manifests(filter(texts.places.get, unclaimed), newest, texts.preview, _OPTIONS):
            member = File(f"{file.location}/{name}")
            manifests[name] = read_found(name, member, modality, _OPTIONS, findings, texts.preview, texts.open).rows
        rest = set(unclaimed) - set(manifests)
        unused = findings.unused or find_unused_transcripts(rest, newest, texts.preview, file.location, modality)
    return Index([*rows, Row(fault=fault)] if fault else rows, manifests, unused)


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


def _read_members(stream: _Stream, texts: _Texts, modality: Modality, part: str) -> tuple[list[Row], set[str], str]:
    """Returns a row for each media member, the names of the other members, and the tar's damage or ""."""
    wanted = (part,) if part else tuple(SOURCES[modality])
    rows, others, last = list[Row](), set[str](), ""
    try:
        for entry in _entries(stream):
            name = posixpath.normpath(f"/{spelled(entry.name)}").lstrip("/")
            if entry.isdir() or posixpath.basename(name).startswith("."):
                continue
            suffix, is_wanted = split(name)[1], name.lower().endswith(wanted)
            if suffix in SIDECARS or (not is_wanted and may_hold_text(name)):
                texts.add(stream, entry, name)
                others.add(name)
            elif is_wanted or (modality == "video" and not part and suffix in MAYBE_ANIMATED):
                rows += _media(stream, entry, name, suffix, only_animated=not is_wanted)
            elif suffix not in MEDIA and suffix not in IMAGES:
                others.add(name)
            last = name
        if not stream.at_end_mark:
            raise tarfile.ReadError("it has no end mark")
        if stream.has_more_headers():
            return rows, others, "has more members after its end mark, which are not read. Join tars with tar -A."
    except _BAD_TAR as error:
        if not last:
            return [], set(), f"is cut off, damaged or not a tar file ({brief(error)})."
        with suppress(EOFError):
            stream.has_more_headers()  # a wrong checksum would show that the damage may lie anywhere
        return rows, others, f"is cut off or damaged after {last} ({brief(error)}). The members up to there are kept."
    return rows, others, ""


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
