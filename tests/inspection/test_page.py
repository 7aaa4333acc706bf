import base64
import html
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import av
import fsspec
import numpy as np
import pandas as pd
import pytest
import soundfile

from mtk_assets import Cosmos, Mimi, read_rejects, read_table
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.pipeline.model import Model
from mtk_assets.sources.listing import source_at
from tests.support.browser import awkward_numbers, browser_page, needs_chromium, overflow
from tests.support.clips import number_of, numbered, tone, write_frames, write_wav
from tests.support.corpora import put, tokenize
from tests.support.weights import GOLDENS

MARKUP = '<img src="x">{{ 7 }}&amp;'


def text_of(page="inspect.html"):
    return html.unescape(re.sub("<[^>]*>", " ", Path(page).read_text()))


def players():
    found = re.findall('aria-label="([^"]*)" src="data:[^,]*,([^"]*)"', Path("inspect.html").read_text())
    return {html.unescape(label): io.BytesIO(base64.b64decode(data)) for label, data in found}


@pytest.fixture
def mimi_table(mtk, mimi_checkpoint):
    shutil.copytree(mimi_checkpoint, "weights")
    write_wav("in/a.wav", seconds=0.5)
    soundfile.write(f"in/{MARKUP}.wav", tone(2.5, 24000), 24000, "FLOAT")
    Path(f"in/{MARKUP}.txt").write_text(f"said {MARKUP}")
    Path(f"in/{MARKUP}{'long' * 40}.wav").touch()
    flags = ["--checkpoint", "weights", "--codebooks", 3, "--batch-size", 1, "--max-rejected-share", 1]
    assert mtk("mimi", "tokenize", "in", "--out", "out", *flags).code == 0


def test_a_sample_has_its_text_its_original_and_the_decode_of_its_ids(mimi_table, mtk):
    assert mtk("inspect", "out").out == "Saved: inspect.html\n"

    heard = {label: soundfile.read(file)[0] for label, file in players().items()}
    decoded = Mimi("weights").decode(read_table("out").ids[0].reshape(-1, 3))[:60_000]
    np.testing.assert_allclose(heard[f"Original: {MARKUP}.wav"], tone(2.5, 24000), atol=1e-4)
    np.testing.assert_allclose(heard[f"Decoded from its ids: {MARKUP}.wav"], decoded.clip(-1, 1), atol=1e-4)
    assert f"said {MARKUP}" in text_of()
    assert "<img" not in Path("inspect.html").read_text()


def test_other_weights_and_changed_media_are_not_shown(mimi_table, mtk):
    with open("weights/config.json", "a") as config:
        config.write("\n")
    write_wav("in/a.wav", seed=1)

    assert mtk("inspect", "out").code == 0

    assert list(players()) == [f"Original: {MARKUP}.wav"]
    assert "can be decoded only by the weights that made it" in text_of()
    assert "a.wav: has changed since it was tokenized" in text_of()


def test_a_table_with_no_decoder_and_no_media_still_has_a_page_of_any_version_at_any_place(mtk, tmp_path):
    for name in "ab":
        put(f"in/{name}.wav", speech=9000)
        tokenize("in", ["speech"])
    shutil.rmtree("in")
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for file in filter(Path.is_file, Path("in-speech").glob("[mv]*/**/*")):
        memory.pipe_file(f"{url}/{file}", file.read_bytes())

    assert mtk("inspect", f"{url}/in-speech@1", "--out", "new/page.html").code == 0

    text = " ".join(text_of("new/page.html").split())
    for words in ("Hours (6 min) 0.10", "Ids 9,000", "no decoder for WhisperVQ", "original is not shown", "stand-in"):
        assert words in text


