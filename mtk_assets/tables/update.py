"""Bring a table up to date with a folder: plan, make what is missing, and publish."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow.compute as pc
from tqdm import tqdm

from mtk_assets.digests import DigestMemo
from mtk_assets.errors import CheckFailed, InputError, Mismatch
from mtk_assets.media.sources import Kind, Source, require_sources, with_digest
from mtk_assets.media.versions import decoder_version
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.format import Manifest, Outcome, Witnessed
from mtk_assets.tables.maker import RowMaker, Witness, record_fault
from mtk_assets.tables.publish import LostRace, point_at_newest, publish
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

WITNESS_SOURCES = 3
LOGGED_CAUSES = 10


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    encoded: int  # sources
    rows_encoded: int
    seconds: float

    @property
    def counts(self) -> dict[str, int]:
        """Each source is counted once."""
        skipped, rejected = self.manifest.skipped, self.manifest.rejected
        reused = self.manifest.sources - self.encoded - skipped - rejected
        return {"encoded": self.encoded, "reused": reused, "skipped": skipped, "rejected": rejected}

    @property
    def rejected_share(self) -> float:
        """Skipped sources count for nothing, so that silent films cannot hide broken recordings."""
        return self.manifest.rejected / max(self.manifest.sources - self.manifest.skipped, 1)

    def require_few_rejects(self, allowed: float, table: Table) -> None:
        if self.rejected_share > allowed:
            rejects = table.store.where(f"{self.manifest.folder}/rejects.parquet")
            raise CheckFailed(
                f"{self.manifest.source_root}: {self.rejected_share:.0%} of the sources were rejected, over the "
                f"{allowed:.0%} that max_rejected_share allows. The others are published. {rejects} gives the causes."
            )


def scan(table: Table, root: Path, kind: Kind) -> list[Source]:
    """The sources under `root` with their digests, which the table remembers."""
    memo = DigestMemo(table.store, "cache/digests.json")
    listed = tqdm(require_sources(root, kind), desc="digests", unit=" sources", disable=None, delay=1, leave=False)
    sources = [with_digest(source, memo) for source in listed]
    memo.save()
    return sources


def update_table(table: Table, root: Path, maker: RowMaker, allow_shrink: bool = False) -> Run:
    """If a check fails this raises CheckFailed, and the last good version stays current."""
    began = time.perf_counter()
    made: set[str] = set()
    while True:
        try:
            manifest, outcomes = _attempt(table, root, maker, allow_shrink, made)
        except LostRace:
            log.info("Another writer committed first. Planning again.")
            continue
        point_at_newest(table)
        _log_outcomes(outcomes)
        encoded = {o.digest: o.rows for o in outcomes.values() if o.status == "ok" and o.digest in made}
        return Run(manifest, len(encoded), sum(encoded.values()), time.perf_counter() - began)


def _attempt(
    table: Table, root: Path, maker: RowMaker, allow_shrink: bool, made: set[str]
) -> tuple[Manifest, dict[str, Outcome]]:
    previous = table.newest()
    if previous and previous.recipe.name != maker.recipe.name:
        raise InputError(table.store.location, f"holds a {previous.recipe.name} table. Choose another folder.")
    sources = scan(table, root, maker.kind)
    before = _digests_with_rows(table, previous)
    cache = Cache(table.store, maker.recipe, maker.columns, decoder_version())
    if not allow_shrink:  # before the work too, so that an unmounted folder is known at once
        listed = {source.name: source.digest for source in sources}
        _refuse_to_shrink(root, before, listed | dict.fromkeys(_unlisted(before, sources), ""))

    missing = {s.digest: s for s in sources if not s.error and s.digest not in cache.outcomes}
    try:
        if missing and maker.witness:
            maker.witness.verify([])  # one that cannot run should say so before the work
        to_retry = _make(cache, maker, list(missing.values()))
        made.update(missing)
        outcomes = _outcomes(sources, cache, to_retry, before)
        same_recipe = previous and previous.recipe == maker.recipe
        witnessed = previous.witnessed if previous and same_recipe else None
        new = {outcome.digest for outcome in outcomes.values() if outcome.rows} - set(before.values())
        if maker.witness and (new or missing or not witnessed or witnessed.by != maker.witness.name):
            witnessed = _ask_witness(maker.witness, cache, sources, new)
        elif new:
            witnessed = None  # it has not seen these rows
    except Mismatch:
        cache.discard_run()
        raise

    if not allow_shrink:
        _refuse_to_shrink(root, before, {name: outcome.digest for name, outcome in outcomes.items() if outcome.rows})
    manifest = publish(
        table,
        cache,
        maker.recipe,
        outcomes,
        previous,
        source_root=str(root.absolute()),
        weights=maker.weights,
        witnessed=witnessed,
    )
    return manifest, outcomes


def _make(cache: Cache, maker: RowMaker, sources: list[Source]) -> dict[str, Outcome]:
    """Fill the cache. Returns, by digest, the outcomes that it must not keep."""
    to_retry = {}
    try:
        for outcome, rows in maker.make(sources) if sources else ():
            if outcome.retry:
                to_retry[outcome.digest] = outcome
                continue
            rows = rows if outcome.status == "ok" else []
            outcome.rows, outcome.ids = len(rows), sum(len(row.get("ids", ())) for row in rows)
            cache.add(outcome, rows, maker.agreement)
    except KeyboardInterrupt:
        cache.close_shard(maker.agreement)
        raise
    cache.close_shard(maker.agreement)
    return to_retry


def _outcomes(
    sources: list[Source], cache: Cache, to_retry: dict[str, Outcome], before: dict[str, str]
) -> dict[str, Outcome]:
    outcomes = {}
    for source in sources:
        if source.error:
            outcome = record_fault(source, Outcome(""), source.error)
        else:
            outcome = to_retry.get(source.digest) or cache.outcomes[source.digest]
        outcomes[source.name] = replace(outcome, notes=[*outcome.notes, source.note]) if source.note else outcome
    for name, folder in _unlisted(before, sources).items():
        outcomes[name] = outcomes[folder]
    for name, outcome in outcomes.items():
        if outcome.retry and (earlier := cache.outcomes.get(before.get(name, ""))):
            outcomes[name] = replace(outcome, digest=earlier.digest, rows=earlier.rows, ids=earlier.ids)
    return outcomes


def _unlisted(before: dict[str, str], sources: list[Source]) -> dict[str, str]:
    """Earlier sources that lie in a folder which cannot be listed now, each with that folder."""
    closed = {source.name for source in sources if isinstance(source.error, OSError)}
    if not closed:
        return {}
    return {name: str(folder) for name in before for folder in Path(name).parents if str(folder) in closed}


def _digests_with_rows(table: Table, manifest: Manifest | None) -> dict[str, str]:
    if manifest is None or not table.store.exists(f"{manifest.folder}/sources.parquet"):
        return {}
    sources = table.sources(manifest).filter(pc.field("rows") > 0)
    return dict(zip(sources["source"].to_pylist(), sources["digest"].to_pylist(), strict=True))


def _refuse_to_shrink(root: Path, before: dict[str, str], after: dict[str, str]) -> None:
    kept = set(after.values())
    dropped = sum(name not in after and digest not in kept for name, digest in before.items())
    if dropped > max(10, len(before) / 10):
        raise InputError(
            root,
            f"{dropped} of the table's {len(before)} sources are gone or unreadable, so nothing was published. "
            "Is the folder mounted? To drop them, pass --allow-shrink or set allow_shrink = true.",
        )


def _ask_witness(witness: Witness, cache: Cache, sources: list[Source], new: set[str]) -> Witnessed:
    usable = {s.digest: s for s in sources if s.digest in cache.outcomes and cache.outcomes[s.digest].rows}
    cases = []
    for digest in sorted(usable, key=lambda digest: (digest not in new, digest))[:WITNESS_SOURCES]:
        rows = cache.rows(cache.shard_of[digest]).filter(pc.field("digest") == digest)
        cases.append((usable[digest], rows["ids"][0].values.to_numpy()))
    return Witnessed(by=witness.name, agreement=witness.verify(cases))


def _log_outcomes(outcomes: dict[str, Outcome]) -> None:
    for status, level in (("rejected", logging.WARNING), ("skipped", logging.INFO)):
        names = [name for name, outcome in outcomes.items() if outcome.status == status]
        for name in names[:LOGGED_CAUSES]:
            log.log(level, "%s is %s: %s", name, status, outcomes[name].cause)
        if len(names) > LOGGED_CAUSES:
            log.log(level, "%d more sources are %s.", len(names) - LOGGED_CAUSES, status)
    for note, count in Counter(note for outcome in outcomes.values() for note in outcome.notes).items():
        log.info("%d of %d sources: %s.", count, len(outcomes), note)
