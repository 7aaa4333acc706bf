"""The clips of the Cosmos goldens."""

import numpy as np
from PIL import Image

from mtk_assets.models.cosmos.chunks import frame_size, resize
from tests.support.weights import GOLDENS


def golden_clip(case):
    images = [Image.open(GOLDENS / f"cosmos/frames/f{i}.png").convert("RGB") for i in range(8)]
    if case == "pan17":
        return np.stack([np.asarray(images[i % 8])[4 * i : 4 * i + 64, 6 * i : 6 * i + 112] for i in range(17)])
    return np.stack([resize(image, frame_size(case, *image.size)) for image in images])
