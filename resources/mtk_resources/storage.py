from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from mtk_assets.core.settings import StorageSettings

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table


class Storage(dg.ConfigurableResource):
    """Where assets are written."""

    root: str = Field(description="A folder or an fsspec URL.")
    settings_digest: str | None = Field(
        default=None, description="Leave as it is. By this a run notices that mtk.toml has changed since."
    )

    def location(self, asset: str) -> str:
        return StorageSettings.model_construct(root=self.root).location(asset)

    def table(self, asset: str) -> "Table":
        from mtk_assets.tables.table import Table

        return Table(self.location(asset))
