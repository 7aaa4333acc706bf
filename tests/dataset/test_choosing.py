"""What the corpus's texts and columns decide: the sources, their splits and their partners."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mtk_assets
from mtk_assets.dataset import AVLMDataModule
from mtk_assets.errors import InputError
from mtk_assets.tables.originals import TableSources
from tests.support.corpora import Planned, put, stored, stored_windows, tokenize
from tests.support.layouts import UTTERANCES, write_layout


def talks(count, column="split"):
    splits = ["train-clean-100", "dev.other", "Test"]
    rows = [
        {"file_name": f"{n}.wav", "text": f"t{n}", "speaker": n % 10, column: splits[n % 3], "key": n}
        for n in range(count)
    ]
    for row in rows:
        put(f"media/{row['file_name']}", speech=4)
    Path("media/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenize("media", ["speech"])


def by_split(column, **settings):
    mtk_assets.export("media-speech", "out", format="parquet", **settings)
    return {f.name.split("-")[0]: set(pq.read_table(f)[column].to_pylist()) for f in Path("out").glob("*.parquet")}


def test_a_speaker_stays_in_one_split_as_the_corpus_grows():
    talks(20, "part")
    before = by_split("speaker", group_by="speaker", val_share=0.4)
    talks(50, "part")

    assert by_split("speaker", group_by="speaker", val_share=0.4) == before
    assert sorted([*before["train"], *before["val"]]) == list(range(10))
    assert set.intersection(*by_split("speaker", val_share=0.4).values())


def test_a_filter_and_the_corpus_own_splits():
    talks(9)
    choice = {"where": "speaker < 7 AND text != 't0'", "split_column": "split"}

    assert by_split("corpus_key", **choice) == {"train": {3, 6}, "val": {1, 4}, "test": {2, 5}}
    assert mtk_assets.export("media-speech", "shards", template="{speaker}:{audio}", **choice)["left_out"] == 3
    batches = AVLMDataModule("shards", num_workers=0).read_split("test")
    assert sorted(bytes(batch["tokens"][0, :2].tolist()) for batch in batches) == [b"2:", b"5:"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--where accent='x'", "The columns are source, text, key, speaker, split"),
        ("--where speaker>99", "keeps none of the 12 sources"),
        ("--group-by accent", "accent is no column"),
        ("--group-by lower(accent)", "accent is no column"),
        ("--group-by speaker", "the corpus puts the speaker '0' in both train and val"),
        ("--split-column speaker", "0.wav: has the speaker 0, but needs one of train"),
        ("--split-column split --group-by speaker", "puts the speaker '0' in both train and val"),
    ],
)
def test_a_bad_choice_gets_one_message(mtk, flags, cause):
    talks(12)

    result = mtk("dataset", "export", "--table", "media-speech", "--out", "out", *flags.split())

    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err


@pytest.mark.parametrize(
    ("pair", "partners"), [(None, ["beside.wav", None]), (True, ["beside.wav", "1.wav"]), (False, [None, None])]
)
def test_a_video_takes_an_audio_file_from_another_folder_only_when_asked(pair, partners):
    for video, audio in (("films/beside.mp4", "films/beside.wav"), ("films/1.mp4", "tts/1.wav")):
        put(video, chunks=1)
        put(audio, speech=4)
    tokenize("films")
    tokenize("tts", ["speech"])
    shutil.rmtree("films")

    summary = mtk_assets.export(["films-video", "films-speech", "tts-speech"], "out", val_share=0, pair=pair)

    sounds = {window.source: window.sound for window in stored_windows("out")}
    assert [sounds["beside.mp4"], sounds["1.mp4"]] == partners
    assert (summary["sources"], summary.get("paired_across_folders")) == (2 + partners.count(None), 1 if pair else None)


def test_an_audio_file_goes_to_the_video_beside_it_before_any_in_another_folder():
    for folder in "abcd":
        put(f"{folder}/1.mp4", chunks=1, seed=folder)
        tokenize(folder, ["video"])
    tables = [f"{folder}-video" for folder in "abcd"]

    for folder in "ab":
        put(f"{folder}/1.wav", speech=4)
        tokenize(folder, ["speech"])
        summary = mtk_assets.export([*tables, f"{folder}-speech"], "out", val_share=0, pair=True, format="parquet")

        assert (summary["sources"], summary.get("paired_across_folders")) == (4, None)


def test_text_column_chooses_among_the_stored_columns():
    put("media/a.wav", speech=4)
    Path("media/metadata.csv").write_text("file_name,text,Normalized\na.wav,Dr. No,doctor no\n")
    tokenize("media", ["speech"])
    shutil.rmtree("media")

    assert by_split("text", val_share=0, text_column="normalized") == {"train": {"doctor no"}}
    assert by_split("text", val_share=0, text_column="text") == {"train": {"Dr. No"}}
    with pytest.raises(InputError, match=r"a\.wav: has no column spoken"):
        by_split("text", val_share=0, text_column="spoken")


@pytest.mark.parametrize("stores_faults", [True, False])
def test_several_columns_that_could_be_the_text_stop_an_export_until_one_is_chosen(stores_faults):
    put("media/a.wav", speech=4)
    Path("media/metadata.csv").write_text("file_name,sentence,caption\na.wav,hello,a greeting\n")
    tokenize("media", ["speech"], allow_missing_text=True)
    if not stores_faults:  # as in a table of mtk 0.2
        manifest = Path("media-speech/manifests/000001.json")
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"text_faults": []}))

    with pytest.raises(InputError, match="has several columns that could be the text"):
        by_split("text", val_share=0)
    assert by_split("text", val_share=0, text_column="sentence") == {"train": {"hello"}}


def test_a_chosen_column_does_not_excuse_metadata_that_could_not_be_read():
    for folder, metadata in (("a", b"file_name,text,other\n1.wav,x,y\n"), ("b", b"file_name,text\n1.wav,caf\xe9\n")):
        put(f"media/{folder}/1.wav", speech=4, seed=folder)
        Path(f"media/{folder}/metadata.csv").write_bytes(metadata)
    tokenize("media", ["speech"], allow_missing_text=True)

    with pytest.raises(InputError, match=r"b/metadata\.csv"):
        by_split("text", val_share=0, text_column="other")


def test_a_chosen_column_does_not_excuse_a_second_text():
    put("media/1.wav", speech=4)
    Path("media/metadata.csv").write_text("file_name,text,other\n1.wav,x,one\n")
    tokenize("media", ["speech"])
    manifest, fault = Path("media-speech/manifests/000001.json"), "line 3 gives 1.wav a second, different text."
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"text_faults": [fault]}))

    with pytest.raises(InputError, match="a second, different text"):
        by_split("text", val_share=0, text_column="other")


@pytest.mark.parametrize("layout", ["WebDataset", "NeMo segments"])
def test_members_and_segments_have_their_texts_and_each_file_is_stored_once(monkeypatch, layout):
    monkeypatch.setattr(Planned, "plan", lambda *_: {"speech": 4, "speech_start": 0.0, "seed": [0]})
    table = tokenize(write_layout(layout), ["speech"])["speech"].store.location

    mtk_assets.export(table, "out", val_share=0, media=True)

    samples = stored("out")
    media = {key: parts["media.flac"] for key, parts in samples.items() if "media.flac" in parts}
    expected = [u.flac for u in UTTERANCES] if layout == "WebDataset" else [Path("in/long.flac").read_bytes()]
    assert sorted(media.values()) == sorted(expected)
    assert {window.media_key for window in stored_windows("out")} == set(media)
    shutil.move(table, "table")
    shutil.rmtree("in")
    mtk_assets.export("table", "later", val_share=0)
    assert sorted(window.text for window in stored_windows("later")) == sorted(u.text for u in UTTERANCES)


def test_storing_the_media_looks_each_source_up_once(monkeypatch):
    for name in "abc":
        put(f"media/{name}.wav", speech=4)
    tokenize("media", ["speech"])
    looked_up, source = [], TableSources.source
    monkeypatch.setattr(TableSources, "source", lambda self, name: looked_up.append(name) or source(self, name))

    mtk_assets.export("media-speech", "out", media=True, val_share=0)

    assert sorted(looked_up) == ["a.wav", "b.wav", "c.wav"]
    assert all("media.wav" in parts for parts in stored("out").values())
