"""The few things that mtk needs of Dagster and that its public API does not offer.

They are why pyproject.toml caps Dagster's version. Before raising the cap, run all tests on the new version.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

import dagster as dg


def read_input_version_again(context: dg.AssetExecutionContext, key: dg.AssetKey) -> None:
    """Call this after a step has recorded one of its own inputs, or the UI will show the step's result as stale.

    Dagster reads the inputs' data versions before a step starts, and has no public way to read one again.
    """
    context.get_step_execution_context().wipe_input_asset_version_info(key)


def provenance_tags(instance: dg.DagsterInstance, code_version: str, deps: Iterable[dg.AssetKey]) -> dict[str, str]:
    """The tags that Dagster gives an asset's own materialization. The UI shows one without them as unsynced."""
    tags = {"dagster/code_version": code_version, "dagster/data_version_is_user_provided": "true"}
    for key in deps:
        record, name = instance.get_latest_data_version_record(key), key.to_user_string()
        known = (record and record.event_log_entry.tags) or {}
        tags[f"dagster/input_data_version/{name}"] = known.get("dagster/data_version", "INITIAL")
        tags[f"dagster/input_event_pointer/{name}"] = str(record.storage_id) if record else "NULL"
    return tags


def touch_run(context: dg.AssetExecutionContext) -> None:
    """Update the run's record. A log line would be public, but an instance's log level can drop it."""
    context.instance.add_run_tags(context.run.run_id, {"mtk/heartbeat": str(int(time.time()))})


def last_active(instance: dg.DagsterInstance, record: dg.RunRecord) -> float:
    """When a run was last touched, or logged anything. One that waits for a pool shows life only in its event log."""
    events = instance.get_records_for_run(record.dagster_run.run_id, limit=1, ascending=False).records
    return max([record.update_timestamp.timestamp(), *(event.timestamp for event in events)])


def job_of_all_assets(definitions: dg.Definitions) -> dg.JobDefinition:
    """The job that the UI launches. A run of the public `dg.materialize` has none that the UI could run again."""
    return definitions.resolve_implicit_global_asset_job_def()


class FailedStep(NamedTuple):
    step: str
    message: str
    traceback: str  # empty after a dg.Failure or a failed check, whose message says enough
    exit_code: int


class RunLog(NamedTuple):
    planned_steps: set[str]
    failed_steps: list[FailedStep]
    failed_checks: list[tuple[str, dg.AssetCheckEvaluation]]  # each with its step


def read_run_log(instance: dg.DagsterInstance, run_id: str) -> RunLog:
    """The public API gives neither a run's check results, nor what a step's failure said."""
    kinds = dg.DagsterEventType

    def events(kind: dg.DagsterEventType) -> Iterable[dg.DagsterEvent]:
        return (entry.get_dagster_event() for entry in instance.all_logs(run_id, of_type=kind))

    checks = [
        (str(event.step_key), event.asset_check_evaluation_data) for event in events(kinds.ASSET_CHECK_EVALUATION)
    ]
    return RunLog(
        planned_steps={str(event.step_key) for event in events(kinds.ASSET_MATERIALIZATION_PLANNED)},
        failed_steps=[_failed_step(event) for event in events(kinds.STEP_FAILURE)],
        failed_checks=[(step, check) for step, check in checks if not check.passed],
    )


def _failed_step(event: dg.DagsterEvent) -> FailedStep:
    step, failure = str(event.step_key), event.step_failure_data
    if failure.error and failure.error.cls_name == "DagsterAssetCheckFailedError":
        return FailedStep(step, "A failed check stopped the run.", traceback="", exit_code=1)
    if not (raised := failure.user_failure_data):
        message = (failure.error.cause or failure.error).message if failure.error else "it failed."
        return FailedStep(step, " ".join(message.split()), failure.error_display_string.strip(), exit_code=1)
    exit_code = getattr(raised.metadata.get("exit_code"), "value", 1)
    return FailedStep(step, str(raised.description), traceback="", exit_code=exit_code)
