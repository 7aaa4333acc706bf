"""Tell from a container's own byte counts that a file is cut off. Decoders read what there is, and rarely say."""

import math
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

# A program that writes to a pipe cannot know the length. It leaves 0, or a number near 2 or 4 GiB.
_PLACEHOLDERS = (range(0x7F000000, 0x80000100), range(0xFFFFFF00, 0x100000100))
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_OGG_FIRST, _OGG_LAST = 2, 4  # a page's flags


def is_cut_off(file: BinaryIO) -> bool:
    """False also for a format, or a writer, that declares no length."""
    size = file.seek(0, os.SEEK_END)
    head = _read(file, 0, 4096)
    if head.startswith(b"OggS"):
        *_, (end, flags) = _ogg_pages(file)
        return end > size or not flags & _OGG_LAST
    return max(_ends(file, head, size), default=0) > size


def is_chained_ogg(file: BinaryIO) -> bool:
    """Whether Ogg files were joined end to end, as recorders of radio streams do."""
    firsts = "".join("1" if flags & _OGG_FIRST else "0" for _, flags in _ogg_pages(file))
    return "01" in firsts


def _ends(file: BinaryIO, head: bytes, size: int) -> Iterator[int]:
    """Offsets that the file says it reaches."""
    magic = head[:4]
    if magic in (b"RIFF", b"FORM"):
        # WAV and AIFF go by their samples, as writers often get the outer length wrong. AVI has a chunk a gigabyte.
        start, order = (0 if head[8:11] == b"AVI" else 12), ("<" if magic == b"RIFF" else ">")
        while start + 8 <= size:
            name, length = struct.unpack(f"{order}4sI", _read(file, start, 8))
            if name in (b"RIFF", b"data", b"SSND") and not any(length in unknown for unknown in _PLACEHOLDERS):
                yield start + 8 + length
            if name in (b"data", b"SSND") or not length:
                return
            start += 8 + length + length % 2
    elif head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"styp"):
        start = 0
        while start + 16 <= size:
            length, name, long_length = struct.unpack(">I4sQ", _read(file, start, 16))
            if (length := long_length if length == 1 else length) < 8:
                return
            start += length
            if name in (b"mdat", b"moof", b"moov"):  # phones append data of their own, which is no box
                yield start
    elif magic == b"\x1aE\xdf\xa3" and 0 < (at := head.find(_MATROSKA_SEGMENT)) < len(head) - 12:
        width = 9 - head[at + 4].bit_length()
        unknown = (1 << 7 * width) - 1
        if (length := int.from_bytes(head[at + 4 : at + 4 + width]) & unknown) != unknown:
            yield at + 4 + width + length
    elif magic in (b"RF64", b"riff"):  # the two 64-bit forms of WAV
        length = int.from_bytes(head[20:28] if magic == b"RF64" else head[16:24], "little")
        yield length if length < 2**62 else 0
    elif magic == b".snd" and not any(int.from_bytes(head[8:12]) in unknown for unknown in _PLACEHOLDERS):
        yield int.from_bytes(head[4:8]) + int.from_bytes(head[8:12])
    elif magic == b"0&\xb2u" and (at := head.find(_ASF_FILE_PROPERTIES)) > 0:
        yield int.from_bytes(head[at + 40 : at + 48], "little")
    elif magic == b"NIST" and b"shorten" not in head[:1024]:
        counts = dict(re.findall(rb"(sample_count|sample_n_bytes|channel_count) -i ([0-9]{1,18})", head[:1024]))
        yield 1024 + int(counts.pop(b"sample_count", 0)) * math.prod(map(int, counts.values()))


def _ogg_pages(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each page's end and flags."""
    start = 0
    while (header := _read(file, start, 27 + 255)).startswith(b"OggS"):
        header = header.ljust(27, b"\0")
        start += 27 + header[26] + sum(header[27 : 27 + header[26]])
        yield start, header[5]


def _read(file: BinaryIO, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)
