"""Names: the kinds of files by their suffixes, and the names of sources.

Segments and channels follow the W3C's media fragments: `talk.wav#t=1.5,4&channel=1`.
"""

import os
import posixpath
import re
import unicodedata

from mtk_assets.sources.source import Span
from mtk_assets.sources.splits import SPLIT_WORDS

VIDEO = frozenset(
    ".3g2 .3gp .asf .avi .flv .m2ts .m2v .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .vob .webm .wmv .y4m".split()
)
AUDIO = frozenset(
    ".aac .ac3 .aif .aifc .aiff .amr .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .oga .ogg .opus .rf64 .sph .w64 .wav "
    ".weba .wma .wv1 .wv2 "
    ".al .alaw .g722 .gsm .mulaw .pcma .pcmu .sln .sln16 .ul .ulaw".split()  # telephone audio, with no header
)
IMAGES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())
ANIMATIONS = frozenset([".apng", ".gif"])
MAYBE_ANIMATED = frozenset([".avif", ".webp"])
MEDIA = VIDEO | AUDIO | ANIMATIONS | MAYBE_ANIMATED
SOURCES = {"video": VIDEO | ANIMATIONS, "audio": VIDEO | AUDIO}  # a video is read for its audio track too

SIDECARS = frozenset([".json", ".srt", ".txt", ".vtt"])
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
COLUMNAR = (".parquet", ".arrow")
SHARDS = (*TARS, *COLUMNAR)
MANIFESTS = tuple(f".{kind}{packed}" for kind in ("csv", "tsv", "json", "jsonl") for packed in ("", ".gz"))
LISTS = (".list", ".lst", ".psv", ".scp", ".txt", ".txt.gz")  # manifests too, where their content says so

# A split's word in a name, as in `cuts_dev.jsonl`. Those that are held out come first.
SPLITS = tuple(word for words in reversed(SPLIT_WORDS.values()) for word in words)


def split(name: str) -> tuple[str, str]:
    """The stem, and the suffix in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if dot and "/" not in suffix else (name, "")


def split_in(name: str) -> str | None:
    """The split that a path names. Of several, it is the one that is held out."""
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in SPLITS if word in words), None)


def spelled(name: str) -> str:
    """Bytes that are not UTF-8, which Parquet cannot hold, are spelled out."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS keeps the accents of a name apart


def normalized(location: str) -> str:
    """A location in a form that is the same however it was written."""
    return composed(posixpath.normpath(location))


def with_span(name: str, span: Span | None) -> str:
    if span is None or span.rounded:
        return name
    times = [span.offset] if span.duration is None else [span.offset, span.end]
    return f"{name}#t=" + ",".join(f"{time:.9f}".rstrip("0").rstrip(".") for time in times)


def with_channel(name: str, channel: int) -> str:
    return f"{name}{'&' if re.search('#t=[0-9.,]+$', name) else '#'}channel={channel}"


def split_channel(name: str) -> tuple[str, int | None]:
    match = re.fullmatch("(.*)[#&]channel=([0-9]+)", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, None)


def whole_file(name: str) -> str:
    """A source's name without its span and channel."""
    return re.sub("#(t=[0-9.,]+(&channel=[0-9]+)?|channel=[0-9]+)$", "", name)
