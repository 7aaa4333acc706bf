"""What each way into mtk loads, in a process of its own. docs/architecture.md lists these rules."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

DAGSTER = {"dagster", "mtk_resources"}
MEDIA_AND_TABLES = {"av", "soundfile", "PIL", "pyarrow"}
MODELS = ["cosmos.model", "cosmos.reference", "mimi.model", "whispervq.model"]  # Qwen3-TTS runs on Mimi's

WAYS_IN = [
    pytest.param("import mtk_assets.definitions", {"torch", "transformers", "av", "pyarrow"}, id="definitions"),
    pytest.param("import mtk_assets.cli as cli; cli.build_parser().format_help()", {"torch", *DAGSTER}, id="help"),
    pytest.param("from mtk_assets import read_rejects, read_sources, read_table", {"torch", *DAGSTER}, id="readers"),
    pytest.param("from mtk_assets import Cosmos, Mimi, WhisperVQ, export, tokenize", DAGSTER, id="api"),
    pytest.param("from mtk_assets.dataset import *", DAGSTER, id="dataset", marks=pytest.mark.slow),
    pytest.param(
        "; ".join(f"import mtk_assets.models.{name}" for name in MODELS),
        {"pydantic", *MEDIA_AND_TABLES, *DAGSTER},
        id="tokenizers",
    ),
    pytest.param("import mtk_assets.models.qwen3.decoder", MEDIA_AND_TABLES | DAGSTER, id="codec"),
]


@pytest.mark.parametrize(("code", "unwanted"), WAYS_IN)
def test_imports_stay_light(code, unwanted):
    script = f"{code}\nimport sys; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "mtk_assets" in loaded
    assert unwanted.intersection(loaded) == set()


def test_no_file_is_in_an_import_cycle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("mtk_assets", "mtk_resources", "mtk_schedules", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    order = list(TopologicalSorter(imports).static_order())  # a CycleError names the files

    assert order.index("mtk_assets.errors") < order.index("mtk_assets.api")
