"""Build every corpus's assets, and fingerprint what they read outside Dagster."""

from dataclasses import dataclass, replace

import dagster as dg

from mtk_assets.assets.codec import codec_assets, codec_inputs
from mtk_assets.assets.engine import engine_assets, engine_inputs
from mtk_assets.assets.extras import extra_assets, with_extra_inputs
from mtk_assets.assets.scope import Scope
from mtk_assets.assets.segment import after_clips, segment_assets, segment_inputs
from mtk_assets.assets.sweep import sweep_assets, sweep_inputs
from mtk_assets.assets.tokens import TokenTable, tokenizer_assets, tokenizer_checkpoint, tokenizer_inputs
from mtk_assets.assets.training import Dataset, blend_assets, training_assets, training_inputs
from mtk_assets.assets.watch import Watch
from mtk_assets.config import Config
from mtk_assets.core.digests import digest_of
from mtk_assets.dataset.settings import BLENDED
from mtk_assets.errors import MtkError
from mtk_assets.models.registry import TOKENIZERS


@dataclass(frozen=True)
class _Corpus:
    """The top-level sections are a corpus with no name. Only that one has the codec's and the engine's assets."""

    config: Config
    scope: Scope
    tables: list[TokenTable]

    @property
    def label(self) -> str:
        return f"corpus {self.scope.corpus}" if self.scope.corpus else "the top-level sections"

    def assets(self) -> list[dg.AssetsDefinition]:
        """All but the checkpoints, which corpora share."""
        config, scope, tables = self.config, self.scope, self.tables
        return [
            *segment_assets(config, scope),
            *(asset for tokens in tables for asset in tokenizer_assets(tokens) + extra_assets(tokens)),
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
            own |= with_extra_inputs(tokens, tokenizer_inputs(tokens, config.gpu, watch), watch)
        own |= {
            **segment_inputs(config, watch),
            **codec_inputs(config.parity, watch),
            **sweep_inputs(config.parity),
            **training_inputs(config.training),
            **engine_inputs(config.engine, config.storage.root, watch),
        }
        return checkpoints | {self.scope.key(name): seen for name, seen in own.items()}


class AssetFactory:
    """The assets of all the corpora in one mtk.toml. A group that is not configured is left out."""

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
                    tables.append(after_clips(TokenTable(spec, settings, own, owners[identity]), corpus))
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
        """If a corpus cannot be read now, its assets get the reason instead, and the other corpora go ahead."""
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
