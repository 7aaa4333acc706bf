"""How a step reports to Dagster: its log, its failures, that it is alive, and what it made for an asset upstream."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import dagster as dg

from mtk_assets.assets.scope import Scope
from mtk_assets.errors import InputError, MtkError, from_os_error
from mtk_resources.dagster_internals import provenance_tags, read_input_version_again, touch_run

RETRY_DELAYS = (10, 60)  # seconds
BEAT_SECONDS = 60
STAMP = "settings_digest"  # a field of `storage`, which the Launchpad copies with the rest


@contextmanager
def reported(context: dg.AssetExecutionContext, scope: Scope) -> Iterator[None]:
    """Send mtk's log to the run's, retry what may pass, and show any other MtkError as its message alone."""

    class ToRun(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            context.log.log(record.levelno, record.getMessage())

    logger, handler = logging.getLogger("mtk_assets"), ToRun()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if run := run_of(context):
            for override in _overrides(run.run_config, scope):
                logger.warning("%s.", override)
        with heartbeat(context):
            yield
    except (MtkError, OSError) as raised:
        error = raised if isinstance(raised, MtkError) else from_os_error(raised)
        if error.transient and context.retry_number < len(RETRY_DELAYS):
            delay = RETRY_DELAYS[context.retry_number]
            logger.warning("%s Trying again in %d s.", error, delay)
            raise dg.RetryRequested(max_retries=len(RETRY_DELAYS), seconds_to_wait=delay) from None
        raise dg.Failure(str(error), {"exit_code": error.exit_code}, allow_retries=False) from None
    finally:
        logger.removeHandler(handler)


def run_of(context: dg.AssetExecutionContext) -> dg.DagsterRun | None:
    """None if the asset was called as a function."""
    try:
        return context.run
    except dg.DagsterError:
        return None


def _overrides(run_config: Mapping[str, Any], scope: Scope) -> list[str]:
    """Each value of the run's config that differs from the settings. Raises if they were copied from older settings.

    The Launchpad copies each resource's values when the definitions are loaded, and they win over mtk.toml.
    """
    listed, stale = [], False
    for name, resource in scope.resources.items():  # only mtk's own, since another's values may be secrets
        entry = (run_config.get("resources") or {}).get(name) or {}
        for key, value in (entry.get("config") or {}).items():
            if value == (setting := getattr(resource, key, None)):
                continue
            if key == STAMP:
                stale = value is not None
            else:
                listed.append(f"{name}.{key} is {value!r} in this run, and {setting!r} in the settings")
    if listed and stale:
        raise InputError(
            "The run's config",
            f"it was filled in before the settings changed: {'; '.join(listed)}. Reload the definitions and reset the "
            f"Launchpad. To use these values anyway, delete its line {STAMP}.",
        )
    return listed


@contextmanager
def heartbeat(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Touch the run's record every minute, by which the schedules tell it from a run that was killed."""
    ended = threading.Event()

    def touch() -> None:
        with suppress(Exception):  # a database that is away for a moment must not fail the step
            touch_run(context)

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            touch()

    touch()  # for a run of many short steps
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def made_in_this_run(context: dg.AssetExecutionContext, key: dg.AssetKey) -> bool:
    """Whether the asset's own step, earlier in this run, was the last to materialize it."""
    run, event = run_of(context), context.instance.get_latest_materialization_event(key)
    return bool(run and event and (event.run_id, event.step_key) == (run.run_id, key.to_python_identifier()))


def is_shown(context: dg.AssetExecutionContext, key: dg.AssetKey, version: dg.DataVersion | None) -> bool:
    """Whether the asset's last materialization has this data version."""
    event = context.instance.get_latest_materialization_event(key)
    return bool(event and version and (event.tags or {}).get("dagster/data_version") == version.value)


def record_upstream(
    context: dg.AssetExecutionContext,
    key: dg.AssetKey,
    result: dg.MaterializeResult,
    code_version: str,
    deps: Iterable[dg.AssetKey],
) -> Iterator[Any]:
    """Record what this step made for an upstream asset as that asset's own, so that the UI agrees with the disk.

    `code_version` and `deps` are those of the upstream asset.
    """
    assert result.data_version
    tags = {"dagster/data_version": result.data_version.value, **provenance_tags(context.instance, code_version, deps)}
    yield dg.AssetMaterialization(key, metadata=result.metadata, tags=tags)
    yield from (evaluation(key, check) for check in result.check_results)
    if run_of(context):
        read_input_version_again(context, key)


def failed_check(context: dg.AssetExecutionContext, key: dg.AssetKey, name: str, error: Exception) -> Any:
    """For the running asset, or for one upstream of it. No materialization goes with it, as nothing was published."""
    failed = dg.AssetCheckResult(check_name=name, passed=False, description=str(error))
    return failed if key == context.asset_key else evaluation(key, failed)


def evaluation(key: dg.AssetKey, check: dg.AssetCheckResult) -> dg.AssetCheckEvaluation:
    """The form in which a step reports another asset's check."""
    return dg.AssetCheckEvaluation(
        key, str(check.check_name), check.passed, check.metadata, severity=check.severity, description=check.description
    )
