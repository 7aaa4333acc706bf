"""Faults in a fast path must never reach a table."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from mtk_assets import CheckFailed, read_table
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.models.whispervq.model import log_mels
from mtk_assets.pipeline import verifier
from mtk_assets.tables import cache
from mtk_assets.tables.agreement import Agreement, Gate
from mtk_assets.tables.table import Table
from tests.support.clips import moving, write_frames, write_wav
from tests.support.tokenizers import network, open_model


@pytest.fixture
def video(cosmos_checkpoint):
    write_frames("in/clip", moving(8))
    return partial(open_model, COSMOS, checkpoint=cosmos_checkpoint)


def mels_of_a_padded_batch(batch, filters, step):
    """Upstream's fault: a batch's audio is padded to its longest clip before the spectrogram is taken."""
    longest = max(map(len, batch))
    mels = [log_mels([np.pad(samples, (0, longest - len(samples)))], filters, step) for samples in batch]
    return torch.cat([mel[: -(-len(samples) // step) * step // 160] for mel, samples in zip(mels, batch, strict=True)])


def test_one_corrupt_cosmos_weight_stops_the_table(update, video):
    model = video()
    network(model).stack.layers[1].norm1.scale[0] += 0.1

    with pytest.raises(CheckFailed, match=r'clip: the fast path in fp32 does not match.*path = "reference"'):
        update(model)

    assert Table("out").versions() == []
    assert update(video()).counts["encoded"] == 1


def test_one_corrupt_whispervq_weight_leaves_the_last_good_version_current(update, speech):
    update()
    write_wav("in/d.wav", seed=7)
    model = speech()
    network(model).layers[2].final_norm[0][5] += 0.1

    with pytest.raises(CheckFailed, match="latents differ"):
        update(model)

    assert read_table("out").source.tolist() == ["a.wav", "b.wav", "c.wav"]


def test_the_padding_fault_is_caught_even_when_the_first_batches_cannot_show_it(update, speech, monkeypatch):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)
    write_wav("in/0.wav", seconds=90)
    write_wav("in/a.wav", seconds=0.32)  # ends in mid-sound, on the boundary of an id
    write_wav("in/z.wav", seconds=30)
    model = speech()
    monkeypatch.setattr("mtk_assets.models.whispervq.model.log_mels", mels_of_a_padded_batch)

    with pytest.raises(CheckFailed, match=r"^a\.wav: "):
        update(model)

    assert Table("out").versions() == []


def test_the_first_item_with_a_trait_is_verified_however_late_it_comes(update, speech, monkeypatch):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)
    for number, name in enumerate(["0", "m", "x", "y"]):
        write_wav(f"in/{name}.wav", seconds=29, seed=20 + number)
    write_wav("in/n.wav", seconds=28.5)
    model = speech()
    items, encoder = model.items, network(model)
    encode = encoder.encode
    encoder.encode = lambda batch: [out._replace(ids=out.ids + (len(out.ids) == 713)) for out in encode(batch)]
    assert update(model, out="unseen").manifest.rows == 8

    model.items = lambda source: (replace(item, traits={source.name} & {"n.wav"}) for item in items(source))

    with pytest.raises(CheckFailed, match=r"^n\.wav: "):
        update(model)


def test_a_fault_that_begins_late_withdraws_the_whole_run(update, speech, monkeypatch):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)
    monkeypatch.setattr(cache, "SHARD_IDS", 1)
    write_wav("in/z.wav", seconds=60)
    model = speech()
    encoder = network(model)
    encode, shards_seen = encoder.encode, []

    def drifting(batch):
        shards_seen.extend(Path("out/cache").glob("*/*.parquet"))
        return [result._replace(ids=result.ids + bool(shards_seen)) for result in encode(batch)]

    encoder.encode = drifting
    with pytest.raises(CheckFailed, match="from its boundary"):
        update(model)

    assert shards_seen
    assert update().counts["encoded"] == 4


@pytest.mark.parametrize("path", ["fast", "reference"])
def test_values_that_are_not_finite_are_refused_on_either_path(path, update, speech):
    model = speech(path=path)
    encoder = network(model)
    (encoder.positions if path == "fast" else encoder.weights["conv1.bias"])[0] = torch.nan

    with pytest.raises(CheckFailed, match="not finite"):
        update(model)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_lossy_precision_passes_its_looser_gate_and_shows_its_agreement(precision, update, speech, video):
    for model in (speech(precision=precision), video(precision=precision)):
        agreement = update(model, out=model.spec.name).manifest.agreement

        assert agreement.equal > 0.85 * agreement.ids
        assert model.exact_gate.fault(agreement)


def test_in_16_bits_one_id_that_its_own_latents_do_not_give_is_a_fault(update, speech):
    encoder = network(model := speech(precision="bf16"))
    encode = encoder.encode

    def with_a_wrong_id(batch):
        results = list(encode(batch))
        results[0].ids[-1] ^= 1
        return results

    encoder.encode = with_a_wrong_id

    with pytest.raises(CheckFailed, match="from the one that its own latents give"):
        update(model)


@pytest.mark.parametrize(
    ("found", "passes"),
    [
        (Agreement(ids=200, equal=199, distance=1e-5), True),
        (Agreement(ids=2000, equal=1991, distance=1e-5), True),
        (Agreement(ids=2000, equal=1989, distance=1e-5), False),
        (Agreement(ids=2000, equal=1999, distance=2e-3), False),
        (Agreement(ids=2000, equal=2000, latent_error=1e-3), False),
        (Agreement(ids=2000, equal=2000, latent_error=np.nan), False),
        (Agreement(ids=2000, equal=1999, distance=np.nan), False),
    ],
)
def test_the_gate_allows_only_a_few_near_ties(found, passes):
    in_a_run = Agreement() + found + Agreement()

    assert (Gate(distance=1e-3, latent_error=2e-4, equal_share=0.995).fault(in_a_run) is None) == passes
