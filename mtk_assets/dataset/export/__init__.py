"""Write token tables as a dataset."""

from mtk_assets.dataset.export.build import Export, export, usable_link
from mtk_assets.dataset.export.tables import TableRef

__all__ = ["Export", "TableRef", "export", "usable_link"]
