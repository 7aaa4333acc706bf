"""The outside world, as Dagster resources. Each holds settings, and hands out the object that does the work."""

from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

import dagster as dg
from pydantic import Field

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.files import absolute
from mtk_assets.core.settings import GpuSettings, KernelName, StorageSettings
from mtk_assets.engine.backends import tools

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table


class Storage(dg.ConfigurableResource):
    """Where assets are written."""

    root: str = Field(description="A folder or an fsspec URL.")
    settings_digest: str | None = Field(
        default=None, description="Do not edit. It tells a run whether these values came from an older mtk.toml."
    )
    base_url: str | None = Field(default=None, description="Where a web server shows the root, for links in the UI.")

    def location(self, asset: str) -> str:
        return StorageSettings.model_construct(root=self.root).location(asset)

    def link(self, location: str) -> str | None:
        """The URL at which a browser finds a file under the root, if there is a `base_url`."""
        root, place = (absolute(one.removeprefix("file://")).rstrip("/") for one in (self.root, location))
        if not (self.base_url and f"{place}/".startswith(f"{root}/")):
            return None
        return self.base_url.rstrip("/") + quote(place.removeprefix(root), errors="surrogateescape")

    def table(self, asset: str) -> "Table":
        from mtk_assets.tables.table import Table

        return Table(self.location(asset))


class Gpu(dg.ConfigurableResource):
    """Where and how models run."""

    # With defaults, an override of the batch size in the Launchpad would silently reset these two.
    device: str = Field(description='"auto", "cpu", "cuda", "cuda:N", or a list: "cuda:0,cuda:2".')
    precision: Literal["fp32", "fp16", "bf16"] = Field(description="fp16 and bf16 change some ids.")
    kernel: KernelName = Field(default="auto", description="How the fast path multiplies in fp32. auto times them.")
    batch_size: int | None = Field(default=None, ge=1, description="Video chunks, or units of 30 s of audio.")
    decoders: int | None = Field(default=None, ge=1, description="Processes that decode for each worker.")
    ray_address: str | None = Field(default=None, description='Tokenize on this Ray cluster: "auto" or "HOST:PORT".')

    def settings(self) -> GpuSettings:
        return GpuSettings(**self.model_dump())


class Hub(dg.ConfigurableResource):
    """The Hugging Face hub."""

    cache_dir: str | None = Field(default=None, description="Where downloads are kept, if not the hub's cache.")
    offline: bool = Field(default=False, description="Use only what is already downloaded.")

    def client(self) -> HubClient:
        return HubClient(**self.model_dump())


class TensorRT(dg.ConfigurableResource, tools.TensorRT):
    """NVIDIA's trtexec, which builds and runs engines."""

    trtexec: str | None = Field(default=None, description="The program, if it is not on PATH or in its usual place.")


class DeepStream(dg.ConfigurableResource, tools.DeepStream):
    """GStreamer's gst-launch-1.0, with NVIDIA's DeepStream plugins."""

    gst_launch: str | None = Field(default=None, description="The program, if it is not on PATH.")


class OnnxRuntime(dg.ConfigurableResource, tools.OnnxRuntime):
    """ONNX Runtime, on every core that this process may use."""
