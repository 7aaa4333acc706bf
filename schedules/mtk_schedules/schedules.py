"""Jobs that run by the clock."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from mtk_schedules.changes import Look
from mtk_schedules.liveness import reason_to_wait


def scheduled(
    name: str,
    description: str,
    assets: set[str],
    cron: str,
    *,
    timezone: str,
    running: bool,
    look: Look,
    run_config: Mapping[str, Any] | None = None,
) -> dg.ScheduleDefinition | None:
    """None if there are no assets. A tick is skipped if `look` gives a reason, or its last run has not ended."""
    if not assets:
        return None

    def request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        seen = reason_to_wait(context.instance, {"dagster/schedule_name": name}) or look()
        return dg.SkipReason(seen) if isinstance(seen, str) else dg.RunRequest(run_config=run_config)

    selection = dg.AssetSelection.assets(*sorted(assets))
    return dg.ScheduleDefinition(
        name=name,
        description=description,
        job=dg.define_asset_job(f"{name}_job", selection, description=description, config=run_config),
        cron_schedule=cron,
        execution_timezone=timezone,
        execution_fn=request,
        default_status=dg.DefaultScheduleStatus.RUNNING if running else dg.DefaultScheduleStatus.STOPPED,
    )
