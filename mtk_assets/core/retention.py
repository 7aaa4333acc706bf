"""How long `mtk gc` keeps things, and the history of reports, which has no other keeper."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from mtk_assets.core.store import Store

T = TypeVar("T")

FOLDER = "history"
KEPT = re.compile(r"(?P<date>[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{6}Z)_(?P<run>[0-9a-f-]{36})_\w+\.(json|html|png)")


class Retention(NamedTuple):
    """The one rule for tables, datasets, engines and reports: keep the last few, and whatever was used lately."""

    keep: int
    since: float  # a POSIX time

    def expired(self, last_used: Mapping[T, float]) -> list[T]:
        """What the rule does not keep. `last_used` gives each thing's POSIX time of last use, with the oldest first.

        Example: `Retention(keep=1, since=25).expired({"a": 10, "b": 30, "c": 20})` is `["a"]`.
        """
        earlier = list(last_used)[: max(len(last_used) - self.keep, 0)]
        return [thing for thing in earlier if last_used[thing] < self.since]


def keep_report(store: Store, names: list[str], run_id: str) -> list[str]:
    """Copy a report's files to history/DATE_RUN_NAME, and say where each is. On a disk the copies are hard links."""
    run = f"{FOLDER}/{datetime.now(UTC):%Y-%m-%dT%H%M%SZ}_{run_id}"
    for name in names:
        store.copy(name, f"{run}_{name}")
    return [store.where(f"{run}_{name}") for name in names]


def has_history(location: str) -> bool:
    return any(map(KEPT.fullmatch, Store(location).names(FOLDER)))


def collect_reports(location: str, retention: Retention, dry_run: bool = False) -> Iterator[str]:
    """Remove an asset's expired reports. Yields a line for each file."""
    store, reports = Store(location), defaultdict(list)
    for file in filter(None, map(KEPT.fullmatch, store.names(FOLDER))):
        reports[file["date"], file["run"]].append(f"{FOLDER}/{file.string}")
    for report in retention.expired({key: datetime.fromisoformat(key[0]).timestamp() for key in reports}):
        for name in reports[report]:
            if not dry_run:
                store.remove(name)
            yield f"remove {store.where(name)}"
