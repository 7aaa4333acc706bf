"""Record what a step made for an asset upstream of it, so that the UI never disagrees with the disk."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from mtk_assets.assets.launchpad import run_of


def sibling_key(context: dg.AssetExecutionContext, name: str) -> dg.AssetKey:
    """With whatever prefix the running asset has."""
    return dg.AssetKey([*context.asset_key.path[:-1], name])


def record_upstream(context: dg.AssetExecutionContext, name: str, result: dg.MaterializeResult) -> Iterator[Any]:
    """As that asset's own materialization and checks."""
    assert result.data_version
    key, tags = sibling_key(context, name), {"dagster/data_version": result.data_version.value}
    yield dg.AssetMaterialization(key, metadata=result.metadata, tags=tags)
    yield from (evaluation(key, check) for check in result.check_results)
    if run_of(context):  # Dagster noted that asset's data version before the step, and would call this one stale
        context.get_step_execution_context().wipe_input_asset_version_info(key)


def evaluation(key: dg.AssetKey, check: dg.AssetCheckResult) -> dg.AssetCheckEvaluation:
    """The form in which a step reports another asset's check."""
    return dg.AssetCheckEvaluation(
        key, str(check.check_name), check.passed, check.metadata, severity=check.severity, description=check.description
    )
