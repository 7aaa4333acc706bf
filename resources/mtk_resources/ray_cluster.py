from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

if TYPE_CHECKING:
    from mtk_assets.pipeline.workers import Slot


class Ray(dg.ConfigurableResource):
    """A running Ray cluster. mtk's own assets reach one through `Gpu.ray_address`."""

    address: str = Field(description='"auto", or the head node\'s "HOST:PORT".')

    def places(self, device: str) -> "AbstractContextManager[Sequence[Slot]]":
        """A worker slot for each GPU, or else for each node."""
        from mtk_assets.pipeline.ray_cluster import ray_slots

        return ray_slots(self.address, device)
