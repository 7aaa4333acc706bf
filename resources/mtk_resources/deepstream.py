import dagster as dg
from pydantic import Field

from mtk_assets.core.process import Finished
from mtk_assets.engine.backends import tools


class DeepStream(dg.ConfigurableResource, tools.DeepStream):
    """GStreamer's gst-launch-1.0, with NVIDIA's DeepStream plugins."""

    gst_launch: str | None = Field(default=None, description="The program, if it is not on PATH.")

    def launch(self, arguments: list[str], patience: float) -> Finished:
        """`patience` is the public name of the idle timeout, in seconds."""
        return super().launch(arguments, patience)
