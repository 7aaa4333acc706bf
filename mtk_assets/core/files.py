"""Files that mtk reads, on a disk or at an fsspec URL, each with a stamp that shows cheaply whether it has changed.

Locations are plain strings: for a million files, pathlib alone would take most of a minute.
"""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import fsspec
import webencodings

from mtk_assets.errors import InputError, brief


class File(NamedTuple):
    location: str  # an absolute path, or a URL
    size: int = 0
    version: float | str | None = None  # the mtime, or the ETag. None for what is no readable, regular file.
    changed_ns: int = 0  # the ctime, which no program can set back. An object appears whole, and needs none.

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return parent(self.location)

    def has_suffix(self, suffixes: str | tuple[str, ...]) -> bool:
        return self.location.lower().endswith(suffixes)

    def require_regular(self) -> None:
        if self.version is None:
            raise InputError(self.location, "is not a regular file, or is a link to nothing.")

    def require_unchanged(self) -> None:
        if file_at(self.location) != self:
            raise OSError("changed while it was read")


Listing = Iterator[tuple[str, list[File] | OSError]]  # each folder's path under the root, which is "", and its files


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


def absolute(location: str | Path) -> str:
    return str(location).rstrip("/") if is_url(location) else str(Path(location).expanduser().absolute())


def parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def file_system(url: str) -> tuple[Any, str]:
    """Listings are not cached, since other machines write too. See `forget_listings`."""
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(url, f"{brief(error)}.") from None


def forget_listings(fs: Any) -> None:
    """Call before a listing. The hub's file system caches them whatever it is told, in an instance for each thread."""
    if isinstance(fs.dircache, dict):
        fs.invalidate_cache()
        fs.clear_instance_cache()


@contextmanager
def os_errors(location: str) -> Iterator[None]:
    """Storage clients raise errors of their own, and a full disk's names no file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        codes = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, FileExistsError: errno.EEXIST}
        code = getattr(error, "errno", None) or codes.get(type(error), errno.EIO)  # type: ignore[arg-type]
        raise OSError(code, os.strerror(code) if code == errno.ENOENT else brief(error), location) from None


def file_at(location: str) -> File:
    if not is_url(location):
        return _on_disk(location, os.stat(location))
    fs, path = file_system(location)
    with os_errors(location):
        return _object(location, fs.info(path))


@contextmanager
def open_file(location: str, buffered: bool = False) -> Iterator[BinaryIO]:
    if not is_url(location):
        with open(location, "rb", buffering=-1 if buffered else 0) as file:
            yield file
        return
    fs, path = file_system(location)
    with os_errors(location), fs.open(path, "rb", block_size=16 << 20) as file:
        yield file


def read_head(location: str, count: int) -> bytes:
    """A file's first bytes, without the read-ahead of `open_file`."""
    if not is_url(location):
        with open(location, "rb") as file:
            return file.read(count)
    fs, path = file_system(location)
    with os_errors(location):
        return fs.cat_file(path, 0, count)


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Every kind of line end becomes a newline."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError:  # a legacy code page does not say which one it is
        raise InputError(origin, "is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InputError(path, f"cannot be read: {brief(error)}.") from None


def require_folder(root: str | Path) -> None:
    if is_url(root):
        fs, path = file_system(str(root))
        forget_listings(fs)
        with os_errors(str(root)):
            try:
                is_folder, exists = fs.info(path)["type"] == "directory", True
            except FileNotFoundError:
                is_folder = exists = False
    else:
        is_folder, exists = os.path.isdir(root), os.path.exists(root)
    if not is_folder:
        raise InputError(root, "is a file. Give the folder that holds it." if exists else "no such folder.")


def walk(root: str | Path) -> Listing:
    """Every folder under `root`. Hidden files and folders are left out."""
    return _walk_objects(absolute(root)) if is_url(root) else _walk_disk(absolute(root), "", ())


def _walk_disk(location: str, name: str, above: tuple[tuple[int, int], ...]) -> Listing:
    """Follows links, except to a folder that it is already inside."""
    files, folders = [], []
    status: os.stat_result | None
    try:
        status = os.stat(location)
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        entries = [entry for entry in os.scandir(location) if not entry.name.startswith(".")]
    except OSError as error:
        yield name, error
        return
    for entry in entries:
        try:
            status = os.stat(entry.path)
        except OSError as error:
            if not _may_be_folder(entry, error):
                files.append(File(entry.path))
                continue
            status = None
        if status is None or stat.S_ISDIR(status.st_mode):
            folders.append((entry.path, f"{name}/{entry.name}".lstrip("/")))
        else:
            files.append(_on_disk(entry.path, status))
    yield name, files
    for folder in sorted(folders):
        yield from _walk_disk(*folder, (*above, identity))


def _may_be_folder(entry: os.DirEntry, error: OSError) -> bool:
    """For an entry whose stat fails. If a folder on a bad mount were taken for a file, its rows would be lost."""
    if error.errno in (errno.ENOENT, errno.ELOOP):  # a link to nothing, or to itself
        return False
    try:
        return not entry.is_file(follow_symlinks=False)
    except OSError:
        return True


def _walk_objects(url: str) -> Listing:
    fs, root = file_system(url)
    forget_listings(fs)
    with os_errors(url):
        found = fs.find(root, detail=True)
    folders = defaultdict(list)
    for path, info in sorted(found.items()):
        name = path.removeprefix(root).lstrip("/")
        if info["type"] == "file" and not name.endswith("/") and "/." not in f"/{name}":
            folders[name.rpartition("/")[0]].append(_object(f"{url}/{name}", info))
    yield from folders.items()


def _on_disk(location: str, status: os.stat_result) -> File:
    if not stat.S_ISREG(status.st_mode):
        return File(location)
    return File(location, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _object(location: str, info: dict[str, Any]) -> File:
    if info["type"] != "file":
        return File(location)
    # File systems name the version differently. Without one a change could pass unseen, so the file is not read.
    version = next(filter(None, map(info.get, ("ETag", "etag", "blob_id", "mtime", "created"))), None)
    version = version.timestamp() if isinstance(version, datetime) else version  # a listing may give either
    return File(location, info["size"], version and str(version).strip('"'))
