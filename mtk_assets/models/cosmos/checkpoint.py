"""Find a Cosmos checkpoint."""

from pathlib import Path
from typing import Literal

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.errors import InputError
from mtk_assets.models.cosmos.settings import VideoSettings

Part = Literal["encoder", "decoder"]


def find_decoder(settings: VideoSettings, hub: HubClient) -> Checkpoint:
    """It is found apart from the encoder, so encoding neither needs nor downloads it."""
    found = find_checkpoint(settings.checkpoint, settings.revision, layout("decoder"), hub, settings.decoder_digest)
    # Whoever pins the encoder does not want unknown code run from the file beside it.
    if settings.digest and not settings.decoder_digest:
        raise InputError(
            found.origin,
            "the encoder is pinned and decoder.jit is not, so it was not loaded. "
            f'If you trust it, set decoder_digest = "{found.digest}" under [video].',
        )
    return found


def layout(part: Part) -> Layout:
    return Layout(files=(f"{part}.jit",), stand_in="cosmos-2", build_stand_in=_build_stand_in)


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.cosmos.stand_in.build import build_stand_in

    return build_stand_in(folder)
