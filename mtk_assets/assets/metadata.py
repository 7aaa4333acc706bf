"""Values for an asset's page. The UI lists them in the order given, so the answers come first."""

import base64
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.reporting import run_of
from mtk_assets.core.retention import keep_report
from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted, percent, short_figure
from mtk_assets.parity.reports import Report
from mtk_resources import Storage

if TYPE_CHECKING:
    from mtk_assets.tables.format import Manifest
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Update

Metadata = dict[str, Any]
NO_RUN = "00000000-0000-0000-0000-000000000000"
# On its Overview, the UI puts a table's columns above the metadata, and they fill the screen.
SEE_EVENTS = "**The Events tab** says what changed, what was rejected, and where to find the rows and samples of them."
SHOWN_CAUSES = 4
LINE_LETTERS = 48  # what fits beside the longest key in a window of 1280 px
DRIFT_SOURCES = 1000


def place(storage: Storage, location: str | Path) -> dg.MetadataValue[Any]:
    """A link where `base_url` covers it, and else a path."""
    link = storage.link(str(location))
    return dg.MetadataValue.url(link) if link else dg.MetadataValue.path(location)


def run_id(context: dg.AssetExecutionContext) -> str:
    return run.run_id if (run := run_of(context)) else NO_RUN


def kept(context: dg.AssetExecutionContext, storage: Storage, store: Store, *names: str) -> list[Any]:
    """Copy a report's files for this run and link to the copies, so that an old event still leads to its report."""
    return [place(storage, copy) for copy in keep_report(store, list(names), run_id(context))]


def report_metadata(
    context: dg.AssetExecutionContext, storage: Storage, out: Store, report: Report, summary: str, plot: bytes | None
) -> Metadata:
    """The verdict, plot and files of a report that has been written to `out`."""
    page, data = kept(context, storage, out, f"{report.stem}.html", f"{report.stem}.json")
    verdict = ("Passed" if report.passed else "Failed") + ", on stand-in weights" * report.stand_in
    return {
        "verdict": narrow_text(f"{verdict}. {summary}"),
        **({"plot": image("The report's plot", plot)} if plot else {}),
        "page": page,
        "data": data,
        "dagster/uri": out.where(f"{report.stem}.json"),
    }


def last_shown(context: dg.AssetExecutionContext, key: dg.AssetKey) -> Metadata:
    """What the asset's page shows until this step ends."""
    event = context.instance.get_latest_materialization_event(key)
    made = event and event.asset_materialization
    return {name: entry.value for name, entry in made.metadata.items()} if made else {}


def rounded(figures: Mapping[str, Any]) -> Metadata:
    """Round the floats, since the UI prints every digit."""
    return {name: short_figure(value) if isinstance(value, float) else value for name, value in figures.items()}


def short_digest(digest: str, stand_in: bool) -> str:
    """The first 16 digits, which are enough to pin a checkpoint."""
    return digest[:16] + " (stand-in)" * stand_in


def narrow_text(text: str) -> dg.MarkdownMetadataValue:
    """Text with its own line breaks. The UI would wrap it to the longest path, which may not fit the window."""
    lines = textwrap.wrap(text, LINE_LETTERS, break_on_hyphens=False)
    markup = r"(?=[\\`*\[\]<>&|~]|(?<![^\W_])_|_(?![^\W_]))|^(?=[-+#=])|^\d+(?=[.)])"
    return dg.MetadataValue.md("  \n".join(re.sub(markup, r"\g<0>\\", line) for line in lines))


def image(caption: str, png: bytes) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![{caption}](data:image/png;base64,{base64.b64encode(png).decode()})")


def records(rows: list[dict[str, Any]], columns: Mapping[str, str]) -> dg.TableMetadataValue:
    """A table value, not Markdown, so that file names stay text. `columns` gives each one's type."""
    schema = dg.TableSchema.from_name_type_dict(columns)
    return dg.MetadataValue.table([dg.TableRecord(row) for row in rows], schema)


def rows_location(table: "Table", manifest: "Manifest") -> str:
    """The folder of a version's rows. As the page's `dagster/uri`, it tells which version the page shows."""
    return table.store.where(f"{manifest.folder}/rows")


def table_metadata(table: "Table", run: "Update", storage: Storage, shown: Metadata, page: object = None) -> Metadata:
    """What changed, where the rows are and what was rejected.

    `shown` is the asset's last metadata, and `page` is the place of the version's inspect page.
    """
    from mtk_assets.tables.changes import describe_changes, version_before
    from mtk_assets.tables.overview import overview

    manifest, recipe = run.manifest, run.manifest.recipe
    seen, rows = overview(table, manifest), rows_location(table, manifest)
    drift = last_change = None
    if shown.get("dagster/uri") == rows:
        changes = f"No change. The current version is {manifest.version}, of {manifest.created:%F %R} UTC."
        last_change = shown.get("last_change") or " ".join(shown[key] for key in ("changes", "drift") if key in shown)
    else:
        before = version_before(table, manifest)
        changes = f"Version {manifest.version}: {describe_changes(table, before, manifest)}."
        drift = before and _drift(table, before, manifest)
    columns = [dg.TableColumn(c.name, str(c.type), c.metadata[b"description"].decode()) for c in seen.schema]
    pin = {"checkpoint": recipe.checkpoint[:16]} if recipe.checkpoint else {}  # all 64 digits would widen the page
    metadata = {
        "changes": changes,
        "inspect": page,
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
        "last_change": last_change,
        "weights": manifest.weights,
        "preview": records(seen.preview, seen.preview_types),
        "recipe": dg.MetadataValue.json(recipe.model_dump(exclude_none=True) | pin),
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
    from mtk_assets.tables.overview import rejects_by_cause

    if not manifest.rejected:
        return {}
    causes = rejects_by_cause(table.rejects(manifest))
    rows = [{"sources": cause.count, "first": cause.sources[0], "cause": cause.text} for cause in causes[:SHOWN_CAUSES]]
    if rest := causes[SHOWN_CAUSES:]:
        others = counted(len(rest), "other cause", ",")
        rows.append({"sources": sum(cause.count for cause in rest), "first": rest[0].sources[0], "cause": others})
    return {
        "rejects_by_cause": records(rows, {"sources": "int", "first": "string", "cause": "string"}),
        "rejects_file": place(storage, table.store.where(f"{manifest.folder}/rejects.parquet")),
    }
