"""Mimi for tests: the published checkpoint, and speech to give it or the small one."""

import functools

import numpy as np
import pytest
import torch

from mtk_assets.media.audio import AudioBlock, read_audio
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.pipeline.encoded import Encoded
from tests.support.hub import published
from tests.support.tokenizers import open_model
from tests.support.weights import GOLDENS

COMMIT = "89091b3e466eb6a9d11e537bf26b144f194978f7"  # of kyutai/mimi, from which the goldens were made
AUDIO = GOLDENS / "whispervq/audio"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]

mimi_model = functools.partial(open_model, MIMI)


@functools.cache
def published_mimi():
    return published("kyutai/mimi", MIMI.layout.files, COMMIT)


@functools.cache
def thrice():
    """99 s of speech at 16 kHz: a recording, the same reversed, and the same again."""
    samples = np.concatenate([block.samples for block in read_audio(AUDIO / "long16k.flac")])
    return np.concatenate([samples, samples[::-1], samples])


def rows_of(model, samples, rate=24_000):
    return [item.data for item in model.windows([AudioBlock(samples, rate)])]


def joined(results):
    """The ids and the latents of consecutive rows."""
    return Encoded(*(np.concatenate(parts) for parts in zip(*results, strict=True)))


def decibels(expected, actual):
    """How far the difference is below the expected samples."""
    assert actual.shape == expected.shape
    return 10 * np.log10(np.square(expected).sum() / max(np.square(actual - expected).sum(), 1e-30))
