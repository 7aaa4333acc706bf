"""List the sources in a folder, and take their digests."""

import logging
import os
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mtk_assets.digests import DigestMemo, digest_of, stamp
from mtk_assets.errors import InputError, brief
from mtk_assets.media.numbering import Unordered, in_order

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

Kind = Literal["video", "audio"]


@dataclass(frozen=True)
class Source:
    """A media file, or a folder of frames."""

    name: str  # its path under the root, with forward slashes
    path: Path
    frames: tuple[Path, ...] = ()  # in order, if it is a folder of frames
    note: str = ""
    error: InputError | OSError | None = None  # why it cannot be read, if that is known before decoding
    digest: str = ""
    stamps: tuple[list[int], ...] = ()  # of its files, from before the digest was taken

    @property
    def files(self) -> tuple[Path, ...]:
        return self.frames or (self.path,)

    @property
    def size(self) -> int:
        return sum(size for size, _, _ in self.stamps)

    def require_unchanged(self) -> None:
        if tuple(map(stamp, self.files)) != self.stamps:
            raise OSError("changed while it was read")


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise InputError(root, "is a file. Give the folder that holds it." if root.exists() else "no such folder.")


def list_sources(root: Path, kind: Kind, others: Counter[str] | None = None) -> list[Source]:
    """Every source of a kind under `root`, by name. Audio includes video files, for their sound tracks.

    `others` counts the files that are no kind of media, by suffix.
    """
    require_folder(root)
    suffixes = VIDEO if kind == "video" else VIDEO | AUDIO
    sources = []
    for folder, files in _walk(root.absolute(), ()):
        name = _name(folder, root)
        if isinstance(files, OSError):
            if name == ".":
                raise InputError(root, f"cannot be listed: {brief(files)}.")
            sources.append(Source(name, folder, error=files))
            continue
        sources += [Source(_name(file, root), file) for file in files if file.suffix.lower() in suffixes]
        if others is not None:
            others.update(suffix for file in files if (suffix := file.suffix.lower()) not in KNOWN)
        if kind == "video" and (frames := _frames(files)):
            sources.append(_clip(name, folder, frames))
    return sorted(sources, key=lambda source: source.name)


def require_sources(root: Path, kind: Kind) -> list[Source]:
    others: Counter[str] = Counter()
    if sources := list_sources(root, kind, others):
        if others:
            counts = ", ".join(f"{count} {suffix or 'with no suffix'}" for suffix, count in others.most_common(8))
            log.info("%s: not read as media: %s.", root, counts)
        return sources
    wanted = "video files or folders of frames" if kind == "video" else "audio or video files"
    suffixes = VIDEO | (IMAGES if kind == "video" else AUDIO)
    raise InputError(root, f"holds no {wanted}. Give a folder with any of: {' '.join(sorted(suffixes))}")


def files_under(root: Path) -> Iterator[Path]:
    for _, files in _walk(root, ()):
        yield from () if isinstance(files, OSError) else files


def source_at(root: Path, name: str) -> Source:
    """One source by its name, without listing the others."""
    path = root / name
    if not path.is_dir():
        return Source(name, path)
    _, files = next(_walk(path, ()))
    if isinstance(files, OSError):
        raise files
    return _clip(name, path, _frames(files))


def with_digest(source: Source, memo: DigestMemo) -> Source:
    """A folder's digest is that of its frames in order, so renaming them changes nothing."""
    if source.error:
        return source
    try:
        if not all(stat.S_ISREG(file.stat().st_mode) for file in source.files):  # reading a pipe would never end
            return replace(source, error=InputError(source.path, "is not a regular file."))
        stamps = tuple(map(stamp, source.files))
        digests = [memo.digest(file) for file in source.files]
    except OSError as error:
        return replace(source, error=error)
    return replace(source, digest=digest_of(digests) if source.frames else digests[0], stamps=stamps)


def _walk(folder: Path, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[Path, list[Path] | OSError]]:
    """Follows links, except to a folder that it is already inside."""
    try:
        status = folder.stat()
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        yield folder, error
        return
    folders = {entry.name for entry in entries if _is_folder(entry)}
    yield folder, [folder / entry.name for entry in entries if entry.name not in folders]
    for name in sorted(folders):
        yield from _walk(folder / name, (*above, identity))


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _name(path: Path, root: Path) -> str:
    """Bytes that are not UTF-8, which Parquet cannot hold, are spelled out."""
    return os.fsencode(path.relative_to(root.absolute()).as_posix()).decode(errors="backslashreplace")


def _frames(files: list[Path]) -> list[Path]:
    """The pictures of a folder, unless each is named after a video or audio file: those are thumbnails."""
    pictures = [file for file in files if file.suffix.lower() in IMAGES]
    stems = {file.stem for file in files if file.suffix.lower() in VIDEO | AUDIO}
    return pictures if any(picture.stem not in stems for picture in pictures) else []


def _clip(name: str, folder: Path, frames: list[Path]) -> Source:
    try:
        ordered, gaps = in_order(frames)
    except Unordered as error:
        first, second = (_name(frame, folder) for frame in error.frames)
        return Source(name, folder, error=InputError(folder, f"{first} and {second} {error.cause}"))
    return Source(name, folder, tuple(ordered), note="gaps in the frame numbers" if gaps else "")
