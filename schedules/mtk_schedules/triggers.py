"""What starts a project's runs: one sensor for changes, and schedules that run by the clock.

The sensor runs what changed and all that is downstream of it, as one run. Dagster's automation conditions would take a
run for each level of the graph, miss a new code version, or run past a failed blocking check.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import dagster as dg

from mtk_resources.dagster_internals import last_active

# By asset, a fingerprint of all that it reads outside Dagster, or the reason why it must wait.
Fingerprints = Mapping[dg.AssetKey, str | dg.SkipReason]
Look = Callable[[], Fingerprints | str]  # text is the reason why every asset must wait

# Dagster shows a killed run as started for good. A step of mtk's touches its run's record every minute, and Dagster
# logs every five that a step waits for a pool, so a run that has been silent for this long is dead.
DEAD_SECONDS = 600
# Code locations share their instance's runs, and a schedule is not told which location it is in.
PROJECT_TAG = "mtk/project"
TAG_KEYS = 20
FIRST_TICK = "The first tick runs every asset."


class Triggers:
    """Makes the sensor and schedules of one project. They run only `assets`, and wait only for `project`'s runs."""

    def __init__(self, assets: Sequence[dg.AssetsDefinition], project: str, running: bool) -> None:
        self.assets, self.project, self.running = assets, project, running
        self.code_versions = {asset.key: asset.get_asset_spec().code_version for asset in assets}
        self.children: dict[dg.AssetKey, list[dg.AssetKey]] = defaultdict(list)
        for asset in assets:
            for parent in asset.dependency_keys:
                self.children[parent].append(asset.key)

    def change_sensor(self, name: str, look: Look, interval_seconds: int) -> dg.SensorDefinition:
        @dg.sensor(
            name=name,
            description="Runs the assets whose checkpoint, media, settings, tools or code changed, and those "
            "downstream. The first tick has nothing to compare with, so it runs every asset. Finished work is reused.",
            asset_selection=dg.AssetSelection.assets(*self.assets),
            minimum_interval_seconds=interval_seconds,
            default_status=dg.DefaultSensorStatus.RUNNING if self.running else dg.DefaultSensorStatus.STOPPED,
        )
        def on_change(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
            fingerprints = reason_to_wait(context.instance, {"dagster/sensor_name": name}, self.project) or look()
            if isinstance(fingerprints, str):
                return dg.SkipReason(fingerprints)
            waiting, reason = self._held_back(fingerprints)
            ready = self.code_versions.keys() - waiting
            now = {key: [self.code_versions[key], fingerprints.get(key)] for key in ready}
            cursor = json.loads(context.cursor or "{}")
            if not (changed := sorted(key for key in ready if now[key] != cursor.get(key.to_user_string()))):
                return dg.SkipReason(reason or "Nothing has changed.")
            if reason:
                context.log.info("Some assets wait. %s", reason)
            # The cursor holds what was seen before the run, so a change during it starts another. There is no run key,
            # since Dagster never runs a key twice, and going back to an old checkpoint must run.
            due = self._with_downstream(changed)
            # What is due but must wait is forgotten, so that it counts as changed when its turn comes.
            seen = {key: cursor.get(key.to_user_string()) for key in waiting - due} | now
            names = [key.to_user_string() for key in changed[:TAG_KEYS]] + ["…"] * (len(changed) > TAG_KEYS)
            tags = {"mtk/changed": ", ".join(names), PROJECT_TAG: self.project}
            if not cursor:
                context.log.info(FIRST_TICK)
                tags["mtk/reason"] = FIRST_TICK
            return dg.SensorResult(
                run_requests=[dg.RunRequest(asset_selection=sorted(due & ready), tags=tags)],
                cursor=json.dumps({key.to_user_string(): seen[key] for key in sorted(seen)}),
            )

        return on_change

    def schedule(
        self,
        name: str,
        description: str,
        keys: set[dg.AssetKey],
        cron: str,
        *,
        timezone: str,
        look: Look,
        run_config: Mapping[str, Any] | None = None,
    ) -> dg.ScheduleDefinition | None:
        """None if there are no keys. A tick leaves out what must wait, and is skipped if its last run has not ended."""
        if not keys:
            return None
        run = partial(dg.RunRequest, run_config=run_config, tags={PROJECT_TAG: self.project})

        def request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
            fingerprints = reason_to_wait(context.instance, {"dagster/schedule_name": name}, self.project) or look()
            if isinstance(fingerprints, str):
                return dg.SkipReason(fingerprints)
            waiting, reason = self._held_back(fingerprints)
            if keys.isdisjoint(waiting):
                return run()
            if keys <= waiting:
                return dg.SkipReason(reason)
            context.log.info("Some assets wait. %s", reason)
            return run(asset_selection=sorted(keys - waiting))

        selection = dg.AssetSelection.assets(*sorted(keys))
        return dg.ScheduleDefinition(
            name=name,
            description=description,
            job=dg.define_asset_job(f"{name}_job", selection, description=description, config=run_config),
            cron_schedule=cron,
            execution_timezone=timezone,
            execution_fn=request,
            default_status=dg.DefaultScheduleStatus.RUNNING if self.running else dg.DefaultScheduleStatus.STOPPED,
        )

    def _held_back(self, fingerprints: Fingerprints) -> tuple[set[dg.AssetKey], str]:
        """The assets that must wait, with all that is downstream of them, and why."""
        reasons = {key: why.skip_message for key, why in fingerprints.items() if isinstance(why, dg.SkipReason)}
        waiting = self._with_downstream(reasons.keys() & self.code_versions.keys())
        return waiting, " ".join(dict.fromkeys(map(str, reasons.values())))

    def _with_downstream(self, keys: Iterable[dg.AssetKey]) -> set[dg.AssetKey]:
        found: set[dg.AssetKey] = set()
        level = set(keys)
        while level:
            found |= level
            level = {child for key in level for child in self.children[key]} - found
        return found


def reason_to_wait(instance: dg.DagsterInstance, tags: Mapping[str, str], project: str = "") -> str | None:
    """Whether the project has a run with these tags queued or at work. Behind a long one, each tick would add one."""
    status = dg.DagsterRunStatus
    unfinished = dg.RunsFilter(statuses=[status.QUEUED, status.STARTING, status.STARTED], tags=tags)
    for record in instance.get_run_records(unfinished):
        if record.dagster_run.tags.get(PROJECT_TAG, project) != project:
            continue
        if record.dagster_run.status == status.QUEUED:
            return "The last run is still in the queue."
        if time.time() - last_active(instance, record) < DEAD_SECONDS:
            return f"The last run is still at work. A killed one counts for {DEAD_SECONDS // 60} minutes."
    return None
