"""What reaches a table, and what the check stops."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mtk_assets import CheckFailed, read_table
from mtk_assets.media.audio import read_audio
from mtk_assets.media.resample import resample
from mtk_assets.models.mimi.config import Row
from mtk_assets.models.mimi.model import Stretch
from mtk_assets.pipeline import verifier
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.tables.table import Table
from tests.support.clips import tone, write_wav
from tests.support.tokenizers import network


def test_a_table_holds_the_ids_of_one_pass_frame_after_frame(update, mimi):
    samples = np.concatenate([block.samples for block in read_audio(write_wav("in/long.wav", seconds=31))])
    model = mimi(batch_size=2)

    update(model)

    rows = read_table("out").query("source == 'long.wav'")
    assert [(row.start, row.duration, list(row.grid)) for row in rows.itertuples()] == [
        (0, 30, [375, 8]),
        (30, 1, [13, 8]),
    ]
    judge = Verifier(model)
    expected = judge.expected(Row(resample(samples, 16_000, 24_000)))
    assert judge.judge(expected, np.concatenate(rows.ids.tolist())).distances.max() < 1e-5
    assert model.recipe.digest != mimi(codebooks=9).recipe.digest


def corrupt_a_weight(encoder):
    encoder.layers[1].mlp_scale[5] += 0.01


def corrupt_a_codebook(encoder):
    codes, _ = encoder.quantizers[1].codebooks[-2]
    codes[:, 0] += 0.1


def drop_the_state(encoder):
    encoder._resume = lambda row: (Stretch({}, 0, 0), row.context[:0])


def drop_one_convolutions_state(encoder):
    resume = encoder._resume

    def forgetful(row):
        stretch, context = resume(row)
        stretch.past.pop(next(iter(stretch.past), None), None)
        return stretch, context

    encoder._resume = forgetful


def ignore_the_window(encoder):
    encoder.config = replace(encoder.config, sliding_window=10**6)


@pytest.mark.parametrize(
    ("damage", "seconds", "message"),
    [
        (corrupt_a_weight, 1, "latents differ"),
        (corrupt_a_codebook, 1, "from its boundary"),
        (drop_the_state, 31, r"^m\.wav: .*latents differ"),
        (drop_one_convolutions_state, 31, r"^m\.wav: .*latents differ"),
        (ignore_the_window, 12, r"^m\.wav: .*latents differ"),
    ],
)
def test_a_fault_stops_publication_even_if_only_one_late_source_shows_it(
    damage, seconds, message, update, mimi, monkeypatch
):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)
    for seed, name in enumerate("defghijkl" + "nopqrstuv", start=10):
        write_wav(f"in/{name}.wav", seconds=4, seed=seed)
    write_wav("in/m.wav", seconds=seconds, seed=3)
    model = mimi()
    damage(network(model))

    with pytest.raises(CheckFailed, match=message):
        update(model)

    assert Table("out").versions() == []


@pytest.mark.parametrize("path", ["fast", "reference"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bits_pass_only_their_own_gate(precision, path, update, mimi):
    model = mimi(precision=precision, path=path)

    assert model.exact_gate.fault(update(model).manifest.agreement)


def test_in_16_bits_random_ids_in_the_last_codebooks_stop_publication(update, mimi):
    model = mimi(precision="bf16", codebooks=32)
    encoder = network(model)
    quantize = encoder._quantize

    def with_a_random_tail(latents):
        ids = quantize(latents)
        return torch.cat([ids[:, :28], (ids[:, 28:] * 31 + 7) % 2048], dim=1)

    encoder._quantize = with_a_random_tail

    with pytest.raises(CheckFailed, match="from the one that its own latents give"):
        update(model)


@pytest.fixture(scope="module")
def judge(mimi):
    return Verifier(mimi())


@pytest.fixture
def near_tie(judge):
    """Two results for one frame, whose latents lie just either side of a boundary of an early codebook."""
    quantizer = judge.reference.network.model.quantizer
    start = judge.expected(Row(tone(0.08, 24_000)))

    def moved(by):
        latents = start.latents + np.float32(by)
        with torch.inference_mode():
            return start._make([quantizer.encode(torch.tensor(latents.T[None]), 8)[:, 0].T.numpy(), latents])

    near, far = 0.0, 1.0
    for _ in range(24):
        middle = (near + far) / 2
        near, far = (middle, far) if (moved(middle).ids == start.ids)[0, :3].all() else (near, middle)
    return moved(near - 1e-6), moved(far + 1e-6)


def test_the_ids_that_a_near_tie_changes_are_no_fault(judge, near_tie):
    expected, other = near_tie

    distances = judge.judge(expected, other.ids).distances

    assert (expected.ids != other.ids).sum() > 3
    assert np.count_nonzero(distances) == 1
    assert distances.max() < 1e-5


def test_a_wrong_id_cannot_hide_behind_a_near_tie(judge, near_tie):
    expected, other = near_tie
    other.ids[0, -1] = expected.ids[0, -1]

    found = judge.judge(expected, other.ids)

    assert found.distances[-1] > 1e-3
    assert found.faults.nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("outside", [-1, 2048])
def test_an_id_out_of_range_is_infinitely_far(outside, judge, near_tie):
    expected, _ = near_tie
    ids = expected.ids.copy()
    ids[0, 5] = outside

    assert judge.judge(expected, ids).distances.tolist() == [0, 0, 0, 0, 0, np.inf, 0, 0]


@pytest.mark.parametrize(("count", "faults"), [(6, [6, 7]), (8, []), (9, [8])])
def test_an_id_with_no_partner_is_a_fault(count, faults, judge, near_tie):
    expected, _ = near_tie

    found = judge.judge(expected, np.resize(expected.ids, count))

    assert found.faults.nonzero()[0].tolist() == found.unequal.nonzero()[0].tolist() == faults
    assert (found.near_ties.any(), found.furthest) == (False, 0)
