"""mtk turns video and speech into model tokens, and proves that they are the tokens the reference gives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mtk_assets.errors import CheckFailed, InputError, MtkError
from mtk_assets.redaction import make_logs_printable

if TYPE_CHECKING:
    from mtk_assets.api import Cosmos, Mimi, Qwen3, WhisperVQ, export, segment, tokenize
    from mtk_assets.project import mtk_definitions
    from mtk_assets.tables.table import read_rejects, read_sources, read_table

__all__ = [
    "CheckFailed",
    "Cosmos",
    "InputError",
    "Mimi",
    "MtkError",
    "Qwen3",
    "WhisperVQ",
    "export",
    "mtk_definitions",
    "read_rejects",
    "read_sources",
    "read_table",
    "segment",
    "tokenize",
]

# Imported on first use, so that the models run where there is no Dagster or PyAV.
_HOMES = {
    "Cosmos": "api",
    "Mimi": "api",
    "Qwen3": "api",
    "WhisperVQ": "api",
    "export": "api",
    "mtk_definitions": "project",
    "read_rejects": "tables.table",
    "read_sources": "tables.table",
    "read_table": "tables.table",
    "segment": "api",
    "tokenize": "api",
}

make_logs_printable()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
