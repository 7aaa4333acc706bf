"""The checkpoints on which the codec's goldens were made."""

import shutil

from safetensors.torch import save_file

from mtk_assets.models.qwen3_codec.checkpoint import Codec, codec_checkpoint
from tests.support.weights import GOLDENS, draw_weights

CODEC_GOLDENS = GOLDENS / "codec"


def write_checkpoint(root, size="narrow", edit=None):
    """A model's folder in the published layout. `edit` may change the weights."""
    folder = root / "speech_tokenizer"
    folder.mkdir(parents=True)
    weights = draw_weights(CODEC_GOLDENS / size / "manifest.json")
    if edit:
        edit(weights)
    save_file(weights, folder / "model.safetensors")
    shutil.copy(CODEC_GOLDENS / size / "config.json", folder)
    return root


def open_codec(root, device="cpu"):
    return Codec(codec_checkpoint(str(root), None, hub=None), device)
