"""A correct port passes: voice clones, stated chunkings, and codes as ports save them."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.codec import CODEC_GOLDENS

HOP = 1920
GOLDEN = np.load(CODEC_GOLDENS / "narrow/golden.npz")
CODES = GOLDEN["long_codes"]


def stateless(codec, codes, starts, context):
    """As upstream decodes: each chunk afresh, with its context, whose audio is cut off."""
    spans = zip(starts, [*starts[1:], len(codes)], strict=True)
    return np.concatenate([codec.decode(codes[max(a - context, 0) : b])[min(a, context) * HOP :] for a, b in spans])


@pytest.fixture
def judge(mtk, model):
    """The row of one stream that has only the server's audio, or only the client's."""

    def run(codes, audio, *flags, side="full"):
        np.save("client_0.codes.npy", codes)
        soundfile.write(f"{side}_0.wav", audio, 24000)
        row = json.loads(mtk("parity", "codec", "--dir", ".", "--model", model, *flags).out)
        client, server = row["exact_vs_client_chunked"], row["full_server_vs_exact"]
        assert (client if side == "full" else server)["fault"] == "skipped"
        found = server if side == "full" else client
        assert row["passed"] == (found["fault"] == "ok")
        return found

    return run


@pytest.mark.parametrize(
    "save",
    [np.transpose, lambda codes: codes[None], lambda codes: codes.T[None], lambda codes: [*codes, [2150, *[0] * 15]]],
)
def test_codes_may_be_transposed_batched_or_end_in_a_stop_row(judge, codec, save):
    assert judge(save(CODES[:5]), codec.decode(CODES[:5]))["fault"] == "ok"


@pytest.mark.parametrize(("lead", "total", "kept"), [(6, 20, 0), (3, 11, 0), (15, 22, 1)])
def test_a_voice_clone_passes_with_its_reference_codes(judge, codec, lead, total, kept):
    audio = codec.decode(CODES[:total])
    audio = audio[int(lead / total * len(audio)) :]  # as upstream cuts it
    assert len(audio) == (total - lead) * HOP + kept
    assert judge(CODES[lead:total], audio)["fault"] != "ok"
    np.save("client_0.ref_codes.npy", CODES[:lead])
    assert judge(CODES[lead:total], audio)["fault"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(("frames", "chunk", "context"), [(40, 12, 18), (30, 6, 0), (330, 300, 25)])
def test_a_chunking_is_recovered_and_passes_once_it_is_stated(judge, codec, frames, chunk, context):
    codes, starts = CODES[:frames], range(0, frames, chunk)
    audio = stateless(codec, codes, starts, context)
    (found,) = judge(codes, audio)["faults"]
    assert (found["fault"], found["chunk"], found["context"]) == ("seams", chunk, context)
    assert found["frame"] == next(start for start in starts if start > context)
    assert judge(codes, audio, "--chunk", chunk, "--context", context)["fault"] == "ok"
    assert judge(codes, audio, "--chunk", chunk, "--context", context + 1)["context"] == context
    assert judge(codes, codec.decode(codes), "--chunk", chunk, "--context", context)["fault"] == "ok"


def test_undoing_the_chunking_shows_what_it_hid(judge, codec):
    audio = stateless(codec, CODES[:30], range(0, 30, 6), 2)
    audio[20 * HOP + 500] += 0.2
    found = judge(CODES[:30], np.append(np.zeros(37), audio))["faults"]
    assert [(one["fault"], one.get("frame")) for one in found] == [("seams", 6), ("click", 20), ("lag", None)]


@pytest.mark.parametrize("starts", [[0], [0, 6, 12]], ids=["exact", "chunked"])
def test_a_stated_chunking_adds_no_fault_to_either_kind_of_port(judge, codec, starts):
    audio = stateless(codec, CODES[:18], starts, 2)
    audio[14 * HOP + 500] += 0.2
    found = judge(CODES[:18], np.append(np.zeros(37), audio), "--chunk", 6, "--context", 2)
    assert [one["fault"] for one in found["faults"]] == ["click", "lag"]
    assert ("note" in found) == (len(starts) > 1)


def test_a_client_whose_chunks_grow_is_judged_by_its_log(judge, codec):
    audio = stateless(codec, CODES[:30], [0, 2, 6, 14], 3)
    Path("client_0.json").write_text(json.dumps({"chunks": [{"frames": size} for size in (2, 4, 8, 16)]}))
    assert [(one["fault"], one["context"]) for one in judge(CODES[:30], audio, side="client")["faults"]] == [
        ("seams", 3)
    ]
    assert judge(CODES[:30], audio, "--context", 3, side="client")["fault"] == "ok"


def test_one_wrong_code_is_unexplained_from_its_frame(judge, codec):
    codes = CODES[:30].copy()
    codes[12, 0] ^= 1
    assert [(one["fault"], one["frame"]) for one in judge(CODES[:30], codec.decode(codes))["faults"]] == [
        ("unexplained", 12)
    ]


def test_leading_silence_has_one_lag(judge, codec):
    found = judge(CODES[:20], np.append(np.zeros(12_000), codec.decode(CODES[:20])), side="client")
    assert (found["fault"], found["samples"], found["lag"], found["snr_db"] > 70) == ("lag", 12_000, 12_000, True)


def test_decode_writes_the_exact_audio(mtk, model, codec):
    np.save("codes.npy", GOLDEN["short_codes"].T)
    np.save("ref.npy", CODES[:4])

    def decode(*flags):
        result = mtk("parity", "decode", "codes.npy", "--output", "out/exact.wav", "--model", model, *flags)
        assert json.loads(result.out)["samples"] == 9 * HOP
        return soundfile.read("out/exact.wav")[0]

    np.testing.assert_allclose(decode(), GOLDEN["short_wave"], atol=2e-5)
    both = np.concatenate([CODES[:4], GOLDEN["short_codes"]])
    expected = stateless(codec, both, [0, 5, 10], 2)[4 * HOP :]
    np.testing.assert_allclose(decode("--ref-codes", "ref.npy", "--chunk", 5, "--context", 2), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent.npy"], "absent.npy: No such file"),
        (["codes.npy", "--max-capture-seconds", 0.1], "too many for a capture"),
        (["codes.npy", "--chunk", 5], "go together"),
        (["codes.npy", "--output", "codes.npy"], "must end in .wav"),
    ],
)
def test_decode_refuses_bad_input_and_writes_nothing(mtk, model, args, words):
    np.save("codes.npy", CODES[:5])
    result = mtk("parity", "decode", "--output", "out.wav", "--model", model, *args)
    assert (result.code, Path("out.wav").exists()) == (2, False)
    assert words in result.err
