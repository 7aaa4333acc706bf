"""The asset that stands for a checkpoint."""

from collections.abc import Callable

import dagster as dg

from mtk_assets.assets.metadata import last_shown, short_digest
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.scope import Scope
from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_resources import Hub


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
        changes = "None." if before == digest else f"These weights replace {before}."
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
