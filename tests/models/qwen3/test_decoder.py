import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtk_assets.errors import InputError
from mtk_assets.models.qwen3.config import CodecConfig
from tests.support.codec import CODEC_GOLDENS, open_codec, write_checkpoint

TOLERANCE = 2e-5
NARROW = np.load(CODEC_GOLDENS / "narrow/golden.npz")
LAST_CONV = "decoder.decoder.6.conv.weight"


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return open_codec(write_checkpoint(tmp_path_factory.mktemp("narrow")))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return open_codec(write_checkpoint(tmp_path_factory.mktemp("full"), "full"))


def test_a_loaded_decoder_does_not_follow_its_file(tmp_path):
    codec = open_codec(write_checkpoint(tmp_path))
    codes = next(NARROW[name] for name in NARROW if name.endswith("_codes"))
    before, file = codec.decoder.decode(codes, None), tmp_path / "speech_tokenizer/model.safetensors"

    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))

    np.testing.assert_array_equal(codec.decoder.decode(codes, None), before)


def assert_golden(codec, golden, case, chunk=None):
    codes = golden[f"{case}_codes"]
    audio = codec.decoder.decode(codes, chunk)
    assert audio.shape == (len(codes) * 1920,)
    np.testing.assert_allclose(audio[:: golden[f"{case}_stride"]], golden[f"{case}_wave"], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("case", "chunk"),
    [("one", None), *(("short", chunk) for chunk in (1, 2, 4, 9)), *(("long", chunk) for chunk in (None, 7, 72, 330))],
)
def test_the_narrow_decoder_gives_the_golden_audio(narrow, case, chunk):
    assert_golden(narrow, NARROW, case, chunk)


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [1, 2, 3, 70, 71, 73, 300])
def test_a_long_stream_can_be_cut_anywhere(narrow, chunk):
    assert_golden(narrow, NARROW, "long", chunk)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "chunk"), [("short", 1), ("short", None), ("long", None), ("long", 7), ("long", 90)])
def test_the_full_size_decoder_gives_the_golden_audio(full, case, chunk):
    assert_golden(full, np.load(CODEC_GOLDENS / "full/golden.npz"), case, chunk)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_golden_audio(tmp_path):
    assert_golden(open_codec(write_checkpoint(tmp_path), "cuda"), NARROW, "long")


@settings(max_examples=8)
@given(step=st.integers(4, 400))
def test_latents_do_not_depend_on_the_step(narrow, step):
    codes = NARROW["long_codes"]
    torch.testing.assert_close(narrow.decoder.latents(codes, step), narrow.decoder.latents(codes), atol=2e-5, rtol=0)


def test_the_stages_before_the_vocoder_match(narrow):
    codes = NARROW["short_codes"]
    quantized = narrow.decoder.quantized(torch.tensor(codes, dtype=torch.int64))
    np.testing.assert_allclose(quantized, NARROW["short_quantized"], atol=TOLERANCE)
    np.testing.assert_allclose(narrow.decoder.latents(codes), NARROW["short_latent"], atol=TOLERANCE)


def test_loud_audio_is_clamped(tmp_path):
    codec = open_codec(write_checkpoint(tmp_path, edit=lambda weights: weights[LAST_CONV].mul_(8)))
    assert_golden(codec, NARROW, "loud")


def test_an_unused_code_is_divided_by_the_floor(tmp_path, narrow):
    def never_used(weights):
        book = "decoder.quantizer.rvq_first.vq.layers.0._codebook"
        weights[f"{book}.embedding_sum"] *= 1e-5 / weights[f"{book}.cluster_usage"][:, None]
        weights[f"{book}.cluster_usage"].zero_()

    assert_golden(open_codec(write_checkpoint(tmp_path, edit=never_used)), NARROW, "short")


@pytest.mark.parametrize("context", [0, 3, 10, 11, 40, 99])
def test_a_chunk_with_context_is_a_fresh_decode_of_both(narrow, context):
    codes, kept = NARROW["long_codes"], 4 * 1920
    fresh = narrow.decode(codes[max(60 - context, 0) : 64])[-kept:]
    np.testing.assert_allclose(narrow.decoder.decode_with_context(codes, 60, 64, context), fresh, atol=2e-6)


def test_the_receptive_field_of_the_published_size():
    config = CodecConfig.read(CODEC_GOLDENS / "full/config.json")
    assert (config.hop, config.vocoder_reach, config.reach) == (1920, 10, 580)


def test_other_tensors_are_ignored_and_the_subfolder_may_be_named(tmp_path):
    write_checkpoint(tmp_path, edit=lambda weights: weights.update({"encoder.conv.weight": torch.zeros(3)}))
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_tts"}')
    assert open_codec(tmp_path).checkpoint.digest == open_codec(tmp_path / "speech_tokenizer").checkpoint.digest
    assert_golden(open_codec(tmp_path), NARROW, "one")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop(LAST_CONV), f"has no tensor {LAST_CONV}"),
        (lambda weights: weights.update({LAST_CONV: torch.zeros(1, 8, 5)}), r"of shape \(1, 8, 5\)"),
        (lambda weights: weights[LAST_CONV].fill_(torch.nan), "not finite"),
    ],
)
def test_wrong_weights_are_refused(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        open_codec(write_checkpoint(tmp_path, edit=edit)).decode(NARROW["one_codes"])


def test_a_cut_off_download_is_refused(tmp_path):
    file = write_checkpoint(tmp_path) / "speech_tokenizer/model.safetensors"
    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(InputError, match="is cut off or damaged"):
        open_codec(tmp_path).decode(NARROW["one_codes"])


def test_a_config_that_would_give_other_audio_is_refused(tmp_path):
    config = json.loads((CODEC_GOLDENS / "narrow/config.json").read_text())
    config["decoder_config"]["hidden_act"] = "gelu"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"decoder_config\.hidden_act"):
        CodecConfig.read(tmp_path / "config.json")
