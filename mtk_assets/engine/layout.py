"""Where the engine group keeps its files, and which of them `mtk gc` may delete.

Beside each engine that mtk builds is a metadata file with its digest. That file's mtime is the engine's last use.
"""

import contextlib
import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtk_assets.core.digests import file_digest
from mtk_assets.core.files import is_url
from mtk_assets.core.locks import is_locked, shared_lock
from mtk_assets.core.retention import Retention
from mtk_assets.errors import InputError, brief

DYNAMIC, SEARCH, PRODUCTION = "dynamic_engine", "bs_opt", "production_engine"
PROFILE, PLOT, REPORT = f"{SEARCH}/profile.json", f"{SEARCH}/profile.png", f"{PRODUCTION}/report.json"
KEPT, COMPARISON = f"{SEARCH}/profiles", f"{SEARCH}/comparison.md"
DRAFT = ".draft-"  # begins the name of a folder in which an engine is being built

LOCK = f"{DYNAMIC}/.in-use"


def local_root(location: str | Path) -> Path:
    path = str(location).removeprefix("file://")
    if is_url(path):
        advice = "Give a command a local folder. For the assets, set folder under [engine] in mtk.toml."
        raise InputError(location, f"is not on a disk, which the engine tools need. {advice}")
    return Path(path).expanduser().absolute()


def ordinary_file(path: Path) -> Path:
    """A pipe or a device has no size to check, and might be read for ever."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InputError(path, f"cannot be read: {brief(error)}.") from None
    if not stat.S_ISREG(mode):
        raise InputError(path, "is a folder, a pipe or a device, not a file.")
    return path


def metadata_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def build_log_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.log")


def is_own(engine: Path) -> bool:
    """Whether this is the file that mtk built, and not one that a user has put in its place."""
    metadata = metadata_of(engine)
    return metadata.exists() and file_digest(engine).encode() in metadata.read_bytes()


def replaced(folder: Path) -> list[Path]:
    """Engines that changed after their metadata did. It reads no file."""
    found = []
    for engine in engines_in(folder):
        with contextlib.suppress(FileNotFoundError):
            if engine.stat().st_ctime_ns > metadata_of(engine).stat().st_ctime_ns:
                found.append(engine)
    return found


def engines_in(folder: Path) -> list[Path]:
    """Every engine that mtk has built there or tried to, whether or not it exists."""
    return sorted({file.with_suffix("") for suffix in ("json", "log") for file in folder.glob(f"*-b*.*.{suffix}")})


@contextmanager
def in_use(root: Path) -> Iterator[None]:
    """While any job holds this, nothing under `root` is unused. The lock ends with its process."""
    (root / LOCK).parent.mkdir(parents=True, exist_ok=True)
    (root / LOCK).touch()
    with shared_lock(root / LOCK):
        yield


def unused_engines(root: str, retention: Retention) -> list[Path]:
    """What may be deleted under `root`, which is engine.folder, or else storage.root. Deletes nothing.

    These are expired engines with their metadata and logs, and what failed builds have left. An engine stays if the
    profile, the report or a `current` link names it, or if a user has replaced it. While a job works there, all stay.
    """
    try:
        top = local_root(root)
    except InputError:
        return []
    if _is_in_use(top):
        return []
    needed = {_engine_named_by(top / PROFILE), _engine_named_by(top / REPORT)}
    needed |= {link.resolve().name for link in (top / PRODUCTION).glob("current.*")}
    unused = []
    for folder in (top / DYNAMIC, top / PRODUCTION):
        files = {
            engine: list(filter(Path.exists, (engine, metadata_of(engine), build_log_of(engine))))
            for engine in engines_in(folder)
        }
        built = sorted(filter(Path.exists, files), key=lambda engine: _last_used(metadata_of(engine)))
        for engine in retention.expired({engine: _last_used(*files[engine]) for engine in built}):
            if engine.name not in needed and is_own(engine):
                unused += files[engine]
        failed = [paths for engine, paths in files.items() if engine not in built and engine.name not in needed]
        unused += [path for paths in failed if _last_used(*paths) < retention.since for path in paths]
        unused += [draft for draft in folder.glob(f"{DRAFT}*") if _last_used(draft, *draft.glob("*")) < retention.since]
    return unused


def _is_in_use(root: Path) -> bool:
    try:
        return is_locked(root / LOCK)
    except OSError:  # where the file system has no locks, the times of last use must do
        return False


def _engine_named_by(record: Path) -> str | None:
    """By name alone, since the folder may have been moved."""
    try:
        return Path(json.loads(record.read_bytes())["engine"]["path"]).name
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _last_used(*paths: Path) -> float:
    """A file that has just gone belongs to a job that is running."""
    try:
        return max((path.stat().st_mtime for path in paths), default=0)
    except FileNotFoundError:
        return float("inf")
