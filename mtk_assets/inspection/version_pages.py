"""The inspect page that each version of a table gets in Dagster, at a cost that does not grow with the table."""

from collections.abc import Callable

from mtk_assets.config import Config
from mtk_assets.inspection.page import inspect_page
from mtk_assets.media.limits import Limits
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.tables.changes import version_before
from mtk_assets.tables.format import Manifest, StoredPartition, Tally
from mtk_assets.tables.layout import inspect_page_name
from mtk_assets.tables.table import Table

SAMPLES = 3
# A page reads one partition, and then more while they stay within all three limits.
MOST_PARTITIONS, MOST_SOURCES, MOST_IDS = 16, 5_000, 5_000_000


def version_page(
    table: Table, manifest: Manifest, spec: TokenizerSpec, limits: Limits, own_settings: Callable[[], Config]
) -> str:
    """Write the version's page unless it exists, and say where it is. `mtk gc` removes it with the version."""
    store, name = table.store, inspect_page_name(manifest.folder)
    if not store.exists(name):
        part = _some_partitions(manifest, version_before(table, manifest))
        whole = manifest if len(part.partitions) < len(manifest.partitions) else None
        settings = own_settings if spec.modality == "audio" else None
        store.write(name, inspect_page(table, part, spec, SAMPLES, limits, settings, whole))
    return store.where(name)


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
