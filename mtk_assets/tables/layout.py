"""The names that mtk gives to a table's files. Any other file in the folder is the user's, and is never touched."""

import contextlib
import logging
import os
import re
import time
import uuid

from mtk_assets.core.store import DRAFT, NO_LINKS, Store
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)

STAMPS = "cache/stamps.json"  # by which a run knows the partitions that have not changed
AWAITING = "awaiting-"  # starts the name of a file that says that a recipe's rows wait for a commit

_RUN = "[0-9]{20}-[0-9a-f]{8}"
_VERSION = "versions/[0-9]{6}-[0-9a-f]{8}"
_RECIPE = "cache/[0-9a-f]{16}"
_MEMO = "cache/(digests|index/(texts|channels|[0-9a-f]{16}))"
_OWN_FOLDERS = (
    rf"manifests|running|cache(/index|/dataset)?|{_MEMO}|{_RECIPE}|{_VERSION}|{_VERSION}/(rows|sources\.parquet)"
)
_OWN_FILES = [
    r"manifests/[0-9]{6}\.json",
    rf"{_VERSION}/(sources|rejects|records|(rows|sources\.parquet)/part-[0-9a-f]{{16}})\.parquet",
    rf"{_RECIPE}/{_RUN}(-[0-9a-f]{{8}}-[0-9]{{6}})?\.(json|parquet|keys)",
    f"{_RECIPE}/(failed-check|{AWAITING}[0-9a-f]{{16}})",
    rf"{_MEMO}/[0-9a-f]{{32}}\.json",
    r"cache/(damaged|stamps|unchanged|reconstruction)\.json",
    r"cache/(dataframe|dataset/part-[0-9]{6})\.parquet",
    f"running/{_RUN}",
    rf"inspect/([0-9]{{6}}-[0-9a-f]{{8}}\.html|{DRAFT})",
    f"{_RECIPE}/published-shards",
    f"({_OWN_FOLDERS})/{DRAFT}",
]
_OWN = re.compile("|".join([_OWN_FOLDERS, *_OWN_FILES]))

FOLDERS = ("manifests", "versions", "cache", "running")
LINKS = {"current": "rows", "rejects.parquet": "rejects.parquet"}  # each with its target in a version


def new_name(time_ns: int | None = None) -> str:
    """A name for a run or a merged shard. Names sort by time."""
    return f"{time_ns or time.time_ns():020d}-{uuid.uuid4().hex[:8]}"


def inspect_page_name(version_folder: str) -> str:
    """Where Dagster keeps a version's inspect page."""
    return f"inspect/{version_folder.removeprefix('versions/')}.html"


class TableStore(Store):
    """A store that lists and removes only what mtk made."""

    def owns(self, name: str) -> bool:
        return bool(_OWN.fullmatch(name))

    def require_no_collision(self) -> None:
        """Refuse a folder where mtk's names are taken. An existing table may share its folders with other files."""
        taken = [name for name in LINKS if self._is_foreign_link(name)]
        everything, manifests = Store(self.location), [f"manifests/{name}" for name in self.names("manifests")[-1:]]
        # Six digits could be anyone's name for a file, so a table is known by a version's folder or by its content.
        is_table = any(self.names("versions") or b'"source_root"' in self.read(name) for name in manifests)
        if not is_table:
            taken += manifests
            for folder in FOLDERS:
                try:
                    taken += [place for name in everything.names(folder) if not self.owns(place := f"{folder}/{name}")]
                except NotADirectoryError:
                    taken.append(folder)
        if taken:
            advice = "Move it away." if is_table else "Give the table a folder of its own."
            cause = f"holds {taken[0]}, which mtk did not make, and a table needs the name {taken[0].split('/')[0]}."
            raise InputError(self.location, f"{cause} Nothing was changed. {advice}")

    def link_to(self, version_folder: str) -> None:
        for name, target in LINKS.items():
            try:
                if not self._is_foreign_link(name):
                    self.point(name, f"{version_folder}/{target}")
            except OSError as error:
                if error.errno not in NO_LINKS or os.path.lexists(self.path(name)):  # an old link would mislead
                    raise
                log.info("%s: has no `current` link, since this disk allows none. Use read_table.", self.location)
                return

    def _is_foreign_link(self, name: str) -> bool:
        if not self.on_disk or not os.path.lexists(self.path(name)):
            return False
        with contextlib.suppress(OSError):
            return not self.owns(os.readlink(self.path(name)))
        return True
