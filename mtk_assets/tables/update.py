"""Bring a table up to date with its corpus: build the partitions that have changed, and publish.

The driver holds partitions and their counts. A partition whose stamp is as the last run saw it is not opened.
"""

import json
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from mtk_assets.core import digests
from mtk_assets.core.digests import digest_of
from mtk_assets.core.wording import counted
from mtk_assets.errors import CheckFailed, InputError, Mismatch, MtkError
from mtk_assets.media.blocks import SILENT_CHANNEL
from mtk_assets.media.frame import UNLIKE_FRAMES
from mtk_assets.media.limits import CONCEALED, decoder_version
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.names import SHARDS
from mtk_assets.sources.partitions import Partition, Share
from mtk_assets.sources.source import DEFAULT_OPTIONS, MEASURED, Modality, ReadOptions, Source
from mtk_assets.tables.build import EXAMPLES, Builder, Built, Plan, RowProducer
from mtk_assets.tables.cache import Cache, CommitConflict, Run
from mtk_assets.tables.changes import Changes, compare
from mtk_assets.tables.format import FORMAT_VERSION, Manifest, StoredPartition, Tally, UpstreamResult, hex_sum
from mtk_assets.tables.heartbeat import running
from mtk_assets.tables.layout import AWAITING, STAMPS
from mtk_assets.tables.measuring import add_measurements
from mtk_assets.tables.publish import commit, complete, intact_files, point_at_newest
from mtk_assets.tables.shards import known_damage, remove_shard
from mtk_assets.tables.table import Table, database
from mtk_assets.tables.withdrawal import last_failure, require_no_new_failure, settle_suspects, withdrawing

log = logging.getLogger(__name__)

MOST_PLANS = 20
UPSTREAM_SOURCES = 3  # that are compared with another implementation
WARNED_NOTES = (CONCEALED, SILENT_CHANNEL, UNLIKE_FRAMES)


@dataclass(frozen=True)
class Update:
    manifest: Manifest
    counts: dict[str, int]  # each source once: encoded, reused, skipped or rejected
    rows_encoded: int
    seconds: float

    @property
    def rejected_share(self) -> float:
        """Skipped sources count for nothing, so that silent films cannot hide broken recordings.

        A shard of which nothing could be read is one reject, but counts as many as the other partitions have each.
        """
        manifest = self.manifest
        lost = sum(each.rejected == each.sources == 1 and each.name.endswith(SHARDS) for each in manifest.partitions)
        hidden = lost * max((manifest.sources - lost) / max(len(manifest.partitions) - lost, 1) - 1, 0)
        return (manifest.rejected + hidden) / max(manifest.sources - manifest.skipped + hidden, 1)

    def summary(self, table: Table) -> dict[str, Any]:
        manifest = self.manifest
        return {
            **self.counts,
            **manifest.model_dump(include={"version", "sources", "rows", "ids", "weights", "agreement", "witnessed"}),
            "stand_in": manifest.recipe.stand_in,
            "recipe": manifest.recipe.digest,
            "table": table.store.where(f"{manifest.folder}/rows"),
            "seconds": round(self.seconds, 2),
        }

    def require_few_rejects(self, allowed: float, table: Table) -> None:
        if self.rejected_share > allowed:
            rejects = table.store.where(f"{self.manifest.folder}/rejects.parquet")
            fault = CheckFailed(
                f"{self.manifest.source_root}: {self.rejected_share:.0%} of the sources were rejected, over the "
                f"{allowed:.0%} that max_rejected_share allows. The others are published. {rejects} gives the causes."
            )
            if not (self.manifest.rows or self.manifest.retry):  # the corpus as a whole cannot be used
                fault.exit_code = InputError.exit_code
            raise fault


def scan(
    table: Table, root: str | Path, modality: Modality, options: ReadOptions = DEFAULT_OPTIONS
) -> Iterator[Source]:
    """The sources of `root` with their digests and texts, a partition at a time. The table remembers what was read."""
    table.store.require_no_collision()
    for partition in Corpus(root, modality, options).chosen_partitions(table.store):
        yield from partition.scan(table.store).sources


