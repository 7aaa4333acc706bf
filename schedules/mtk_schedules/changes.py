"""One sensor that runs what changed and all that is downstream of it, as one run.

Dagster's automation conditions would take a run for each level of the graph, miss a new code version, or run past a
failed blocking check.
"""

import json
from collections.abc import Callable, Mapping

import dagster as dg

from mtk_schedules.liveness import reason_to_wait

# By asset, a fingerprint of all that it reads outside Dagster. Or else, why this is no time to start a run.
Look = Callable[[], Mapping[str, str] | str]


def change_sensor(look: Look, interval_seconds: int, running: bool) -> dg.SensorDefinition:
    @dg.sensor(
        asset_selection=dg.AssetSelection.all(),
        minimum_interval_seconds=interval_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING if running else dg.DefaultSensorStatus.STOPPED,
    )
    def on_change(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        """Materializes the assets whose checkpoint, media, settings, tools or code changed, and those downstream."""
        if reason := reason_to_wait(context.instance, {"dagster/sensor_name": "on_change"}):
            return dg.SkipReason(reason)
        if isinstance(fingerprints := look(), str):
            return dg.SkipReason(fingerprints)
        assert context.repository_def
        graph = context.repository_def.asset_graph
        names = {key.to_user_string(): key for key in graph.materializable_asset_keys}
        now = {name: [graph.get(key).code_version, fingerprints.get(name)] for name, key in names.items()}
        before = json.loads(context.cursor or "{}")
        if not (changed := sorted(name for name in now if now[name] != before.get(name))):
            return dg.SkipReason("Nothing has changed.")
        # The cursor holds what was seen before the run, so a change during it starts another. There is no run key,
        # since Dagster never runs a key twice, and going back to an old checkpoint must run.
        keys = dg.AssetSelection.assets(*(names[name] for name in changed)).downstream().resolve(graph)
        request = dg.RunRequest(asset_selection=sorted(keys), tags={"mtk/changed": ", ".join(changed)})
        return dg.SensorResult(run_requests=[request], cursor=json.dumps(now))

    return on_change
