from pathlib import Path

import dagster as dg
from pydantic import Field

from mtk_resources.process import Finished, ask, locate, run

USUAL_PLACE = "/usr/src/tensorrt/bin/trtexec"  # NVIDIA's packages leave it off PATH


class TensorRT(dg.ConfigurableResource):
    """NVIDIA's trtexec, which builds and runs engines."""

    trtexec: str | None = Field(default=None, description="The program, if it is not on PATH or in its usual place.")

    def program(self) -> str | None:
        return locate(self.trtexec) if self.trtexec else locate("trtexec", USUAL_PLACE)

    def run(self, arguments: list[str], patience: float, cwd: Path | None = None) -> Finished:
        return run([self.program() or "trtexec", *arguments], patience, cwd)

    def help(self) -> str:
        """trtexec has no --version, but its help begins with one. Nothing if it is absent or cannot start."""
        return ask(self.program() or "trtexec", "--help")

    def query_gpus(self, field: str) -> str:
        """One of nvidia-smi's fields, a line for each GPU. Nothing where that tool is absent."""
        return ask("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
