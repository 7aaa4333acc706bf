"""Checkpoint files that differ from the goldens' own."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from mtk_assets import Cosmos, InputError
from mtk_assets.checkpoints.tensors import load_jit
from mtk_assets.models.cosmos import stand_in as cosmos_network
from mtk_assets.models.cosmos.stand_in import save_trace
from tests.support.clips import noise
from tests.support.kernels import CPU

FRAMES = np.stack(noise(8, 32, 32))


def test_the_reference_path_runs_a_file_that_the_fast_path_refuses(caplog):
    network = cosmos_network.encoder(4)
    network.encoder.mid.add_module("block_3", cosmos_network.Block(16, 16))
    save_trace(network, Path("encoder.jit"))

    assert Cosmos(".").encode(FRAMES).shape == (2, 2, 2)
    assert "Going on with the reference path" in caplog.text
    with pytest.raises(InputError, match=r"unknown tensors, such as encoder\.mid\.block_3.*--path reference"):
        Cosmos(".", path="fast").encode(FRAMES)


def test_a_legacy_decoder_is_recognized():
    torch.manual_seed(0)
    save_trace(cosmos_network.decoder(4, legacy=True), Path("decoder.jit"))
    ids = np.arange(12).reshape(3, 2, 2) * 5000

    fast, reference = (Cosmos(".", path=path).decode(ids).astype(int) for path in ("fast", "reference"))

    assert fast.shape == (17, 32, 32, 3)
    assert np.abs(fast - reference).max() <= 1


def test_a_trace_that_names_a_gpu_runs_on_a_cpu():
    network = cosmos_network.encoder(4)
    network.encoder.register_forward_hook(lambda _, __, out: out + torch.zeros(1, dtype=out.dtype, device=out.device))
    Path("cpu").mkdir()
    save_trace(network, Path("cpu/encoder.jit"))
    moved = 0
    with zipfile.ZipFile("cpu/encoder.jit") as given, zipfile.ZipFile("encoder.jit", "w") as changed:
        for name in given.namelist():
            data = given.read(name)
            if name.endswith(".py"):
                moved += data.count(b'torch.device("cpu")')
                data = data.replace(b'torch.device("cpu")', b'torch.device("cuda:0")')
            changed.writestr(name, data)

    assert moved
    assert np.array_equal(Cosmos(".", device="cpu").encode(FRAMES), Cosmos("cpu").encode(FRAMES))


def test_dv8x8x8_is_refused_though_it_has_the_same_tensors():
    encoder, decoder = cosmos_network.encoder(4), cosmos_network.decoder(4)
    encoder.encoder.down[1].downsample.forward = decoder.decoder.up[0].upsample.forward = lambda x: x  # as upstream's
    save_trace(encoder, Path("encoder.jit"))
    save_trace(decoder, Path("decoder.jit"))

    assert load_jit(Path("encoder.jit"), CPU).state_dict().keys() >= cosmos_network.encoder(4).state_dict().keys()
    for path in ("reference", "fast"):
        with pytest.raises(InputError, match="DV8x16x16"):
            Cosmos(".", path=path).encode(FRAMES)
        with pytest.raises(InputError, match="DV8x16x16"):
            Cosmos(".", path=path).decode(np.zeros((2, 2, 2), int))


@pytest.mark.parametrize("path", ["reference", "fast"])
def test_swapped_files_are_refused(path, cosmos_checkpoint):
    Path("encoder.jit").symlink_to(cosmos_checkpoint / "decoder.jit")
    Path("decoder.jit").symlink_to(cosmos_checkpoint / "encoder.jit")

    with pytest.raises(InputError, match=r"encoder\.jit: "):
        Cosmos(".", path=path).encode(FRAMES)
    with pytest.raises(InputError, match=r"decoder\.jit: "):
        Cosmos(".", path=path).decode(np.zeros((2, 2, 2), int))


@pytest.mark.parametrize("shape", [(7, 32, 32), (12, 32, 32), (8, 30, 32)])
def test_frames_that_the_model_would_cut_or_pad_are_refused(shape, cosmos_checkpoint):
    with pytest.raises(InputError, match=r"^frames: "):
        Cosmos(cosmos_checkpoint).encode(np.zeros((*shape, 3), np.uint8))
