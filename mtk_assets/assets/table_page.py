"""The metadata of a table's asset: what changed, where it is, by which weights, and what was rejected."""

from typing import TYPE_CHECKING

import dagster as dg

from mtk_assets.assets.metadata import Metadata, place, records, rounded, short_digest
from mtk_assets.core.wording import counted, percent
from mtk_resources import Storage

if TYPE_CHECKING:
    from mtk_assets.tables.format import Manifest
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Update

# On its Overview, the UI puts a table's columns above the metadata, and they fill the screen.
SEE_EVENTS = "**The Events tab** says what changed, where the rows are and what was rejected."
SHOWN_CAUSES = 4
DRIFT_SOURCES = 1000


def rows_location(table: "Table", manifest: "Manifest") -> str:
    """It is the page's `dagster/uri`, and differs for each version."""
    return table.store.where(f"{manifest.folder}/rows")


def table_metadata(table: "Table", run: "Update", storage: Storage, shown: Metadata) -> Metadata:
    """`shown` is the metadata of the asset's last materialization."""
    from mtk_assets.tables.changes import describe_changes, version_before
    from mtk_assets.tables.overview import overview

    manifest, recipe = run.manifest, run.manifest.recipe
    before, seen = version_before(table, manifest), overview(table, manifest)
    rows = rows_location(table, manifest)
    if shown.get("dagster/uri") == rows:
        version, drift = f"None since version {manifest.version}, of {manifest.created:%F %R} UTC", shown.get("drift")
    else:
        version, drift = f"Version {manifest.version}", before and _drift(table, before, manifest)
    columns = [dg.TableColumn(c.name, str(c.type), c.metadata[b"description"].decode()) for c in seen.schema]
    metadata = {
        "changes": f"{version}: {describe_changes(table, before, manifest)}.",
        "output": place(storage, rows),
        "weights_digest": recipe.checkpoint and short_digest(recipe.checkpoint, recipe.stand_in),
        "drift": drift,
        **_rejects(table, manifest, storage),
        "dagster/row_count": manifest.rows,
        "ids": manifest.ids if recipe.codebook_size else None,
        **run.counts,
        "codebook_share": seen.codebook_share,
        "rows_per_second": run.rows_encoded / run.seconds if run.rows_encoded else None,
        "version": manifest.version,
        "weights": manifest.weights,
        "preview": records(seen.preview, seen.preview_types),
        "recipe": dg.MetadataValue.json(recipe.model_dump(exclude_none=True)),
        "dagster/uri": rows,
        "dagster/column_schema": dg.TableSchema(columns),
    }
    return rounded({name: value for name, value in metadata.items() if value is not None})


def _drift(table: "Table", before: "Manifest", manifest: "Manifest") -> str | None:
    from mtk_assets.parity.tokens.comparison import drift

    if before.recipe == manifest.recipe or not manifest.recipe.codebook_size:
        return None
    if not ((found := drift(table, before, manifest, DRIFT_SOURCES)) and found.ids):
        return None
    compared = f"{counted(found.ids, 'id', ',')} in {counted(found.items, 'source', ',')}"
    return f"Of {compared}, {percent(1 - found.equal / found.ids)} differ from version {before.version}."


def _rejects(table: "Table", manifest: "Manifest", storage: Storage) -> Metadata:
    from mtk_assets.tables.rejects import rejects_by_cause

    if not manifest.rejected:
        return {}
    causes = rejects_by_cause(table.rejects(manifest))
    rows = [{"sources": cause.count, "cause": cause.text} for cause in causes[:SHOWN_CAUSES]]
    if rest := causes[SHOWN_CAUSES:]:
        rows.append({"sources": sum(cause.count for cause in rest), "cause": counted(len(rest), "other cause", ",")})
    return {
        "rejects_by_cause": records(rows, {"sources": "int", "cause": "string"}),
        "rejects_file": place(storage, table.store.where(f"{manifest.folder}/rejects.parquet")),
    }
