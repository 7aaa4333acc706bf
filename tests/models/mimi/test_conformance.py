"""Both paths and the decoder, on the published weights, against what Kyutai's own code gives."""

from itertools import zip_longest

import numpy as np
import pytest

from mtk_assets.media.audio import read_audio
from mtk_assets.pipeline.verifier import Verifier
from tests.support.mimi import AUDIO, DEVICES, decibels, joined, mimi_model, published_mimi, rows_of, thrice
from tests.support.weights import GOLDENS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def golden():
    return np.load(GOLDENS / "mimi/goldens.npz")


@pytest.fixture(scope="module", params=DEVICES)
def model(request):
    return mimi_model(checkpoint=published_mimi(), codebooks=32, device=request.param)


@pytest.fixture
def clips(model, golden):
    rows = {path.stem: [item.data for item in model.windows(read_audio(path))] for path in sorted(AUDIO.iterdir())}
    rows["thrice"] = rows_of(model, thrice(), 16_000)
    assert {f"{clip}.ids" for clip in rows} == {key for key in golden if key.endswith(".ids")}
    return rows


def assert_golden(results, golden, clip):
    ids, latents = joined(results)
    assert ids.shape == golden[f"{clip}.ids"].shape, clip
    unequal = ids != golden[f"{clip}.ids"]
    first_of_branch = unequal & np.hstack([unequal[:, :1], unequal[:, 1:].cumsum(1) == 1])
    near_tie = (golden[f"{clip}.margin"] < 1e-5) & (ids == golden[f"{clip}.runner_up"])
    assert near_tie[first_of_branch].all(), clip
    if (expected := golden.get(f"{clip}.latents")) is not None:
        assert (np.linalg.norm(latents - expected, axis=1) < 1e-4 * np.linalg.norm(expected, axis=1)).all(), clip


def test_the_fast_path_meets_the_goldens_a_row_at_a_time(model, clips, golden):
    encoder = model.encoder()

    for clip, rows in clips.items():
        assert_golden([encoder.encode([row])[0] for row in rows], golden, clip)


def test_the_fast_path_meets_the_goldens_with_all_sources_interleaved_in_one_batch(model, clips, golden):
    batch = [row for rows in zip_longest(*clips.values()) for row in rows if row]

    results = dict(zip(batch, model.encoder().encode(batch), strict=True))

    for clip, rows in clips.items():
        assert_golden([results[row] for row in rows], golden, clip)


def test_the_reference_meets_the_goldens(model, clips, golden):
    """The reference takes a batch one row at a time, so alone and batched are the same to it."""
    reference = model.reference()

    for clip, rows in clips.items():
        assert_golden(reference.encode(rows), golden, clip)


def test_dithered_silence_passes_the_fp32_gate_with_room_to_spare(model):
    (row,) = rows_of(model, np.random.default_rng(0).integers(-1, 2, 12 * 24_000).astype(np.float32) / 2**15)
    verifier = Verifier(model)

    found = verifier.compare(verifier.expected(row), *model.encoder().encode([row]))

    assert model.gate.fault(found) is None
    assert found.latent_error < model.gate.latent_error / 2


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bits_pass_their_gate_on_loud_and_quiet_audio_and_a_wrong_first_id_does_not(precision, model, clips):
    lossy = mimi_model(checkpoint=published_mimi(), codebooks=32, device=model.gpu.device, precision=precision)
    rows, verifier = [*clips["odd16k"], *clips["quiet16k"], *clips["silence16k"]], Verifier(lossy)

    for row, actual in zip(rows, lossy.encoder().encode(rows), strict=True):
        expected = verifier.expected(row)
        assert lossy.gate.fault(verifier.compare(expected, actual)) is None
        assert verifier.reference.network.own_distances(actual).max() < lossy.gate.own_distance
        actual.ids[-1, 0] ^= 1
        assert "from its boundary" in lossy.gate.fault(verifier.compare(expected, actual))


def test_decoding_meets_the_golden(model, golden):
    samples = np.concatenate(list(model.decode(model.decoder(), golden["mono24k.ids"][:, :8])))

    assert decibels(golden["mono24k.decoded8"], samples) > 80
