"""The inspect page that each version of a table gets in Dagster, and finding a table from what the UI shows of it."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from mtk_assets.config import TOKENIZER_FOLDERS, Config
from mtk_assets.core.files import is_url
from mtk_assets.core.store import Store
from mtk_assets.demo import config_or_demo
from mtk_assets.errors import InputError
from mtk_assets.media.limits import Limits
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.tables.changes import version_before
from mtk_assets.tables.format import Manifest, StoredPartition, Tally
from mtk_assets.tables.table import Table, table_and_version

SAMPLES = 3
# A page reads one partition, and then more while they stay within all three limits.
MOST_PARTITIONS, MOST_SOURCES, MOST_IDS = 16, 5_000, 5_000_000

FOLDER = "inspect"
_VERSION = "(?P<version>[0-9]{6})-[0-9a-f]{8}"
_PAGE = re.compile(rf"{_VERSION}\.html")
_INSIDE_A_TABLE = [
    rf"(?P<table>.+)/versions/{_VERSION}(/.*)?",
    rf"(?P<table>.+)/{FOLDER}/{_PAGE.pattern}",
    r"(?P<table>.+)/(current(/.*)?|rejects\.parquet)",
]


def version_page(
    table: Table, manifest: Manifest, spec: TokenizerSpec, limits: Limits, own_settings: Callable[[], Config]
) -> str:
    """Write the version's page unless it exists, remove the pages of versions that are gone, and say where it is."""
    store = Store(table.store.location)
    pages = set(filter(_PAGE.fullmatch, store.names(FOLDER)))
    for name in pages - {f"{folder}.html" for folder in table.store.names("versions")}:
        store.remove(f"{FOLDER}/{name}")
    if (name := f"{manifest.folder.rpartition('/')[2]}.html") not in pages:
        from mtk_assets.inspection.page import inspect_page

        part = _some_partitions(manifest, version_before(table, manifest))
        whole = manifest if len(part.partitions) < len(manifest.partitions) else None
        settings = own_settings if spec.modality == "audio" else _no_video_decoder
        store.write(f"{FOLDER}/{name}", inspect_page(table, part, spec, SAMPLES, limits, settings, whole))
    return store.where(f"{FOLDER}/{name}")


def _no_video_decoder() -> Config:
    raise InputError("Video", "is slow to decode, so only `mtk inspect` decodes it.")


def _some_partitions(manifest: Manifest, before: Manifest | None) -> Manifest:
    """A manifest of as many partitions as the limits allow, with their own counts. New ones with rows come first."""
    old = {partition.digest for partition in before.partitions} if before else set()
    chosen: list[StoredPartition] = []
    for partition in sorted(manifest.partitions, key=lambda each: (not each.rows, each.digest in old, each.digest)):
        total = Tally.total([*chosen, partition])
        if chosen and (len(chosen) == MOST_PARTITIONS or total.sources > MOST_SOURCES or total.ids > MOST_IDS):
            break
        chosen.append(partition)
    counts = Tally.total(chosen).model_dump(exclude={"agreement", "sampled"})  # the evidence is the whole version's
    return manifest.model_copy(update=counts | {"partitions": sorted(chosen, key=lambda each: each.first)})


def find_table(given: str) -> tuple[Table, int | None]:
    """A table and perhaps a version, from TABLE[@VERSION], an asset's key, or a path or link on the asset's page.

    Example: `find_table("data/mimi_tokens/versions/000002-1a2b3c4d/rows")` gives that table and 2.
    """
    if given.startswith(("http://", "https://")):
        storage = config_or_demo().storage
        if storage.base_url and given.startswith(base := f"{storage.base_url.rstrip('/')}/"):
            given = storage.location(unquote(given.removeprefix(base)))
    for pattern in _INSIDE_A_TABLE:
        if (inside := re.fullmatch(pattern, given.rstrip("/"))) and (table := Table(inside["table"])).versions():
            version = inside.groupdict().get("version")
            return table, int(version) if version else None
    table, version = table_and_version(given)
    key = table.store.location
    if key.rpartition("/")[2] in TOKENIZER_FOLDERS and not is_url(key) and not Path(key).expanduser().exists():
        corpus, _, asset = key.rpartition("/")
        if not key.startswith("/") and (settings := config_or_demo().corpora.get(corpus)):
            table = Table(settings.storage.location(asset))
    return table, version
