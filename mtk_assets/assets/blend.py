"""The corpora's datasets, blended by weight."""

from pathlib import Path
from typing import Any

import dagster as dg

from mtk_assets.assets.metadata import place
from mtk_assets.assets.reporting import record_upstream, reported
from mtk_assets.assets.scope import Scope
from mtk_assets.assets.training import Dataset
from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import is_url
from mtk_assets.dataset.settings import BLENDED, TrainingSettings
from mtk_assets.errors import InputError
from mtk_resources import Gpu, Hub, Storage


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
                    yield from record_upstream(context, dataset.key, made)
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
