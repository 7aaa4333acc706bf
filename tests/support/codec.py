"""The checkpoints on which the codec's goldens were made."""

import json
import shutil

from safetensors.torch import load_file, save_file

from mtk_assets.parity.settings import ParitySettings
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


def write_tokenizer(root, mimi):
    """The narrow decoder beside the encoder of a Mimi checkpoint, under Qwen's names."""
    encoder = {
        f"encoder.{name}": tensor
        for name, tensor in load_file(mimi / "model.safetensors").items()
        if not name.startswith(("decoder", "upsample"))
    }
    folder = write_checkpoint(root, edit=lambda weights: weights.update(encoder)) / "speech_tokenizer"
    own, config = (json.loads((each / "config.json").read_text()) for each in (mimi, folder))
    own["_frame_rate"] = own.pop("frame_rate", 12.5)
    (folder / "config.json").write_text(json.dumps(config | {"encoder_config": own}))
    return folder


def open_codec(root, device="cpu"):
    return ParitySettings(checkpoint=str(root)).open_codec(None, device)
