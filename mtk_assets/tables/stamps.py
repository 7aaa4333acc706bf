"""Remember each partition's files and settings, so that a run opens only the partitions that have changed."""

import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from mtk_assets import sources
from mtk_assets.core import digests
from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.media.limits import decoder_version
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.partitions import Partition
from mtk_assets.tables.build import Built
from mtk_assets.tables.cache import Run
from mtk_assets.tables.format import Manifest, Stored, StoredPartition
from mtk_assets.tables.layout import AWAITING, STAMPS


@cache
def reader_version() -> str:
    """Changes with whatever may read the same files differently: a release, an edit of a checkout, or DuckDB."""
    code = [file.read_text("utf-8") for file in sorted(Path(sources.__file__).parent.rglob("*.py"))]
    return digest_of([version("mtk"), version("duckdb"), code])


class Stamps:
    """The stamps that the table's last run saved, for comparing with this run's corpus."""

    def __init__(self, store: Store, corpus: Corpus, run: Run) -> None:
        self.store, self.corpus, self.run = store, corpus, run
        self.settings = [run.recipe.digest, decoder_version(run.limits), reader_version(), vars(corpus.options)]
        # While this file exists, jobs have made rows for a commit that is still to come.
        self.awaiting = f"{run.folder}/{AWAITING}{digest_of([corpus.root, vars(corpus.options)])[:16]}"
        self.known: dict[str, str] = {}  # each stored partition's digest, by `_key`
        with suppress(OSError, ValueError, TypeError):  # without them a run is only slower
            self.known |= json.loads(store.read(STAMPS))

    def unchanged(
        self, partitions: list[Partition], newest: Manifest | None, intact: dict[str, Stored]
    ) -> dict[str, StoredPartition]:
        """The partitions of `newest` that need not be built again, by name. `intact` are its usable files."""
        stored = {each.name: each for each in newest.partitions} if newest else {}
        # This run may try the rejects again, or jobs may have done so.
        rejects_stand = self.run.accepts == "rejects" and not self.store.exists(self.awaiting)
        return {
            partition.name: old
            for partition in partitions
            if (old := stored.get(partition.name))
            and self.known.get(self._key(partition, old)) == old.digest
            and all(name in intact for name in old.files)
            and (rejects_stand or not old.rejected)
        }

    def await_commit(self) -> None:
        self.store.write(self.awaiting, b"")

    def remember(self, partitions: list[Partition], published: list[StoredPartition], built: list[Built]) -> None:
        """Save the stamps of a published version. The first two lists are in one order. A trial saves nothing."""
        if self.corpus.options.limit:
            return
        may_change = {each.partition.name for each in built if not each.is_final}
        settled_ns = self.corpus.listed_ns - digests.SETTLED_NS
        stamps = {
            self._key(partition, stored): stored.digest
            for partition, stored in zip(partitions, published, strict=True)
            if partition.name not in may_change and partition.changed_ns < settled_ns
        }
        with suppress(OSError):
            if stamps != self.known:
                self.store.write(STAMPS, json.dumps(stamps).encode())
            self.store.remove(self.awaiting)

    def _key(self, partition: Partition, stored: StoredPartition) -> str:
        """A reject's cause cites a line of a manifest, so for a partition with rejects the line numbers count too."""
        has_causes = stored.rejected or stored.skipped or stored.with_text_fault
        lines = [source.origin for source in partition.listed] if has_causes else []
        return digest_of([self.settings, partition.memo, partition.stamp, lines])[:32]
