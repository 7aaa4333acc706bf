"""The manifest that `segment` adds rows to, and the log beside it of what has been done.

The manifest is the user's: they may correct, delete and reorder its rows. So a recording's rows are appended once, when
it is finished. Until then its clips are only in the log, from which a killed run goes on.
"""

import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtk_assets.core.locks import exclusive_lock
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError

FORMAT_VERSION = 1  # of the log
PATH = "audio_filepath"  # NeMo's name

Row = dict[str, Any]


@dataclass
class LoggedFile:
    """What the log says of one file. Its recordings are the whole of it, or its channels or segments."""

    content: str = ""  # its digest
    settings: dict[str, Any] = field(default_factory=dict)
    finished: dict[str, Row] = field(default_factory=dict)  # the counts of each recording
    unfinished: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))  # the clips so far
    checksum: int = 0  # of the rows that were appended, to tell whether the user has corrected them


@contextmanager
def open_manifest(path: Path) -> Iterator["Manifest"]:
    folder = path.with_name(f".{path.name}.mtk")
    if path.exists() and not folder.exists() and not all("asr" in row for row in _rows_of(path)):
        raise InputError(path, "has rows that `mtk segment` did not write. Choose another name for the clips.")
    folder.mkdir(parents=True, exist_ok=True)
    (lock := folder / "lock").touch()
    with exclusive_lock(lock, f"Waiting for another run to finish with {path}."):
        yield Manifest(path, Store(folder))


class Manifest:
    """A file is named as its rows name it."""

    def __init__(self, path: Path, store: Store) -> None:
        self.path, self.store, self.log = path, store, Path(store.path("log.jsonl"))
        if not path.exists():  # deleting the manifest starts again
            self.log.unlink(missing_ok=True)
            store.remove("appending.json")
            path.touch()
        self.files: defaultdict[str, LoggedFile] = defaultdict(LoggedFile)
        for entry in self._entries():
            self._apply(entry)
        self._finish_appending()
        self.row_counts = Counter(row.get(PATH) for row in _rows_of(path))

    def name_of(self, location: str) -> str:
        """Relative where it can be, so that a folder with both the manifest and the recordings can be moved."""
        return location if "://" in location else os.path.normpath(location).removeprefix(f"{self.path.parent}/")

    def begin(self, contents: dict[str, str], settings: dict[str, Any]) -> None:
        """Log the digests of some files, before any is cut. One that has changed loses its rows, to be cut again."""
        headers: list[Row] = []
        for file, content in contents.items():
            logged = self.files[file]
            if logged.finished and (key := next((k for k in settings if settings[k] != logged.settings.get(k)), None)):
                cause = f"has {file} with {key} = {logged.settings.get(key)!r}, and this run has {settings[key]!r}"
                raise InputError(self.path, f"{cause}. Use the same settings, or another manifest, or delete this one.")
            if (logged.content, logged.settings) != (content, settings) and not self._has_unlogged_rows(file):
                headers.append(
                    {"format_version": FORMAT_VERSION, "file": file, "content": content, "settings": settings}
                )
        if changed := {header["file"] for header in headers if self.row_counts[header["file"]]}:
            self._remove_rows(changed)
        self._log(*headers)

    def needs(self, file: str, recording: str) -> bool:
        return recording not in self.files[file].finished and not self._has_unlogged_rows(file)

    def _has_unlogged_rows(self, file: str) -> bool:
        """True if the manifest was copied without its log. Such a file counts as done."""
        return bool(self.row_counts[file] and not self.files[file].finished)

    def add_clips(self, file: str, recording: str, clips: list[Row]) -> None:
        self._log(*({"file": file, "recording": recording, "clip": clip} for clip in clips))

    def finish(self, file: str, recording: str, seconds: float) -> None:
        clips = self.files[file].unfinished[recording]
        kept = [clip for clip in clips if "left_out" not in clip]
        counts = {
            "seconds": seconds,
            "clip_seconds": round(sum(clip["duration"] for clip in kept), 3),
            "left_out": Counter(clip["left_out"] for clip in clips if "left_out" in clip),
        }
        _append(self.path, b"")  # ends the last line, if an editor has not
        entry = {"file": file, "recording": recording, "counts": counts}
        plan = {"at": self.path.stat().st_size, "rows": kept, "entry": entry}
        self.store.write("appending.json", json.dumps(plan).encode())
        self._finish_appending()
        self.row_counts[file] += len(kept)

    def _finish_appending(self) -> None:
        """Add the rows that were planned, or the rest of them if a kill or a full disk cut that short."""
        if not self.store.exists("appending.json"):
            return
        plan = json.loads(self.store.read("appending.json"))
        with self.path.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(plan["at"])
            wanted, written = _lines(plan["rows"]), file.read()
            if is_as_left := size >= plan["at"] and wanted.startswith(written):
                file.write(wanted[len(written) :])
                file.flush()
                os.fsync(file.fileno())
        if is_as_left:
            self._log(plan["entry"])
        self.store.remove("appending.json")

    def _remove_rows(self, files: set[str]) -> None:
        draft, checksums = Path(self.store.path("draft.jsonl")), Counter[str]()
        with draft.open("wb") as kept:
            for line, row in _read(self.path):
                if row.get(PATH) in files:
                    checksums[row[PATH]] += _checksum(row)
                else:
                    kept.write(line)
            kept.flush()
            os.fsync(kept.fileno())
        if corrected := [file for file in files if checksums[file] != self.files[file].checksum]:
            raise InputError(
                self.path,
                f"has corrected rows of {min(corrected)}, which has changed since it was cut. To cut it again, delete "
                f"all its rows. If its sound is the same, delete {self.store.root} to keep them.",
            )
        shutil.copymode(self.path, draft)
        draft.replace(self.path.resolve())
        for file in files:
            del self.row_counts[file]

    def _log(self, *entries: Row) -> None:
        _append(self.log, _lines(entries))
        for entry in entries:
            self._apply(entry)

    def _entries(self) -> Iterator[Row]:
        with self.log.open("a+b") as lines:
            lines.seek(0)
            for line in lines:
                with suppress(ValueError):  # a kill cut it short, so that work is done again
                    yield json.loads(line)

    def _apply(self, entry: Row) -> None:
        if entry.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(self.log, "was written by a newer release of mtk. Upgrade mtk.")
        logged = self.files[entry["file"]]
        if "clip" in entry:
            logged.unfinished[entry["recording"]].append(entry["clip"])
        elif "counts" in entry:
            logged.finished[entry["recording"]] = entry["counts"]
            clips = logged.unfinished.pop(entry["recording"], [])
            logged.checksum += sum(_checksum(clip) for clip in clips if "left_out" not in clip)
        else:
            self.files[entry["file"]] = LoggedFile(entry["content"], entry["settings"])


def _lines(rows: Iterable[Row]) -> bytes:
    text = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    return text.encode(errors="backslashreplace")


def _checksum(row: Row) -> int:
    """Sums of these are compared, so the order of the rows does not matter. They are never stored."""
    return hash(json.dumps(row, sort_keys=True, default=str))


def _append(path: Path, lines: bytes) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(lines if file.read(1) in (b"", b"\n") else b"\n" + lines)


def _read(path: Path) -> Iterator[tuple[bytes, Row]]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line.decode("utf-8-sig").strip() or "{}")
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict) or not isinstance(row.get(PATH, ""), str):
                raise InputError(path, f"line {number} is not a clip's row, as JSON in UTF-8. Correct it or delete it.")
            yield line, row


def _rows_of(path: Path) -> Iterator[Row]:
    return (row for _, row in _read(path) if row)
