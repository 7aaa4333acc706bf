"""Files that mtk reads, on a disk or at an fsspec URL, each with a stamp that shows cheaply whether it has changed.

Locations are plain strings: for a million files, pathlib alone would take most of a minute.
"""

import errno
import os
import posixpath
import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import fsspec
import webencodings

from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.redaction import redacted

NEVER_SETTLED = 2**62  # the `changed_ns` of a file whose changes cannot be seen, so that every run reads it
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_SERVER = re.compile(r".*?://[^/]*")
_credentials: dict[str, str] = {}  # servers and signed roots as they were given, by their redacted form


class Url(str):
    """A URL without its credentials, so that no name, file or message can hold them. Only requests use `given`.

    A server's login also serves the URLs that are derived from this one, such as those of the files in a folder.
    """

    given: str

    def __new__(cls, url: str) -> "Url":
        self = super().__new__(cls, redacted(url))
        if isinstance(url, Url):
            self.given = url.given
            return self
        server = found[0] if (found := _SERVER.match(url)) else ""
        if (bare := redacted(server)) != server:
            _credentials[bare] = server
        self.given = _credentials.get(url) or _credentials.get(server, server) + url.removeprefix(server)
        return self

    def __reduce__(self) -> tuple[type["Url"], tuple[str]]:
        return Url, (self.given,)  # a worker needs the credentials


class File(NamedTuple):
    location: str  # an absolute path, or a Url
    size: int = 0
    version: float | str | None = None  # the mtime, or the ETag. None for what is no readable, regular file.
    changed_ns: int = 0  # the ctime, which no program can set back. An object appears whole, and needs none.

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return parent(self._path)

    @property
    def _path(self) -> str:
        return self.location.partition("?")[0] if _is_http(self.location) else self.location

    def has_suffix(self, suffixes: str | tuple[str, ...]) -> bool:
        return self._path.lower().endswith(suffixes)

    def require_regular(self) -> None:
        """If the listing only failed to look at it, this raises OSError, since the file is not to blame."""
        if self.version is not None:
            return
        try:
            self.require_unchanged()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
        raise InputError(self.location, "is not a regular file, or is a link to nothing.")

    def require_unchanged(self) -> None:
        if file_at(self.location) != self:
            raise OSError("changed while it was read")


Listing = Iterator[tuple[str, list[File] | OSError]]  # each folder's path under the root, which is "", and its files


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


def _is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def absolute(location: str | Path) -> str:
    """Of a place that the user has named. This process keeps a URL's credentials, and the result shows none."""
    if not is_url(location):
        return str(Path(location).expanduser().absolute())
    given = location.given if isinstance(location, Url) else str(location)
    url = Url(given if _is_http(given) and "?" in given else given.rstrip("/"))
    if "?" in url.given:
        _credentials[f"{url}"] = url.given
    return url


def set_credentials_aside(text: str) -> str:
    """For a setting or a cell that will be stored. If it is a URL, this process can still open the result."""
    return text if redacted(text) == text else f"{absolute(text)}"


def joined(folder: str, path: str) -> str:
    """Where a path or URL leads that a manifest in `folder` names. A query stays as it is, since it may be signed."""
    location = path if is_url(path) else posixpath.join(folder, path)
    if not is_url(location):
        return posixpath.normpath(location)
    address, mark, query = location.partition("?") if _is_http(location) else (location, "", "")
    scheme, _, rest = address.rpartition("://")
    return Url(f"{scheme}://{posixpath.normpath(rest)}{mark}{query}")


def parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def file_system(url: str) -> tuple[Any, str]:
    """Listings are not cached, since other machines write too. See `forget_listings`."""
    try:
        return fsspec.url_to_fs(Url(url).given, use_listings_cache=False)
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
    except MtkError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        # Over HTTP, fsspec reports every failure as a missing file, and keeps the true one as its cause.
        is_masked = _is_http(location) and isinstance(error, FileNotFoundError)
        raise OSError(*_code_and_cause((is_masked and error.__cause__) or error), redacted(location)) from None


def _code_and_cause(error: BaseException) -> tuple[int, str]:
    if status := getattr(error, "status", None):  # an HTTP server's answer
        code = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}.get(status, errno.EIO)
        return code, f"the server answered {status} {getattr(error, 'message', '')}".rstrip()
    codes: dict[type, int] = {
        FileNotFoundError: errno.ENOENT,
        PermissionError: errno.EACCES,
        FileExistsError: errno.EEXIST,
    }
    code = getattr(error, "errno", None) or codes.get(type(error), errno.EIO)
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT, os.strerror(errno.ENOENT)
    return errno.EIO if code == errno.ENOENT else code, brief(error)  # TLS numbers its errors in its own way


@contextmanager
def using_tmpdir() -> Iterator[None]:
    """Around a copy to the temporary folder. If that is full, the run ends, and no source takes the blame."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        cause = f"has no room for the copy of a source ({brief(error)}). Free some, or set TMPDIR to a larger folder."
        raise MtkError(f"{tempfile.gettempdir()}: {cause}") from None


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
        return fs.cat_file(path, start=0, end=count)[:count]  # a web server may ignore the range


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
        try:
            with os_errors(str(root)):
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
    url, size = Url(location), info.get("size") or 0
    if info["type"] != "file":
        return File(url)
    # File systems name the version differently.
    if version := next(filter(None, map(info.get, ("ETag", "etag", "blob_id", "mtime", "created"))), None):
        version = version.timestamp() if isinstance(version, datetime) else version  # a listing may give either
        return File(url, size, str(version).strip('"'))
    modified = parsedate_tz(info.get("Last-Modified", ""))
    return File(url, size, "no ETag", mktime_tz(modified) * 10**9 if modified else NEVER_SETTLED)
