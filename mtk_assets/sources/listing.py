"""List the loose media in a folder: files, and folders of frames."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from mtk_assets.core.files import File, absolute, file_at, read_head, require_folder, walk
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.names import AUDIO, IMAGES, MAYBE_ANIMATED, MEDIA, SOURCES, VIDEO, spelled, split
from mtk_assets.sources.source import Modality, Source

FEWEST_FRAMES = 8  # in a folder that is a clip
GAPS = "gaps in the frame numbers"


@dataclass
class Folder:
    location: str
    sources: list[Source] = field(default_factory=list)  # by name
    others: dict[str, File] = field(default_factory=dict)  # the files that are not media, by name
    other_ids: set[str] = field(default_factory=set)  # the stems of the audio files in a folder that is read for video


def list_folder(root: str | Path, modality: Modality) -> Folder:
    require_folder(root)
    found, top, media = Folder(absolute(root)), absolute(root), MEDIA | IMAGES
    for folder, files in walk(root):
        name, location = (spelled(folder), f"{top}/{folder}") if folder else (".", top)
        if isinstance(files, OSError):
            if not folder:
                raise InputError(root, f"cannot be listed: {brief(files)}.")
            found.sources.append(Source(name, location, error=files))
            continue
        prefix = f"{name}/" if folder else ""
        frames, animations = _images(files) if modality == "video" else ([], set())
        for file in files:
            if (suffix := split(file.name)[1]) in SOURCES[modality] or file in animations:
                found.sources.append(Source(prefix + spelled(file.name), file.location, (file,)))
            elif suffix not in media:
                found.others[prefix + spelled(file.name)] = file
            elif suffix in AUDIO:
                found.other_ids.add(split(file.name)[0])
        if frames:
            found.sources.append(_clip(name, location, frames))
    found.sources.sort(key=lambda source: source.name)
    return found


def list_sources(root: str | Path, modality: Modality) -> list[Source]:
    """Every loose source of a kind under `root`, by name. Audio includes video files, for their audio tracks."""
    return list_folder(root, modality).sources


def source_at(root: str | Path, name: str) -> Source:
    """One loose source by its name, without listing the others."""
    location = absolute(root) if name == "." else f"{absolute(root)}/{name}"
    if (file := file_at(location)).version is not None:
        return Source(name, location, (file,))
    files = next((files for folder, files in walk(location) if not folder), [])
    if isinstance(files, OSError):
        raise files
    return _clip(name, location, _images(files)[0])


def is_animated(head: bytes) -> bool:
    """Whether a WebP or AVIF file is an animation, from its first 32 bytes."""
    return head[4:12] == b"ftypavis" or (head[8:16] == b"WEBPVP8X" and any(flags & 2 for flags in head[20:21]))


def _images(files: list[File]) -> tuple[list[File], set[File]]:
    """A folder's frames, and its animations. Images that are each named after a video or audio file are thumbnails."""
    names = {file: split(file.name) for file in files}
    stems = {stem for stem, suffix in names.values() if suffix in VIDEO or suffix in AUDIO}
    images = {file: stem for file, (stem, suffix) in names.items() if suffix in IMAGES}
    avif = {file: stem for file, (stem, suffix) in names.items() if suffix == ".avif"}
    if stems.issuperset((images | avif).values()):
        return [], set()
    animations = {file for file in images | avif if names[file][1] in MAYBE_ANIMATED and _is_animation(file)}
    for kind in (images, avif):  # beside other frames, an AVIF file is a cover
        frames = {file: stem for file, stem in kind.items() if file not in animations}
        if not stems.issuperset(frames.values()):
            return list(frames), animations
    return [], animations


def _is_animation(file: File) -> bool:
    """False for a file that cannot be read. Hashing it will report the error."""
    try:
        return file.version is not None and is_animated(read_head(file.location, 32))
    except OSError:
        return False


def _clip(name: str, location: str, frames: list[File]) -> Source:
    by_name = {frame.name: frame for frame in frames}
    try:
        ordered, has_gaps = _in_order(location, list(by_name))
    except InputError as error:
        return Source(name, location, error=error)
    return Source(name, location, tuple(by_name[frame] for frame in ordered), GAPS if has_gaps else "")


def _in_order(folder: str, frames: list[str]) -> tuple[list[str], bool]:
    """Sort frames so that 2.png comes before 10.png, and say whether their numbers have gaps."""
    # Each name is split into text and digits, which alternate.
    fields = {frame: re.split(r"([0-9]+)", frame.rpartition(".")[0].casefold()) for frame in frames}
    keys = {frame: [int(part) if i % 2 else part for i, part in enumerate(parts)] for frame, parts in fields.items()}
    frames = sorted(frames, key=lambda frame: (keys[frame], frame))
    gaps = False
    for pair in pairwise(frames):
        a, b, both = keys[pair[0]], keys[pair[1]], " and ".join(map(spelled, pair))
        if a == b:
            raise InputError(folder, f"{both} are the same frame number. Remove one.")
        if len(a) == len(b) == 1:  # neither has a number
            continue
        # In one series, neighbours first differ in a number. A cover image, or a mask beside each frame, does not.
        at = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), 0)
        if at % 2 == 0:
            raise InputError(folder, f"{both} are named in two ways, so they are not one clip. Move one series away.")
        if at > 1 and a[at - 1] == "." and fields[pair[0]][at] > fields[pair[1]][at]:
            raise InputError(folder, f"{both} could go in either order. Give each the same number of decimals.")
        gaps |= int(b[at]) - int(a[at]) > 1
    return frames, gaps
