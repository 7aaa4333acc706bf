"""Values for an asset's page. The UI lists them in the order given, so the answers come first."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg

from mtk_assets.assets.reporting import run_of
from mtk_assets.core.retention import keep_report
from mtk_assets.core.store import Store
from mtk_assets.core.wording import short_figure
from mtk_assets.parity.reports import Report
from mtk_resources import Storage

Metadata = dict[str, Any]
NO_RUN = "00000000-0000-0000-0000-000000000000"


def place(storage: Storage, location: str | Path) -> dg.MetadataValue[Any]:
    """A link where `base_url` covers it, and else a path."""
    link = storage.link(str(location))
    return dg.MetadataValue.url(link) if link else dg.MetadataValue.path(location)


def run_id(context: dg.AssetExecutionContext) -> str:
    return run.run_id if (run := run_of(context)) else NO_RUN


def kept(context: dg.AssetExecutionContext, storage: Storage, store: Store, *names: str) -> list[Any]:
    """The places of this run's own copies of a report's files, so that an old event still leads to its report."""
    return [place(storage, copy) for copy in keep_report(store, list(names), run_id(context))]


def report_metadata(
    context: dg.AssetExecutionContext, storage: Storage, out: Store, report: Report, summary: str, plot: bytes | None
) -> Metadata:
    """For a report that has been written to `out`."""
    page, data = kept(context, storage, out, f"{report.stem}.html", f"{report.stem}.json")
    verdict = ("Passed" if report.passed else "Failed") + ", on stand-in weights" * report.stand_in
    return {
        "verdict": f"{verdict}. {summary}",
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
    """The UI prints every digit of a float."""
    return {name: short_figure(value) if isinstance(value, float) else value for name, value in figures.items()}


def short_digest(digest: str, stand_in: bool) -> str:
    """As long as a pin must be."""
    return digest[:16] + " (stand-in)" * stand_in


def image(caption: str, png: bytes) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![{caption}](data:image/png;base64,{base64.b64encode(png).decode()})")


def records(rows: list[dict[str, Any]], columns: Mapping[str, str]) -> dg.TableMetadataValue:
    """A table value, not Markdown, so that file names stay text. `columns` gives each one's type."""
    schema = dg.TableSchema.from_name_type_dict(columns)
    return dg.MetadataValue.table([dg.TableRecord(row) for row in rows], schema)
