"""Find each source's text: in a .txt beside it, or in a metadata file."""

import os
import posixpath
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from mtk_assets.core.files import File, decode_text, walk
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.sources.listing import AUDIO, VIDEO
from mtk_assets.sources.metadata import metadata_rows, require_short

READERS = 16  # on object storage, reading many small files is mostly waiting


def without_suffix(name: str) -> str:
    """A folder of frames keeps its whole name, dots and all."""
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in VIDEO | AUDIO else name


class Listing:
    """All under a folder or URL, by the names that a table uses. A file that is absent costs no request."""

    def __init__(self, root: str) -> None:
        self.store = Store(root)
        self.folders: set[str] = set()
        self.files: dict[str, tuple[str, File]] = {}  # each with the store's name for it
        for folder, files in walk(root):
            if isinstance(files, list):  # the sources in any other count as gone
                self.folders.add(_spelled(folder) or ".")
                self.files |= {_spelled(name := posixpath.join(folder, file.name)): (name, file) for file in files}

    def read(self, name: str) -> str:
        stored, file = self.files[name]
        if file.version is None:
            raise InputError(file.location, "is not a regular file, or is a link to nothing.")
        if name.lower().endswith(".txt"):
            require_short(file.location, "", file.size)
        return decode_text(self.store.read(stored), file.location)


class Texts:
    """A .txt wins over metadata, and a nearer metadata file over one further up."""

    def __init__(self, column: str | None = None) -> None:
        self.column = column
        self._listed: dict[str, dict[str, str]] = {}
        self._asked: set[str] = set()
        self._listing = cache(Listing)

    def find(self, root: str, names: list[str]) -> dict[str, str | None]:
        """Each source's text. It is empty if there is none, and None if the source itself is gone too."""
        listing = self._listing(root)
        sidecars = {
            name: sidecar
            for name in names
            for suffix in (".TXT", ".txt")
            if (sidecar := without_suffix(name) + suffix) in listing.files
        }
        with ThreadPoolExecutor(READERS) as pool:
            beside = dict(zip(sidecars, map(str.strip, pool.map(listing.read, sidecars.values())), strict=True))
        texts = {}
        for name in names:
            self._asked.add(key := _key(listing.store.path(name)))
            folders = ["/".join(name.split("/")[:depth]) for depth in range(name.count("/"), -1, -1)]
            found = [beside.get(name), *(self._metadata(listing, folder).get(key) for folder in folders)]
            texts[name] = next(filter(None, found), "" if name in listing.files or name in listing.folders else None)
        return texts

    def unused(self) -> list[str]:
        """The files that some metadata names, but that were not asked for."""
        return sorted({key for listed in self._listed.values() for key in listed} - self._asked)

    def _metadata(self, listing: Listing, folder: str) -> dict[str, str]:
        if (path := _key(listing.store.path(folder))) not in self._listed:
            listed = self._listed[path] = {}
            for kind in ("metadata.csv", "metadata.jsonl"):
                if (found := posixpath.join(folder, kind)) in listing.files:
                    file = listing.store.where(found)
                    for line, name, text in metadata_rows(file, listing.read(found), self.column):
                        if listed.setdefault(_key(posixpath.join(path, name.replace("\\", "/"))), text) != text:
                            raise InputError(file, f"line {line} gives {name} a second, different text. Keep one.")
        return self._listed[path]


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path))  # macOS keeps the accents of a name apart


def _spelled(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
