"""The assets that every tokenizer has: its sources, and its token table with two checks."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.reporting import reported
from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import CheckFailed
from mtk_assets.pipeline.settings import TokenizerSettings
from mtk_assets.sources.listing import Kind
from mtk_resources import Gpu, Hub, Ray, Storage

if TYPE_CHECKING:
    from mtk_assets.pipeline.model import Tokenizer
    from mtk_assets.sources.listing import Source
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Run


@dataclass(frozen=True)
class TokenTable:
    """A token table as every asset gets at it, so that each can run with nothing materialized."""

    name: str
    kind: Kind
    root: str
    settings: TokenizerSettings
    factory: str  # the "module:class" of its tokenizer, which only a run imports

    def table(self, storage: Storage) -> "Table":
        from mtk_assets.tables.table import Table

        return Table(storage.location(self.name))

    def sources(self, storage: Storage) -> "list[Source]":
        from mtk_assets.tables.update import scan

        return scan(self.table(storage), self.root, self.kind)

    def tokenizer(self, gpu: Gpu, hub: Hub) -> "Tokenizer":
        tokenizer = resolve_name(self.factory)(self.settings, GpuSettings(**gpu.model_dump()), hub.client())
        tokenizer.cluster = Ray(address=gpu.ray_address) if gpu.ray_address else None
        return tokenizer

    def update(self, storage: Storage, tokenizer: "Tokenizer") -> "Run":
        from mtk_assets.tables.update import update_table

        return update_table(self.table(storage), self.root, tokenizer, self.settings.allow_shrink)

    def inputs(self, gpu: GpuSettings) -> list[object]:
        """The settings that can change the table, or mend a run that failed. In fp32 the device cannot."""
        own = self.settings.model_dump(mode="json", include={"path", "digest", "max_rejected_share", "allow_shrink"})
        own |= vars(self.settings.limits)
        return [own, gpu.precision, gpu.precision != "fp32" and gpu.device]


def sources_asset(name: str, group: str, description: str, tokens: TokenTable) -> dg.AssetsDefinition:
    @dg.asset(name=name, group_name=group, description=description, kinds={"file"}, code_version="1")
    def asset(context: dg.AssetExecutionContext, storage: Storage) -> dg.MaterializeResult:
        with reported(context):
            sources = tokens.sources(storage)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of([(source.name, source.digest) for source in sources])),
            metadata={
                "folder": dg.MetadataValue.path(tokens.root),
                "dagster/row_count": len(sources),
                "bytes": sum(source.size for source in sources),
            },
        )

    return asset


def tokens_asset(
    tokens: TokenTable,
    group: str,
    description: str,
    *,
    deps: list[str],
    code_version: int,
    illustrate: Callable[["Table", "Run", Gpu, Hub], dict[str, Any]] | None = None,
) -> dg.AssetsDefinition:
    matches = dg.AssetCheckSpec(
        "matches_reference",
        asset=tokens.name,
        blocking=True,
        description="A sample of the ids and latents is what the reference path gives. If not, nothing is published.",
    )
    few_rejects = dg.AssetCheckSpec(
        "rejected_share", asset=tokens.name, description="No more sources were rejected than max_rejected_share allows."
    )

    @dg.asset(
        name=tokens.name,
        group_name=group,
        description=description,
        deps=deps,
        kinds={"pytorch", "parquet"},
        code_version=str(code_version),
        pool="gpu",
        check_specs=[matches, few_rejects],
    )
    def asset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        with reported(context):
            try:
                run = tokens.update(storage, tokens.tokenizer(gpu, hub))
            except CheckFailed as error:
                # No materialization is recorded, since the table is as it was.
                yield dg.AssetCheckResult(check_name=matches.name, passed=False, description=str(error))
                raise
            table, manifest = tokens.table(storage), run.manifest
            metadata = {"weights": manifest.weights, "ids": manifest.ids, **table_metadata(table, run)}
            metadata |= illustrate(table, run, gpu, hub) if illustrate else {}
            first_rejects = table.rejects(manifest).slice(0, 20).to_pylist()
        allowed = tokens.settings.max_rejected_share
        yield dg.MaterializeResult(
            data_version=dg.DataVersion(manifest.digest),
            metadata=metadata,
            check_results=[
                dg.AssetCheckResult(
                    check_name=matches.name,
                    passed=True,  # the table refuses anything else
                    description=manifest.evidence,
                    metadata={"weights": manifest.weights, **manifest.agreement.model_dump()},
                ),
                dg.AssetCheckResult(
                    check_name=few_rejects.name,
                    passed=run.rejected_share <= allowed,
                    description=f"{run.rejected_share:.0%} of the sources were rejected, and {allowed:.0%} may be.",
                    metadata={"share": run.rejected_share, "first_rejects": dg.MetadataValue.json(first_rejects)},
                ),
            ],
        )

    return asset


def table_metadata(table: "Table", run: "Run") -> dict[str, Any]:
    from mtk_assets.tables.overview import overview

    manifest = run.manifest
    seen = overview(table, manifest)
    columns = [dg.TableColumn(c.name, str(c.type), c.metadata[b"description"].decode()) for c in seen.schema]
    schema = dg.TableSchema(columns)
    figures = {
        "codebook_share": seen.codebook_share,
        "rows_per_second": round(run.rows_encoded / run.seconds, 2) if run.rows_encoded else None,
    }
    return {
        "dagster/uri": table.store.where(f"{manifest.folder}/rows"),
        "dagster/row_count": manifest.rows,
        "dagster/column_schema": schema,
        # A table value, not Markdown, so that file names stay text.
        "preview": dg.MetadataValue.table([dg.TableRecord(row) for row in seen.preview], schema),
        "version": manifest.version,
        "recipe": dg.MetadataValue.json(manifest.recipe.model_dump(exclude_none=True)),
        **run.counts,
        **{name: figure for name, figure in figures.items() if figure is not None},
    }
