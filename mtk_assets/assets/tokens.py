"""The assets that every tokenizer has: its checkpoint, its sources, and its token table with two checks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.checkpoints import checkpoint_asset
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.watch import Watch
from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import CheckFailed
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.pipeline.model import Model
    from mtk_assets.sources.listing import Source
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Update

SOURCES = {"video": "The video files and folders of frames.", "audio": "The audio files, and videos for their audio."}

Illustrate = Callable[["Table", "Update", Gpu, Hub], dict[str, Any]]


@dataclass(frozen=True)
class TokenTable:
    """A token table as every asset gets at it, so that each can run with nothing materialized."""

    spec: TokenizerSpec
    settings: Any  # the spec's section, with sources

    @property
    def name(self) -> str:
        return self.spec.tokens_asset

    @property
    def root(self) -> str:
        return self.settings.sources

    def sources(self, storage: Storage) -> "list[Source]":
        from mtk_assets.tables.update import scan

        return scan(storage.table(self.name), self.root, self.spec.modality)

    def model(self, gpu: Gpu, hub: Hub) -> "Model":
        return self.spec.open(self.settings, gpu.settings(), hub.client())

    def update(self, storage: Storage, gpu: Gpu, hub: Hub) -> "Update":
        from mtk_assets.pipeline.producer import token_producer
        from mtk_assets.tables.update import update_table

        producer = token_producer(self.model(gpu, hub), gpu.executor(hub.client()))
        table, settings = storage.table(self.name), self.settings
        return update_table(table, self.root, producer, settings.allow_shrink, retry_rejects=settings.retry_rejects)


def tokenizer_inputs(tokens: TokenTable, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    """What each asset reads outside Dagster. In fp32 the device cannot change a table."""
    spec, settings = tokens.spec, tokens.settings
    names = {"path", "digest", "max_rejected_share", "allow_shrink", "retry_rejects", *spec.options}
    own = settings.model_dump(mode="json", include=names) | vars(settings.limits)
    return {
        spec.checkpoint_asset: watch.checkpoint(settings.checkpoint, settings.revision, spec.layout),
        spec.sources_asset: watch.sources(tokens.root, spec.modality),
        spec.tokens_asset: [own, gpu.precision, gpu.precision != "fp32" and gpu.device],
    }


def tokenizer_assets(
    tokens: TokenTable, after: str | None = None, illustrate: Illustrate | None = None
) -> list[dg.AssetsDefinition]:
    """`after` is an asset between the sources and the tokens. `illustrate` adds to the tokens' metadata."""
    spec = tokens.spec
    find = partial(spec.find_checkpoint, tokens.settings)
    return [
        checkpoint_asset(spec.checkpoint_asset, spec.section, f"The {spec.title} weights, by their digest.", find),
        _sources_asset(tokens),
        _tokens_asset(tokens, [after or spec.sources_asset, spec.checkpoint_asset], illustrate),
    ]


def _sources_asset(tokens: TokenTable) -> dg.AssetsDefinition:
    spec = tokens.spec

    @dg.asset(
        name=spec.sources_asset,
        group_name=spec.section,
        description=SOURCES[spec.modality],
        kinds={"file"},
        code_version="1",
    )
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


def _tokens_asset(tokens: TokenTable, deps: list[str], illustrate: Illustrate | None) -> dg.AssetsDefinition:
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
        group_name=tokens.spec.section,
        description=f"{tokens.spec.title} ids, one row for each {tokens.spec.row}.",
        deps=deps,
        kinds={"pytorch", "parquet"},
        code_version=str(tokens.spec.code_version),
        pool="gpu",
        check_specs=[matches, few_rejects],
    )
    def asset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        with reported(context):
            try:
                run = tokens.update(storage, gpu, hub)
            except CheckFailed as error:
                # No materialization is recorded, since the table is as it was.
                yield dg.AssetCheckResult(check_name=matches.name, passed=False, description=str(error))
                raise
            table, manifest = storage.table(tokens.name), run.manifest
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


def table_metadata(table: "Table", run: "Update") -> dict[str, Any]:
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
