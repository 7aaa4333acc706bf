"""A port's ids against the reference's: as folders, and judged by their source."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mtk_assets import Cosmos, Mimi, WhisperVQ
from mtk_assets.core.store import Store
from mtk_assets.models.whispervq.reference import ReferenceEncoder
from mtk_assets.pipeline.reference_ids import update_reference_ids
from tests.support.clips import noise, tone, write_frames, write_wav
from tests.support.layouts import scanned

STEREO = np.stack([tone(1, seed=1), tone(1, seed=2)], axis=1)


@pytest.fixture(scope="module")
def whispervq(whispervq_checkpoint):
    return WhisperVQ(whispervq_checkpoint)


@pytest.fixture
def judged(tokens, whispervq, whispervq_checkpoint):
    """The exit code, and what became of a port's ids for the recording."""
    soundfile.write("talk.wav", STEREO, 16000, "FLOAT")
    np.save("right.npy", whispervq.encode(STEREO[:, 0], 16000))

    def run(ids, *flags):
        np.save("port.npy", ids)
        code, found = tokens(
            "right.npy", "port.npy", "--audio", "talk.wav", "--checkpoint", whispervq_checkpoint, *flags
        )
        assert found["against_source"]["a"]["unequal"] == 0
        return code, found["against_source"]["b"]

    return run


def test_a_folder_of_reference_ids_against_a_ports_files(tokens, speech, whispervq, whispervq_checkpoint):
    for seed, (name, seconds) in enumerate({"long": 31, "sub/short": 1, "third": 1}.items()):
        write_wav(f"in/{name}.wav", seconds, seed)
    sources = scanned()
    update_reference_ids(Store("reference"), sources, speech(), 3)
    Path("port/sub").mkdir(parents=True)
    np.save("port/long.npy", whispervq.encode("in/long.wav"))  # all of it, where the reference has 30 s
    np.savetxt("port/sub/short.wav.txt", whispervq.encode("in/sub/short.wav"))
    np.save("port/not sampled.npy", [1, 2])

    code, found = tokens("reference", "port")
    assert (code, found["equal_share"], found["only_in_a"], found["only_in_b"]) == (1, 1, ["third.wav"], [])
    Path("port/third.json").write_text("[1, 2")
    code, found = tokens("reference", "port", "--out", "out")
    assert (code, found["items"], "third.json: is not valid JSON" in found["unreadable"][0]) == (1, 2, True)
    Path("port/third.json").write_text(json.dumps({"tokens": whispervq.encode("in/third.wav").tolist()}))
    assert tokens("reference", "port")[0] == tokens("port", "reference/ids")[0] == 0
    assert tokens("reference/ids/long.wav.json", "port/long.npy", "--row", 0)[0] == 0

    other = shutil.copytree(whispervq_checkpoint, Path("other"))
    (config,) = other.rglob("config.json")
    config.write_text(config.read_text() + " ")
    code, message = tokens(
        "reference", "port", "--source", "third.wav", "--audio", "in/third.wav", "--checkpoint", other
    )
    assert (code, "is not the checkpoint that made these ids" in message) == (2, True)


@pytest.mark.parametrize(
    ("slip", "samples", "keep"),
    [
        ("int16_scale", STEREO[:, 0] * 32768, None),
        ("mix_down", STEREO.mean(axis=1), None),
        ("padded_to_30_s", np.pad(STEREO[:, 0], (0, 29 * 16000)), None),
        ("padded_to_30_s", np.pad(STEREO[:, 0], (0, 29 * 16000)), 25),
        (None, STEREO[:, 1], None),
    ],
)
def test_a_usual_slip_is_named_only_if_it_gives_the_ids(judged, speech, slip, samples, keep):
    (port,) = speech(path="reference").encoder().encode([samples.copy()])  # `encode` would refuse the wrong scale
    code, found = judged(port.ids[:keep])
    assert (code, found["slip"]) == (1, slip)


