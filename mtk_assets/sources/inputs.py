"""What a CORPUS names: folders of loose media, manifests and shards."""

import glob
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from braceexpand import braceexpand

from mtk_assets.core.files import File, Url, absolute, file_at, file_system, is_url, os_errors, parent, require_folder
from mtk_assets.errors import InputError
from mtk_assets.sources.discovery import preview_file
from mtk_assets.sources.names import LISTS, MANIFESTS, SHARDS, may_hold_text, spelled

MOST_NAMES = 1_000_000  # that the braces of a pattern may stand for
_PATTERN = re.compile(r"[*?\[{]")


@dataclass
class Inputs:
    base: str  # the folder that sources' names start from
    folders: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)  # manifests and shards


def name_under(base: str, location: str) -> str:
    """A location's path under `base`. One outside it is kept whole."""
    return spelled("." if location == base else location.removeprefix(base.rstrip("/") + "/"))


def find_inputs(root: str | Path) -> Inputs:
    """Expand a CORPUS. A name that exists is taken as it is, even if it looks like a pattern."""
    top, query = absolute(root), ""
    # A web server is not asked whether a name with braces exists, since S3 answers 403 for what it does not have.
    if is_web_pattern := top.startswith("http") and "{" in top.partition("?")[0]:
        top, query = top.partition("?")[0], "".join(Url(top).given.partition("?")[1:])
    if found := None if is_web_pattern else _existing(top):
        inputs, matches = Inputs(top if found.version is None else parent(top)), [found]
    elif wildcard := _PATTERN.search(top, len(_existing_folder(top))):
        start = top.rfind("/", 0, wildcard.start()) + 1
        inputs, matches = Inputs(parent(top[:start])), _matches(top[:start], top[start:], query)
        if not matches:
            raise InputError(root, "matches nothing.")
    else:
        raise InputError(root, "no such folder or file.")
    # Among other matches, a .txt is some file's own text or a README.
    wanted = SHARDS + MANIFESTS + (LISTS if all(file.has_suffix(LISTS + MANIFESTS) for file in matches) else ())
    for file in matches:
        if file.has_suffix(wanted) and not os.path.isdir(file.location):
            inputs.files.append(file)
        elif file.version is None:
            require_folder(file.location)
            inputs.folders.append(file.location)
        elif found and may_hold_text(file.name) and preview_file({file.name: file}, file.name):
            inputs.files.append(file)  # a list with a suffix of its own, such as train.filelist
        elif found:
            kinds = " ".join(SHARDS + MANIFESTS + LISTS)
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
    """The deepest parent that exists on this disk. Brackets in it, as in `Album [FLAC]`, are not a pattern."""
    return "" if is_url(location) else str(next(filter(os.path.isdir, Path(location).parents), ""))


def _matches(folder: str, pattern: str, query: str) -> list[File]:
    """Expand a pattern. Braces, as in `shard-{000..099}.tar`, name files that must all be there.

    `folder` ends in a slash. `query` is that of a URL, such as a signature, and is given to each match.
    """
    ranges = re.findall(r"\{-?([0-9]{1,99})\.\.-?([0-9]{1,99})(?:\.\.-?([0-9]{1,99}))?\}", pattern)
    counts = [abs(int(last) - int(first)) // max(int(step or 1), 1) + 1 for first, last, step in ranges]
    counts += [choices.count(",") + 1 for choices in re.findall(r"\{[^{}]*\}", pattern)]
    counts += [26] * len(re.findall(r"\{[A-Za-z]\.\.", pattern))
    if math.prod(counts) > MOST_NAMES:
        raise InputError(folder + pattern, f"stands for over {MOST_NAMES:,} names, which is the limit. Use * instead.")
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
                locations |= {base + match.removeprefix(file_system(base)[1]) for match in fs.glob(path)}
        else:
            locations |= {match.rstrip("/") for match in glob.glob(glob.escape(folder) + each, recursive=True)}
    found = {location: _existing(absolute(location + query) if query else location) for location in sorted(locations)}
    if missing := [location for location, file in found.items() if not file]:
        cause = f"{len(missing):,} of the {len(found):,} files that it names are missing, such as {missing[0]}."
        raise InputError(folder + pattern, f"{cause} To read those that are there, use * in place of the braces.")
    files = filter(None, found.values())
    # A folder is searched whole, and `**` matches what is in it too.
    return [file for file in files if file.folder not in locations]
