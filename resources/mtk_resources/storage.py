import dagster as dg
from pydantic import Field


class Storage(dg.ConfigurableResource):
    """Where assets are written."""

    root: str = Field(description="A folder or an fsspec URL.")

    def location(self, asset: str) -> str:
        return f"{self.root.rstrip('/')}/{asset}"