def test_auto_reads_the_mix_of_two_speakers_unless_side_a_is_channel_0(judged, whispervq):
    first = np.load("right.npy")
    np.save("right.npy", mixed := whispervq.encode("talk.wav"))
    assert (mixed == whispervq.encode(STEREO.mean(axis=1), 16000)).all()
    assert judged(mixed)[0] == 0
    code, found = judged(first)
    assert (code, found["slip"]) == (1, "first_channel")


def test_a_near_tie_passes_and_a_fault_does_not(judged, monkeypatch):
    ids = np.load("right.npy")
    twin, load = (ids[3] + 1) % 100, ReferenceEncoder.__init__
    port = np.where(np.arange(len(ids)) == 3, twin, ids)
    code, found = judged(port)
    assert (code, found["faults"], found["first_fault"], found["near_ties"]) == (1, 1, 3, 0)

    def with_a_twin(self, *args):
        """The twin becomes the mirror image of the right code, a hair further from the latent."""
        load(self, *args)
        latent = self.encode([STEREO[:, 0].copy()])[0].latents[3]
        self.codebook[twin] = latent + (latent - self.codebook[ids[3]]) * (1 + 5e-5)

    monkeypatch.setattr(ReferenceEncoder, "__init__", with_a_twin)
    code, found = judged(port)
    assert (code, found["faults"], found["near_ties"]) == (0, 0, 1)


def test_only_the_flag_lets_faults_pass_and_only_so_many(judged, tokens, whispervq_checkpoint):
    ids = np.load("right.npy")
    ids[3] = (ids[3] + 1) % 100
    Path("mtk.toml").write_text("[parity]\nmin_equal_share = 0.9\n")
    assert tokens("right.npy", "right.npy")[0] == 0
    assert judged(ids)[0] == 1
    assert tokens("right.npy", "port.npy")[0] == judged(ids, "--min-equal-share", 0.9)[0] == 0
    source = "--audio", "talk.wav", "--checkpoint", whispervq_checkpoint
    assert tokens("port.npy", "port.npy", *source, "--min-equal-share", 0.99)[0] == 1  # equal, and both wrong


def test_the_dump_holds_each_stage_of_the_reference(judged):
    assert judged(np.load("right.npy"), "--dump", "dump", "--out", "out")[0] == 0
    samples, mel, latents, ids = (np.load(f"dump/0.{name}.npy") for name in ("samples", "mel", "latents", "ids"))
    np.testing.assert_array_equal(samples, STEREO[:, 0])
    np.testing.assert_array_equal(ids, np.load("right.npy"))
    assert (mel.shape[1], len(latents)) == (100, len(ids))


def test_codebooks_show_that_the_ids_are_mimis(tokens, mimi_checkpoint):
    mimi = Mimi(mimi_checkpoint, codebooks=4)
    np.save("right.npy", mimi.encode(write_wav("talk.wav", 1)))
    np.save("port.npy", mimi.encode(soundfile.read("talk.wav")[0], 24000))
    code, found = tokens("right.npy", "port.npy", "--audio", "talk.wav", "--checkpoint", mimi_checkpoint)
    assert (code, [side["slip"] for side in found["against_source"].values()]) == (1, [None, "not_resampled"])
    assert found["against_source"]["a"]["unequal"] == 0


def test_frames_in_opencvs_colour_order(tokens, cosmos_checkpoint):
    frames, cosmos = noise(8, 160, 160), Cosmos(cosmos_checkpoint)
    files = sorted(write_frames("frames", frames).iterdir())
    np.save("right.npy", cosmos.encode(files))
    np.save("port.npy", cosmos.encode(np.stack(frames)[..., ::-1]))
    code, found = tokens("right.npy", "port.npy", "--frames", *files, "--checkpoint", cosmos_checkpoint)
    assert (code, [side["slip"] for side in found["against_source"].values()]) == (1, [None, "bgr"])
