import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mtk_assets import Cosmos, read_rejects, read_table
from mtk_assets.media.video import read_video
from tests.support.checkpoints import write_cosmos
from tests.support.clips import cut_off, moving, noise, numbered, write_frames, write_video
from tests.support.weights import GOLDENS

FRAMES = [GOLDENS / f"cosmos/frames/f{i}.png" for i in range(8)]
GOLDEN = np.load(GOLDENS / "cosmos/narrow_golden.npz")


@pytest.fixture
def cosmos(mtk, cosmos_checkpoint):
    return lambda action, *args: mtk("cosmos", action, "--checkpoint", cosmos_checkpoint, *args)


def test_encode_keeps_the_original_scripts_lines_and_file(cosmos):
    result = cosmos("encode", "--frames", *FRAMES, "--output", "ids.txt")

    line = ",".join(map(str, GOLDEN["square_ids"].ravel()))
    assert result == (0, f"200 cosmos tokens:\n{line}\nSaved: ids.txt\n", "")
    assert Path("ids.txt").read_text() == line


def test_ids_as_text_decode_to_eight_frames(cosmos, cosmos_checkpoint):
    cosmos("encode", "--frames", *FRAMES, "--text", "--output", "ids.txt")

    assert cosmos("decode", "ids.txt", "--output", "frames", "--path", "fast").code == 0

    frames = np.stack([np.asarray(Image.open(path), int) for path in sorted(Path("frames").iterdir())])
    assert np.abs(frames - Cosmos(cosmos_checkpoint).decode(GOLDEN["square_ids"])[:8]).max() <= 1
    assert "is not empty" in cosmos("decode", "ids.txt", "--output", "frames").err


def test_decode_does_not_guess_between_landscape_and_portrait(cosmos):
    Path("ids.txt").write_text(",".join(["5"] * 896))

    assert "Give --grid" in cosmos("decode", "ids.txt", "--output", "frames").err
    assert cosmos("decode", "ids.txt", "--output", "frames", "--grid", "2x28x16").code == 0
    assert Image.open("frames/000007.png").size == (256, 448)


def test_a_video_and_its_frames_give_the_same_ids(cosmos):
    video = write_video("in/Clip One.MP4", moving(11))
    write_frames("in/shots", [np.asarray(frame.image()) for frame in read_video(video)], "Shot_{}.PNG")
    shutil.copytree(FRAMES[0].parent, "in/bunny")

    result = cosmos("tokenize", "in", "--out", "out")

    rows = read_table("out").set_index(["source", "index"])
    assert (result.code, json.loads(result.out)["encoded"]) == (0, 3)
    assert np.array_equal(np.stack(rows.ids["Clip One.MP4"]), np.stack(rows.ids["shots"]))
    assert rows.duration["shots"].tolist() == [8 / 30, 3 / 30]
    assert np.array_equal(rows.ids["bunny", 0].reshape(rows.grid["bunny", 0]), GOLDEN["square_ids"])


def test_aspect_stores_each_rows_grid_and_decodes_by_it(cosmos):
    write_frames("in/wide", numbered(8, 64, 36))
    write_frames("in/tall", numbered(8, 36, 64))

    cosmos("tokenize", "in", "--out", "out", "--convention", "aspect", "--batch-size", 2)

    assert [grid.tolist() for grid in read_table("out").grid] == [[2, 28, 16], [2, 16, 28]]
    assert cosmos("decode", "out", "--source", "tall", "--output", "frames").code == 0
    assert Image.open("frames/000000.png").size == (256, 448)


def test_unrelated_images_have_rows_only_while_the_flag_is_given(cosmos):
    write_frames("in/photos", noise(8))
    command = ["tokenize", "in", "--out", "out", "--path", "reference", "--batch-size", 1]

    runs = [cosmos(*command, *flag) for flag in ([], ["--allow-unrelated-frames"], [])]

    assert [json.loads(run.out)["rejected"] for run in runs] == [1, 0, 1]
    assert read_table("out").empty


