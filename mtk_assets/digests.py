"""Content digests, and a memo that spares reading a file which has not changed."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

import platformdirs

from mtk_assets.store import Store

# Some file systems keep coarse times, so a file this fresh could change again and keep its stamp.
SETTLED_NS = 2_000_000_000


def digest_of(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stamp(path: Path) -> list[int]:
    """Size, mtime and ctime: a cheap sign that a file is as it was."""
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def user_cache() -> Path:
    """Where mtk keeps what belongs to no project and can be made again."""
    return platformdirs.user_cache_path("mtk")


class DigestMemo:
    """The SHA-256 of files, remembered by path and stamp. `save` keeps the ones that were asked for."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.asked: dict[str, list] = {}
        try:
            self.known = json.loads(store.read(name))
        except (OSError, ValueError):
            self.known = {}

    def digest(self, path: Path) -> str:
        now = stamp(path)
        then, digest = self.asked.get(str(path)) or self.known.get(str(path), (None, ""))
        if then != now:
            settled = time.time_ns() - now[2] > SETTLED_NS
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if not settled:
                return digest
        self.asked[str(path)] = [now, digest]
        return digest

    def save(self) -> None:
        if self.asked != self.known:
            with contextlib.suppress(OSError):  # without a memo the next run is slower, and no less right
                self.store.write(self.name, json.dumps(self.asked).encode())


def file_digest(path: Path) -> str:
    """The SHA-256 of one large file, such as a model, remembered in the user's cache."""
    path = path.resolve()
    memo = DigestMemo(Store(user_cache()), f"digests/{digest_of(str(path))}.json")
    digest = memo.digest(path)
    memo.save()
    return digest
