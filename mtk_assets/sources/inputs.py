"""What a SOURCE names: folders of loose media, manifests and shards."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from braceexpand import braceexpand

from mtk_assets.core.files import File, absolute, file_at, file_system, is_url, os_errors, parent, require_folder
from mtk_assets.errors import InputError
from mtk_assets.sources.names import MANIFESTS, SHARDS, spelled

_PATTERN = re.compile(r"[*?\[{]")


@dataclass
class Inputs:
    base: str  # the folder that sources' names start from
    folders: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)  # manifests and shards


def name_under(base: str, location: str) -> str:
    """What is outside the base keeps its whole location."""
    return spelled("." if location == base else location.removeprefix(base.rstrip("/") + "/"))


def find_inputs(root: str | Path) -> Inputs:
    """Nothing is opened. A name that exists is never a pattern."""
    top = absolute(root)
    is_web_pattern = top.startswith("http") and "{" in top  # S3 answers 403, not 404, for what it does not have
    if found := None if is_web_pattern else _existing(top):
        inputs, matches = Inputs(top if found.version is None else parent(top)), [found]
    elif wildcard := _PATTERN.search(top, len(_existing_folder(top))):
        start = top.rfind("/", 0, wildcard.start()) + 1
        inputs, matches = Inputs(parent(top[:start])), _matches(top[:start], top[start:])
        if not matches:
            raise InputError(root, "matches nothing.")
    else:
        raise InputError(root, "no such folder or file.")
    for file in matches:
        if file.has_suffix(SHARDS + MANIFESTS) and not os.path.isdir(file.location):
            inputs.files.append(file)
        elif file.version is None:
            require_folder(file.location)
            inputs.folders.append(file.location)
        elif found:
            kinds = " ".join(SHARDS + MANIFESTS)
            raise InputError(root, f"is a file. Give the folder that holds it, or a manifest or shard: {kinds}")
    if not (inputs.files or inputs.folders):
        raise InputError(root, "matches no folder, manifest or shard. To choose among loose files, use --where.")
    return inputs


def _existing(location: str) -> File | None:
    try:
        return file_at(location)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _existing_folder(location: str) -> str:
    """The deepest one on this disk that the location lies in. Its name may have brackets, as in `Album [FLAC]`."""
    return "" if is_url(location) else str(next(filter(os.path.isdir, Path(location).parents), ""))


def _matches(folder: str, pattern: str) -> list[File]:
    """`folder` ends in a slash. Braces, as in `shard-{000..099}.tar`, name files that must all be there."""
    try:
        patterns = list(braceexpand(pattern))
    except ValueError:  # a lone brace
        patterns = [pattern]
    locations: set[str] = set()
    for each in patterns:
        if not _PATTERN.search(each):
            locations.add(folder + each)
        elif is_url(url := folder + each):
            (fs, path), base = file_system(url), parent(_PATTERN.split(url)[0])
            with os_errors(url):
                locations |= {base + found.removeprefix(file_system(base)[1]) for found in fs.glob(path)}
        else:
            locations |= {found.rstrip("/") for found in glob.glob(glob.escape(folder) + each, recursive=True)}
    files = [_existing(location) or File(location) for location in sorted(locations)]
    # A folder is searched whole, and `**` matches what is in it too.
    return [file for file in files if file.folder not in locations]
