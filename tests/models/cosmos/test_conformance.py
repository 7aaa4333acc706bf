import hashlib
import json

import numpy as np
import pytest
import torch

from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.model import FastDecoder, FastEncoder
from mtk_assets.models.cosmos.reference import ReferenceDecoder, ReferenceEncoder
from tests.support.checkpoints import write_cosmos
from tests.support.cosmos import golden_clip
from tests.support.weights import GOLDENS

CASES = ["square", "aspect", "pan17"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.fixture(scope="module", params=["narrow", pytest.param("full", marks=pytest.mark.slow)])
def sized(request, tmp_path_factory):
    """A checkpoint and its goldens."""
    size = request.param
    folder = request.getfixturevalue("cosmos_checkpoint") if size == "narrow" else tmp_path_factory.mktemp(size)
    return folder if size == "narrow" else write_cosmos(folder, size), np.load(GOLDENS / f"cosmos/{size}_golden.npz")


def assert_golden(result, golden, case):
    latent, bounded = (np.moveaxis(golden[f"{case}_{name}"], 0, -1) for name in ("latent", "bounded"))
    np.testing.assert_allclose(result.latents, latent, atol=2e-4, rtol=0)
    np.testing.assert_allclose(fsq.bound(result.latents), bounded, atol=1e-3, rtol=0)
    ours, theirs = (ids[..., None] // fsq.BASIS % fsq.LEVELS for ids in (result.ids, golden[f"{case}_ids"]))
    near_tie = 0.5 - np.abs(bounded - bounded.round()) < 1e-3
    assert ((ours == theirs) | (near_tie & (case == "aspect"))).all()


@pytest.mark.parametrize("case", CASES)
def test_preprocessing_gives_the_goldens_input(case):
    expected = json.loads((GOLDENS / "cosmos/inputs.json").read_text())[case]

    assert hashlib.sha256(golden_clip(case).tobytes()).hexdigest() == expected["sha256"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", [ReferenceEncoder, FastEncoder])
def test_encoding_meets_the_goldens_alone_and_in_a_batch(path, device, sized):
    folder, golden = sized
    encoder = path(folder / "encoder.jit", torch.device(device), torch.float32)
    for case in CASES:
        assert_golden(encoder.encode([golden_clip(case)])[0], golden, case)

    cases = ["square", "pan17", "aspect"] if path is FastEncoder else ["square", "pan17"]
    batch = encoder.encode([item for case in cases for item in (255 - golden_clip(case), golden_clip(case))])
    for case, result in zip(cases, batch[1::2], strict=True):
        assert_golden(result, golden, case)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", [ReferenceDecoder, FastDecoder])
def test_decoding_meets_the_goldens(path, device, sized):
    folder, golden = sized
    decoder = path(folder / "decoder.jit", torch.device(device), torch.float32)
    for case in CASES:
        video = np.moveaxis(decoder.decode(golden[f"{case}_ids"].astype(np.int32)), -1, 0)

        np.testing.assert_allclose(video.ravel()[::211], golden[f"{case}_pixels"], atol=2e-4, rtol=0)
