"""Checkpoints in the published file formats, with the goldens' weights."""

import shutil

from safetensors.torch import save_file

from mtk_assets.models.cosmos import stand_in as cosmos_network
from mtk_assets.models.cosmos.stand_in import save_trace
from tests.support.weights import GOLDENS, draw_weights

WIDTHS = {"narrow": 16, "full": 128}


def write_cosmos(folder, size="narrow", parts=("encoder", "decoder"), salt=""):
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts:
        network = getattr(cosmos_network, part)(WIDTHS[size])
        network.load_state_dict(draw_weights(GOLDENS / f"cosmos/{size}_{part}.json", salt))
        save_trace(network, folder / f"{part}.jit")
    return folder


def write_whispervq(folder, variant="tts-narrow", salt=""):
    folder.mkdir(parents=True, exist_ok=True)
    golden = GOLDENS / "whispervq" / variant
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(golden / name, folder)
    save_file(draw_weights(golden / "manifest.json", salt), folder / "model.safetensors")
    return folder
