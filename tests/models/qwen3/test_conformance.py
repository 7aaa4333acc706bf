"""Both paths against upstream's prepare_data.py, with Mimi's published weights in Qwen's layout."""

import numpy as np
import pytest

from mtk_assets.media.audio import read_audio
from mtk_assets.models.qwen3.spec import QWEN3
from tests.support.codec import write_tokenizer
from tests.support.mimi import AUDIO, published_mimi
from tests.support.tokenizers import open_model
from tests.support.weights import GOLDENS

pytestmark = pytest.mark.slow


def test_both_paths_give_upstreams_ids_at_each_rate_and_in_stereo(tmp_path):
    model = open_model(QWEN3, checkpoint=write_tokenizer(tmp_path, published_mimi()))
    reference, fast = model.reference(), model.encoder()

    for clip, golden in np.load(GOLDENS / "qwen3/goldens.npz").items():
        (item,) = model.windows(read_audio(AUDIO / clip, channel=model.settings.channel))
        (expected,), (actual,) = reference.encode([item.data]), fast.encode([item.data])

        assert expected.ids.shape == golden.shape, clip
        for ids in (golden, actual.ids):  # upstream's last frame depends on its batch
            assert reference.network.distances(expected, ids)[:-1].max() < 1e-5, clip
