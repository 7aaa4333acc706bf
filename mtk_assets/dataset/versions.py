"""A dataset's versions: the folders in DIR.versions, one of which the link DIR points at.

A version's own mtime is when it was last current. Whoever reads it holds a shared lock on its mtk.json, which unlike
a lock on a folder reaches the other hosts of an NFS mount.
"""

import contextlib
import json
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mtk_assets.core.locks import exclusive_lock, is_locked, shared_lock
from mtk_assets.core.retention import Retention
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError, brief

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table

META = ".nv-meta"
INFO = f"{META}/mtk.json"
RECORD = f"{META}/mtk-files.json"
SUFFIX = ".versions"
NAME_DIGITS = 16


def versions_folder(link: Path) -> Path:
    return link.with_name(link.name + SUFFIX)


def is_dataset(location: str) -> bool:
    """Whether this is an export's link or one of its versions, even a damaged one."""
    path = Path(location).expanduser()
    return (path / INFO).exists() or path.resolve().parent.name.endswith(SUFFIX)


def all_versions(link: Path) -> list[Path]:
    """A dataset's versions, the most recently current first. A folder with only a user's files does not count."""
    folders = [path for path in versions_folder(link).glob("*") if _is_version(path)]
    folders = [path for path in folders if (path / INFO).exists() or (path / RECORD).exists()]
    return sorted(folders, key=lambda path: (path.resolve() == link.resolve(), path.stat().st_mtime_ns), reverse=True)


def unused_versions(link: Path, retention: Retention) -> list[Path]:
    """The versions that may be removed. Remove them within `one_writer`, or an export could return to one meanwhile.

    The current version always stays, and so does one that an export or an AVLMDataModule is reading.
    """
    expired = retention.expired({path: path.stat().st_mtime for path in reversed(all_versions(link))})
    return [path for path in reversed(expired) if path.resolve() != link.resolve() and not _in_use(path)]


def table_location(store: Store) -> str:
    """A table's real path or its URL, which is the same however a user spelled it."""
    return os.path.realpath(store.root) if store.on_disk else store.location.rstrip("/")


class Pin(NamedTuple):
    """A version of a table that a dataset was made from."""

    location: str
    version: int
    digest: str | None  # of the manifest. A dataset of format 1 may have none.
    recipe: dict[str, Any]

    def holds(self, table: "Table") -> bool:
        """Whether it is of this table, which may have been moved or copied since."""
        if self.location == table_location(table.store):
            return True
        if self.version not in table.versions():
            return False
        manifest = table.manifest(self.version)
        if self.digest:
            return manifest.digest == self.digest
        return manifest.recipe == manifest.recipe.model_validate(self.recipe)


def pins(folders: Iterable[Path]) -> list[Pin]:
    """The tables that these versions of a dataset were made from."""
    found = []
    for folder in folders:
        try:
            info = json.loads((folder / INFO).read_bytes())
            for name, table in info["tables"].items():
                found.append(Pin(table["location"], table["version"], table.get("digest"), info["recipes"][name]))
        except FileNotFoundError:  # half removed
            continue
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(folder / INFO, f"is damaged ({brief(error)}). Remove {folder}.") from None
    return found


@contextlib.contextmanager
def one_writer(link: Path) -> Iterator[None]:
    """Wait until nothing else is adding or removing a version."""
    versions_folder(link).mkdir(parents=True, exist_ok=True)
    (lock := versions_folder(link) / ".lock").touch()
    with exclusive_lock(lock):
        yield


def reading(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Keep a version out of `unused_versions`."""
    return shared_lock(folder / INFO) if _is_version(folder) else contextlib.nullcontext()


def hold_version(folder: Path, reader: object) -> None:
    """Keep a version out of `unused_versions` until `reader` is garbage collected."""
    (held := contextlib.ExitStack()).enter_context(reading(folder))
    weakref.finalize(reader, held.close)  # not an attribute, since a trainer may pickle the reader


def make_current(link: Path, folder: Path) -> None:
    if _is_version(link.resolve()):
        os.utime(link)
    elif link.is_dir() and not link.is_symlink():
        link.rmdir()
    Store(link.parent).point(link.name, str(folder.relative_to(link.parent)))


def _is_version(path: Path) -> bool:
    """Whether a folder is named like a version. A user may keep other things beside them."""
    return bool(re.fullmatch(f"[0-9a-f]{{{NAME_DIGITS}}}", path.name)) and path.is_dir()


def _in_use(folder: Path) -> bool:
    """A version that cannot be locked, for whatever reason, counts as in use."""
    try:
        return is_locked(folder / INFO)
    except OSError:
        return True
