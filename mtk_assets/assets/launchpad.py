"""Notice a run whose config was filled in from settings that have changed since.

The Launchpad copies each resource's values when the definitions are loaded, and they win over mtk.toml.
"""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from mtk_assets.core.digests import digest_of
from mtk_assets.errors import InputError

STAMP = "settings_digest"  # a field of `storage`, which the Launchpad copies with the rest


def settings_digest(resources: Mapping[str, dg.ConfigurableResource]) -> str:
    return digest_of({name: resource.model_dump(exclude={STAMP}) for name, resource in resources.items()})[:16]


def run_of(context: dg.AssetExecutionContext) -> dg.DagsterRun | None:
    """None if the asset was called as a function."""
    try:
        return context.run
    except dg.DagsterError:
        return None


def overrides(context: dg.AssetExecutionContext) -> list[str]:
    """Each value of the run's config that is not that of the settings. Raises if they come from older settings."""
    listed, stale = [], False
    resources: Any = ((run := run_of(context)) and run.run_config.get("resources")) or {}
    for name, entry in resources.items():
        for key, value, setting in _differences(context.job_def.resource_defs.get(name), (entry or {}).get("config")):
            if key == STAMP:
                stale = value is not None
            else:
                listed.append(f"{name}.{key} is {value!r} in this run, and {setting!r} in the settings")
    if listed and stale:
        raise InputError(
            "The run's config",
            f"was filled in before the settings changed: {'; '.join(listed)}. Reload the definitions and reset the "
            f"Launchpad. To use these values anyway, delete its line {STAMP}.",
        )
    return listed


def _differences(resource: Any, given: Mapping[str, Any] | None) -> list[tuple[str, Any, Any]]:
    """Only of mtk's own resources: another's values may be secrets."""
    if not given or not getattr(resource, "configurable_resource_cls", object).__module__.startswith("mtk_resources"):
        return []
    field = resource.config_schema.as_field()
    settings = field.default_value if field.default_provided else {}
    return [(key, value, settings.get(key)) for key, value in given.items() if value != settings.get(key)]
