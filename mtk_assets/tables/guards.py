"""Check the next version as a whole before it is committed. A worker sees too little of it for these questions."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import pyarrow.compute as pc

from mtk_assets.errors import InputError, Mismatch
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.partitions import Partition
from mtk_assets.sources.source import MEASURED, Source
from mtk_assets.sources.texts import GO_ON
from mtk_assets.tables.build import UpstreamCheck
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.changes import Changes
from mtk_assets.tables.format import Manifest, StoredPartition, Tally, UpstreamResult
from mtk_assets.tables.measuring import add_measurements
from mtk_assets.tables.shards import remove_shard
from mtk_assets.tables.table import Table, database

UPSTREAM_SOURCES = 3  # how many sources are compared with another implementation


def require_sources(corpus: Corpus, partitions: list[StoredPartition], measures: bool) -> None:
    """Refuse a --where or a --text-column that no source has, and a corpus of which nothing is left."""
    if partitions and (lacks := set.intersection(*(set(partition.lacks) for partition in partitions))):
        readable = " that can be read now" if any(partition.retry for partition in partitions) else ""
        cause = f"no source of {corpus.root}{readable} has a column {min(lacks)}."
        if min(lacks) in MEASURED and measures:
            cause += " mtk measures it while it tokenizes, so give it to the --where of an export."
        raise InputError("--where", cause)
    if not any(partition.sources for partition in partitions):
        kept_none = f"none of its sources matches --where {corpus.options.where}."
        raise InputError(corpus.root, kept_none if corpus.options.where else f"lists no {corpus.modality} sources.")
    total, column = Tally.total(partitions), corpus.options.text_column
    if column and total.with_rows and not (total.with_text or corpus.options.allow_missing_text):
        raise InputError("--text-column", f"no source of {corpus.root} has a text under {column}. {GO_ON}")


def refuse_shared_keys(table: Table, manifest: Manifest, partitions: list[Partition]) -> None:
    """A row of a manifest that serves several tars must not fit a member of two."""
    uses = Counter(file for partition in partitions for file in partition.manifests)
    sharing = {p.name: file for p in partitions for file in p.manifests if uses[file] > 1}
    if not sharing:
        return
    with database() as connection:
        version = manifest.only(lambda each: each.name in sharing)
        table.scan_sources(connection, version, ["source", "text", "content"]).create_view("members")
        twice = connection.sql(
            r"SELECT min(source), max(source) FROM members WHERE text <> '' "
            r"GROUP BY regexp_replace(source, '^.*?\.(tar|tgz)(\.\w+)?/', ''), text "
            r"HAVING count(DISTINCT content) > 1 ORDER BY 1 LIMIT 1"
        ).fetchall()
    if twice:
        file = next(file for name, file in sharing.items() if twice[0][0].startswith(f"{name}/"))
        cause = f"has a row that fits both {twice[0][0]} and {twice[0][1]}, so nothing was published."
        raise InputError(file.location, f"{cause} Give each tar a manifest with its own name, as a.jsonl for a.tar.")


def refuse_to_shrink(corpus: Corpus, previous: Manifest, changes: Changes) -> None:
    if changes.lost <= max(10, previous.with_rows / 10):
        return
    options, count = corpus.options, f"{changes.lost} of the table's {previous.with_rows} sources"
    if options.limit or options.where != previous.options.get("where"):
        cause = f"{'--limit' if options.limit else '--where'} would drop {count}, so nothing was published."
        advice = "For a trial, give another --out."
    else:
        cause, advice = f"{count} are gone or unreadable, so nothing was published.", "Is the folder mounted?"
    way_out = "To drop them, pass --allow-shrink or set allow_shrink = true."
    raise InputError(corpus.root, f"{cause} {advice} {way_out}")


def check_upstream(
    upstream: UpstreamCheck,
    table: Table,
    cache: Cache,
    previous: Manifest | None,
    changed: list[Partition],
    others: list[Partition],
) -> UpstreamResult:
    """Compare a few sources with another implementation, the new ones first."""

    def sources(partitions: list[Partition]) -> Iterator[tuple[Source, str, bool]]:
        """Each source that has rows, with its shard and whether it is new."""
        for partition in partitions:
            scanned = partition.scan(table.store).sources
            if cache.run.measures:  # this also sets each source's channel
                add_measurements(cache, scanned)
            listed = {source.digest: source for source in scanned if not source.error}
            old = set()
            if previous and previous.recipe == cache.run.recipe:
                with suppress(InputError):
                    old = set(table.digests(previous, (source.name for source in listed.values())).values())
            for key, cached in sorted(cache.find(listed).items(), key=lambda item: (item[0] in old, item[0])):
                if cached.outcome.rows:
                    yield listed[key], cached.shard, key not in old

    cases = []
    for source, shard, _ in islice(sources(changed + others), UPSTREAM_SOURCES):
        rows = cache.rows(shard).filter(pc.field("digest") == source.digest)
        cases.append((source, rows["ids"][0].values.to_numpy()))
    try:
        return UpstreamResult(by=upstream.name, agreement=upstream.verify(cases))
    except Mismatch:
        for shard in {shard for _, shard, is_new in sources(changed) if is_new}:
            remove_shard(table.store, shard)  # other jobs may have made them
        raise
