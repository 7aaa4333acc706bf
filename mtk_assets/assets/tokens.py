"""The assets that every tokenizer has: its checkpoint, its sources, and its token table with two checks."""

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.metadata import (
    SEE_EVENTS,
    last_shown,
    place,
    rounded,
    rows_location,
    short_digest,
    table_metadata,
)
from mtk_assets.assets.reporting import evaluation, failed_check, made_in_this_run, record_upstream, reported
from mtk_assets.assets.scope import TOP_LEVEL, Scope
from mtk_assets.assets.watch import Watch, listing_digest
from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.config import Config
from mtk_assets.core.settings import GpuSettings
from mtk_assets.core.wording import percent
from mtk_assets.errors import CheckFailed, InputError, MtkError, brief
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.pipeline.model import Model
    from mtk_assets.sources.corpus import Corpus
    from mtk_assets.tables.format import Manifest
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import Update

log = logging.getLogger(__name__)

SOURCES = {"video": "The video files and folders of frames.", "audio": "The audio files, and videos for their audio."}

MATCHES, FEW_REJECTS = "matches_reference", "rejected_share"

Context = dg.AssetExecutionContext


@dataclass(frozen=True)
class TokenTable:
    """A corpus's token table, and the settings that build it. Any asset that needs the table can build it with this."""

    spec: TokenizerSpec
    settings: Any  # the tokenizer's section of mtk.toml
    scope: Scope = TOP_LEVEL
    checkpoint_scope: Scope = TOP_LEVEL  # corpora share a checkpoint's asset

    @property
    def name(self) -> str:
        return self.spec.tokens_asset

    @property
    def root(self) -> str:
        return self.settings.sources

    @property
    def key(self) -> dg.AssetKey:
        return self.scope.key(self.name)

    @property
    def checkpoint_key(self) -> dg.AssetKey:
        return self.checkpoint_scope.key(self.spec.checkpoint_asset)

    @property
    def deps(self) -> list[dg.AssetKey]:
        before = "frame_sets" if self.spec.extra_asset == "frame_sets" else self.spec.sources_asset
        return [self.scope.key(before), self.checkpoint_key]

    def table(self, storage: Storage) -> "Table":
        return storage.table(self.scope.folder(self.name))

    def corpus(self) -> "Corpus":
        from mtk_assets.sources.corpus import Corpus

        return Corpus(self.root, self.spec.modality, self.settings.read_options)

    def model(self, gpu: Gpu, hub: Hub) -> "Model":
        return self.spec.open(self.settings, gpu.settings(), hub.client())

    def update(self, context: Context, storage: Storage, gpu: Gpu, hub: Hub) -> "Generator[Any, None, Update]":
        """Bring the table up to date. Yields the failed check, if one fails."""
        from mtk_assets.pipeline.tokenize import tokenize

        try:
            run = tokenize(self.spec, self.settings, gpu.settings(), hub.client(), self.table(storage))
        except CheckFailed as error:
            yield failed_check(context, self.key, MATCHES, error)
            raise
        return run

    def upstream(self, context: Context, storage: Storage, gpu: Gpu, hub: Hub) -> "Generator[Any, None, Manifest]":
        """For an asset that reads the table: `manifest = yield from tokens.upstream(...)`.

        It updates the table, unless the table's own step has just done so. A version that the UI does not show yet is
        recorded as the table's own materialization.
        """
        table, key = self.table(storage), self.key
        if made_in_this_run(context, key):  # and its checks passed, since they block this step
            return table.manifest()
        run = yield from self.update(context, storage, gpu, hub)
        if last_shown(context, key).get("dagster/uri") == rows_location(table, run.manifest):
            yield from (evaluation(key, check) for check in self._checks(run, table))
        else:
            result = self.result(context, run, storage, gpu, hub)
            yield from record_upstream(context, key, result, str(self.spec.code_version), self.deps)
        run.require_few_rejects(self.settings.max_rejected_share, table)
        return run.manifest

    def result(self, context: Context, run: "Update", storage: Storage, gpu: Gpu, hub: Hub) -> dg.MaterializeResult:
        table, manifest = self.table(storage), run.manifest
        page = self._inspect_page(table, manifest, storage, gpu, hub)
        metadata = table_metadata(table, run, storage, last_shown(context, self.key), page)
        if self.spec.extra_asset == "frame_sets":
            metadata |= self._reconstruction(table, manifest, gpu, hub)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(manifest.digest), metadata=metadata, check_results=self._checks(run, table)
        )

    def _inspect_page(self, table: "Table", manifest: "Manifest", storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        """Where the version's page is, or why it has none. The table is published by now, so nothing here may fail."""
        from mtk_assets.inspection.version_pages import version_page

        def own_settings() -> Config:
            offline = hub.client().with_offline(True)
            if self.spec.find_checkpoint(self.settings, offline).digest != manifest.recipe.checkpoint:
                raise InputError(self.settings.checkpoint, "has changed since it made this version.")
            return Config(gpu=gpu.settings(), hub=offline, **{self.spec.section: self.settings})

        try:
            return place(storage, version_page(table, manifest, self.spec, self.settings.limits, own_settings))
        except Exception as error:
            log.warning("Version %d has no inspect page: %s.", manifest.version, brief(error))
            return f"Skipped: {brief(error)}. The next run tries again."

    def _reconstruction(self, table: "Table", manifest: "Manifest", gpu: Gpu, hub: Hub) -> dict[str, Any]:
        """A chunk of video beside what its ids decode to."""
        from mtk_assets.inspection.previews import reconstruction

        try:  # tokenizing never downloads the decoder, and never fails without it
            decoder = self.spec.find_decoder(self.settings, hub.client().with_offline(True))
            made = reconstruction(table, manifest, self.spec, self.settings, decoder, gpu.device)
        except MtkError as error:
            return {"reconstruction": f"Skipped: no decoder.jit that runs. {error}"}
        return {"reconstruction": dg.MetadataValue.md(made[0]), "psnr_db": round(made[1], 2)} if made else {}

    def _checks(self, run: "Update", table: "Table") -> list[dg.AssetCheckResult]:
        manifest, allowed = run.manifest, self.settings.max_rejected_share
        first_rejects = table.rejects(manifest).slice(0, 20).to_pylist()
        share, limit = percent(run.rejected_share, 1), percent(allowed, 1)
        return [
            dg.AssetCheckResult(
                check_name=MATCHES,
                passed=True,  # the table refuses anything else
                description=manifest.evidence,
                metadata={"weights": manifest.weights, **rounded(manifest.agreement.model_dump())},
            ),
            dg.AssetCheckResult(
                check_name=FEW_REJECTS,
                passed=run.rejected_share <= allowed,
                description=f"{share.capitalize()} of the sources were rejected. The limit is {limit}.",
                metadata=rounded({"share": run.rejected_share, "first_rejects": dg.MetadataValue.json(first_rejects)}),
            ),
        ]


def tokenizer_inputs(tokens: TokenTable, gpu: GpuSettings, watch: Watch) -> dict[str, object]:
    """What each asset reads outside Dagster. In fp32 the device cannot change a table."""
    spec, settings = tokens.spec, tokens.settings
    names = {"path", "digest", "max_rejected_share", "allow_shrink", "retry_rejects", *spec.options}
    own = settings.model_dump(mode="json", include=names) | vars(settings.limits)
    return {
        spec.sources_asset: watch.sources(tokens.root, spec.modality, settings.read_options),
        spec.tokens_asset: [own, gpu.precision, gpu.precision != "fp32" and gpu.device, tokens.checkpoint_key.path],
    }


def tokenizer_checkpoint(tokens: TokenTable) -> dg.AssetsDefinition:
    spec = tokens.spec
    description, find = f"The {spec.title} weights, by their digest.", partial(spec.find_checkpoint, tokens.settings)
    return checkpoint_asset(tokens.checkpoint_scope, spec.checkpoint_asset, spec.section, description, find)


def tokenizer_assets(tokens: TokenTable) -> list[dg.AssetsDefinition]:
    spec = tokens.spec

    @tokens.scope.asset(
        spec.sources_asset,
        spec.section,
        deps=[dg.AssetKey.from_user_string(key) for key in dict.fromkeys(tokens.settings.deps)],
        description=SOURCES[spec.modality],
        kinds={"file"},
        code_version="1",
    )
    def sources(context: Context, storage: Storage) -> dg.MaterializeResult:
        with reported(context, tokens.scope):
            corpus = tokens.corpus()
            partitions = corpus.partitions()  # no media is read, since the workers that encode it also hash it
        shards = sum(partition.count is None for partition in partitions)
        count = {"shards": shards} if shards else {"dagster/row_count": sum(each.count or 0 for each in partitions)}
        return dg.MaterializeResult(
            data_version=dg.DataVersion(listing_digest(corpus, partitions)),
            metadata={"folder": place(storage, tokens.root), **count, "bytes": sum(each.size for each in partitions)},
        )

    matches = dg.AssetCheckSpec(
        MATCHES,
        asset=tokens.key,
        blocking=True,
        description="A sample of the ids and latents is what the reference path gives. If not, nothing is published.",
    )
    few_rejects = dg.AssetCheckSpec(
        FEW_REJECTS,
        asset=tokens.key,
        blocking=True,
        description="No more sources were rejected than max_rejected_share allows.",
    )

    @tokens.scope.asset(
        tokens.name,
        tokens.spec.section,
        description=f"{tokens.spec.title} ids, one row for each {tokens.spec.row}. {SEE_EVENTS}",
        deps=tokens.deps,
        kinds={"pytorch", "parquet"},
        code_version=str(tokens.spec.code_version),
        pool="gpu",
        check_specs=[matches, few_rejects],
    )
    def table(context: Context, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        with reported(context, tokens.scope):
            run = yield from tokens.update(context, storage, gpu, hub)
            result = tokens.result(context, run, storage, gpu, hub)
        yield result

    return [sources, table]


def checkpoint_asset(
    scope: Scope, name: str, group: str, description: str, find: Callable[[HubClient], Checkpoint]
) -> dg.AssetsDefinition:
    @scope.asset(name, group, description=description, kinds={"huggingface"}, code_version="1")
    def asset(context: dg.AssetExecutionContext, hub: Hub) -> dg.MaterializeResult:
        from mtk_assets.checkpoints.checkpoint import require_whole

        with reported(context, scope):
            require_whole(checkpoint := find(hub.client()))
        digest = short_digest(checkpoint.digest, checkpoint.stand_in)
        before = last_shown(context, scope.key(name)).get("weights_digest")
        changes = "No change." if before == digest else f"These weights replace {before}."
        return dg.MaterializeResult(
            data_version=dg.DataVersion(checkpoint.digest),
            metadata={
                **({"changes": changes} if before else {}),
                "weights_digest": digest,
                "weights": checkpoint.label,
                "folder": dg.MetadataValue.path(checkpoint.folder),
                "bytes": {name: file.size for name, file in checkpoint.stamps.items()},
            },
        )

    return asset
