"""Kinds of files, by their names."""

import os
import unicodedata

VIDEO = frozenset(
    ".3g2 .3gp .asf .avi .flv .m2ts .m2v .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .vob .webm .wmv .y4m".split()
)
AUDIO = frozenset(
    ".aac .ac3 .aif .aifc .aiff .amr .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .oga .ogg .opus .rf64 .sph .w64 .wav "
    ".weba .wma".split()
)
IMAGES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())
ANIMATIONS = frozenset([".apng", ".gif"])
MAYBE_ANIMATED = frozenset([".avif", ".webp"])
MEDIA = VIDEO | AUDIO | ANIMATIONS | MAYBE_ANIMATED
SOURCES = {"video": VIDEO | ANIMATIONS, "audio": VIDEO | AUDIO}  # a video is read for its audio track too

SIDECARS = frozenset([".json", ".srt", ".txt", ".vtt"])
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SHARDS = (*TARS, ".parquet")
MANIFESTS = tuple(f".{kind}{packed}" for kind in ("csv", "tsv", "json", "jsonl") for packed in ("", ".gz"))


def split(name: str) -> tuple[str, str]:
    """The stem, and the suffix in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if dot and "/" not in suffix else (name, "")


def spelled(name: str) -> str:
    """Bytes that are not UTF-8, which Parquet cannot hold, are spelled out."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS keeps the accents of a name apart