def update_table(
    table: Table,
    root: str | Path,
    producer: RowProducer,
    allow_shrink: bool = False,
    *,
    only_commit: bool = False,
    retry_rejects: bool = False,
) -> Update:
    """Encode what the cache lacks, unless `only_commit`, and publish a version if anything has changed.

    If another writer commits first, it plans again. If a check fails it raises CheckFailed, and the last good version
    stays current.
    """
    began = time.perf_counter()
    _newest(table, producer)
    corpus = Corpus(root, producer.modality, producer.options)
    with running(table.store) as name:
        for _ in range(MOST_PLANS):
            accepts = "retries" if only_commit else "nothing" if retry_rejects else "rejects"
            try:
                attempt = _Attempt(table, corpus, producer, _start(table, producer, name, accepts))
                manifest, built = attempt.publish(allow_shrink)
            except CommitConflict as cause:
                last_cause, corpus = str(cause), Corpus(root, producer.modality, producer.options)
                log.info("Planning again, since %s.", last_cause)
                continue
            point_at_newest(table)
            _log_outcomes(manifest, built)
            _log_texts(table, manifest, corpus)
            rows = sum(each.rows_encoded for each in built)
            return Update(manifest, _counts(manifest, built), rows, time.perf_counter() - began)
    raise MtkError(f"{table.store.location}: gave up after {MOST_PLANS} plans, the last since {last_cause}.")


def fill_share(
    table: Table, root: str | Path, producer: RowProducer, share: Share, retry_rejects: bool = False
) -> dict[str, int]:
    """Make one job's rows, and publish nothing. Returns the counts of its sources, and how many are to be retried."""
    _newest(table, producer)
    corpus = Corpus(root, producer.modality, producer.options)
    partitions = corpus.chosen_partitions(table.store, share)
    with running(table.store) as name:
        run = _start(table, producer, name, "nothing" if retry_rejects else "rejects")
        table.store.write(_awaiting(run, corpus), b"")
        with withdrawing(table.store, run):
            built = _build(table, producer, Plan(table.store.address, run, None, None), partitions)
    _log_outcomes(total := Tally.total([each.partition for each in built]), built)
    return _counts(total, built) | {"retry": total.retry}


