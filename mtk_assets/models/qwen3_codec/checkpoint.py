"""Find the codec's checkpoint, and load its decoder."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, ModelHub, find_checkpoint
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.models.qwen3_codec.config import CodecConfig

if TYPE_CHECKING:
    from mtk_assets.models.qwen3_codec.model import Decoder

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def _build_stand_in(folder: Path, hub: ModelHub) -> str:
    from mtk_assets.models.qwen3_codec.stand_in import build_stand_in

    return build_stand_in(folder)


LAYOUT = Layout((CONFIG, WEIGHTS), "codec-1", _build_stand_in, subfolder="speech_tokenizer")


def codec_checkpoint(name: str, revision: str | None, hub: ModelHub, digest: str | None = None) -> Checkpoint:
    return find_checkpoint(name, revision, LAYOUT, hub, digest)


class Codec:
    """A checkpoint on a device. It imports torch and reads the weights only when there is something to decode."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.config = CodecConfig.read(checkpoint.folder / CONFIG)

    @cached_property
    def decoder(self) -> "Decoder":
        import torch
        from safetensors import SafetensorError, safe_open

        from mtk_assets.core.devices import resolve_device
        from mtk_assets.models.qwen3_codec.model import Decoder

        file, device = self.checkpoint.folder / WEIGHTS, resolve_device(self.device)
        with torch.device("meta"):
            decoder = Decoder(self.config)
        weights = {}
        try:
            with safe_open(file, framework="pt") as stored:
                names = set(stored.keys())
                for name, wanted in decoder.state_dict().items():
                    if (key := f"decoder.{name}") not in names:
                        raise InputError(file, f"lacks the tensor {key}, which {CONFIG} calls for.")
                    if (tensor := stored.get_tensor(key)).shape != wanted.shape:
                        shapes = f"{list(tensor.shape)}, and {CONFIG} calls for {list(wanted.shape)}"
                        raise InputError(file, f"{key} has shape {shapes}.")
                    weights[name] = tensor.to(device, torch.float32)
        except SafetensorError as error:
            raise InputError(file, f"is not a whole safetensors file ({brief(error)}). Download it again.") from None
        decoder.load_state_dict(weights, assign=True)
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
