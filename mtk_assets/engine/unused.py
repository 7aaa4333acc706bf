"""Which of the engine group's files `mtk gc` may delete."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtk_assets.core.locks import is_locked, shared_lock
from mtk_assets.core.retention import Retention
from mtk_assets.engine.layout import (
    DRAFT,
    DYNAMIC,
    PRODUCTION,
    PROFILE,
    REPORT,
    build_log_of,
    engines_in,
    is_own,
    local_root,
    metadata_of,
)
from mtk_assets.errors import InputError

LOCK = f"{DYNAMIC}/.in-use"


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