class _Attempt:
    """One plan, from the newest version to the next."""

    def __init__(self, table: Table, corpus: Corpus, producer: RowProducer, run: Run) -> None:
        self.table, self.store, self.corpus, self.producer, self.run = table, table.store, corpus, producer, run
        self.previous = _newest(table, producer)
        self.version = self.previous.version + 1 if self.previous else 1
        self.folder = f"versions/{self.version:06d}-{uuid.uuid4().hex[:8]}"
        self.settled_ns = corpus.listed_ns - digests.SETTLED_NS
        self.partitions = corpus.chosen_partitions(self.store)
        self.intact = intact_files(table, self.previous)
        self.settings = digest_of([run.recipe.digest, decoder_version(run.limits), vars(corpus.options)])
        self.stamps: dict[str, str] = {}  # what each partition came to in the last run, by `_key`
        with suppress(OSError, ValueError, TypeError):  # without them a run is only slower
            self.stamps |= json.loads(self.store.read(STAMPS))

    def publish(self, allow_shrink: bool) -> tuple[Manifest, list[Built]]:
        previous, unchanged = self.previous, self._unchanged()
        changed = [partition for partition in self.partitions if partition.name not in unchanged]
        plan = Plan(self.store.address, self.run, self.folder, previous.version if previous else None)
        try:
            with withdrawing(self.store, self.run):
                built = _build(self.table, self.producer, plan, changed)
                stored = unchanged | {each.partition.name: each.partition for each in built}
                manifest = self._manifest([stored[partition.name] for partition in self.partitions], built)
            if previous and _content(previous) == _content(manifest) and self.intact == previous.files:
                self.store.remove(self.folder)
                manifest = previous
            else:
                manifest = complete(self.table, manifest, previous)
                self._refuse_shared_keys(manifest)
                changes = compare(self.table, previous, manifest) if previous else Changes()
                if not allow_shrink:
                    self._refuse_to_shrink(changes)
                require_no_new_failure(self.store, self.run)
        except BaseException:
            with suppress(OSError):  # a full disk needs the room
                self.store.remove(self.folder)
            raise
        if manifest is not previous:
            commit(self.table, manifest)
            self._log_losses(changes)
        self._remember(stored, {each.partition.name for each in built if not each.is_final})
        return manifest, built

    def _key(self, partition: Partition, with_lines: bool) -> str:
        """A fault's message gives a manifest's line, so a partition that has one must not have moved."""
        lines = [source.origin for source in partition.listed] if with_lines else []
        return digest_of([self.settings, partition.memo, partition.stamp, lines])[:32]

    def _unchanged(self) -> dict[str, StoredPartition]:
        """The partitions that the newest version has as they would be built now, by name."""
        stored = {each.name: each for each in self.previous.partitions} if self.previous else {}
        return {
            partition.name: old
            for partition in self.partitions
            if (old := stored.get(partition.name))
            and self.stamps.get(self._key(partition, bool(old.rejected or old.with_text_fault))) == old.digest
            and all(name in self.intact for name in old.files)
            and not (old.rejected and self.run.accepts == "nothing")
        }

    def _remember(self, stored: dict[str, StoredPartition], may_change: set[str]) -> None:
        """A trial leaves the table's memory as it was."""
        if self.corpus.options.limit:
            return
        stamps = {
            self._key(partition, bool(new.rejected or new.with_text_fault)): new.digest
            for partition in self.partitions
            if (new := stored[partition.name]).name not in may_change and partition.changed_ns < self.settled_ns
        }
        with suppress(OSError):
            if stamps != self.stamps:
                self.store.write(STAMPS, json.dumps(stamps).encode())
            self.store.remove(_awaiting(self.run, self.corpus))

    def _manifest(self, partitions: list[StoredPartition], built: list[Built]) -> Manifest:
        """With the files that were built. `complete` adds the others."""
        corpus, recipe, total = self.corpus, self.run.recipe, Tally.total(partitions)
        if partitions and (lacks := set.intersection(*(set(partition.lacks) for partition in partitions))):
            cause = f"no source of {corpus.root} has a column {min(lacks)}."
            if min(lacks) in MEASURED and self.run.measures:
                cause += " mtk measures it while it tokenizes, so give it to the --where of an export."
            raise InputError("--where", cause)
        if not total.sources:
            kept_none = f"none of its sources matches --where {corpus.options.where}."
            raise InputError(corpus.root, kept_none if corpus.options.where else f"lists no {corpus.modality} sources.")
        digest = digest_of([recipe.digest, hex_sum(int(partition.row_sum, 16) for partition in partitions)])
        return Manifest(
            **dict(total),
            format_version=FORMAT_VERSION,
            version=self.version,
            created=datetime.now(UTC),
            folder=self.folder,
            partitions=partitions,
            files={name: file for each in built for name, file in each.files.items()},
            recipe=recipe,
            weights=self.producer.weights,
            weights_from=self.producer.weights_from,
            source_root=corpus.root,
            source_base=corpus.base,
            options={name: own for name, own in vars(corpus.options).items() if own != getattr(DEFAULT_OPTIONS, name)},
            text_faults=[str(fault) for fault in corpus.findings.faults[:EXAMPLES]],
            digest=digest,
            witnessed=self._check_upstream(digest, {each.partition.name for each in built}),
        )

    def _check_upstream(self, digest: str, changed: set[str]) -> UpstreamResult | None:
        """Compare a few sources with another implementation, the new ones first, unless these rows have been."""
        previous, upstream = self.previous, self.producer.upstream_check
        earlier = previous.witnessed if previous and previous.digest == digest else None
        if not upstream or (earlier and earlier.by == upstream.name):
            return earlier
        cache = Cache(self.store, self.run)

        def sources(partitions: list[Partition]) -> Iterator[tuple[Source, str, bool]]:
            """Each that has rows, with its shard, and whether it is new."""
            for partition in partitions:
                scanned = partition.scan(self.store).sources
                if self.run.measures:  # which gives each the channel of its rows
                    add_measurements(cache, scanned)
                listed = {source.digest: source for source in scanned if not source.error}
                old = set()
                if previous and previous.recipe == self.run.recipe:
                    with suppress(InputError):
                        old = set(self.table.digests(previous, (source.name for source in listed.values())).values())
                for key, cached in sorted(cache.find(listed).items(), key=lambda item: (item[0] in old, item[0])):
                    if cached.outcome.rows:
                        yield listed[key], cached.shard, key not in old

        cases, ordered = [], sorted(self.partitions, key=lambda partition: partition.name not in changed)
        for source, shard, _ in islice(sources(ordered), UPSTREAM_SOURCES):
            rows = cache.rows(shard).filter(pc.field("digest") == source.digest)
            cases.append((source, rows["ids"][0].values.to_numpy()))
        try:
            return UpstreamResult(by=upstream.name, agreement=upstream.verify(cases))
        except Mismatch:
            for shard in {shard for _, shard, is_new in sources(ordered[: len(changed)]) if is_new}:
                remove_shard(self.store, shard)  # other jobs may have made them
            raise

    def _refuse_shared_keys(self, manifest: Manifest) -> None:
        """A worker sees one tar, so it cannot tell that a row of a manifest for several also fits another's member."""
        uses = Counter(file for partition in self.partitions for file in partition.manifests)
        sharing = {p.name: file for p in self.partitions for file in p.manifests if uses[file] > 1}
        if not sharing:
            return
        with database() as connection:
            version = manifest.only(lambda each: each.name in sharing)
            self.table.scan_sources(connection, version, ["source", "text", "content"]).create_view("members")
            twice = connection.sql(
                r"SELECT min(source), max(source) FROM members WHERE text <> '' "
                r"GROUP BY regexp_replace(source, '^.*?\.(tar|tgz)(\.\w+)?/', ''), text "
                r"HAVING count(DISTINCT content) > 1 ORDER BY 1 LIMIT 1"
            ).fetchall()
        if twice:
            file = next(file for name, file in sharing.items() if twice[0][0].startswith(f"{name}/"))
            cause = f"has a row that fits both {twice[0][0]} and {twice[0][1]}, so nothing was published."
            raise InputError(
                file.location, f"{cause} Give each tar a manifest with its own name, as a.jsonl for a.tar."
            )

    def _refuse_to_shrink(self, changes: Changes) -> None:
        had = self.previous.with_rows if self.previous else 0
        if changes.lost <= max(10, had / 10):
            return
        options, count = self.corpus.options, f"{changes.lost} of the table's {had} sources"
        if options.limit or options.where != (self.previous and self.previous.options.get("where")):
            cause = f"{'--limit' if options.limit else '--where'} would drop {count}, so nothing was published."
            advice = "For a trial, give another --out."
        else:
            cause, advice = f"{count} are gone or unreadable, so nothing was published.", "Is the folder mounted?"
        way_out = "To drop them, pass --allow-shrink or set allow_shrink = true."
        raise InputError(self.corpus.root, f"{cause} {advice} {way_out}")

    def _log_losses(self, changes: Changes) -> None:
        """Say which rows of the version before are not in this one."""
        if not (previous := self.previous) or not (changes.lost or changes.changed):
            return
        moved = previous.source_root != self.corpus.root
        log.log(
            logging.WARNING if moved else logging.INFO,
            "%s: %sIt had %d sources: %d dropped, %d replaced by other content. Version %d has them until `mtk gc`.",
            self.store.location,
            f"was the table of {previous.source_root}, and is now that of {self.corpus.root}. " if moved else "",
            previous.with_rows,
            changes.lost,
            changes.changed,
            previous.version,
        )


