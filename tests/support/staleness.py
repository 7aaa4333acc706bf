import dagster as dg
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest


def sync_statuses(instance, assets, keys):
    """What the UI shows of each: FRESH, STALE ("Unsynced") or MISSING ("Never materialized")."""
    resolver = CachingStaleStatusResolver(instance, AssetGraph.from_assets(assets), LoadingContextForTest(instance))
    return [resolver.get_status(dg.AssetKey(key)).value for key in keys]
