"""Every layout gives the ids and texts of the same utterances as loose files."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from mtk_assets import InputError, export, read_rejects, read_sources, read_table
from mtk_assets.core.store import Store
from mtk_assets.tables.originals import TableSources, local_paths
from mtk_assets.tables.table import Table
from tests.support.layouts import GOLDEN, LAYOUTS, OPTIONS, UTTERANCES, jsonl, put, scanned, write_layout
from tests.support.tokenizers import ids_by_source


def ids_by_text(table):
    ids = ids_by_source(read_table(table))
    return {row.text: ids[row.source] for row in read_sources(table).itertuples()}


def exported(table):
    export(table, f"{table}.dataset", format="parquet", val_share=0, corpus_splits=False)
    rows = pd.concat(map(pd.read_parquet, Path(f"{table}.dataset").glob("*.parquet")))
    return sorted(zip(rows.text, rows.speech_ids.map(list), strict=True))


@pytest.fixture
def loose(run):
    run(GOLDEN / "loose", "loose")
    found = ids_by_text("loose")
    assert list(found) == [each.text for each in UTTERANCES]
    assert len({tuple(ids[:7]) for ids in found.values()}) == 3
    return found


def causes(table="out"):
    return dict(zip(read_rejects(table).source, read_rejects(table).cause, strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_ids_and_texts_of_loose_files(run, loose, layout, caplog):
    caplog.set_level("WARNING", "mtk_assets")
    summary = run(source := write_layout(layout), **OPTIONS.get(layout, {}))

    assert (summary["encoded"], summary["rejected"], caplog.messages) == (3, 0, [])
    assert ids_by_text("out") == loose
    assert exported("out") == exported("loose")
    again = run(source, **OPTIONS.get(layout, {}))
    assert (again["reused"], again["version"]) == (3, 1)


@pytest.mark.parametrize("layout", ["WebDataset", "WebDataset by a glob", "Parquet", "Lhotse", "Common Voice"])
def test_a_layout_is_read_at_a_url(run, loose, layout, tmp_path):
    source, bucket = write_layout(layout), f"memory://{tmp_path.name}"
    for file in filter(Path.is_file, Path("in").rglob("*")):
        Store(bucket).write(str(file), file.read_bytes())

    run(f"{bucket}/{source}")

    assert ids_by_text("out") == loose


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("WebDataset", "shard-000000.tar/19-198-0001.flac"),
        ("Parquet", "train-00000-of-00002.parquet/1"),
        ("Lhotse", "long.flac#t=0.52,1.02&channel=1"),
        ("unpacked WebDataset", "19-198-0001.flac"),
    ],
)
def test_columns_are_kept_and_choose_sources(run, layout, name):
    run(write_layout(layout), where="speaker = '19' AND language <> 'en'")

    (row,) = read_sources("out").to_dict("records")
    assert (row["source"], row["text"], row["speaker"]) == (name, UTTERANCES[1].text, "19")


@pytest.mark.parametrize("layout", ["WebDataset", "Parquet", "Lhotse", "LibriTTS"])
def test_texts_outlive_the_corpus_and_its_bytes_open_while_it_is_there(run, layout):
    run(write_layout(layout))
    sources = TableSources(table := Table("out"), table.manifest(), "audio")
    with local_paths(sources.source(name := next(iter(table.digests(table.manifest()))))) as (path,):
        assert path.read_bytes() in (UTTERANCES[0].flac, (GOLDEN / "long.flac").read_bytes())
    before = table.records(table.manifest())

    shutil.rmtree("in")

    sources = TableSources(table, table.manifest(), "audio")
    assert table.records(table.manifest()) == before
    assert [record.text for record in before.values()] == [each.text for each in UTTERANCES]
    with pytest.raises(InputError, match="is gone"):
        sources.source(name)


def test_an_edited_text_is_kept_by_the_next_run(run):
    run(write_layout("Common Voice"))
    put("in/validated.tsv", Path("in/validated.tsv").read_text().replace("Kessel", "Topf"))

    assert "Kessel" in read_sources("out").text[1]
    assert run("in/validated.tsv")["encoded"] == 0
    assert "Topf" in read_sources("out").text[1]


def test_a_dataframe_is_a_manifest(run, loose):
    shutil.copy(GOLDEN / "long.flac", ".")
    frame = pd.DataFrame([each._asdict() for each in UTTERANCES[::2]]).assign(path=Path("long.flac"), source="radio")

    assert run(frame)["encoded"] == 2

    assert ids_by_text("out").items() < loose.items()
    assert read_sources("out").source[0] == "long.flac#t=0.1,0.4"
    assert read_sources("out").corpus_source.tolist() == ["radio", "radio"]
    assert run(frame)["version"] == 1
    with pytest.raises(InputError, match="not a path, DataFrame or Dataset"):
        run(["long.flac"])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bytes", "paths", "saved"])
def test_a_hugging_face_dataset_is_a_corpus(run, loose, form):
    import datasets

    files = [GOLDEN / f"loose/{each.id}.flac" for each in UTTERANCES]
    audio = [{"bytes": file.read_bytes() if form == "bytes" else None, "path": str(file)} for file in files]
    rows = datasets.Dataset.from_dict({"audio": audio, "text": [each.text for each in UTTERANCES]}, split="test")
    rows = rows.cast_column("audio", datasets.Audio(decode=False)).select([2, 0])
    rows.save_to_disk("saved")

    assert run("saved" if form == "saved" else rows)["encoded"] == 2

    assert ids_by_text("out").items() < loose.items()
    assert form == "saved" or set(read_sources("out").split) == {"test"}
    assert run("saved" if form == "saved" else rows)["version"] == 1


def test_cuts_that_are_not_plain_are_rejects_that_say_why(run):
    for name in ("long.flac", "odd_cuts.jsonl.gz"):
        shutil.copy(GOLDEN / name, ".")

    run("odd_cuts.jsonl.gz")

    assert [cause.split(". ")[0].removeprefix("odd_cuts.jsonl.gz ") for cause in causes().values()] == [
        "line 2: mixes several cuts",
        "line 3: pads a cut",
        "line 4: transforms its audio (Speed)",
        "line 5: takes its audio from a source of type command, and mtk runs none",
    ]
    (whole,) = read_sources("out").itertuples()
    assert [(cue["start"], cue["text"]) for cue in whole.cues] == [(each.offset, each.text) for each in UTTERANCES]
    assert not Path("ran").exists()


def test_a_cut_that_starts_on_any_sample_keeps_its_first_cue():
    shutil.copy(GOLDEN / "long.flac", ".")
    recording = {"sources": [{"type": "file", "channels": [0, 1], "source": "long.flac"}], "duration": 2}
    supervisions = [{"start": start, "duration": 0.5, "text": text} for start, text in [(0, "one"), (0.5, "two")]]
    cut = {"id": "a", "duration": 1, "channel": 0, "recording": recording, "supervisions": supervisions}
    jsonl("cuts.jsonl", [cut | {"start": sample / 22050} for sample in range(1, 11)])

    sources = scanned("cuts.jsonl")

    assert [source.cues for source in sources] == 10 * [((0, 0.5, "one"), (0.5, 1, "two"))]


@pytest.mark.parametrize("empty", ["start", "duration"])
def test_a_cut_with_an_empty_time_is_not_read_from_the_files_edge(empty):
    recording = {"sources": [{"type": "file", "channels": [0], "source": "long.flac"}], "duration": 2}
    cut = {"id": "a", "start": 0.5, "duration": 1, "channel": 0, "recording": recording, "type": "MonoCut"}
    jsonl("cuts.jsonl", [cut | {empty: None}])

    (source,) = scanned("cuts.jsonl")

    assert "has an empty start or duration" in source.error.cause


def test_a_bad_row_is_a_reject_that_names_its_line(run):
    shutil.copy(GOLDEN / "long.flac", ".")
    good = {"audio_filepath": "long.flac", "offset": 0.1, "duration": 0.3, "text": "a"}
    bad = [
        ({"audio_filepath": "gone.flac"}, "no such file"),
        ({"offset": 1.5, "duration": 3}, "ends at 2.00 s, so it has no segment from 1.5 to 4.5 s"),
        ({"offset": 7}, "ends at 2.00 s"),
        ({"offset": "1,5"}, "has the offset '1,5', which is not a number"),
        ({"offset": -1}, "has the offset -1"),
        ({"duration": float("nan")}, "has the duration nan"),
        ({"duration": 0}, "has a segment of 0 s"),
        ({"audio_filepath": "sox a.sph -t wav - |"}, "names a command"),
        ({"audio_filepath": None}, "has no audio_filepath"),
        ({"text": "b"}, "names long.flac#t=0.1,0.4 again"),
    ]
    jsonl("m.json", [good, *(good | change for change, _ in bad), '{"audio', good])

    assert run("m.json")["encoded"] == 1

    found = sorted(causes().values(), key=lambda cause: int(cause.split()[2].rstrip(":")))
    expected = [f"m.json line {line}: {cause}" for line, (_, cause) in enumerate([*bad, (0, "is not JSON")], 2)]
    assert [cause[: len(start)] for cause, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"audio": "a.wav", "path": "b.wav"}', "several columns that could be the media. Choose one of audio, path"),
        ('{"clip": "a.wav", "text": "b"}', "no column of audio files. Choose one of clip, text"),
        ("a.wav hello", "line 1 is not JSON.*one object on each line"),
        ('{\n"audios": [{"path": "a.wav"}]\n}', "nested JSON.*lhotse prepare"),
        ("", "lists no audio sources"),
        pytest.param('{"path": "a.wav"}\n' + "x" * (17 << 20), "line 2 is over the limit", id="long"),
    ],
)
def test_an_unclear_manifest_is_an_error(run, content, cause):
    with pytest.raises(InputError, match=cause):
        run(put("m.jsonl", content))


def test_the_command_takes_the_flags(mtk, whispervq_checkpoint):
    write_layout("own columns")
    flags = "--media-column Recording --text-column Words --channel mix --limit 1 --on-damage conceal --out out".split()

    found = mtk(
        "whispervq",
        "tokenize",
        "in/*.jsonl",
        *flags,
        "--where",
        "text LIKE '%ll%'",
        "--checkpoint",
        whispervq_checkpoint,
    )

    assert (found.code, json.loads(found.out)["encoded"]) == (0, 1)
    assert read_sources("out").text.tolist() == [UTTERANCES[2].text]


def test_a_folder_gives_its_loose_media_their_segments_and_its_shards_too():
    write_layout("NeMo segments")
    shutil.copy(GOLDEN / "webdataset/shard-000000.tar", "in")

    texts = [each.text for each in UTTERANCES]
    assert [source.text for source in scanned()] == texts + texts[:2]


def test_a_manifest_named_for_a_split_gives_that_column(run):
    header, *rows = Path(write_layout("Common Voice")).read_text().splitlines(keepends=True)
    put("in/train.tsv", header + rows[0] + rows[1])
    put("in/test.tsv", header + rows[2])

    run("in/{train,test,validated}.tsv")

    assert read_sources("out").split.tolist() == ["train", "train", "test"]


def test_dates_are_kept_as_text_and_an_unknown_text_column_is_warned_of(run, caplog):
    run(pd.DataFrame({"path": [GOLDEN / "long.flac"], "made": [pd.Timestamp("2021-03-04")], "words": ["a"]}))

    assert read_sources("out").made.tolist() == ["2021-03-04 00:00:00"]
    assert "no source has a text. If one of made, words has it" in caplog.text


def test_broken_metadata_does_not_turn_segments_into_whole_files(run, caplog):
    put("in/a.flac", UTTERANCES[1].flac)
    put("in/metadata.csv", "file_name,start_time,end_time,text\na.flac,0,0.2,x\ngone.flac,0,1,y\n")
    run("in")
    assert read_sources("out").source.tolist() == ["a.flac#t=0,0.2"]
    assert "metadata.csv line 3 names gone.flac" in caplog.text

    put("in/metadata.csv", "file_name,start,end,text\na.flac,0,0.2,x, y\n")
    with pytest.raises(InputError, match="line 2 has more cells"):
        run("in")

    put("in/metadata.csv", "file_name,start,duration,text\na.flac,2021-03-04,0.5,x\n")
    assert (run("in")["rejected"], read_sources("out").source.tolist()) == (0, ["a.flac"])


def test_an_unrelated_json_file_does_not_stop_an_export(run, caplog):
    put("in/a.flac", UTTERANCES[1].flac), put("in/a.json", "{")
    run("in")

    assert len(exported("out")) == 1
    assert "a.json: is not JSON" in caplog.text


def with_metadata(root, metadata):
    put("in/a.wav", "audio"), put("in/metadata.csv", metadata)
    return scanned(root)


@pytest.mark.parametrize("root", ["in", "in/metadata.csv"])
@pytest.mark.parametrize(
    ("header", "cells", "name", "warning"),
    [
        ("start", "1.5", "a.wav", "1 rows have a start but no end"),
        ("start_time,duration", "1.5,2", "a.wav#t=1.5,3.5", None),
        ("start_time,duration", "3/4/2021 10:00,2", "a.wav", None),
        ("start_time,duration", "1614852000,2", "a.wav", None),
        ("begin,end", "1.5,2", "a.wav#t=1.5,2", None),
        ("start_ms,end_ms", "1500,2000", "a.wav#t=1.5,2", None),
        ("Start Time (s),End Time (s),Channel", "1.5,2,1", "a.wav#t=1.5,2&channel=1", None),
        ("start,end", '"00:00:01,500","00:00:02,000"', "a.wav#t=1.5,2", None),
        ("offset,duration", ",2", "a.wav", "1 rows have an empty offset"),
        ("start,end", ",2", "a.wav#t=0,2", "1 rows have an empty start"),
        ("start_time,end", "1.5,2", "a.wav#t=1.5,2", None),
        ("start,end_time", "1.5,2", "a.wav#t=1.5,2", None),
        ("offset,end_time", "1.5,2", "a.wav#t=1.5,2", None),
        ("start,end", ",", "a.wav", None),
        ("start", "2021-03-04", "a.wav", None),
        ("offset", "0", "a.wav", None),
    ],
)
def test_a_start_is_used_or_warned_of(root, header, cells, name, warning, caplog):
    caplog.set_level("WARNING", "mtk_assets")

    (source,) = with_metadata(root, f"file_name,text,{header}\na.wav,x,{cells}\n")

    assert source.name == name
    assert [warning in message and "line 2" in message for message in caplog.messages] == [True] * bool(warning)


def test_a_missing_file_is_a_warning_in_a_folder_and_a_reject_in_a_manifest(caplog):
    metadata = "file_name,text\na.wav,x\ngone.wav,y\n"

    assert [(source.name, source.error) for source in with_metadata("in", metadata)] == [("a.wav", None)]
    assert "metadata.csv line 3 names gone.wav" in caplog.text
    assert [source.origin for source in with_metadata("in/metadata.csv", metadata) if source.error] == [
        "metadata.csv line 3"
    ]
