"""What becomes of each source in the next version, given what it had in the last."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mtk_assets.errors import InputError
from mtk_assets.media.blocks import SILENT_CHANNEL
from mtk_assets.media.frame import UNLIKE_FRAMES
from mtk_assets.media.limits import CONCEALED
from mtk_assets.sources.names import split_channel
from mtk_assets.sources.source import Source
from mtk_assets.tables.cache import Cache
from mtk_assets.tables.format import Manifest, Outcome
from mtk_assets.tables.producer import record_fault
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

LOGGED_CAUSES = 10
WARNED_NOTES = (CONCEALED, SILENT_CHANNEL, UNLIKE_FRAMES)

Digests = dict[str, str]  # by source


def digests_with_rows(table: Table, manifest: Manifest | None) -> Digests:
    """If the list of sources is damaged, they are read from the rows. If those are too, there is nothing to protect."""
    if manifest is None:
        return {}
    with suppress(InputError):
        return table.digests(manifest)
    with suppress(InputError):
        parts = table.parts(manifest, ["source", "digest"])
        return {row["source"]: row["digest"] for part in parts for row in part.to_pylist()}
    return {}


def outcomes_of(sources: list[Source], cache: Cache, before: Digests) -> dict[str, Outcome]:
    """By source. One that met a fault of the machine keeps the rows that it had."""
    outcomes = {}
    for source in sources:
        if source.error:
            outcome = record_fault(Outcome(""), source.error)
        else:
            outcome = cache.outcomes.get(source.digest) or cache.to_retry[source.digest]
        if source.origin and outcome.cause:
            outcome = replace(outcome, cause=f"{source.origin}: {outcome.cause}")
        outcomes[source.name] = replace(outcome, notes=[*outcome.notes, source.note]) if source.note else outcome
    for name, folder in _unlisted(before, sources).items():
        outcomes[name] = outcomes[folder]
    for name, outcome in outcomes.items():
        if outcome.retry and (earlier := cache.outcomes.get(before.get(name, ""))):
            outcomes[name] = replace(outcome, digest=earlier.digest, rows=earlier.rows, ids=earlier.ids)
    return outcomes


def still_listed(before: Digests, sources: list[Source]) -> Digests:
    return {source.name: source.digest for source in sources} | dict.fromkeys(_unlisted(before, sources), "")


def refuse_to_shrink(root: str | Path, before: Digests, after: Digests) -> None:
    kept = set(after.values())
    dropped = sum(name not in after and digest not in kept for name, digest in before.items())
    if dropped > max(10, len(before) / 10):
        raise InputError(
            root,
            f"{dropped} of the table's {len(before)} sources are gone or unreadable, so nothing was published. "
            "Is the folder mounted? To drop them, pass --allow-shrink or set allow_shrink = true.",
        )


def log_losses(table: Table, previous: Manifest, manifest: Manifest, before: Digests, after: Digests) -> None:
    """Say which rows of the version before are not in this one."""
    kept = set(after.values())
    lost = [name for name, digest in before.items() if digest not in kept]
    if not lost:
        return
    replaced, moved = sum(name in after for name in lost), previous.source_root != manifest.source_root
    log.log(
        logging.WARNING if moved else logging.INFO,
        "%s: %sIt had %d sources: %d dropped, %d replaced by other content. Version %d has them until `mtk gc`.",
        table.store.location,
        f"was the table of {previous.source_root}, and is now that of {manifest.source_root}. " if moved else "",
        len(before),
        len(lost) - replaced,
        replaced,
        previous.version,
    )


def log_outcomes(outcomes: dict[str, Outcome]) -> None:
    for status, level in (("rejected", logging.WARNING), ("skipped", logging.INFO)):
        names = [name for name, outcome in outcomes.items() if outcome.status == status]
        for name in names[:LOGGED_CAUSES]:
            log.log(level, "%s is %s: %s", name, status, outcomes[name].cause)
        if len(names) > LOGGED_CAUSES:
            log.log(level, "%d more sources are %s.", len(names) - LOGGED_CAUSES, status)
    for note, count in Counter(note for outcome in outcomes.values() for note in outcome.notes).items():
        level = logging.WARNING if note in WARNED_NOTES else logging.INFO
        log.log(level, "%d of %d sources: %s.", count, len(outcomes), note)


def _unlisted(before: Digests, sources: list[Source]) -> dict[str, str]:
    """Earlier sources that are missing only because their folder, shard or file cannot be read now, with its name."""
    # A folder of frames that was listed holds no other sources.
    unreadable = {s.name for s in sources if isinstance(s.error, OSError) and not (s.is_folder and s.files)}
    if not unreadable:
        return {}
    listed = {source.name for source in sources}
    holders = {name: [split_channel(name)[0], *map(str, Path(name).parents)] for name in before if name not in listed}
    return {name: holder for name in holders for holder in holders[name] if holder in unreadable}
