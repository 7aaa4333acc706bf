import numpy as np
import pytest
import torch

from mtk_assets.media.audio import read_audio
from mtk_assets.models.whispervq.model import FastEncoder, log_mels, mel_filters
from mtk_assets.models.whispervq.reference import ReferenceEncoder
from mtk_assets.pipeline.audio import window_items
from tests.support.checkpoints import write_whispervq
from tests.support.weights import GOLDENS

NARROW = ["tts-narrow", "voice-narrow", "causal-narrow"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.fixture(scope="module")
def windows():
    paths = sorted((GOLDENS / "whispervq/audio").iterdir())
    return {path.stem: [item.data for item in window_items(read_audio(path), 16000)] for path in paths}


@pytest.fixture(scope="module", params=[*NARROW, pytest.param("tts-full", marks=pytest.mark.slow)])
def variant(request, tmp_path_factory):
    """A checkpoint and its goldens."""
    folder = write_whispervq(tmp_path_factory.mktemp(request.param), request.param)
    yield folder, np.load(GOLDENS / f"whispervq/{request.param}/goldens.npz")
    (folder / "model.safetensors").unlink()


def assert_golden(results, golden, clip):
    ids, hidden = (np.concatenate(parts) for parts in zip(*results, strict=True))
    assert ids.shape == golden[f"{clip}.ids"].shape, clip
    near_tie = (golden[f"{clip}.margin"] < 1e-4) & (ids == golden[f"{clip}.runner_up"])
    assert ((ids == golden[f"{clip}.ids"]) | near_tie).all(), clip
    if key := {"odd2_16k": "odd2_16k.hidden", "odd16k": "odd16k.hidden_last"}.get(clip):
        error = np.linalg.norm(hidden[-len(golden[key]) :] - golden[key], axis=1)
        assert (error < 1e-4 * np.linalg.norm(golden[key], axis=1)).all(), clip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", [ReferenceEncoder, FastEncoder])
def test_encoding_meets_the_goldens_alone_and_in_one_batch(path, device, variant, windows):
    folder, golden = variant
    encoder = path(folder, torch.device(device), torch.float32)

    together = iter(encoder.encode([window for clip in windows.values() for window in clip]))

    assert len(windows) == 9
    for clip, parts in windows.items():
        assert_golden([next(together) for _ in parts], golden, clip)
        if path is FastEncoder:  # the reference path takes a batch one window at a time already
            assert_golden([encoder.encode([window])[0] for window in parts], golden, clip)


@pytest.mark.parametrize(("name", "multiple"), list(zip(NARROW, [640, 1280, 640], strict=True)))
def test_the_log_mel_meets_the_goldens(name, multiple, windows):
    golden = np.load(GOLDENS / f"whispervq/{name}/goldens.npz")["odd2_16k.mel"]

    mel = log_mels(windows["odd2_16k"], mel_filters(len(golden)), multiple).T

    np.testing.assert_allclose(mel, golden, atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_two_ffts_agree_on_quiet_clips_with_a_dc_offset(device, whispervq_checkpoint):
    """The reference's is numpy's, and the fast path's is MKL's or cuFFT. In float32 they would differ by 1e-4."""
    reference, random = (
        ReferenceEncoder(whispervq_checkpoint, torch.device("cpu"), torch.float32),
        np.random.default_rng(0),
    )
    clips = [(0.1 + 10.0**-level * random.standard_normal(4000)).astype(np.float32) for level in (3, 4, 5)]
    config = reference.config

    mels = log_mels(clips, mel_filters(config.num_mel_bins).to(device), config.samples_per_id)

    np.testing.assert_allclose(mels.cpu().T, np.hstack([reference.mel(clip) for clip in clips]), atol=1e-6, rtol=0)
