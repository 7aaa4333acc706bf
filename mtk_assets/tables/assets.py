"""The assets that every tokenizer has: its sources, and its token table with two checks."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets import reported
from mtk_assets.digests import digest_of
from mtk_assets.errors import CheckFailed
from mtk_assets.media.sources import Kind
from mtk_assets.settings import GpuSettings, TokenizerSettings
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.tokenizer import Tokenizer
    from mtk_assets.tables.update import Run


def gpu_settings(gpu: Gpu) -> GpuSettings:
    return GpuSettings(device=gpu.device, precision=gpu.precision, batch_size=gpu.batch_size)


def sources_asset(name: str, group: str, description: str, root: Path, kind: Kind, table: str) -> dg.AssetsDefinition:
    @dg.asset(name=name, group_name=group, description=description, kinds={"file"}, code_version="1")
    def asset(context: dg.AssetExecutionContext, storage: Storage) -> dg.MaterializeResult:
        from mtk_assets.tables.table import Table
        from mtk_assets.tables.update import scan

        with reported(context):
            sources = scan(Table(storage.location(table)), root, kind)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of([(source.name, source.digest) for source in sources])),
            metadata={
                "folder": dg.MetadataValue.path(root),
                "dagster/row_count": len(sources),
                "bytes": sum(size for source in sources for size, _, _ in source.stamps),
            },
        )

    return asset


def tokens_asset(
    name: str,
    group: str,
    description: str,
    *,
    deps: list[str],
    root: Path,
    settings: TokenizerSettings,
    tokenizer: Callable[[GpuSettings, Hub], "Tokenizer"],
    code_version: int,
) -> dg.AssetsDefinition:
    matches = dg.AssetCheckSpec(
        "matches_reference",
        asset=name,
        blocking=True,
        description="A sample of the ids and latents is what the reference path gives. If not, nothing is published.",
    )
    few_rejects = dg.AssetCheckSpec(
        "rejected_share", asset=name, description="No more sources were rejected than max_rejected_share allows."
    )

    @dg.asset(
        name=name,
        group_name=group,
        description=description,
        deps=deps,
        kinds={"pytorch", "parquet"},
        code_version=str(code_version),
        pool="gpu",
        check_specs=[matches, few_rejects],
    )
    def asset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        from mtk_assets.tables.table import Table
        from mtk_assets.tables.update import update_table

        with reported(context):
            table = Table(storage.location(name))
            try:
                run = update_table(table, root, tokenizer(gpu_settings(gpu), hub), settings.allow_shrink)
            except CheckFailed as error:
                # No materialization is recorded, since the table is as it was.
                yield dg.AssetCheckResult(check_name=matches.name, passed=False, description=str(error))
                raise
        manifest = run.manifest
        yield dg.MaterializeResult(
            data_version=dg.DataVersion(manifest.digest),
            metadata=table_metadata(table, run) | {"ids": manifest.ids, "weights": manifest.weights},
            check_results=[
                dg.AssetCheckResult(
                    check_name=matches.name,
                    passed=True,  # the table refuses anything else
                    description=manifest.evidence,
                    metadata={"weights": manifest.weights, **manifest.agreement.model_dump()},
                ),
                dg.AssetCheckResult(
                    check_name=few_rejects.name,
                    passed=run.rejected_share <= settings.max_rejected_share,
                    description=f"{run.rejected_share:.0%} of the sources were rejected. See rejects.parquet.",
                    metadata={
                        "share": run.rejected_share,
                        "allowed": settings.max_rejected_share,
                        "first_rejects": dg.MetadataValue.json(table.rejects(manifest).slice(0, 20).to_pylist()),
                    },
                ),
            ],
        )

    return asset


def table_metadata(table: "Table", run: "Run") -> dict[str, Any]:
    manifest = run.manifest
    return {
        "dagster/uri": table.store.where(f"{manifest.folder}/rows"),
        "dagster/row_count": manifest.rows,
        "version": manifest.version,
        "recipe": dg.MetadataValue.json(manifest.recipe.model_dump(exclude_none=True)),
        **run.counts,
        "seconds": round(run.seconds, 2),
    }
