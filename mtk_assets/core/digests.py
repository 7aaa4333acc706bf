"""Content digests, and a memo that spares reading a file which has not changed."""

import contextlib
import errno
import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
from tqdm import tqdm

from mtk_assets.core.files import File, file_at, open_file
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.redaction import redacted

# Some file systems keep coarse times, so a file this fresh could change again and keep its stamp.
SETTLED_NS = 2_000_000_000
READERS, FILES_AT_ONCE = 8, 256
SAVE_SECONDS = 60
BLOCK = 1 << 20  # bytes

Fault = InputError | OSError


def digest_of(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def user_cache() -> Path:
    """Where mtk keeps what belongs to no project and can be made again."""
    return platformdirs.user_cache_path("mtk")


def read_digest(file: File) -> str | Fault:
    try:
        if file.version is None:  # reading a pipe would never end
            file.require_unchanged()  # for a broken link, this raises the cause
            return InputError(file.location, "is not a regular file.")
        digest = hashlib.sha256()
        with open_file(file.location) as opened:
            while block := opened.read(min(file.size or BLOCK, BLOCK)):
                digest.update(block)
            if block is None:  # an unbuffered read returns None for EAGAIN
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN), file.location)
        file.require_unchanged()
    except OSError as error:
        return error
    return digest.hexdigest()


class DigestMemo:
    """The SHA-256 of files, remembered by location and stamp.

    Each save is a new file in a folder, so jobs never overwrite each other, and a killed one keeps what it saved.
    With no store, or `read_only`, nothing is saved.
    """

    def __init__(self, store: Store | None = None, folder: str = "", read_only: bool = False) -> None:
        self.store, self.folder = None if read_only else store, folder
        self.known: dict[File, str] = {}
        self.parts: list[str] = []
        if not store:
            return
        with contextlib.suppress(OSError):  # without a memo a run is only slower
            self.parts = store.names(folder)
        for part in self.parts:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self.known |= {File(*file): digest for *file, digest in json.loads(store.read(f"{folder}/{part}"))}

    def digests(
        self, files: Sequence[File], read: Callable[[File], str | Fault] = read_digest
    ) -> dict[File, str | Fault]:
        """Reads the files that it does not know. With another `read`, it remembers what that returns instead."""
        found: dict[File, str | Fault] = {file: self.known[file] for file in files if file in self.known}
        unknown = [file for file in files if file not in found]
        unsaved, saved_at = {}, time.monotonic()
        with (
            ThreadPoolExecutor(READERS) as readers,
            tqdm(total=len(unknown), desc="digests", unit=" files", disable=None, delay=1, leave=False) as bar,
        ):
            for start in range(0, len(unknown), FILES_AT_ONCE):
                batch, now = unknown[start : start + FILES_AT_ONCE], time.time_ns()
                for file, digest in zip(batch, readers.map(read, batch), strict=True):
                    found[file] = digest
                    # What `read` finds in a shard may hold a signed URL, which must not be stored.
                    if isinstance(digest, str) and now - file.changed_ns > SETTLED_NS and redacted(digest) == digest:
                        unsaved[file] = digest
                    bar.update()
                    if time.monotonic() - saved_at > SAVE_SECONDS:
                        self.remember(unsaved)
                        unsaved, saved_at = {}, time.monotonic()
        self.remember(unsaved)
        return found

    def remember(self, digests: dict[File, str]) -> None:
        self.known |= digests
        if digests:
            self._add(digests)

    def keep_only(self, files: Sequence[File]) -> None:
        """Forget other files, and merge the parts into one."""
        kept, old = {file: self.known[file] for file in files if file in self.known}, list(self.parts)
        if self.store and (len(old) > 1 or len(kept) < len(self.known)) and self._add(kept):
            for part in old:
                self.store.remove(f"{self.folder}/{part}")

    def _add(self, digests: dict[File, str]) -> bool:
        if not self.store:
            return False
        part, entries = f"{uuid.uuid4().hex}.json", [[*file, digest] for file, digest in digests.items()]
        try:
            self.store.write(f"{self.folder}/{part}", json.dumps(entries).encode())
        except OSError:
            return False
        self.parts.append(part)
        return True


def file_digest(path: Path) -> str:
    """The SHA-256 of one large file, such as a model, remembered in the user's cache."""
    file = file_at(str(path.resolve()))
    memo = DigestMemo(Store(user_cache()), f"digests/{digest_of(file.location)[:32]}")
    digest = memo.digests([file])[file]
    if not isinstance(digest, str):
        raise digest
    memo.keep_only([file])
    return digest
