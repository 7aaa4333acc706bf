"""Cheap fingerprints of what assets read outside Dagster. Nothing is hashed or downloaded: that is the run's work."""

import re
import time
from collections.abc import Iterable
from pathlib import Path

from mtk_assets.checkpoints.find import Layout, ModelHub, files_in, is_repo, local_folder
from mtk_assets.digests import digest_of, stamp
from mtk_assets.errors import MtkError, brief
from mtk_assets.media.sources import Kind, files_under, list_sources


class NotYet(MtkError):
    """This is no time to start a run."""


class Watch:
    def __init__(self, hub: ModelHub, settle_seconds: float) -> None:
        self.hub, self.settle_ns = hub, settle_seconds * 1e9

    def files(self, paths: Iterable[Path | None]) -> str:
        """A file that is missing counts too: the run will say so, and its return is a change."""
        stamps: dict[str, list[int] | None] = {}
        for path in filter(None, paths):
            try:
                stamps[str(path)] = _, _, changed = stamp(path)
            except OSError:
                stamps[str(path)] = None
                continue
            if abs(time.time_ns() - changed) < self.settle_ns:
                raise NotYet(f"{path} has just changed, and may still be being copied.")
        return digest_of(stamps)

    def sources(self, root: Path, kind: Kind) -> str:
        sources = list_sources(root, kind) if root.is_dir() else []
        return self.files([file for source in sources for file in source.files])

    def matching(self, root: Path, pattern: str) -> str:
        """The files under `root` whose names match a regular expression."""
        return self.files(sorted(file for file in files_under(root) if re.fullmatch(pattern, file.name)))

    def checkpoint(self, name: str, revision: str | None, layout: Layout) -> str:
        if folder := local_folder(name, layout):
            return self.files(file for files in files_in(folder, layout).values() for file in files)
        if not is_repo(name) or re.fullmatch("[0-9a-f]{40}", revision or ""):
            return f"{name}@{revision}"
        try:
            return f"{name}@{self.hub.commit(name, revision)}"
        except OSError as error:
            raise NotYet(f"The hub did not say which commit {name} is at: {brief(error)}.") from None
