"""Files under one root, on a disk or at an fsspec URL. No write is ever seen half done."""

import contextlib
import errno
import logging
import os
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from mtk_assets.core.files import absolute, file_system, forget_listings, is_url, os_errors
from mtk_assets.core.locks import exclusive_lock
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)

DRAFT = r"\.[0-9a-f]{32}\.tmp"  # the name of a file that is being written
NO_LINKS = {errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS}  # as exFAT, SMB and FUSE mounts refuse a link
EXCLUSIVE_CREATE = {"s3", "gcs", "memory"}  # elsewhere, fsspec's "create" is a check and then a write
NOT_EXCLUSIVE = "%s: this storage cannot create a file exclusively. Run one writer at a time."


class Store:
    def __init__(self, location: str | Path) -> None:
        self.location = absolute(location) if is_url(location) else str(location)
        # As a URL, a folder named "a::b" would be a chain of file systems.
        self.fs, self.root = file_system(self.location) if is_url(location) else (LocalFileSystem(), absolute(location))
        self.on_disk = isinstance(self.fs, LocalFileSystem)

    @property
    def address(self) -> str:
        """What opens this store in another process, whatever its working folder."""
        return self.root if self.on_disk else self.location

    def owns(self, name: str) -> bool:
        """Whether a file or folder is this store's to list and remove."""
        return True

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def where(self, name: str) -> str:
        """A file's full path or URL, as users would give it to another program."""
        return self.path(name) if self.on_disk else f"{self.location.rstrip('/')}/{name}"

    def exists(self, name: str) -> bool:
        with os_errors(self.where(name)):
            return self.fs.exists(self.path(name))

    def names(self, folder: str) -> list[str]:
        """What a folder holds now, sorted, without unfinished files."""
        with contextlib.suppress(FileNotFoundError), os_errors(self.where(folder)):
            root = self.path(folder)
            forget_listings(self.fs)
            paths = os.listdir(root) if self.on_disk else self.fs.ls(root, detail=False)
            names = [path.rstrip("/").rpartition("/")[2] for path in paths]
            return sorted(name for name in names if not name.startswith(".") and self.owns(f"{folder}/{name}"))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of every file below a folder, unfinished ones included, by its name under the root."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os_errors(self.where(folder)):
            return {name: size for name, size in sorted(self._files(folder)) if self.owns(name)}
        return {}

    def read(self, name: str) -> bytes:
        with os_errors(self.where(name)):
            return self.fs.cat_file(self.path(name))

    def write(self, name: str, data: bytes) -> None:
        with os_errors(self.where(name)):
            if self.on_disk:
                self._place(name, lambda draft: _write_through(draft, data), os.replace)
            else:
                self._upload(name, data, "overwrite")

    def create(self, name: str, data: bytes) -> None:
        """Write a file that must be new. Of writers with different data one wins, and the rest get FileExistsError."""
        try:
            with os_errors(self.where(name)):
                if self.on_disk:
                    self._place(name, lambda draft: _write_through(draft, data), self._move_if_new)
                else:
                    if EXCLUSIVE_CREATE.isdisjoint(self._protocols):
                        log.warning(NOT_EXCLUSIVE, self.location)
                    self._upload(name, data, "create")
        except OSError:
            # Servers word a refusal in many ways, and refuse the retry of a request that had in fact succeeded.
            if not self.exists(name):
                raise
            if self.read(name) != data:
                raise FileExistsError(self.where(name)) from None

    def copy(self, name: str, new_name: str) -> None:
        """Where it can be, the copy is a hard link, so neither file may ever be changed."""
        with os_errors(self.where(name)):
            if not self.on_disk:
                self.fs.cp_file(self.path(name), self.path(new_name))
                return
            try:
                self._place(new_name, lambda draft: os.link(self.path(name), draft), os.replace)
            except OSError as error:
                if error.errno not in (*NO_LINKS, errno.EMLINK):
                    raise
                self.write(new_name, self.read(name))

    def point(self, name: str, target: str) -> None:
        """Make `name` a symbolic link to `target`, both relative to the root. Object storage has no links."""
        if self.on_disk:
            link = self.path(name)
            if os.path.isdir(link) and not os.path.islink(link):
                raise InputError(link, "should be a link, but is a copy of a folder. Remove it.")
            relative = os.path.relpath(self.path(target), Path(link).parent)
            if not os.path.islink(link) or os.readlink(link) != relative:
                self._place(name, lambda draft: draft.symlink_to(relative), os.replace)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), os_errors(self.where(name)):
            # fsspec's rm reads a name as a pattern, and "take[1]" is an ordinary name.
            for file in self.sizes(name):
                self.fs.rm_file(self.path(file))
            if self.on_disk:
                for folder, _, _ in os.walk(self.path(name), topdown=False):
                    if self.owns(self._name(folder)) and not os.listdir(folder):
                        os.rmdir(folder)

    @property
    def _protocols(self) -> Sequence[str]:
        return [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol

    def _upload(self, name: str, data: bytes, mode: str) -> None:
        try:
            self.fs.pipe_file(self.path(name), data, mode=mode)
        except FileNotFoundError:
            raise InputError(self.location, "is in a bucket or folder that does not exist. Create it first.") from None

    def _files(self, name: str) -> Iterator[tuple[str, int]]:
        """The files at or below a name, with sizes. On a disk, fsspec's `find` would pass over an I/O error."""
        if not self.on_disk:
            forget_listings(self.fs)
            for path, info in self.fs.find(self.path(name), detail=True).items():
                yield self._name(path), info.get("size", 0)
        elif not stat.S_ISDIR((status := os.stat(self.path(name))).st_mode):
            yield name, status.st_size
        else:
            for entry in list(os.scandir(self.path(name))):
                with contextlib.suppress(FileNotFoundError):  # removed meanwhile
                    if not entry.is_dir(follow_symlinks=False):
                        yield self._name(entry.path), entry.stat().st_size
                    elif self.owns(folder := self._name(entry.path)):
                        yield from self._files(folder)

    def _name(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")

    def _move_if_new(self, draft: Path, final: Path) -> None:
        try:
            os.link(draft, final)
        except OSError as error:
            if error.errno not in NO_LINKS:
                raise
            log.warning("%s: this disk has no hard links. Write to it from one machine at a time.", self.location)
            with exclusive_lock(final.parent):
                if final.exists():
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), final) from None
                os.replace(draft, final)

    def _place(self, name: str, make: Callable[[Path], None], move: Callable[[Path, Path], None]) -> None:
        final = Path(self.path(name))
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            make(draft)
            move(draft, final)
        finally:
            draft.unlink(missing_ok=True)


def _write_through(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