def _content(manifest: Manifest) -> object:
    """All in which two versions can differ."""
    own = {"format_version", "recipe", "source_root", "source_base", "options", "text_faults", "witnessed"}
    return manifest.model_dump(include=own), [partition.digest for partition in manifest.partitions]


def _awaiting(run: Run, corpus: Corpus) -> str:
    """While this file exists, jobs have made rows for a commit that is still to come."""
    return f"{run.folder}/{AWAITING}{digest_of([corpus.root, vars(corpus.options)])[:16]}"


def _newest(table: Table, producer: RowProducer) -> Manifest | None:
    table.store.require_no_collision()
    if not (newest := table.newest()):
        return None
    if newest.recipe.name != producer.recipe.name:
        raise InputError(table.store.location, f"holds a {newest.recipe.name} table. Choose another folder.")
    if producer.recipe.stand_in and not newest.recipe.stand_in:
        cause = f"holds the ids of {newest.weights}, and stand-in ids would replace them. Choose another folder."
        raise InputError(table.store.location, cause)
    return newest


def _start(table: Table, producer: RowProducer, name: str, accepts: Any) -> Run:
    failure = last_failure(table.store, producer.recipe)
    run = Run(
        name,
        producer.recipe,
        producer.columns,
        producer.limits,
        producer.is_reference,
        failure,
        accepts,
        producer.measures,
    )
    for damaged in known_damage(table.store):
        if damaged.startswith("cache/"):
            remove_shard(table.store, damaged.removesuffix(".parquet"))
    return run


