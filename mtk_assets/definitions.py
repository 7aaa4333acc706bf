"""The code location that Dagster loads: the assets of mtk.toml, or the demo's where there is none."""

import sys

import dagster as dg

from mtk_assets.demo import config_or_demo
from mtk_assets.errors import MtkError
from mtk_assets.project import build_definitions

__all__ = ["build_definitions", "defs"]

try:
    defs = build_definitions(config_or_demo)
except MtkError as error:
    # Dagster would bury any error but its own under a wrapper. Exiting would leave its UI with no message at all.
    sys.tracebacklimit = 0
    raise dg.DagsterInvalidDefinitionError(str(error)) from None
