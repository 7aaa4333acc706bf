from pathlib import Path

import dagster as dg
from pydantic import Field

from mtk_assets.core.process import Finished
from mtk_assets.engine.backends import tools


class TensorRT(dg.ConfigurableResource, tools.TensorRT):
    """NVIDIA's trtexec, which builds and runs engines."""

    trtexec: str | None = Field(default=None, description="The program, if it is not on PATH or in its usual place.")

    def run(self, arguments: list[str], patience: float, cwd: Path | None = None) -> Finished:
        """`patience` is the public name of the idle timeout, in seconds."""
        return super().run(arguments, patience, cwd)
