"""Give one corpus's assets their keys, their places and their resources."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import dagster as dg


@dataclass(frozen=True)
class Scope:
    """Where one corpus's assets belong. The defaults are for the top-level sections, in mtk's own definitions."""

    prefix: tuple[str, ...] = ()  # of asset keys. It is no part of a location, so that `mtk gc` need not know it.
    namespace: str = ""  # the start of the name of each resource, sensor, schedule and job
    corpus: str = ""
    priority: int = 0  # of its steps
    # As the settings give them, by their full names. A run's config is compared with these.
    resources: Mapping[str, dg.ConfigurableResource] = field(default_factory=dict, compare=False)

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, *filter(None, [self.corpus]), asset])

    def folder(self, asset: str) -> str:
        """The asset's folder under storage.root."""
        return f"{self.corpus}/{asset}" if self.corpus else asset

    def asset(self, name: str, group: str, **options: Any) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
        """Like `dg.asset`, with this scope's key and group. The function asks for resources without the namespace."""
        decorator = dg.asset(
            key=self.key(name),
            group_name="_".join([*self.prefix, self.corpus or group]),
            op_tags={"dagster/priority": self.priority} if self.priority else None,
            **options,
        )
        return lambda function: decorator(_in_namespace(function, self.namespace) if self.namespace else function)


TOP_LEVEL = Scope()


def _in_namespace(function: Callable[..., Any], namespace: str) -> Callable[..., Any]:
    """Prefix the function's resource parameters, since Dagster finds a resource by its parameter's name."""

    @wraps(function)
    def renamed(context: dg.AssetExecutionContext, **given: Any) -> Any:
        return function(context, **{name.removeprefix(namespace): value for name, value in given.items()})

    parameters = [
        each if each.name in ("context", "config") else each.replace(name=namespace + each.name)
        for each in inspect.signature(function).parameters.values()
    ]
    renamed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    renamed.__annotations__ = {each.name: each.annotation for each in parameters}
    return renamed
