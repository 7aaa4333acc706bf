"""The `training` group: each corpus's datasets, and their blend."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from mtk_assets.assets.metadata import Metadata, last_shown, place, short_digest
from mtk_assets.assets.reporting import failed_check, record_upstream, reported
from mtk_assets.assets.scope import TOP_LEVEL, Scope
from mtk_assets.assets.tokens import TokenTable
from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import is_url
from mtk_assets.core.wording import counted
from mtk_assets.dataset.settings import BLENDED, CODE_VERSION, Format, TrainingSettings, dataset_name
from mtk_assets.errors import CheckFailed, InputError
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.dataset.format import Info

DESCRIPTIONS = {
    "energon": "WebDataset shards for Megatron-Energon",
    "megatron": "The .bin and .idx files that Megatron's pretrain_gpt.py reads",
    "parquet": "Parquet shards for Hugging Face datasets",
    "qwen3-tts": "The JSON Lines that Qwen3-TTS's fine-tuning script reads",
}


@dataclass(frozen=True)
class Dataset:
    """One corpus's export in one format. Its own asset makes it, and so does the blend if it is missing."""

    settings: TrainingSettings
    tables: list[TokenTable]
    scope: Scope

    @property
    def name(self) -> str:
        return dataset_name(self.settings.format)

    @property
    def key(self) -> dg.AssetKey:
        return self.scope.key(self.name)

    @property
    def deps(self) -> list[dg.AssetKey]:
        return [tokens.key for tokens in self.tables]

    @property
    def check(self) -> str:
        return "loads_through_data_module" if self.settings.format == "energon" else "reads_back"

    def link(self, storage: Storage) -> Path:
        from mtk_assets.dataset.export import usable_link

        settings = self.settings
        return usable_link(settings.location(settings.format, lambda name: storage.location(self.scope.folder(name))))

    def update(
        self, context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub
    ) -> Generator[Any, None, dg.MaterializeResult]:
        """Bring the tables up to date, and export them. Yields what it records for them, and a check that fails."""
        from mtk_assets.dataset.export import TableRef, export

        link = self.link(storage)  # before hours of tokenizing
        refs = []
        for tokens in self.tables:
            manifest = yield from tokens.upstream(context, storage, gpu, hub)
            refs.append(TableRef(tokens.table(storage), manifest.version))
        try:
            made = export(refs, link, self.settings, hub.client())
        except CheckFailed as error:
            yield failed_check(context, self.key, self.check, error)
            raise
        samples = sum(made.info.samples.values())
        weights = "stand-in" if made.info.stand_in else "as in the tables"
        digests = [
            f"{name} {short_digest(str(one.checkpoint), one.stand_in)}" for name, one in made.info.recipes.items()
        ]
        passed = "Every sample matches the tables."  # a version gets its name only once it has passed
        return dg.MaterializeResult(
            data_version=dg.DataVersion(made.info.digest),
            metadata={
                "changes": _changes(made.info, last_shown(context, self.key)),
                "output": place(storage, link),
                "weights_digest": ", ".join(digests),
                **made.summary,
                "weights": weights,
                "digest": made.info.digest[:16],
                "dagster/uri": str(link),
                "dagster/row_count": samples,
            },
            check_results=[dg.AssetCheckResult(check_name=self.check, passed=True, description=passed)],
        )


def _changes(info: "Info", shown: Metadata) -> str:
    samples = counted(sum(info.samples.values()), "sample", ",")
    tables = ", ".join(f"{name} version {table.version}" for name, table in info.tables.items())
    if shown.get("digest") == info.digest[:16]:
        return f"No change. It still has {samples}, from {tables}."
    before = f" It had {shown['dagster/row_count']:,}." if "dagster/row_count" in shown else ""
    return f"It now has {samples}, from {tables}.{before}"


