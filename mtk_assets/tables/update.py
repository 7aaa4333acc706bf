"""Bring a table up to date with its corpus: build the partitions that have changed, and publish.

The driver holds partitions and their counts, never their sources.
"""

import logging
import time
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mtk_assets.core.digests import digest_of
from mtk_assets.errors import CheckFailed, InputError, MtkError
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.names import SHARDS
from mtk_assets.sources.partitions import Partition, Share
from mtk_assets.sources.source import DEFAULT_OPTIONS
from mtk_assets.tables.build import EXAMPLES, Builder, Built, Plan, RowProducer
from mtk_assets.tables.cache import Accepts, Cache, CommitConflict, Run
from mtk_assets.tables.changes import Changes, compare
from mtk_assets.tables.format import FORMAT_VERSION, Manifest, StoredPartition, Tally, hex_sum
from mtk_assets.tables.guards import check_upstream, refuse_shared_keys, refuse_to_shrink, require_sources
from mtk_assets.tables.heartbeat import running
from mtk_assets.tables.logs import log_losses, log_outcomes, log_texts
from mtk_assets.tables.publish import commit, complete, intact_files, point_at_newest
from mtk_assets.tables.shards import known_damage, remove_shard
from mtk_assets.tables.stamps import Stamps
from mtk_assets.tables.table import Table
from mtk_assets.tables.withdrawal import last_failure, require_no_new_failure, settle_suspects, withdrawing

log = logging.getLogger(__name__)

MOST_PLANS = 20


@dataclass(frozen=True)
class Update:
    manifest: Manifest
    counts: dict[str, int]  # each source once: encoded, reused, skipped or rejected
    rows_encoded: int
    seconds: float

    @property
    def rejected_share(self) -> float:
        """The share of rejects, leaving out skipped sources so that silent films cannot hide broken recordings.

        An unreadable shard is listed as one reject, but here it counts as an average partition.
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
    accepts: Accepts = "retries" if only_commit else "nothing" if retry_rejects else "rejects"
    attempt = _Attempt(table, root, producer)  # first, so that bad input leaves no folder behind
    with running(table.store) as name:
        for _ in range(MOST_PLANS):
            try:
                manifest, built = attempt.publish(_start(table, producer, name, accepts), allow_shrink)
            except CommitConflict as cause:
                log.info("Planning again, since %s.", last_cause := str(cause))
                attempt = _Attempt(table, root, producer)
                continue
            point_at_newest(table)
            log_outcomes(manifest, built)
            log_texts(table, manifest, attempt.corpus)
            rows = sum(each.rows_encoded for each in built)
            return Update(manifest, _counts(manifest, built), rows, time.perf_counter() - began)
    raise MtkError(f"{table.store.location}: gave up after {MOST_PLANS} plans, the last since {last_cause}.")


def fill_share(
    table: Table, root: str | Path, producer: RowProducer, share: Share, retry_rejects: bool = False
) -> dict[str, int]:
    """Make one job's rows, and publish nothing. Returns the counts of its sources, and how many are to be retried."""
    newest = _newest(table, producer)
    corpus = Corpus(root, producer.modality, producer.options)
    partitions = corpus.chosen_partitions(table.store, share)
    with running(table.store) as name:
        run = _start(table, producer, name, "nothing" if retry_rejects else "rejects")
        stamps = Stamps(table.store, corpus, run)
        shards = [partition for partition in partitions if partition.shard]  # a job has only a part of each group
        unchanged = stamps.unchanged(shards, newest, intact_files(table, newest))
        changed = [partition for partition in partitions if partition.name not in unchanged]
        stamps.await_commit()
        with withdrawing(table.store, run):
            built = _build(table, producer, Plan(table.store.address, run, None, None), changed)
    total = Tally.total([*unchanged.values(), *(each.partition for each in built)])
    log_outcomes(total, built)
    return _counts(total, built) | {"retry": total.retry}


