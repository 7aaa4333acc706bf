"""The one place where assets, resources and schedules meet."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import dagster as dg

from mtk_assets.assets.engine import engine_resources
from mtk_assets.assets.factory import AssetFactory
from mtk_assets.assets.reporting import STAMP
from mtk_assets.assets.scope import TOP_LEVEL, Scope
from mtk_assets.config import Config, Sections, is_name, load_config
from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import AutomationSettings
from mtk_assets.errors import InputError, MtkError
from mtk_resources import Gpu, Hub, Storage
from mtk_schedules.triggers import Fingerprints, Triggers
from mtk_schedules.webhook import webhook_sensors

# By output, the namespace and the settings of the definitions that write it. Dagster would merge two that share one.
_writers: dict[str, tuple[str, object]] = {}


def build_definitions(read_config: Callable[[], Config]) -> dg.Definitions:
    """A code location of mtk's own. The settings are read again at each tick, as they are by each run."""
    # A process for each step would import Dagster and torch again each time.
    executor = dg.Definitions(executor=dg.in_process_executor)
    return dg.Definitions.merge(_definitions(read_config(), read_config, TOP_LEVEL), executor)


def mtk_definitions(
    config: str | os.PathLike[str] | Sections = "mtk.toml", key_prefix: str | Sequence[str] | None = None
) -> dg.Definitions:
    """mtk's assets and automation, to merge into a Dagster project of your own, whose executor runs them.

    `config` is a settings file, which must exist, or its sections as a dict. `key_prefix` goes before each asset key.
    Resources, sensors, schedules and jobs are named `mtk_NAME`, or `mtk_PREFIX_NAME`.
    Example: `dg.Definitions.merge(mine, mtk_definitions("speech.toml", key_prefix="speech"))`.
    """
    prefix = tuple(key_prefix.split("/") if isinstance(key_prefix, str) else key_prefix or ())
    if not all(map(is_name, prefix)):
        raise InputError("key_prefix", f'cannot be {key_prefix!r}. Use letters, digits and _, as in "audio_team".')
    scope = Scope(prefix, namespace="_".join(["mtk", *prefix, ""]))
    source = config if isinstance(config, Mapping) else Path(os.path.abspath(Path(config).expanduser()))
    settings = load_config(source)
    for output in (output for corpus in settings.corpora.values() for output in corpus.outputs):
        namespace, other = _writers.get(output, (scope.namespace, source))
        if namespace != scope.namespace and other != source:
            names = [each if isinstance(each, Path) else "the settings" for each in (source, other)]
            cause = f'writes to {output}, and so does {names[1]}. Give each its own: [storage] root = "FOLDER".'
            raise InputError(names[0], cause)
        _writers[output] = scope.namespace, source
    return _definitions(settings, partial(load_config, source), scope)


def _definitions(config: Config, read_config: Callable[[], Config], scope: Scope) -> dg.Definitions:
    resources = {scope.namespace + name: resource for name, resource in _resources(config).items()}
    assets, automation = AssetFactory(config, replace(scope, resources=resources)).assets(), config.automation
    if not assets:
        return dg.Definitions(resources=resources)
    project = digest_of(config.storage.root)[:12]  # a URL may hold a password
    triggers, loaded = Triggers(assets, project, automation.running), {asset.key for asset in assets}
    look = partial(_look, read_config, scope, loaded)
    return dg.Definitions(
        assets=assets,
        resources=resources,
        sensors=[
            triggers.change_sensor(f"{scope.namespace}on_change", look, automation.interval_seconds),
            # In a user's project, their own assets and runs are none of mtk's business.
            *webhook_sensors(scope.namespace, assets if scope.namespace else None),
        ],
        schedules=_schedules(triggers, automation, loaded, read_config, scope),
    )


def _resources(config: Config) -> dict[str, dg.ConfigurableResource]:
    resources = {
        "storage": Storage(**config.storage.model_dump()),
        "gpu": Gpu(**config.gpu.model_dump()),
        "hub": Hub(**config.hub.model_dump()),
        **engine_resources(config.engine),
    }
    values = {name: resource.model_dump(exclude={STAMP}) for name, resource in resources.items()}
    return resources | {"storage": Storage(**config.storage.model_dump(), settings_digest=digest_of(values)[:16])}


def _look(read_config: Callable[[], Config], scope: Scope, loaded: set[dg.AssetKey]) -> Fingerprints | str:
    """A run reads the settings afresh, and would fail as a whole if it were asked for an asset that they have lost."""
    try:
        factory = AssetFactory(read_config(), scope)
    except (MtkError, OSError) as error:
        return str(error)
    added_or_removed = loaded ^ {asset.key for asset in factory.assets()}
    reload = dg.SkipReason("The settings have gained or lost assets since they were loaded. Reload the definitions.")
    return factory.fingerprints() | dict.fromkeys(added_or_removed, reload)


def _schedules(
    triggers: Triggers,
    settings: AutomationSettings,
    present: set[dg.AssetKey],
    read_config: Callable[[], Config],
    scope: Scope,
) -> list[dg.ScheduleDefinition]:
    def engine_alone() -> Config:  # new media or a hub outage is no reason to lose a week's measurement
        config = read_config()
        return Config(engine=config.engine, storage=config.storage, automation=config.automation)

    look, start = partial(_look, read_config, scope, present), scope.namespace
    schedule = partial(triggers.schedule, timezone=settings.timezone, look=look)
    sweeps = {key for key in present if key.path[-1] == "token_parity_report"}
    bs_opt = scope.key("bs_opt")
    engine = present & set(map(scope.key, ["onnx_model", "dynamic_engine", "bs_opt", "production_engine"]))
    schedules = [
        schedule(
            f"{start}refresh", "Picks up changes, and retries what failed.", present - sweeps, settings.refresh_cron
        ),
        schedule(f"{start}parity_sweep", "Checks the next sample of each token table.", sweeps, settings.parity_cron),
        schedule(
            f"{start}confirm_bs_opt",
            "Measures bs_opt again, though nothing has changed.",
            present & {bs_opt, scope.key("production_engine")},
            settings.bs_opt_cron,
            look=partial(_look, engine_alone, scope, engine),
            run_config={"ops": {bs_opt.to_python_identifier(): {"config": {"again": True}}}},
        ),
    ]
    return list(filter(None, schedules))