@pytest.mark.parametrize("own_columns", [{}, {"RMS_dB": 0}], ids=["plain", "with a column of the same name"])
def test_planted_bad_clips_lead_the_list_and_the_filter_leaves_them_out(own_columns, update, speech, mtk):
    speech_samples, rate = soundfile.read(GOLDENS / "ordinary/twins/silent_first_channel.wav")
    said = "About thirty letters are said."
    good = {f"good-{n}.wav": (speech_samples * (1 - n / 10), said[n:]) for n in range(6)}
    good["no-text.wav"] = speech_samples / 10, ""
    bad = {
        "silent.wav": (0 * speech_samples, said),
        "clipped.wav": ((speech_samples * 10**1.5).clip(-1, 1), said),
        "short-text.wav": (np.tile(speech_samples, 2), "Yes."),
        "long-text.wav": (speech_samples[: rate // 2], said),
    }
    Path("clips").mkdir()
    for name, (samples, _) in (good | bad).items():
        soundfile.write(f"clips/{name}", samples, rate)
    rows = [{"path": name, "text": text, **own_columns} for name, (_, text) in (good | bad).items()]
    Path("clips/all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    update(speech(path="reference"), root="clips/all.jsonl")

    assert mtk("inspect", "out", "--samples", 3).code == 0

    page = Path("inspect.html").read_text()
    assert re.findall('<b class="name">(.*?)</b>', page) == list(bad)
    assert [label for label in players() if label.startswith("Audio")] == [f"Audio: {name}" for name in bad][:3]
    assert "leave out 4 sources of 11" in text_of()
    flag = shlex.split(html.unescape(re.search('<pre id="where">(.*)</pre>', page)[1]))
    assert mtk("dataset", "export", "--table", "out", "--out", "data", "--format", "parquet", *flag).code == 0
    assert set(pd.concat(map(pd.read_parquet, Path("data").rglob("*.parquet"))).source) == set(good)


def test_a_table_with_no_rows_shows_its_rejects(update, mtk):
    Path("bad").mkdir()
    Path("bad/a.wav").touch()
    update(root="bad")

    assert mtk("inspect", "out").code == 0
    assert "is empty." in text_of()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["in"], "in: holds no published table"),
        (["in-speech@2"], "has no version 2"),
        (["in-speech", "--out", "in"], "in: is a folder"),
        (["in-speech", "--samples", -1], "--samples: must be from 0 to 100"),
    ],
)
def test_bad_input_gets_one_message(args, message, mtk):
    put("in/a.wav", speech=10)
    tokenize("in", ["speech"])

    result = mtk("inspect", *args)

    assert (result.code, result.err.count("\n"), Path("inspect.html").exists()) == (2, 1, False)
    assert message in result.err


def test_any_video_tokenizer_can_show_the_start_of_a_source():
    write_frames("in/clip", numbered(11, 48, 48))

    frames, rate = Model.first_frames(source_at("in", "clip"), DEFAULT_LIMITS, None, seconds=0.1)

    assert (frames.shape, rate) == ((3, 256, 256, 3), 30)
    assert [number_of(frame) for frame in frames] == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("convention", "shown"), [("square", range(11)), ("aspect", range(0, 11, 3))])
def test_a_video_sample_has_the_frames_that_were_tokenized_beside_their_decode(convention, shown, mtk):
    write_frames("in/clip", numbered(11, 48, 48))
    mtk("cosmos", "tokenize", "in", "--out", "out", "--checkpoint", "stand-in", "--convention", convention)

    mtk("inspect", "out")

    videos = {label: av.open(file).decode(video=0) for label, file in players().items()}
    original, decoded = (
        np.stack([frame.to_ndarray(format="rgb24") for frame in videos[f"{side}: clip"]]).astype(int)
        for side in ("Original", "Decoded by stand-in weights")
    )
    model = Cosmos("stand-in")
    expected = np.concatenate([model.decode(row.ids.reshape(row.grid))[:8] for row in read_table("out").itertuples()])
    assert [number_of(frame + 1) for frame in original] == list(shown)  # the conversion to RGB rounds down
    assert decoded.shape == original.shape
    assert np.abs(decoded - expected[: len(shown)]).mean() < 3


@pytest.mark.slow
@needs_chromium
def test_a_narrow_browser_shows_the_figures_of_the_disk_and_plays_the_audio(mimi_table, mtk):
    mtk("inspect", "out")
    rows, rejects = read_table("out"), read_rejects("out")
    frames = np.concatenate(rows.ids).reshape(-1, 3)

    with browser_page(390) as page:
        page.goto(Path("inspect.html").absolute().as_uri())

        def column(table, number):
            return page.locator(f"#{table} td:nth-child({number})").all_inner_texts()

        totals = [float(total) for total in page.locator("#totals dd").all_inner_texts()]
        assert totals == [round(rows.duration.sum() / 3600, 4), 2, len(rejects), 0, len(rows), frames.size]
        assert column("lengths", 1) == ["0 s to 1 s", "1 s to 2 s", "2 s to 3 s"]
        assert column("lengths", 2) == [str(count) for count in np.histogram(rows.duration, range(4))[0]]
        assert column("codebooks", 2) == [str(len(set(ids))) for ids in frames.T]
        assert column("rejects", 2) == [f"{rejects.cause[0]}\n{rejects.source[0]}"]
        assert (overflow(page), awkward_numbers(page.inner_text("body"))) == (0, [])

        player = page.get_by_label("Decoded from its ids: a.wav")
        play = """audio => new Promise((resolve, reject) => {
            audio.onended = () => resolve(audio.played.end(0));
            audio.onerror = reject;
            audio.play().catch(reject);
        })"""
        assert player.evaluate(play) == pytest.approx(0.5, abs=0.01)
