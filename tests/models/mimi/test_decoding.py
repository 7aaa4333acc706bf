import numpy as np
import pytest
import torch

from mtk_assets.errors import InputError
from mtk_assets.models.mimi.model import DecoderStage, FastDecoder
from mtk_assets.models.mimi.reference import Decoder
from tests.support.mimi import DEVICES, decibels


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("path", "kind"), [("fast", FastDecoder), ("reference", Decoder)])
@pytest.mark.parametrize(("frames", "codebooks"), [(1, 1), (51, 32), (410, 8)])
def test_the_blocks_are_small_and_joined_are_one_pass(frames, codebooks, path, kind, device, mimi):
    ids = np.random.default_rng(0).integers(2048, size=(frames, codebooks))
    model = mimi(device=device, path=path)

    blocks = list(model.decode(decoder := model.decoder(), ids))

    with torch.inference_mode():
        expected = mimi(path="reference").decoder().model.decode(torch.tensor(ids.T[None])).audio_values[0, 0].numpy()
    assert isinstance(decoder, kind)
    assert len(expected) == 1920 * frames
    assert decibels(expected, np.concatenate(blocks)) > 100
    assert max(map(len, blocks)) <= 4 * 24_000


@pytest.mark.parametrize(
    ("ids", "message"), [([[2048]], "2048"), ([[-1]], "-1"), ([[0] * 33], "1 to 32 codebooks"), ([1, 2], "has shape")]
)
def test_ids_that_cannot_be_decoded_get_one_message(ids, message, mimi):
    with pytest.raises(InputError, match=message):
        mimi().decode(None, ids)


def test_a_faulty_fast_decoder_gives_way_to_the_reference(mimi, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stage = DecoderStage.__call__
    monkeypatch.setattr(DecoderStage, "__call__", lambda *args: stage(*args) * 1.001)

    assert isinstance(mimi(kernel="plain").decoder(), Decoder)
    assert "does not match the reference" in caplog.text
