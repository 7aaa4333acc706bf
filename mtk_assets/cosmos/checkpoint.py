"""Find a Cosmos checkpoint."""

from pathlib import Path
from typing import Literal

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, ModelHub, find_checkpoint
from mtk_assets.cosmos.settings import VideoSettings

Part = Literal["encoder", "decoder"]


def find_cosmos(settings: VideoSettings, hub: ModelHub, part: Part = "encoder") -> Checkpoint:
    """Each part is found alone, so encoding neither needs nor downloads the decoder."""
    return find_checkpoint(settings.checkpoint, settings.revision, layout(part), hub)


def layout(part: Part = "encoder") -> Layout:
    return Layout(files=(f"{part}.jit",), stand_in="cosmos-2", build_stand_in=_build_stand_in)


def _build_stand_in(folder: Path, hub: ModelHub) -> str:
    from mtk_assets.demo.cosmos import build_stand_in

    return build_stand_in(folder)
