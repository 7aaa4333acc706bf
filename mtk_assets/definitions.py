"""The code location that Dagster loads: the assets of mtk.toml, or the demo's where there is none."""

from mtk_assets.demo import config_or_demo
from mtk_assets.project import build_definitions

__all__ = ["build_definitions", "defs"]

defs = build_definitions(config_or_demo)