def _build(table: Table, producer: RowProducer, plan: Plan, partitions: list[Partition]) -> list[Built]:
    if not partitions:
        return []
    settle_suspects(table, plan.run)
    builder, built, warnings = Builder(plan), [], set[str]()
    only_commit = plan.run.accepts == "retries"
    with closing(
        builder.build_all(partitions, None) if only_commit else producer.build(builder, partitions)
    ) as results:
        for each in results:
            built.append(each)
            for warning in each.warnings:
                if warning not in warnings and len(warnings) < EXAMPLES:
                    warnings.add(warning)
                    log.warning("%s", warning)
    return built


def _counts(total: Tally, built: list[Built]) -> dict[str, int]:
    usable = total.sources - total.skipped - total.rejected
    encoded = min(sum(each.encoded for each in built), usable)
    return {"encoded": encoded, "reused": usable - encoded, "skipped": total.skipped, "rejected": total.rejected}


def _log_outcomes(total: Tally, built: list[Built]) -> None:
    for status, level in (("rejected", logging.WARNING), ("skipped", logging.INFO)):
        examples = [example for each in built for example in each.examples if example[1].status == status][:EXAMPLES]
        for name, outcome in examples:
            log.log(level, "%s is %s: %s", name, status, outcome.cause)
        if others := getattr(total, status) - len(examples):
            sources = counted(others, "more source" if examples else "source")
            log.log(level, "%s %s %s.", sources, "is" if others == 1 else "are", status)
    for note, count in total.notes.items():
        log.log(
            logging.WARNING if note in WARNED_NOTES else logging.INFO,
            "%d of %d sources: %s.",
            count,
            total.sources,
            note,
        )


def _log_texts(table: Table, manifest: Manifest, corpus: Corpus) -> None:
    column, bare = corpus.options.text_column, manifest.with_rows - manifest.with_text
    if bare and (column or (not manifest.with_text and (corpus.shards or corpus.manifests))):
        partition = next(each for each in manifest.partitions if each.with_text < each.with_rows)
        name, record = next(item for item in table.records_of(manifest, partition).items() if not item[1].text)
        advice = f"If one of {', '.join(record.columns)} has it, name it with --text-column."
        if manifest.with_text:
            log.warning("%d of %d sources have no text under %s, such as %s.", bare, manifest.with_rows, column, name)
        elif column:
            log.warning("The text column %s is not used: no source has it.", column)
        else:
            log.warning("%s: no source has a text. %s", corpus.root, advice if record.columns else "Only ids are kept.")
    if fault := table.text_fault(manifest):
        log.warning("Some text cannot be read, which will stop an export. %s", fault)
