"""Tell from a container's own byte counts that a file is cut off. Decoders read what there is, and rarely say."""

import math
import re
import struct
from collections import deque
from collections.abc import Iterator

from mtk_assets.media.file import MediaFile

# A program that writes to a pipe cannot know the length. It leaves 0, or a number near 2 or 4 GiB.
_PLACEHOLDERS = (range(0x7F000000, 0x80000100), range(0xFFFFFF00, 0x100000100))
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_OGG_FIRST, _OGG_LAST = 2, 4  # a page's flags
_OGG_POLYNOMIAL = 0x104C11DB7


def is_cut_off(file: MediaFile) -> bool:
    """False also for a format, or a writer, that declares no length."""
    size, head = file.size, _read(file, 0, 4096)
    if head.startswith(b"OggS"):
        # The end flag proves nothing, since Android never sets it. A last segment of 255 bytes is an unfinished packet.
        *_, (_, end, header) = _ogg_pages(file)
        return end > size or (not header[5] & _OGG_LAST and (end < size or header.endswith(b"\xff")))
    return max(_ends(file, head, size), default=0) > size


def is_chained_ogg(file: MediaFile) -> bool:
    """Whether Ogg files were joined end to end, as recorders of radio streams do."""
    firsts = "".join("1" if header[5] & _OGG_FIRST else "0" for _, _, header in _ogg_pages(file))
    return "01" in firsts


def mark_end_of_ogg(file: MediaFile) -> None:
    """libsndfile cannot read the last page unless it has the end flag."""
    for start, end, header in deque(_ogg_pages(file), maxlen=1):
        if not header[5] & _OGG_LAST:
            page = bytearray(_read(file, start, end - start))
            page[5], page[22:26], crc = header[5] | _OGG_LAST, bytes(4), 0
            for byte in page:
                crc ^= byte << 24
                for _ in range(8):
                    crc = (crc << 1) ^ (_OGG_POLYNOMIAL if crc >> 31 else 0)
            page[22:26] = crc.to_bytes(4, "little")
            file.replace_from(start, bytes(page))


def is_mpeg_audio(file: MediaFile) -> bool:
    return _read(file, 0, 3).startswith((b"ID3", b"\xff"))


def hide_ape_tag(file: MediaFile) -> None:
    """FFmpeg reads a large one, as with a cover image, as more audio. An ID3v1 tag may follow it."""
    for end in (file.size, file.size - 128):
        if len(footer := _read(file, end - 32, 32)) == 32 and footer.startswith(b"APETAGEX"):
            length, _, flags = struct.unpack("<III", footer[12:24])
            if (start := end - length - 32 * (flags >> 31)) > 0:
                file.replace_from(start)
            return


def mp3_shortfall(file: MediaFile) -> int | None:
    """The bytes that its Xing or VBRI header counts, less those that it has. None if it has no such header."""
    start = 0
    while len(tag := _read(file, start, 10)) == 10 and tag.startswith(b"ID3"):
        start += 10 + sum(byte << shift for byte, shift in zip(tag[6:], (21, 14, 7, 0), strict=True))
    if not (found := re.search(rb"(?:(?:Xing|Info)...(.)|VBRI..)(....)(....)", _read(file, start, 4096), re.DOTALL)):
        return None
    counts_bytes = found[1] is None or found[1][0] & 3 == 3
    return int.from_bytes(found[3]) - (file.size - start) if counts_bytes else 0


def _ends(file: MediaFile, head: bytes, size: int) -> Iterator[int]:
    """Offsets that the file says it reaches."""
    magic = head[:4]
    if magic in (b"RIFF", b"FORM"):
        # WAV and AIFF go by their samples, as writers often get the outer length wrong. AVI has a chunk a gigabyte.
        start, order = (0 if head[8:11] == b"AVI" else 12), ("<" if magic == b"RIFF" else ">")
        while start + 8 <= size:
            name, length = struct.unpack(f"{order}4sI", _read(file, start, 8))
            if name in (b"RIFF", b"data", b"SSND") and not any(length in unknown for unknown in _PLACEHOLDERS):
                # Some writers put the whole file's length, with or without its first 8 bytes, for the samples'.
                yield size if name != b"RIFF" and length in (size, size - 8) else start + 8 + length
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


def _ogg_pages(file: MediaFile) -> Iterator[tuple[int, int, bytes]]:
    """Each page's start, end, and header with its segments' lengths."""
    start = 0
    while (header := _read(file, start, 27 + 255)).startswith(b"OggS"):
        header = header.ljust(27, b"\0")
        header, end = header[: 27 + header[26]], start + 27 + header[26] + sum(header[27 : 27 + header[26]])
        yield start, end, header
        start = end


def _read(file: MediaFile, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)
