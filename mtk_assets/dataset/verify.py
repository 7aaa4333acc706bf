"""The record of every file in a version of a dataset, and a comparison of the files with it."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from mtk_assets.core.digests import digest_of
from mtk_assets.dataset.format import Info
from mtk_assets.dataset.versions import INFO, META, RECORD
from mtk_assets.tables.format import Stored
from mtk_assets.tables.verify import fault_of

ENERGON_FILES = ".info.json .info.yaml crude.yaml dataset.yaml index.sqlite index.uuid split.yaml".split()


class BuiltGroup(BaseModel, frozen=True):
    """What a later export needs to reuse the shards that were made from some partitions."""

    shards: dict[str, int]  # the number of samples in each
    counts: dict[str, int]
    longest: dict[str, int] = {}  # the length of each shard's longest sample


class FileRecord(BaseModel, frozen=True):
    files: dict[str, Stored]  # all but the record itself
    groups: dict[str, BuiltGroup] = {}  # by the digest of all that decided their bytes. Formats 1 and 2 have none.

    def to_json(self) -> str:
        """It holds its own digest, since nothing else covers it."""
        fields = self.model_dump()
        return json.dumps({"digest": digest_of(fields), **fields})


def size_and_digest(path: Path) -> Stored:
    with path.open("rb") as file:
        return Stored(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def read_record(folder: Path) -> FileRecord | None:
    """None if it is missing or damaged."""
    try:
        fields = json.loads((folder / RECORD).read_bytes())
        return FileRecord.model_validate(fields) if fields.pop("digest") == digest_of(fields) else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None


def file_fault(path: Path, expected: Stored | None) -> str | None:
    """What is wrong with a file, or None. If `expected` is None, it only has to exist."""
    return fault_of(lambda: None if size_and_digest(path) == expected or expected is None else "is damaged")


def changed_files(folder: Path, record: FileRecord) -> dict[str, str]:
    """What is wrong with each file that is not as recorded. One of the right size that is older than the record is
    taken to be intact, and is not read.
    """
    recorded, faults = (folder / RECORD).stat().st_mtime_ns, {}
    for name, expected in record.files.items():
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")
            if status.st_size == expected.size and status.st_mtime_ns < recorded:
                continue
        if fault := file_fault(folder / name, expected):
            faults[name] = fault
    return faults


def own_files(folder: Path) -> set[str]:
    """The names of the files that mtk wrote in a version."""
    record = read_record(folder)
    return {*(record.files if record else _implied_files(_read_info(folder))), INFO, RECORD}


def remove_version(folder: Path) -> None:
    """Remove mtk's own files, and keep a user's. The record goes last, so that a second try can finish the job."""
    own = own_files(folder)
    found = {name: path for path in folder.rglob("*") if (name := str(path.relative_to(folder))) in own}
    for name in sorted(found, key=lambda name: (name == RECORD, name == INFO)):
        found[name].unlink()
    for parent in sorted({folder, *(folder / each for name in found for each in Path(name).parents)}, reverse=True):
        with suppress(OSError):  # it is not empty
            parent.rmdir()


def _read_info(folder: Path) -> Info | None:
    with suppress(FileNotFoundError, ValueError):
        return Info.model_validate_json((folder / INFO).read_bytes())
    return None


def _implied_files(info: Info | None) -> dict[str, Stored | None]:
    """The files of a version with no record, as in format 1. Its mtk.json has digests only for the shards."""
    if not info:
        return {}
    others = [*(f"{name}.idx" for name in info.shards), *(f"{META}/{name}" for name in ENERGON_FILES)]
    shards = {name: Stored(size=shard.bytes, sha256=shard.sha256) for name, shard in info.shards.items()}
    return {**shards, **dict.fromkeys(others)}


def verify(folder: Path) -> tuple[int, dict[str, str]]:
    """Read every file of a version. Returns how many there are, and what is wrong with each bad one."""
    record, info = read_record(folder), _read_info(folder)
    if not record:
        if (folder / RECORD).exists():
            return 1, {RECORD: "is damaged"}
        if not info or info.format_version > 1:
            return 1, {RECORD: "is missing"} if info else {INFO: "is missing or damaged"}
    expected = record.files if record else _implied_files(info)
    faults = {name: found for name, was in expected.items() if (found := file_fault(folder / name, was))}
    for name in faults:
        with suppress(OSError):  # a file can rot and keep its time, and the next export must look at it
            os.utime(folder / name)
    return len(expected), faults
