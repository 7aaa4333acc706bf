"""The asset `clips`: the manifest that `mtk segment` makes of a corpus's recordings, before its audio sources."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.metadata import place
from mtk_assets.assets.reporting import is_shown, made_in_this_run, record_upstream, reported
from mtk_assets.assets.scope import Scope
from mtk_assets.assets.tokens import Context, TokenTable
from mtk_assets.assets.watch import Watch
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.config import Config
from mtk_assets.core.digests import file_digest
from mtk_assets.core.settings import GpuSettings
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.segmenting.run import Summary
    from mtk_assets.sources.corpus import Corpus
    from mtk_assets.tables.update import Update

CLIPS, CODE_VERSION = "clips", "1"


@dataclass(frozen=True, kw_only=True)
class TableOfClips(TokenTable):
    """A token table that cuts the recordings first, so that its assets too can run with nothing materialized."""

    config: Config

    def corpus(self) -> "Corpus":
        if not Path(self.root).exists():
            _segment(self.config, self.config.gpu, self.config.hub)
        return super().corpus()

    def update(self, context: Context, storage: Storage, gpu: Gpu, hub: Hub) -> "Generator[Any, None, Update]":
        if not made_in_this_run(context, key := self.scope.key(CLIPS)):
            result = _result(_segment(self.config, gpu.settings(), hub.client()), storage)
            if not is_shown(context, key, result.data_version):
                yield from record_upstream(context, key, result, CODE_VERSION, _deps(self.config))
        return (yield from super().update(context, storage, gpu, hub))


def after_clips(tokens: TokenTable, config: Config) -> TokenTable:
    if not config.segment.sources or tokens.spec.modality != "audio":
        return tokens
    settings = tokens.settings.model_copy(update={"deps": [tokens.scope.key(CLIPS).to_user_string()]})
    return TableOfClips(**vars(tokens) | {"settings": settings}, config=config)


def segment_inputs(config: Config, watch: Watch) -> dict[str, object]:
    """What `clips` reads outside Dagster. That includes its own manifest, which users correct."""
    if not (settings := config.segment).sources:
        return {}
    recordings = watch.sources(settings.sources, "audio", settings.read_options)
    return {CLIPS: [recordings, settings.model_dump(), watch.files([Path(config.clips_manifest)])]}


def segment_assets(config: Config, scope: Scope) -> list[dg.AssetsDefinition]:
    if not config.segment.sources:
        return []
    manifest = Path(config.clips_manifest)  # raises if the settings name none
    readers = [spec for spec in config.tokenizers if spec.modality == "audio"]

    @scope.asset(
        CLIPS,
        readers[0].section,
        deps=_deps(config),
        description=f"The recordings, cut in their pauses and transcribed. Corrections to `{manifest.name}` are kept.",
        kinds={"pytorch", "json"},
        code_version=CODE_VERSION,
        pool="gpu",
    )
    def clips(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> dg.MaterializeResult:
        with reported(context, scope):
            return _result(_segment(config, gpu.settings(), hub.client()), storage)

    return [clips]


def _deps(config: Config) -> list[dg.AssetKey]:
    """The user's own assets that make the recordings."""
    sections = (config.section_of(spec) for spec in config.tokenizers if spec.modality == "audio")
    return list(dict.fromkeys(dg.AssetKey.from_user_string(key) for section in sections for key in section.deps))


def _segment(config: Config, gpu: GpuSettings, hub: HubClient) -> "Summary":
    from mtk_assets.segmenting.run import segment

    summary = segment(config.segment, config.clips_manifest, gpu, hub)
    summary.require_few_rejects(config.segment.max_rejected_share)
    return summary


def _result(summary: "Summary", storage: Storage) -> dg.MaterializeResult:
    digest, counts = file_digest(summary.manifest), summary.report
    return dg.MaterializeResult(
        data_version=dg.DataVersion(digest),
        metadata={
            "dagster/row_count": counts.pop("clips"),
            **counts,
            "manifest": place(storage, summary.manifest),
            "first_rejects": dg.MetadataValue.json(dict(list(summary.rejects.items())[:20])),
            "digest": digest[:16],
        },
    )