def training_inputs(settings: TrainingSettings) -> dict[str, object]:
    values = settings.model_dump(mode="json", exclude={"weight"})
    return {dataset_name(format): values for format in _formats(settings)}


def training_assets(
    settings: TrainingSettings, tables: list[TokenTable], scope: Scope = TOP_LEVEL
) -> list[dg.AssetsDefinition]:
    return [
        _dataset_asset(Dataset(settings.for_format(format), _tables_for(format, tables), scope))
        for format in _formats(settings)
        if tables
    ]


def _tables_for(format: Format, tables: list[TokenTable]) -> list[TokenTable]:
    """Qwen3-TTS takes only its own tokenizer's table. If there is none, the export says so."""
    return [table for table in tables if format == "qwen3-tts" and table.spec.name == "qwen3"] or tables


def _formats(settings: TrainingSettings) -> list[Format]:
    return ["energon"] if settings.format == "energon" else ["energon", settings.format]


def _dataset_asset(dataset: Dataset) -> dg.AssetsDefinition:
    reads_back = dg.AssetCheckSpec(
        dataset.check,
        asset=dataset.key,
        blocking=True,
        description="Read back, the samples hold each id of the tables once, in order. If not, nothing is published.",
    )

    @dataset.scope.asset(
        dataset.name,
        "training",
        description=f"{DESCRIPTIONS[dataset.settings.format]}: each source's text, and its ids in every stream.",
        deps=dataset.deps,
        kinds={"pytorch", "file"},
        code_version=str(CODE_VERSION),
        pool="gpu",
        check_specs=[reads_back],
    )
    def asset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        with reported(context, dataset.scope):
            result = yield from dataset.update(context, storage, gpu, hub)
        yield result

    return asset


def blend_assets(settings: TrainingSettings, datasets: list[Dataset], scope: Scope) -> list[dg.AssetsDefinition]:
    """`settings` are the top level's, and `datasets` those that have a weight."""
    if not datasets:
        return []

    @scope.asset(
        BLENDED, "training", deps=[dataset.key for dataset in datasets], kinds={"file"}, code_version="1", pool="gpu"
    )
    def blended_dataset(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        """An Energon metadataset that draws samples from each corpus's dataset in proportion to its weight."""
        from mtk_assets.dataset.blend import BLEND, write_blend

        with reported(context, scope):
            folder = settings.blend_location(storage.location)
            if is_url(folder):
                raise InputError(folder, "is a URL, but a blend is kept on a disk. Set training.out to a folder.")
            for dataset in datasets:
                if not dataset.link(storage).exists():  # only then, or one corpus's change would run them all
                    context.log.info("%s is missing, so it is made first.", dataset.key.to_user_string())
                    made = yield from dataset.update(context, storage, gpu, hub)
                    yield from record_upstream(context, dataset.key, made, str(CODE_VERSION), dataset.deps)
            weights = [dataset.settings.weight for dataset in datasets]
            links = [dataset.link(storage) for dataset in datasets]
            exports = write_blend(Path(folder), dict(zip(links, weights, strict=True))).values()
        total = sum(weight for weight, info in zip(weights, exports, strict=True) if info.samples["train"])
        shares: list[dict[str, Any]] = [
            {
                "dataset": dataset.key.to_user_string(),
                "share": round(weight / total, 4) if info.samples["train"] else 0.0,
                "train_samples": info.samples["train"],
            }
            for dataset, weight, info in zip(datasets, weights, exports, strict=True)
        ]
        yield dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of([weights, [info.digest for info in exports]])),
            metadata={
                "output": place(storage, Path(folder, BLEND)),
                "dagster/uri": str(Path(folder, BLEND)),
                "dagster/row_count": sum(sum(info.samples.values()) for info in exports),
                "weights": "stand-in" if any(info.stand_in for info in exports) else "as in the tables",
                "blend": dg.MetadataValue.table([dg.TableRecord(row) for row in shares]),
            },
        )

    return [blended_dataset]
