"""Know that a corpus of shards has nothing new from the shards' stamps alone, without a look at any one source."""

import contextlib
import time

from mtk_assets.core import digests
from mtk_assets.media.limits import decoder_version
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.source import Source
from mtk_assets.tables.format import Manifest, Outcome
from mtk_assets.tables.producer import RowProducer
from mtk_assets.tables.shards import known_damage
from mtk_assets.tables.table import Table

LAST_RUN = "cache/unchanged.json"


class LastRun:
    """Create it right after the corpus is listed, since it notes which shards were too fresh to trust then."""

    def __init__(self, table: Table, corpus: Corpus, producer: RowProducer) -> None:
        self.store, self.corpus, self.producer = table.store, corpus, producer
        is_settled = all(time.time_ns() - file.changed_ns > digests.SETTLED_NS for file in corpus.shards.values())
        has_others = corpus.manifests or any(folder.sources for folder in corpus.folders)
        self.applies = is_settled and not has_others and not producer.upstream_check

    def is_unchanged(self, manifest: Manifest) -> bool:
        """Whether the corpus, the settings and the table's files are all as the last run left them."""
        with contextlib.suppress(OSError):
            return self.applies and self.store.read(LAST_RUN) == self._state(manifest)
        return False

    def record(self, manifest: Manifest, sources: list[Source], outcomes: dict[str, Outcome]) -> None:
        """Nothing is recorded if a source must be tried again, or a Parquet file names files outside it."""
        if self.applies and not any(s.origin for s in sources) and not any(o.retry for o in outcomes.values()):
            with contextlib.suppress(OSError):  # the next run is then only slower
                self.store.write(LAST_RUN, self._state(manifest))

    def _state(self, manifest: Manifest) -> bytes:
        corpus, producer = self.corpus, self.producer
        read = [manifest.source_root == corpus.root, corpus.shards, corpus.index_kind, vars(corpus.options)]
        files = [self.store.sizes(folder) for folder in (manifest.folder, f"cache/{producer.recipe.digest}")]
        made = [producer.recipe.digest, producer.is_reference, decoder_version(producer.limits)]
        return f'"{digests.digest_of([read, files, made, sorted(known_damage(self.store))])}"'.encode()
