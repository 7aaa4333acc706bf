"""Cheap fingerprints of what assets read outside Dagster. Nothing is hashed or downloaded: that is the run's work."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from mtk_assets.checkpoints.find import Layout, files_in, is_repo, local_folder
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import File, file_at, file_system, is_url, walk
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.sources.names import MANIFESTS
from mtk_assets.sources.source import Modality, ReadOptions

if TYPE_CHECKING:
    from mtk_assets.sources.corpus import Corpus
    from mtk_assets.sources.partitions import Partition


class Watch:
    """Each method gives a fingerprint, or raises MtkError if a run should wait, as while a file is being copied."""

    def __init__(self, hub: HubClient, settle_seconds: float) -> None:
        self.hub, self.settle_ns = hub, settle_seconds * 1e9
        self._commits: dict[tuple[str, str | None], str | OSError] = {}  # a hundred corpora ask the hub once

    def files(self, paths: Iterable[Path | None]) -> str:
        """A file that is missing counts too: the run will say so, and its return is a change."""
        return self._settled([_file_or_gap(str(path)) for path in paths if path])

    def sources(self, root: str, modality: Modality, options: ReadOptions) -> str:
        """The media, and the texts, metadata and manifests that go with them. No shard is opened."""
        from mtk_assets.sources.corpus import Corpus

        if is_url(root):
            file_system(root)  # raises if this machine has no client for it, and then the corpus waits
        try:
            corpus = Corpus(root, modality, options)
            # These come first, since one that is half copied may not parse.
            beside = (file for folder in corpus.folders for file in folder.others.values())
            self._require_settled(file for file, _ in corpus.manifests)
            self._require_settled(file for file in beside if file.has_suffix(MANIFESTS))
            partitions = corpus.partitions()
        except InputError:  # which the run will report
            return ""
        self._require_settled(file for partition in partitions for file in partition.files)
        return listing_digest(corpus, partitions)

    def matching(self, root: str | Path, pattern: str) -> str:
        """The files under `root` whose names match a regular expression."""
        listed = (file for _, files in walk(root) if not isinstance(files, OSError) for file in files)
        return self._settled(sorted(file for file in listed if re.fullmatch(pattern, file.name)))

    def checkpoint(self, name: str, revision: str | None, layout: Layout) -> str:
        if folder := local_folder(name, layout):
            return self.files(file for files in files_in(folder, layout).values() for file in files)
        if not is_repo(name) or re.fullmatch("[0-9a-f]{40}", revision or ""):
            return f"{name}@{revision}"
        if (name, revision) not in self._commits:
            try:
                self._commits[name, revision] = self.hub.commit(name, revision)
            except OSError as error:
                self._commits[name, revision] = error
        if isinstance(commit := self._commits[name, revision], OSError):
            raise MtkError(f"The hub did not say which commit {name} is at: {brief(commit)}.")
        return f"{name}@{commit}"

    def _settled(self, files: list[File]) -> str:
        self._require_settled(files)
        return digest_of(files)

    def _require_settled(self, files: Iterable[File]) -> None:
        now = time.time_ns()
        if fresh := next((file for file in files if abs(now - file.changed_ns) < self.settle_ns), None):
            raise MtkError(f"{fresh.location} has just changed, and may still be being copied.")


def listing_digest(corpus: "Corpus", partitions: "list[Partition]") -> str:
    """It changes when a file is touched, a manifest's row is edited, or the settings choose other sources."""
    return digest_of([[partition.stamp for partition in partitions], vars(corpus.options)])


def _file_or_gap(location: str) -> File:
    try:
        return file_at(location)
    except OSError:
        return File(location)
