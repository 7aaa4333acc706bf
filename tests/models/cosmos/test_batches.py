import numpy as np
import torch

from mtk_assets.models.cosmos.model import FastEncoder


def test_items_of_one_shape_run_together_and_keep_their_places(cosmos_checkpoint):
    encoder = FastEncoder(cosmos_checkpoint / "encoder.jit", torch.device("cpu"), torch.float32)
    random = np.random.default_rng(0)
    batch = [random.integers(0, 256, (8, 16, width, 3), np.uint8) for width in (16, 32, 16, 32, 16)]
    alone = [encoder.encode([clip])[0] for clip in batch]
    sizes = []
    encoder.stack.layers.insert(0, lambda x: sizes.append(len(x)) or x)

    together = encoder.encode(batch)

    assert sizes == [3, 2]
    for actual, expected in zip(together, alone, strict=True):
        np.testing.assert_allclose(actual.latents, expected.latents, atol=1e-4)
