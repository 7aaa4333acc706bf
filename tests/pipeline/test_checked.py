"""Python and the `encode` commands: fast by default, checked at first use, and sampled from then on."""

from unittest import mock

import numpy as np
import pytest

from mtk_assets import CheckFailed, Mimi
from mtk_assets.models.mimi.model import FastEncoder
from mtk_assets.pipeline import checked
from mtk_assets.pipeline.verifier import Verifier

NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 24_000).astype(np.float32)


@pytest.fixture(autouse=True)
def _nothing_remembered_or_sampled(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MTK_GPU_KERNEL", "plain")
    monkeypatch.setattr(checked, "TIME_SHARE", 0)


@pytest.fixture
def checks_made():
    """A function that encodes clips of these lengths, and counts the items that the reference encodes."""

    def count(model, *lengths):
        with mock.patch.object(Verifier, "expected", autospec=True, side_effect=Verifier.expected) as expected:
            model.encode([NOISE[:length] for length in lengths], 24_000)
        return expected.call_count

    return count


def damage(monkeypatch):
    latents = FastEncoder._latents
    monkeypatch.setattr(FastEncoder, "_latents", lambda *args: latents(*args) * 1.01)


def test_a_pass_is_remembered_for_what_it_covered(mimi_checkpoint, checks_made, monkeypatch):
    assert checks_made(Mimi(mimi_checkpoint), 4000) == 1

    later = Mimi(mimi_checkpoint)
    assert checks_made(later, 5000) == 0
    assert "reference" not in vars(later._encoder.verifier)
    assert [checks_made(later, 8000), checks_made(later, 8000, 2000), checks_made(later, 3000, 9000)] == [1, 1, 0]
    assert checks_made(Mimi(mimi_checkpoint, kernel="onnxruntime"), 4000) == 1
    monkeypatch.setattr(checked, "version", lambda name: "the next release")
    assert checks_made(Mimi(mimi_checkpoint), 4000) == 1


def test_a_list_gives_the_ids_of_each_recording(mimi_checkpoint):
    clips, reference = [NOISE[:5000], NOISE[7:100], NOISE[9000:]], Mimi(mimi_checkpoint, path="reference")

    found = Mimi(mimi_checkpoint).encode(clips, 24_000)

    assert [ids.tolist() for ids in found] == [reference.encode(clip, 24_000).tolist() for clip in clips]


def test_a_faulty_fast_path_gives_way_to_the_reference_unless_it_was_asked_for(mimi_checkpoint, monkeypatch, caplog):
    damage(monkeypatch)

    ids = Mimi(mimi_checkpoint).encode(NOISE, 24_000)

    assert np.array_equal(ids, Mimi(mimi_checkpoint, path="reference").encode(NOISE, 24_000))
    assert "Going on with the reference path" in caplog.text
    with pytest.raises(CheckFailed, match=r"latents differ.*--path reference"):
        Mimi(mimi_checkpoint, path="fast").encode(NOISE, 24_000)


def test_sampling_finds_a_later_fault_and_the_pass_is_forgotten(mimi_checkpoint, checks_made, monkeypatch):
    checks_made(model := Mimi(mimi_checkpoint), 4000)

    with monkeypatch.context() as patch:
        damage(patch)
        patch.setattr(checked, "TIME_SHARE", np.inf)
        with pytest.raises(CheckFailed, match="ids before these may be wrong"):
            checks_made(model, 4000)

    assert checks_made(Mimi(mimi_checkpoint), 4000) == 1
