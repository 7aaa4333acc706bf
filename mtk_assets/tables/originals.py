"""Open the media of a table's sources again. It is used only if its digest is the table's."""

import posixpath
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from mtk_assets.core.digests import DigestMemo
from mtk_assets.core.files import is_url
from mtk_assets.errors import InputError
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.isolated import Session
from mtk_assets.sources.listing import source_at
from mtk_assets.sources.names import split_channel
from mtk_assets.sources.partitions import Partition, add_digests
from mtk_assets.sources.source import Modality, ReadOptions, Source
from mtk_assets.tables.format import Manifest, StoredPartition
from mtk_assets.tables.table import Table


class TableSources:
    """The sources that have rows in one version. It is quickest when they are asked for in the table's order."""

    def __init__(self, table: Table, manifest: Manifest, modality: Modality) -> None:
        self.table, self.manifest, self.modality = table, manifest, modality
        self.options, self.base = replace(ReadOptions(**manifest.options), where=None, limit=None), manifest.base
        self._partitions = sorted(manifest.partitions, key=lambda partition: partition.first)
        self._digests_of = lru_cache(4)(self._digests_of)  # type: ignore[method-assign]
        self._members_of = lru_cache(4)(self._members_of)  # type: ignore[method-assign]
        self._memo = lru_cache(4)(lambda folder: DigestMemo(table.store if folder else None, folder, read_only=True))

    def source(self, name: str) -> Source:
        """Find a source, ready to be decoded. Raises InputError if it is gone or has changed."""
        partition, digest = self._stored(name)
        changed = None
        for found in self._candidates(name):
            source = changed = copy(found)
            source.name = name
            if source.channel is None:
                source.channel = split_channel(name)[1] if self.options.channel == "each" else self.options.channel
            add_digests([source], self._memo(partition.memo))
            if isinstance(source.error, OSError):
                raise source.error
            if source.channel == "auto":  # the table's digest tells which was chosen
                source.set_channel("mix" if source.digest_with("mix") == digest else 0)
            if source.digest == digest:
                return source
        if changed:
            raise InputError(changed.location, "has changed since it was tokenized. Tokenize again.")
        raise InputError(name if is_url(name) else posixpath.join(self.base, name), "is gone. Tokenize again.")

    def _stored(self, name: str) -> tuple[StoredPartition, str]:
        """A source's partition and digest. Ranges of names seldom overlap, so the first one tried usually has it."""
        for number in reversed(range(bisect_right(self._partitions, name, key=lambda partition: partition.first))):
            if name <= self._partitions[number].last and (digest := self._digests_of(number).get(name)):
                return self._partitions[number], digest
        raise InputError(self.table.store.location, f"has no rows for {name!r}.")

    def _digests_of(self, number: int) -> dict[str, str]:
        return self.table.digests(self.manifest.model_copy(update={"partitions": [self._partitions[number]]}))

    def _candidates(self, name: str) -> Iterator[Source]:
        """A whole file or a folder of frames is found by its name, with no listing of the corpus."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if not is_url(name) and (source := source_at(self.base, name)).files:
                yield source
        shards, loose = self._listing
        shard = next((str(folder) for folder in PurePosixPath(name).parents if str(folder) in shards), None)
        listed = self._members_of(shard) if shard else loose
        if (found := listed.get(name) or listed.get(split_channel(name)[0])) and found.files:
            yield found

    @cached_property
    def _listing(self) -> tuple[dict[str, Partition], dict[str, Source]]:
        """The corpus's shards, and its other sources, by name."""
        try:
            partitions = Corpus(self.manifest.source_root, self.modality, self.options).partitions()
        except InputError:
            partitions = []
        shards = {partition.name: partition for partition in partitions if partition.shard}
        return shards, {source.name: source for partition in partitions for source in partition.listed}

    def _members_of(self, shard: str) -> dict[str, Source]:
        partition = self._listing[0][shard]
        return {source.name: source for source in partition.read(self._memo(partition.memo)).sources}


@contextmanager
def local_paths(source: Source) -> Iterator[list[Path]]:
    """A source's file, or its frames in order, on this machine's disk. For a segment, it is the whole file."""
    with closing(Session(source)) as session:
        yield session.local(source).paths
        source.require_unchanged()
