"""List the sources in a folder, and take their digests."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mtk_assets.core.digests import DigestMemo, Fault, digest_of
from mtk_assets.core.files import File, absolute, file_at, require_folder, walk
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.numbering import Unordered, in_order

log = logging.getLogger(__name__)

VIDEO = frozenset(
    ".3g2 .3gp .asf .avi .flv .m2ts .m2v .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .vob .webm .wmv .y4m".split()
)
AUDIO = frozenset(
    ".aac .ac3 .aif .aifc .aiff .amr .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .oga .ogg .opus .rf64 .sph .w64 .wav "
    ".weba .wma".split()
)
IMAGES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())
KNOWN = VIDEO | AUDIO | IMAGES | {".csv", ".json", ".jsonl", ".md", ".txt"}  # the last are plainly not media

Modality = Literal["video", "audio"]


@dataclass(slots=True)
class Source:
    """A media file, or a folder of frames."""

    name: str  # its path under the root, with forward slashes
    location: str
    files: tuple[File, ...] = ()  # as they were before the digest was taken; a folder's frames are in order
    note: str = ""
    error: Fault | None = None  # why it cannot be read, if that is known before decoding
    digest: str = ""

    @property
    def is_folder(self) -> bool:
        return not self.files or self.files[0].location != self.location

    @property
    def paths(self) -> list[Path]:
        """Of its files, if they are on a disk."""
        return [Path(file.location) for file in self.files]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()


def list_sources(root: str | Path, modality: Modality, others: Counter[str] | None = None) -> list[Source]:
    """Every source of a kind under `root`, by name. Audio includes video files, for their sound tracks.

    `others` counts the files that are no kind of media, by suffix.
    """
    require_folder(root)
    suffixes, top = VIDEO if modality == "video" else VIDEO | AUDIO, absolute(root)
    sources = []
    for folder, files in walk(root):
        name, location = (_text(folder), f"{top}/{folder}") if folder else (".", top)
        if isinstance(files, OSError):
            if not folder:
                raise InputError(root, f"cannot be listed: {brief(files)}.")
            sources.append(Source(name, location, error=files))
            continue
        prefix = f"{name}/" if folder else ""
        for file in files:
            if (suffix := _split(file)[1]) in suffixes:
                sources.append(Source(prefix + _text(file.name), file.location, (file,)))
            elif others is not None and suffix not in KNOWN:
                others[suffix] += 1
        if modality == "video" and (frames := _frames(files)):
            sources.append(_clip(name, location, frames))
    return sorted(sources, key=lambda source: source.name)


def require_sources(root: str | Path, modality: Modality) -> list[Source]:
    others: Counter[str] = Counter()
    if sources := list_sources(root, modality, others):
        if others:
            counts = ", ".join(f"{count} {suffix or 'with no suffix'}" for suffix, count in others.most_common(8))
            log.info("%s: not read as media: %s.", root, counts)
        return sources
    wanted = "video files or folders of frames" if modality == "video" else "audio or video files"
    suffixes = VIDEO | (IMAGES if modality == "video" else AUDIO)
    raise InputError(root, f"holds no {wanted}. Give a folder with any of: {' '.join(sorted(suffixes))}")


def source_at(root: str | Path, name: str) -> Source:
    """One source by its name, without listing the others."""
    location = absolute(root) if name == "." else f"{absolute(root)}/{name}"
    if (file := file_at(location)).version is not None:
        return Source(name, location, (file,))
    files = next((files for folder, files in walk(location) if not folder), [])
    if isinstance(files, OSError):
        raise files
    return _clip(name, location, _frames(files))


def add_digests(sources: list[Source], memo: DigestMemo) -> None:
    """A folder's digest is that of its frames in order, so renaming them changes nothing."""
    found = memo.digests([file for source in sources for file in source.files])
    for source in sources:
        digests = [found[file] for file in source.files]
        source.error = source.error or next((fault for fault in digests if not isinstance(fault, str)), None)
        if not source.error:
            source.digest = digest_of(digests) if source.is_folder else str(digests[0])


def _text(name: str) -> str:
    """Bytes that are not UTF-8, which Parquet cannot hold, are spelled out."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _split(file: File) -> tuple[str, str]:
    stem, dot, suffix = file.name.rpartition(".")
    return (stem, dot + suffix.lower()) if dot else (suffix, "")


def _frames(files: list[File]) -> list[File]:
    """The pictures of a folder, unless each is named after a video or audio file: those are thumbnails."""
    names = [_split(file) for file in files]
    pictures = {file: stem for file, (stem, suffix) in zip(files, names, strict=True) if suffix in IMAGES}
    stems = {stem for stem, suffix in names if suffix in VIDEO or suffix in AUDIO}
    return [] if stems.issuperset(pictures.values()) else list(pictures)


def _clip(name: str, location: str, frames: list[File]) -> Source:
    by_name = {frame.name: frame for frame in frames}
    try:
        ordered, gaps = in_order(list(by_name))
    except Unordered as error:
        first, second = map(_text, error.frames)
        return Source(name, location, error=InputError(location, f"{first} and {second} {error.cause}"))
    note = "gaps in the frame numbers" if gaps else ""
    return Source(name, location, tuple(by_name[frame] for frame in ordered), note)
