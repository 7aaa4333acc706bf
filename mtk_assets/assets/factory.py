"""The one factory of every corpus's assets, and of the fingerprints of what they read outside Dagster."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import dagster as dg

from mtk_assets.assets.codec import codec_assets, codec_inputs
from mtk_assets.assets.engine import engine_assets, engine_inputs
from mtk_assets.assets.scope import Scope
from mtk_assets.assets.segment import after_clips, segment_assets, segment_inputs
from mtk_assets.assets.speech import speech_assets, speech_inputs
from mtk_assets.assets.sweep import sweep_assets, sweep_inputs
from mtk_assets.assets.tokens import Illustrate, TokenTable, tokenizer_assets, tokenizer_checkpoint, tokenizer_inputs
from mtk_assets.assets.training import Dataset, blend_assets, training_assets, training_inputs
from mtk_assets.assets.video import reconstruction_metadata, video_assets, video_inputs
from mtk_assets.assets.watch import Watch
from mtk_assets.config import Config
from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import GpuSettings
from mtk_assets.dataset.settings import BLENDED
from mtk_assets.errors import MtkError
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.pipeline.spec import TokenizerSpec


class _Group(NamedTuple):
    assets: Callable[[TokenTable], list[dg.AssetsDefinition]]
    inputs: Callable[[TokenTable, GpuSettings, Watch], dict[str, object]]
    illustrate: Illustrate | None = None


def _group(spec: TokenizerSpec) -> _Group:
    extras = {
        "frame_sets": _Group(video_assets, video_inputs, reconstruction_metadata),
        "whispervq_reference_ids": _Group(speech_assets, speech_inputs),
    }
    return extras[spec.extra_asset] if spec.extra_asset else _Group(tokenizer_assets, tokenizer_inputs)


@dataclass(frozen=True)
class _Corpus:
    """The one with no name also has the codec's assets and the engine's."""

    config: Config
    scope: Scope
    tables: list[TokenTable]

    @property
    def label(self) -> str:
        return f"corpus {self.scope.corpus}" if self.scope.corpus else "the top-level sections"

    def assets(self) -> list[dg.AssetsDefinition]:
        """Without the checkpoints, which corpora share."""
        config, scope, tables = self.config, self.scope, self.tables
        return [
            *segment_assets(config, scope),
            *(asset for tokens in tables for asset in _group(tokens.spec).assets(tokens)),
            *codec_assets(config.parity, scope),
            *sweep_assets(config.parity, tables, scope),
            *training_assets(config.training, tables, scope),
            *engine_assets(config.engine, scope),
        ]

    def inputs(self, watch: Watch) -> dict[dg.AssetKey, object]:
        config = self.config
        checkpoints: dict[dg.AssetKey, object] = {}
        own: dict[str, object] = {}
        for tokens in self.tables:
            settings = tokens.settings
            checkpoints[tokens.checkpoint_key] = watch.checkpoint(
                settings.checkpoint, settings.revision, tokens.spec.layout
            )
            own |= _group(tokens.spec).inputs(tokens, config.gpu, watch)
        own |= {
            **segment_inputs(config, watch),
            **codec_inputs(config.parity, watch),
            **sweep_inputs(config.parity),
            **training_inputs(config.training),
            **engine_inputs(config.engine, config.storage.root, watch),
        }
        return checkpoints | {self.scope.key(name): seen for name, seen in own.items()}


class AssetFactory:
    """For all the corpora of one mtk.toml. A group that is not configured is left out."""

    def __init__(self, config: Config, scope: Scope) -> None:
        self.config, self.scope = config, scope
        self.corpora: list[_Corpus] = []
        owners: dict[object, Scope] = {}  # a checkpoint's asset is that of the first corpus whose settings name it
        for number, (name, corpus) in enumerate(config.corpora.items()):
            # One corpus after another, so that the first one's dataset does not wait for the last one's tokens.
            own, tables = replace(scope, corpus=name, priority=-number), []
            for spec in TOKENIZERS:
                settings = corpus.section_of(spec)
                identity = spec.name, settings.checkpoint, settings.revision, settings.digest
                if settings.sources or not name:
                    owners.setdefault(identity, own)
                if settings.sources:
                    tokens = TokenTable(spec, settings, _group(spec).illustrate, own, owners[identity])
                    tables.append(after_clips(tokens, corpus))
            self.corpora.append(_Corpus(corpus, own, tables))
        self.blended = [
            Dataset(corpus.config.training.for_format("energon"), corpus.tables, corpus.scope)
            for corpus in self.corpora
            if corpus.tables and corpus.config.training.weight
        ]

    def assets(self) -> list[dg.AssetsDefinition]:
        by_checkpoint = {tokens.checkpoint_key: tokens for corpus in self.corpora for tokens in corpus.tables}
        return [
            *map(tokenizer_checkpoint, by_checkpoint.values()),
            *(asset for corpus in self.corpora for asset in corpus.assets()),
            *blend_assets(self.config.training, self.blended, self.scope),
        ]

    def fingerprints(self) -> dict[dg.AssetKey, str | dg.SkipReason]:
        """A corpus that cannot be looked at now gives all its assets the reason, and holds up no other."""
        config = self.config
        watch = Watch(config.hub, config.automation.settle_seconds)
        weights = [(dataset.key.path, dataset.settings.weight) for dataset in self.blended]
        inputs: dict[dg.AssetKey, object] = {self.scope.key(BLENDED): [weights, str(config.training.out)]}
        waiting: dict[dg.AssetKey, str | dg.SkipReason] = {}
        for corpus in self.corpora:
            try:
                inputs |= corpus.inputs(watch)
            except Exception as error:  # a storage client may raise anything
                reason = (
                    str(error) if isinstance(error, MtkError) else f"{corpus.label}: {type(error).__name__}: {error}"
                )
                keys = [*(asset.key for asset in corpus.assets()), *(tokens.checkpoint_key for tokens in corpus.tables)]
                waiting |= dict.fromkeys(keys, dg.SkipReason(reason))
        return waiting | {key: digest_of([config.storage.root, seen]) for key, seen in inputs.items()}