class _Attempt:
    """One plan, from the newest version to the next."""

    def __init__(self, table: Table, root: str | Path, producer: RowProducer) -> None:
        self.table, self.store, self.producer = table, table.store, producer
        # In this order, so that a writer who commits during the listing wins, and is not undone by an older listing.
        self.previous = _newest(table, producer)
        self.corpus = Corpus(root, producer.modality, producer.options)
        self.version = self.previous.version + 1 if self.previous else 1
        self.folder = f"versions/{self.version:06d}-{uuid.uuid4().hex[:8]}"

    def publish(self, run: Run, allow_shrink: bool) -> tuple[Manifest, list[Built]]:
        """Returns the version that is now current, and the partitions that were built for it."""
        table, previous, partitions = self.table, self.previous, self.corpus.chosen_partitions(self.store)
        stamps, intact = Stamps(self.store, self.corpus, run), intact_files(table, previous)
        unchanged = stamps.unchanged(partitions, previous, intact)
        changed = [partition for partition in partitions if partition.name not in unchanged]
        plan = Plan(self.store.address, run, self.folder, previous.version if previous else None)
        try:
            with withdrawing(self.store, run):
                built = _build(table, self.producer, plan, changed)
                stored = unchanged | {each.partition.name: each.partition for each in built}
                manifest = self._manifest([stored[partition.name] for partition in partitions], built)
                upstream = self.producer.upstream_check
                if upstream and not (manifest.witnessed and manifest.witnessed.by == upstream.name):
                    others = [partition for partition in partitions if partition.name in unchanged]
                    result = check_upstream(upstream, table, Cache(self.store, run), previous, changed, others)
                    manifest = manifest.model_copy(update={"witnessed": result})
            if previous and _content(previous) == _content(manifest) and intact == previous.files:
                self.store.remove(self.folder)
                manifest = previous
            else:
                manifest = complete(table, manifest, previous)
                refuse_shared_keys(table, manifest, partitions)
                changes = compare(table, previous, manifest) if previous else Changes()
                if previous and not allow_shrink:
                    refuse_to_shrink(self.corpus, previous, changes)
                require_no_new_failure(self.store, run)
        except BaseException:
            with suppress(OSError):  # a full disk needs the room
                self.store.remove(self.folder)
            raise
        if manifest is not previous:
            commit(table, manifest)
            if previous:
                log_losses(table, previous, manifest, changes)
        stamps.remember(partitions, manifest.partitions, built)
        return manifest, built

    def _manifest(self, partitions: list[StoredPartition], built: list[Built]) -> Manifest:
        """The next manifest, with only the files that were built. `complete` adds the others."""
        corpus, previous, recipe = self.corpus, self.previous, self.producer.recipe
        require_sources(corpus, partitions, self.producer.measures)
        digest = digest_of([recipe.digest, hex_sum(int(partition.row_sum, 16) for partition in partitions)])
        return Manifest(
            **dict(Tally.total(partitions)),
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
            witnessed=previous.witnessed if previous and previous.digest == digest else None,
        )


def _content(manifest: Manifest) -> object:
    """What to compare to tell whether two versions differ."""
    own = {"format_version", "recipe", "source_root", "source_base", "options", "text_faults", "witnessed"}
    return manifest.model_dump(include=own), [(each.digest, each.memo) for each in manifest.partitions]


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


def _start(table: Table, producer: RowProducer, name: str, accepts: Accepts) -> Run:
    """Describe the run, and remove the cache files that the last verification found damaged."""
    recipe, failure = producer.recipe, last_failure(table.store, producer.recipe)
    for damaged in known_damage(table.store):
        if damaged.startswith("cache/"):
            remove_shard(table.store, damaged.removesuffix(".parquet"))
    is_reference, measures = producer.is_reference, producer.measures
    return Run(name, recipe, producer.columns, producer.limits, is_reference, failure, accepts, measures)


def _build(table: Table, producer: RowProducer, plan: Plan, partitions: list[Partition]) -> list[Built]:
    if not partitions:
        return []
    settle_suspects(table, plan.run)
    builder, built, warnings = Builder(plan), [], set[str]()
    only_commit = plan.run.accepts == "retries"
    results = builder.build_all(partitions, None) if only_commit else producer.build(builder, partitions)
    with closing(results):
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
