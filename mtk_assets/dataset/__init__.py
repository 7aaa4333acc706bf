"""From token tables to training batches: export a dataset, and load it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtk_assets.dataset.loading.csm import CsmDataset, accept_audio_codes
    from mtk_assets.dataset.loading.module import AVLMDataModule
    from mtk_assets.dataset.loading.prepared import add_media_tokens
    from mtk_assets.dataset.loading.trainer import TokenDataset
    from mtk_assets.dataset.raw.encoder import AVLMSampleConfig
    from mtk_assets.dataset.vocabulary import Vocabulary

__all__ = [
    "AVLMDataModule",
    "AVLMSampleConfig",
    "CsmDataset",
    "TokenDataset",
    "Vocabulary",
    "accept_audio_codes",
    "add_media_tokens",
]

_HOMES = {
    "AVLMDataModule": "loading.module",
    "AVLMSampleConfig": "raw.encoder",
    "CsmDataset": "loading.csm",
    "TokenDataset": "loading.trainer",
    "Vocabulary": "vocabulary",
    "accept_audio_codes": "loading.csm",
    "add_media_tokens": "loading.prepared",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading the settings imports no torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
