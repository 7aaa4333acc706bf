"""The commands and the Python class that an audio tokenizer gets, tried on Mimi."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file, save_file

from mtk_assets import InputError, Mimi, read_table
from tests.support.clips import write_wav
from tests.support.hub import put_in_hub_cache


@pytest.fixture
def mimi(mtk, mimi_checkpoint):
    shutil.copytree(mimi_checkpoint, "weights")
    write_wav("in/talk.wav", seconds=1)
    return lambda action, *args: mtk("mimi", action, "--checkpoint", "weights", *args)


def samples(path):
    return soundfile.read(path, dtype="float32")[0]


def other_weights():
    shutil.copytree("weights", "other")
    tensors = load_file("other/model.safetensors")
    save_file(tensors | {"upsample.conv.weight": -tensors["upsample.conv.weight"]}, "other/model.safetensors")
    return "other"


def test_the_commands_and_the_class_give_the_same_ids_and_audio(mimi, mtk):
    model = Mimi("weights", codebooks=5)
    ids = model.encode("in/talk.wav")

    printed = json.loads(mimi("encode", "in/talk.wav", "--codebooks", 5, "--output", "ids.json").out)
    mimi("tokenize", "in", "--out", "out", "--codebooks", 5)
    mimi("decode", "ids.json", "--output", "file.wav")
    mtk("mimi", "decode", "out", "--source", "talk.wav", "--output", "new/table.wav")
    mimi("decode", "out", "--source", "talk.wav", "--output", "coarse.wav", "--codebooks", 2)

    (row,) = read_table("out").itertuples()
    assert printed["ids"] == row.ids.tolist() == ids.ravel().tolist()
    assert printed["grid"] == row.grid.tolist() == [13, 5]
    assert soundfile.info("file.wav").samplerate == model.sample_rate == 24000
    for path, used in (("file.wav", ids), ("new/table.wav", ids), ("coarse.wav", ids[:, :2])):
        np.testing.assert_array_equal(samples(path), model.decode(used))
    assert mtk("parity", "tokens", "out", "ids.json").code == 0


@pytest.mark.parametrize(("start", "end"), [(0.13, 0.5), (31.01, 99)])
def test_a_range_gives_those_samples_of_the_whole(start, end, mimi):
    ids = np.random.default_rng(0).integers(2048, size=(round(start * 12.5) + 10, 2))
    Path("ids.json").write_text(json.dumps(ids.tolist()))

    mimi("decode", "ids.json", "--output", "part.wav", "--start", start, "--end", end)

    whole = Mimi("weights").decode(ids)
    expected = whole[round(start * 24000) : round(end * 24000)]
    np.testing.assert_allclose(samples("part.wav"), expected, atol=1e-4 * np.abs(whole).max())


def test_tables_of_more_and_fewer_codebooks_are_compared_on_those_that_both_have(mimi, mtk):
    for codebooks in (2, 8):
        mimi("tokenize", "in", "--out", codebooks, "--codebooks", codebooks)

    found = json.loads(mtk("parity", "tokens", "2", "8").out)

    assert (found["ids"], found["equal"], list(found["recipe_changes"])) == (26, 26, ["preprocessing"])
    mimi("encode", "in/talk.wav", "--codebooks", 32, "--output", "new/32.json")
    assert json.loads(mtk("parity", "tokens", "8", "new/32.json").out)["equal"] == 13 * 8


def test_a_file_of_ids_is_decoded_by_no_other_weights(mimi):
    mimi("encode", "in/talk.wav", "--output", "ids.json")

    result = mimi("decode", "ids.json", "--output", "out.wav", "--checkpoint", other_weights())

    assert (result.code, "ids.json: was made by weights with the digest" in result.err) == (2, True)


def test_a_decoded_file_is_replaced_by_the_next_decode_unless_it_is_the_source(mimi):
    for ids in ("[[1]]", "[[1], [2]]"):
        Path("ids.json").write_text(ids)
        assert mimi("decode", "ids.json", "--output", "in/talk.flac").code == 0
    Path("in/cuts.csv").write_text("file_name,start,end\ntalk.flac,0,0.1\n")
    mimi("tokenize", "in/cuts.csv", "--out", "out")

    result = mimi("decode", "out", "--source", "talk.flac#t=0,0.1", "--output", "in/talk.flac")

    assert (result.code, "is an input" in result.err, len(samples("in/talk.flac"))) == (2, True, 2 * 1920)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("[[1, 2], [3, 4]]", []),
        ('\ufeff{"ids": [1, 2, 3, 4],\r\n "grid": [2, 2]}\r\n', []),
        ("[1.0, 2.0, 3.0, 4.0]", ["--codebooks", 2]),
    ],
)
def test_ids_are_read_as_programs_and_editors_save_them(text, flags, mimi):
    Path("ids.json").write_text(text, newline="")

    assert mimi("decode", "ids.json", "--output", "out.wav", *flags).code == 0

    np.testing.assert_array_equal(samples("out.wav"), Mimi("weights").decode([[1, 2], [3, 4]]))


def test_what_a_model_wrote_is_decoded_and_the_rest_is_reported(mimi):
    Path("said.txt").write_text("[0] Hi <mimi><mimi_1><mimi_2050><mimi_3><|endoftext|>\n")

    result = mimi("decode", "said.txt", "--output", "out.wav")

    assert "said.txt: kept 1 frame of 2 codebooks, and dropped 1 token of a cut-off frame" in result.err
    np.testing.assert_array_equal(samples("out.wav"), Mimi("weights").decode([[1, 2]]))


def test_the_class_encodes_a_list_and_decodes_a_row_of_a_table(mimi):
    mimi("tokenize", "in", "--out", "out", "--codebooks", 4)
    model, table = Mimi("weights", codebooks=4), read_table("out")

    ids, short = model.encode(["in/talk.wav", {"array": np.zeros(1920), "sampling_rate": 24000}])

    assert (ids.shape, short.shape) == ((13, 4), (1, 4))
    other, expected = Mimi("weights", codebooks=2), model.decode(ids)
    np.testing.assert_array_equal(other.decode(table.ids[0]), expected)  # they would also fill frames of 2
    np.testing.assert_array_equal(other.decode(table.ids[0][:8]), model.decode(ids[:2]))
    np.testing.assert_array_equal(other.decode(table.ids[0].tolist(), codebooks=4), expected)
    np.testing.assert_array_equal(model.decode(table.ids[0].tolist()), expected)
    for row in (table.iloc[0], next(table.itertuples())):
        np.testing.assert_array_equal(other.decode(row), expected)
    np.testing.assert_array_equal(other.decode(table.iloc[0], codebooks=3), other.decode(ids[:, :3]))


def test_a_table_is_decoded_by_its_own_checkpoint_and_no_other(mimi, mtk, monkeypatch):
    monkeypatch.setattr("mtk_assets.checkpoints.checkpoint.Checkpoint.label", "reworded")  # it is only for people
    mimi("tokenize", "in", "--out", "out")
    Path("mtk.toml").write_text(f'[mimi]\ncheckpoint = "{other_weights()}"')
    decode = ["mimi", "decode", "out", "--source", "talk.wav", "--output"]

    refused = mtk(*decode, "wrong.wav", "--checkpoint", "other")
    mtk(*decode, "own.wav")
    Path("weights").rename("moved")
    lost = mtk(*decode, "wrong.wav")
    Path("mtk.toml").write_text('[mimi]\ncheckpoint = "moved"')
    mtk(*decode, "moved.wav")

    assert (refused.code, lost.code, Path("wrong.wav").exists()) == (2, 2, False)
    assert "out: can be decoded only by the weights that made it" in refused.err
    assert "weights: no such checkpoint" in lost.err
    expected = Mimi("moved").decode(read_table("out").ids[0].reshape(-1, 8))
    assert samples("own.wav").tolist() == samples("moved.wav").tolist() == expected.tolist()


def test_a_table_finds_its_commit_of_a_hub_repo(mimi, mtk, monkeypatch):
    put_in_hub_cache("someone/mimi", "weights")
    monkeypatch.setenv("MTK_HUB_CACHE_DIR", "hub")
    mtk("mimi", "tokenize", "in", "--out", "out", "--checkpoint", "someone/mimi")
    Path("hub/models--someone--mimi/refs/main").write_text("0" * 40)

    assert mtk("mimi", "decode", "out", "--source", "talk.wav", "--output", "out.flac").code == 0


@pytest.mark.parametrize(
    ("args", "ids", "message"),
    [
        (["tokenize", "in", "--out", "out", "--codebooks", 0], "", "codebooks cannot be 0"),
        (["encode", "in/talk.wav", "--codebooks", 33], "", "codebooks cannot be 33"),
        (["encode", "--audio", "gone.wav"], "", "gone.wav: No such file"),
        (["encode", "in/talk.wav", "--checkpoint", "speech"], "", "so it is not Mimi"),
        (["decode", "ids.json"], "[[1, 2048]]", "ids.json: holds 2048, but ids run from 0 to 2047"),
        (["decode", "ids.json"], "[[1, -1]]", "ids.json: has -1 at position 1"),
        (["decode", "ids.json"], json.dumps([[0] * 33]), "ids.json: has shape (1, 33)"),
        (["decode", "ids.json"], "[[1, 2], [3]]", "ids.json: has frames of unequal length"),
        (["decode", "ids.json"], "[1, 2, 3]", 'ids.json: has no "grid"'),
        (["decode", "ids.json", "--codebooks", 2], "[1, 2, 3]", "do not fill frames of 2"),
        (["decode", "ids.json", "--codebooks", 0], "[1, 2, 3]", "codebooks cannot be 0"),
        (["decode", "ids.json", "--codebooks", 3], "[[1, 2]]", "has 2 codebooks"),
        (["decode", "ids.json"], '{"ids": [1, 2, 3], "grid": [2, 2]}', "says that its grid is [2, 2]"),
        (["decode", "ids.json", "--start", 1], "[[1]]", "ids.json: runs from 0.00 s to 0.08 s"),
        (["decode", "ids.json"], "<|audio_5|>", "ids.json: holds whispervq tokens, not mimi ones"),
        (["decode", "ids.json"], "<mimi><mimi_2048>", "ids.json: has no whole frame"),
        (["decode", "nowhere", "--source", "a"], "", "nowhere: no such file or table"),
        (["decode", "ids.json", "--source", "a"], "[[1]]", "is not a table"),
        (["decode", "ids.json", "--output", "out.mp4"], "[[1]]", "out.mp4: must end in one of .wav"),
    ],
)
def test_bad_input_gets_one_message(args, ids, message, mimi, whispervq_checkpoint):
    Path("ids.json").write_text(ids)
    Path("speech").symlink_to(whispervq_checkpoint)

    result = mimi(args[0], *(["--output", "out.wav"] if args[0] == "decode" else []), *args[1:])

    (error,) = [line for line in result.err.splitlines() if "stand-in" not in line]
    assert (result.code, result.out, Path("out.wav").exists()) == (2, "", False)
    assert message in error


@pytest.mark.parametrize("ids", [[[2048]], [[0.5]], [1, 2], [[1], [2, 3]], np.zeros((0, 8), int)])
def test_the_class_refuses_what_is_no_frame_of_ids(ids, mimi_checkpoint):
    with pytest.raises(InputError, match=r"^ids: "):
        Mimi(mimi_checkpoint).decode(ids)
