"""The commands, the class and the audio recipe, on a small checkpoint."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from mtk_assets import InputError, Mimi, Qwen3, read_table
from mtk_assets.media.blocks import AudioBlock
from mtk_assets.media.resample import resample_like_librosa
from tests.support.codec import open_codec, write_tokenizer
from tests.support.mimi import decibels


@pytest.mark.slow
def test_a_stereo_file_gives_mimis_ids_for_the_mean_of_its_channels_after_soxr(mtk, mimi_checkpoint):
    weights = write_tokenizer(Path("model"), mimi_checkpoint).parent
    stereo = np.random.default_rng(0).normal(0, 0.1, (22_050, 2)).astype(np.float32)
    Path("in").mkdir()
    soundfile.write("in/talk.wav", stereo, 44_100, "FLOAT")
    expected = Mimi(mimi_checkpoint, codebooks=16).encode(soxr.resample(stereo.mean(1), 44_100, 24_000), 24_000)

    run = json.loads(mtk("qwen3", "tokenize", "in", "--out", "out", "--checkpoint", weights).out)
    printed = json.loads(mtk("qwen3", "encode", "in/talk.wav", "--checkpoint", weights, "--output", "ids.json").out)

    assert run["agreement"]["equal"] == expected.size == 7 * 16
    assert read_table("out").ids[0].tolist() == printed["ids"] == expected.ravel().tolist()
    np.testing.assert_array_equal(Qwen3(weights).encode("in/talk.wav"), expected)
    assert mtk("parity", "tokens", "out", "ids.json", "--audio", "in/talk.wav", "--checkpoint", weights).code == 0
    assert mtk("qwen3", "decode", "out", "--source", "talk.wav", "--output", "heard.wav").code == 0
    assert decibels(open_codec(weights).decode(expected), soundfile.read("heard.wav")[0]) > 100


def test_decoding_in_blocks_is_one_pass_and_takes_text_flat_ids_and_fewer_codebooks(mtk, qwen3_checkpoint):
    model, ids = Qwen3(qwen3_checkpoint), np.random.default_rng(0).integers(2048, size=(27, 16))
    Path("said.txt").write_text(Qwen3.to_text(ids[:2]) + "<|im_end|>")
    Path("flat.txt").write_text(json.dumps(ids[:2].ravel().tolist()))

    whole = model.decode(ids)

    assert decibels(open_codec(qwen3_checkpoint).decode(ids), whole) > 100
    for file in ("said.txt", "flat.txt"):
        assert mtk("qwen3", "decode", file, "--checkpoint", qwen3_checkpoint, "--output", "out.wav").code == 0
        np.testing.assert_array_equal(soundfile.read("out.wav")[0], model.decode(ids[:2]))
    assert decibels(whole[:3840], model.decode(ids[:2, :1])) < decibels(whole[:3840], model.decode(ids[:2, :15]))


@pytest.mark.parametrize(("rate", "count"), [(16_000, 40_001), (44_100, 50_003), (8_000, 1), (96_000, 1), (7, 3)])
def test_blocks_are_resampled_as_the_whole_is_and_its_length_is_rounded_up(rate, count):
    random = np.random.default_rng(count)
    samples = random.normal(0, 0.1, count).astype(np.float32)
    blocks = [AudioBlock(part, rate) for part in np.split(samples, np.sort(random.integers(count, size=3)))]

    found = np.concatenate([block.samples for block in resample_like_librosa(blocks, 24_000)])

    whole = soxr.resample(samples, rate, 24_000, quality="HQ")
    np.testing.assert_array_equal(found, np.pad(whole, (0, -(-count * 24_000 // rate) - len(whole))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mimi"}, "so it is not the Qwen3-TTS 12 Hz tokenizer"),
        ({"encoder_valid_num_quantizers": 8}, "has encoder_valid_num_quantizers = 8"),
        ({"encoder_config": {"_frame_rate": 25}}, "has _frame_rate = 25"),
        ({"encoder_config": [1]}, "has encoder_config, which is not an object"),
        ({"output_sample_rate": 48_000}, "has a decoder whose rate or codebooks are not the encoder's"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_ids_or_audio_is_refused(change, message, qwen3_checkpoint):
    config = Path(shutil.copytree(qwen3_checkpoint, "weights"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))

    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        Qwen3("weights").decode([[1] * 16])