def test_too_many_rejects_exit_1_and_the_good_rows_are_still_published(cosmos):
    write_frames("in/good", moving(8))
    write_frames("in/seven", noise(7))
    write_frames("in/cover", noise(1))
    cut_off(write_frames("in/broken", moving(9)) / "9.png")

    result = cosmos("tokenize", "in", "--out", "out")

    assert (result.code, json.loads(result.out)["skipped"]) == (1, 1)
    assert "67% of the sources were rejected" in result.err
    assert read_table("out").source.tolist() == ["good"]
    broken, seven = read_rejects("out").cause
    assert broken.startswith("frame 9 of 9 is not a whole image")
    assert seven.startswith("has 7 frames, but a chunk needs 8")
    assert cosmos("tokenize", "in", "--out", "out", "--max-rejected-share", 0.7).code == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["encode", "--frames", *FRAMES[:7]], "got 7 frames, but a chunk is exactly 8"),
        (["encode", "--frames", *FRAMES[:7], "gone.png"], "gone.png: No such file"),
        (["encode", "--frames", *FRAMES, "--device", "cuda:9"], "use --device cpu"),
        (["encode", "--frames", *FRAMES, "--device", "gpu"], 'is not one of "auto"'),
        (["encode", "--frames", *FRAMES, "--checkpoint", "./nowhere"], "nowhere: no such checkpoint"),
        (["encode", "--frames", *FRAMES, "--checkpoint", "empty"], "holds no encoder.jit"),
        (["encode", "--frames", *FRAMES, "--checkpoint", "short"], "encoder.jit: is cut off"),
        (["encode", "--frames", *FRAMES, "--precision", "bf16", "--device", "cpu"], "Use fp32 or the fast path"),
        (["tokenize", "empty", "--out", "out"], "empty: holds no video files or folders of frames"),
        (["tokenize", "nowhere", "--out", "out"], "nowhere: no such folder"),
        (["tokenize", FRAMES[0].parent, "--out", "short/encoder.jit"], "short/encoder.jit"),
        (["tokenize", FRAMES[0].parent, "--out", "out", "--batch-size", 0], "batch_size cannot be 0"),
    ],
)
def test_bad_input_gets_one_message(args, message, cosmos, cosmos_checkpoint):
    Path("empty").mkdir()
    Path("short").mkdir()
    cut_off(shutil.copy(cosmos_checkpoint / "encoder.jit", "short"))

    result = cosmos(*args)

    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_no_stand_in_is_used_unasked(mtk):
    result = mtk("cosmos", "encode", "--frames", *FRAMES)

    assert result.code == 2
    assert result.err.startswith("mtk: nvidia/Cosmos-0.1-Tokenizer-DV8x16x16: ")


def test_a_table_is_decoded_by_its_own_checkpoint_and_no_other(cosmos, mtk, cosmos_checkpoint):
    write_frames("in/clip", moving(8))
    cosmos("tokenize", "in", "--out", "out")
    other = write_cosmos(Path("other"), salt="other")
    Path("mtk.toml").write_text('[video]\ncheckpoint = "other"')
    decode = ["cosmos", "decode", "out", "--source", "clip", "--output"]

    refused = mtk(*decode, "wrong", "--checkpoint", other)

    assert (refused.code, Path("wrong").exists()) == (2, False)
    assert f"out: can be decoded only by the weights that made it: {cosmos_checkpoint}" in refused.err
    Path("alone").mkdir()
    shutil.copy(cosmos_checkpoint / "decoder.jit", "alone")
    assert "nothing shows that it is the table's own" in mtk(*decode, "unchecked", "--checkpoint", "alone").err
    assert mtk(*decode, "own").code == 0
    assert Path("own/000000.png").read_bytes() == Path("unchecked/000000.png").read_bytes()


def pngs(folder):
    return [path.read_bytes() for path in sorted(Path(folder).iterdir())]


@pytest.mark.parametrize(
    ("convention", "rate", "count"), [("square", 30, 11), pytest.param("aspect", 10, 4, marks=pytest.mark.slow)]
)
def test_a_decoded_video_lasts_as_long_as_its_source(convention, rate, count, cosmos):
    write_frames("in/clip", moving(11, 48, 48))
    cosmos("tokenize", "in", "--out", "out", "--convention", convention, "--batch-size", 1, "--path", "reference")
    Path("ids.txt").write_text(",".join(map(str, read_table("out").ids[0])))
    grid = "x".join(map(str, read_table("out").grid[0]))

    result = cosmos("decode", "out", "--source", "clip", "--output", "table.mp4")
    cosmos("decode", "ids.txt", "--grid", grid, "--output", "text.mp4")

    assert result.out == f"Saved {count} frames at {rate} a second: table.mp4\n"
    for video, frames in (("table.mp4", count), ("text.mp4", 8)):
        assert [frame.time * rate for frame in read_video(Path(video))] == list(range(frames))


def test_a_range_gives_those_frames_of_the_whole_on_the_sources_clock(cosmos):
    write_video("in/late.mkv", noise(17), times=[60_000 + round(n * 1000 / 30) for n in range(17)])
    cosmos("tokenize", "in", "--out", "out")
    decode = ["decode", "out@1", "--source", "late.mkv", "--output"]

    cosmos(*decode, "whole.mp4/")
    cosmos(*decode, "part", "--start", "1:00.2", "--end", 60.4)

    assert (len(pngs("whole.mp4")), pngs("part")) == (24, pngs("whole.mp4")[6:12])
    for flags, message in [
        (["a.mp4", "--end", 5], "late.mkv: runs from 60.00 s to 60.57 s, and has nothing"),
        (["a.mp4", "--start", 61, "--end", 60], "--end: must be later than --start"),
        (["a.mp4", "--start", "nan"], "nan is no time"),
        (["a.gif"], "a.gif: must end in one of .mp4"),
        (["whole.mp4"], "whole.mp4: is a folder"),
    ]:
        result = cosmos(*decode, *flags)
        assert (result.code, message in result.err, list(Path().glob("a.*"))) == (2, True, [])


def test_encode_takes_the_kernel_that_is_asked_for(cosmos):
    result = cosmos("encode", "--frames", *FRAMES, "--path", "fast", "--device", "cpu", "--kernel", "split")

    assert result.code == 2
    assert "split" in result.err
