"""Differences that arise in a port's encoder: named by their pattern, and proved by running the reference."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtk_assets.media.resample import resample
from mtk_assets.models.mimi.reference import load_model, part_of
from mtk_assets.parity.tokens.causes import find_causes
from mtk_assets.parity.tokens.comparison import Comparison, IdRow, Pair, tally
from mtk_assets.parity.tokens.frames import Framing
from tests.support.planted import read_speech

IDS = np.random.default_rng(0).integers(2048, size=(200, 8))


def changed(depths):
    """IDS with the last `depth` codebooks of each frame changed, as a residual quantizer changes them."""
    depths = np.pad(depths, (0, len(IDS) - len(depths)))
    return IDS + (np.arange(8) >= 8 - depths[:, None])


def after_cuts(size):
    return changed([0] * size + ([8, 8, 6, 5] + [3, 0, 2] * size)[:size] * (200 // size - 1))


def causes(b, precisions=None):
    return find_causes(IDS.ravel(), b.ravel(), 3000, Framing(8, 0.08), precisions)


@pytest.mark.parametrize(
    ("b", "expected"),
    [
        (changed([0] * 199 + [8]), ("last_frame", 199, 15.92, None, True)),
        (after_cuts(25), ("chunked", 25, 2, 2, False)),
        (after_cuts(100), ("chunked", 100, 8, 8, False)),
        (changed([0] * 125 + [8, 8, 7] + [4, 2] * 36), ("chunked", 125, 10, 10, False)),
        (changed([0] * 128 + [1, 0, 4, 2] * 18), ("attention_window", 128, 10.24, None, False)),
        (changed([0] * 25 + [7, 5] * 87), ("unexplained", 25, 2, None, None)),  # a change of level at a round time
        (changed([0] * 60 + [1, 0, 4, 2] * 35), ("unexplained", 60, 4.8, None, None)),
        (changed([0] * 125 + [8] * 75), ("unexplained", 125, 10, None, None)),
        (changed([0] * 125 + [8] * 4), ("unexplained", 125, 10, None, None)),
    ],
)
def test_a_pattern_is_named_and_placed(b, expected):
    assert [(one.cause, one.frame, one.seconds, one.chunk_seconds, one.harmless) for one in causes(b)] == [expected]


def test_scattered_changes_are_put_down_to_precision_only_where_the_tables_say_so():
    b = changed([0, 3, 0, 0, 1] * 40)
    (found,) = causes(b)
    assert (found.cause, "Give --audio" in found.detail) == ("unexplained", True)
    assert [one.cause for one in causes(b, ("fp32", "bf16"))] == ["precision"]


@pytest.mark.parametrize(
    ("changes", "note", "name"),
    [
        ({"path": ("fast", "reference")}, None, "precision"),
        ({"checkpoint": ("a", "b")}, None, "unexplained"),
        ({}, "The source file itself differs.", "unexplained"),
    ],
)
def test_precision_is_not_blamed_where_the_weights_or_the_audio_differ_too(changes, note, name):
    a, b = ([IdRow(0, 0, ids.ravel(), Framing(8, 0.08))] for ids in (IDS, changed([0, 3, 0, 0, 1] * 40)))
    heading = Comparison(a="a", b="b", recipe_changes={"precision": ("fp32", "bf16"), **changes})
    assert [one.cause for one in tally(heading, [Pair("talk.wav", a, b, note)]).first.causes] == [name]


@settings(max_examples=10)
@given(seed=st.integers(0, 999), share=st.floats(0.002, 0.9))
def test_ids_that_were_damaged_one_by_one_get_no_cause(seed, share):
    wrong = np.random.default_rng(seed).random(IDS.shape) < share
    assert {one.cause for one in causes(IDS + 5000 * wrong * np.arange(1, 201)[:, None])} <= {"unexplained"}


@pytest.mark.parametrize("frames", [200, 20])
@pytest.mark.parametrize("layout", [lambda ids: ids.T[None], lambda ids: ids.T.ravel()])
@pytest.mark.parametrize("files", [("right.npy", "port.npy"), ("port.npy", "right.npy")])
def test_a_layout_is_undone_before_counting(tokens, files, layout, frames):
    np.save("right.npy", IDS[:frames])
    np.save("port.npy", layout(changed([0] * (frames - 1) + [3])[:frames]))
    code, found = tokens(*files, "--out", "report")
    first = found["first"]
    assert (code, found["ids"] - found["equal"], found["swapped_axes"]) == (1, 3, 1)
    assert [one["cause"] for one in first["causes"]] == ["swapped_axes", "last_frame"]
    assert (first["first"]["frame"], first["first"]["codebook"]) == (frames - 1, 5)
    assert found["equal_by_codebook"] == pytest.approx([1] * 5 + [1 - 1 / frames] * 3)
    assert (
        f"frame {frames - 1} ({(frames - 1) * 0.08:.2f} s), codebook 5"
        in Path("report/token_comparison.html").read_text()
    )


def test_a_layout_alone_fails_with_every_id_equal_and_two_alike_pass(tokens):
    np.save("right.npy", IDS)
    np.save("port.npy", np.tile(IDS, 4).T[None])
    np.save("eight.npy", IDS.T[None])
    code, found = tokens("right.npy", "port.npy", "--out", "report")
    assert (code, found["equal_share"], found["first"]["first"]) == (1, 1, None)
    assert tokens("eight.npy", "port.npy")[0] == 0


@pytest.fixture
def judged(tokens, mimi_checkpoint):
    """Judge what `port` makes of some speech, given a function that encodes as transformers does in one pass."""

    def run(port, seconds=1.5):
        model = load_model(Path(mimi_checkpoint), torch.device("cpu"))
        speech = np.concatenate([clip.audio for clip in read_speech()])[: int(seconds * 16000)].astype(np.float32)
        soundfile.write("talk.wav", speech, 16000, "FLOAT")

        @torch.inference_mode()
        def encode(samples, pad=True):
            samples = torch.tensor(np.pad(samples, (0, -len(samples) % 1920 * pad)), dtype=model.dtype)
            return model.encode(samples[None, None], None, 8)[0][0].T.numpy()

        samples = resample(speech, 16000, 24000)
        np.save("right.npy", encode(samples))
        np.save("port.npy", port(encode, samples, speech, model))
        code, found = tokens("right.npy", "port.npy", "--audio", "talk.wav", "--checkpoint", mimi_checkpoint)
        assert (code, found["against_source"]["a"]["faults"]) == (1, 0)
        return found["against_source"]["b"], found["first"]["causes"]

    return run


def in_pieces(encode, samples, size):
    return np.concatenate([encode(piece, pad=False) for piece in np.split(samples, range(size, len(samples), size))])


def without_window(encode, samples, speech, model):
    part_of(model, "encoder_transformer").config.sliding_window = 10**6
    return encode(samples)


PORTS = {
    "last_frame": (lambda encode, samples, *_: encode(samples, pad=False), 1.45),
    "chunked": (lambda encode, samples, *_: in_pieces(encode, samples, 24000), 2.5),
    "resampler last_frame": (lambda encode, _, speech, __: encode(soxr.resample(speech, 16000, 24000), False), 2.97),
    "precision": (lambda encode, samples, _, model: model.bfloat16() and encode(samples), 1.5),
    "attention_window": (without_window, 14),
}


@pytest.mark.slow
@pytest.mark.parametrize("names", PORTS)
def test_the_reference_reproduces_a_ports_ids(judged, names):
    side, causes = judged(*PORTS[names])
    assert [(one["cause"], one["reproduced"]) for one in causes] == [(name, True) for name in names.split()]
    assert side["causes"] == causes


@pytest.mark.slow
def test_wrong_ids_get_no_cause_and_what_follows_from_them_is_no_near_tie(judged):
    side, causes = judged(lambda encode, samples, *_: encode(samples[::-1]).T[None])
    assert [one["cause"] for one in causes] == ["swapped_axes", "unexplained"]
    assert side["near_ties"] == 0
    assert side["faults"] + side["knock_ons"] == side["unequal"]
