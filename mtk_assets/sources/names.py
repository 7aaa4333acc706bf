"""Names: the kinds of files by their suffixes, and the names of sources.

Segments and channels follow the W3C's media fragments: `talk.wav#t=1.5,4&channel=1`.
"""

import os
import posixpath
import re
import unicodedata

from mtk_assets.sources.source import Span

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
MEDIA_SUFFIX = r"\.(?i:{})".format("|".join(sorted(suffix[1:] for suffix in MEDIA)))  # as a pattern
SOURCES = {"video": VIDEO | ANIMATIONS, "audio": VIDEO | AUDIO}  # a video is read for its audio track too

SIDECARS = frozenset([".json", ".lab", ".srt", ".txt", ".vtt"])
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
COLUMNAR = (".parquet", ".arrow")
SHARDS = (*TARS, *COLUMNAR)
MANIFESTS = tuple(f".{kind}{packed}" for kind in ("csv", "tsv", "json", "jsonl") for packed in ("", ".gz"))
LISTS = (".list", ".lst", ".psv", ".scp", ".txt", ".txt.gz")  # manifests too, where their content says so
_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)|wav\.scp", re.IGNORECASE)


def split(name: str) -> tuple[str, str]:
    """The stem, and the suffix in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if dot and "/" not in suffix else (name, "")


def without_suffix(name: str) -> str:
    """Only a media suffix is removed, so an id or a folder of frames keeps its dots."""
    stem, suffix = split(name)
    return stem if suffix in MEDIA else name


def is_other_media(name: str, modality: str) -> bool:
    """Whether a file is media that this modality does not read, as a.wav is for video."""
    return split(name)[1] in (MEDIA | IMAGES) - SOURCES[modality]


def may_hold_text(name: str) -> bool:
    return (suffix := split(name)[1]) not in MEDIA and suffix not in IMAGES and not name.lower().endswith(SHARDS)


def has_manifest_suffix(name: str) -> bool:
    return name.lower().endswith(MANIFESTS + LISTS)


def is_metadata(location: str) -> bool:
    """Whether a manifest has a standard name, so that it is certainly meant for the media around it."""
    return bool(_METADATA.fullmatch(posixpath.basename(location)))


def shard_number(location: str) -> int | None:
    """The last number in a file's name. The total in `00003-of-00010` does not count."""
    numbers = re.findall("[0-9]{1,18}", re.sub(r"-of-[0-9]+|\.bz2$", "", posixpath.basename(location)))
    return int(numbers[-1]) if numbers else None


def spelled(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, since Parquet cannot hold them."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores a letter and its accent as two characters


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
