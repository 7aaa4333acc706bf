"""The decoder of a Qwen3-TTS checkpoint, loaded when it is first needed."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.models.qwen3.config import CONFIG, CodecConfig

if TYPE_CHECKING:
    from mtk_assets.models.qwen3.decoder import Decoder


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
        from mtk_assets.models.qwen3.decoder import Decoder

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
