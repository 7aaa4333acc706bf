"""The outside world, as Dagster resources. Each holds settings, makes one contact and returns the raw result."""

from mtk_resources.gpu import Gpu
from mtk_resources.hub import Hub
from mtk_resources.storage import Storage

__all__ = ["Gpu", "Hub", "Storage"]
