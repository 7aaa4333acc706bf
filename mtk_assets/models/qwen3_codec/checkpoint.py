"""Find the codec's checkpoint, and load its decoder."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.models.qwen3_codec.config import CONFIG, WEIGHTS, CodecConfig

if TYPE_CHECKING:
    from mtk_assets.models.qwen3_codec.model import Decoder


def _build_stand_in(folder: Path, hub: HubClient) -> str:
    from mtk_assets.models.qwen3_codec.stand_in import build_stand_in

    return build_stand_in(folder)


LAYOUT = Layout((CONFIG, WEIGHTS), "codec-1", _build_stand_in, subfolder="speech_tokenizer")


def codec_checkpoint(name: str, revision: str | None, hub: HubClient, digest: str | None = None) -> Checkpoint:
    return find_checkpoint(name, revision, LAYOUT, hub, digest)


class Codec:
    """A checkpoint on a device. It imports torch and reads the weights only when there is something to decode."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.config = CodecConfig.read(checkpoint.folder / CONFIG)

    @cached_property
    def decoder(self) -> "Decoder":
        import torch

        from mtk_assets.checkpoints.tensors import read_tensors
        from mtk_assets.core.devices import resolve_device
        from mtk_assets.models.qwen3_codec.model import Decoder

        with torch.device("meta"):
            decoder = Decoder(self.config)
        shapes = {f"decoder.{name}": tensor.shape for name, tensor in decoder.state_dict().items()}
        stored = read_tensors(self.checkpoint.folder, shapes, resolve_device(self.device))
        decoder.load_state_dict({name.removeprefix("decoder."): w for name, w in stored.items()}, assign=True)
        self.checkpoint.require_unchanged()
        return decoder.requires_grad_(False)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The exact audio of codes that are in range."""
        try:
            audio = self.decoder.decode(codes)
        except (RuntimeError, MemoryError) as error:
            raise MtkError(f"{self.checkpoint.label}: decoding on {self.device} failed: {brief(error)}.") from None
        if not np.isfinite(audio).all():
            raise InputError(self.checkpoint.label, "gives samples that are not finite. Is the checkpoint damaged?")
        return audio
