"""A text reaches the media that it names, wherever its table lies, and no other."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtk_assets.errors import CheckFailed, InputError
from mtk_assets.sources import texts
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.layouts import manifest
from mtk_assets.sources.shards import extract
from tests.support.clips import write_wav
from tests.support.layouts import jsonl, put, scanned, tar

ONE, TWO = "the kettle is on again", "wait for me by the gate"


def lines(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def write(files):
    for name, content in files.items():
        put(f"in/{name}", content)


def media(*names):
    return {name: name for name in names}


def texts_by_name(root="in", **options):
    return {source.name: source.text for source in scanned(root, **options)}


def recording(source="a.wav", kind="file", channels=(0,), **more):
    sources = [{"type": kind, "channels": list(channels), "source": source}]
    return {"id": "r", "sources": sources, "sampling_rate": 8000, "duration": 9} | more


def said(text, start, duration, **more):
    return {"id": text, "recording_id": "r", "start": start, "duration": duration, "text": text} | more


def cut(*supervisions, **more):
    own = {"id": "c", "type": "MonoCut", "start": 1, "duration": 4, "channel": 0, "recording": recording()}
    return own | {"supervisions": supervisions} | more


# Each has two sources, whose texts are ONE and TWO.
FOLDERS = {
    "pipes above": media("x/y/a.flac", "x/y/b.flac") | {"list.txt": f"a|{ONE}\nb|{TWO}\n"},
    "pipes in a parallel tree": media("wavs/a.wav", "wavs/b.wav")
    | {"lists/l.txt": f"wavs/a.wav|3|{ONE}\nwavs/b.wav|7|{TWO}"},
    "a speaker last": media("a.wav", "b.wav") | {"l.list": f"a.wav|{ONE}|0\nb.wav|{TWO}|1\n"},
    "a speaker of two words": media("a.wav", "b.wav") | {"metadata.csv": f"a|Mary Ann Lee|{ONE}\nb|Mary Ann Lee|{TWO}"},
    "a speaker and a language": media("a.wav", "b.wav") | {"l.txt": f"/old/a.wav|ann|EN|{ONE}\n/old/b.wav|bo|EN|{TWO}"},
    "JSUT": media("wav/a_1.wav", "wav/a_2.wav") | {"transcript_utf8.txt": f"a_1: {ONE}\na_2: {TWO}\n"},
    "dashes": media("a.wav", "b.wav") | {"transcripts.txt": f"a.wav - {ONE}\nb.wav - {TWO}\n"},
    "colons in the keys": media("1:0.wav", "1:5.wav") | {"transcripts.txt": f"1:0 {ONE}\n1:5 {TWO}\n"},
    "another case": media("A.WAV", "b.wav") | {"metadata.csv": f"file_name,text\na.wav,{ONE}\nb.wav,{TWO}\n"},
    "timed lines": media("a.wav", "b.wav")
    | {
        "a.txt": "0,000000\t0,500000\tthe kettle\r\n0,6\t1,1\tis on again\r\n",
        "b.txt": f"[00:00.000 --> 00:02.000]  {TWO}",
    },
    "a title": media("a.wav", "b.wav") | {"l.txt": f"My corpus\n\na|{ONE}\nb|{TWO}\n"},
    "all quoted": media("a.wav", "b.wav") | {"l.txt": f'"a"|"{ONE}"\n"b"|"{TWO}"\n'},
    "UTF-16": media("a.wav", "b.wav") | {"l.txt": f"a|{ONE}\r\nb|{TWO}\r\n".encode("utf-16")},
    "ids in a CSV": media("w/007.wav", "w/8.wav") | {"t/all.csv": f"ID,sentence\n007,{ONE}\n8,{TWO}\n"},
    "JSON by id": media("a.wav", "b.wav")
    | {"l.json": json.dumps({"u": {"wav": "a.wav", "wrd": ONE}, "v": {"wav": "b.wav", "wrd": TWO}}, indent=1)},
    "AISHELL": media("wav/s1/a1.wav", "wav/s2/b1.wav")
    | {"transcript/aishell_transcript_v0.8.txt": f"a1 {ONE}\nb1   {TWO}\n", "utt2spk.txt": "a1 s1\nb1 s2\n"},
    "VCTK": media("wav48/p1/a.wav", "wav48/p2/a.wav") | {"txt/p1/a.txt": ONE, "txt/p2/a.txt": TWO},
    "TIMIT": media("sa1.wav", "sa2.wav")
    | {"sa1.txt": f"0 46797 {ONE}", "sa2.txt": f"9 800 {TWO}", "sa2.phn": "0 9 h#"},
    "short TIMIT clips": media("a.wav", "b.wav") | {"a.txt": f"0 8000 {ONE}", "b.txt": f"0 1200 {TWO}"},
    "Montreal Forced Aligner": media("a.wav", "b.wav") | {"a.lab": f"{ONE}\r\n", "b.lab": "other", "b.txt": TWO},
    "HTK's labels beside a list": media("a.wav", "b.wav") | {"a.lab": "0 9 sil", "l.txt": f"a|{ONE}\nb|{TWO}"},
    "a speaker and a mood by number": media("a.wav", "b.wav") | {"l.txt": f"a|3|0|{ONE}\nb|0|0|{TWO}"},
    "splits that number alike": media("audio/dev/0.wav", "audio/train/0.wav")
    | {"t/dev.tsv": f"path\tsentence\n0.wav\t{ONE}\n", "t/train.tsv": f"path\tsentence\n0.wav\t{TWO}\n"},
    "Kaldi": media("a.wav", "b.wav") | {"data/x/wav.scp": "u a.wav\nv b.wav\n", "data/x/text": f"v {TWO}\nu\t{ONE}\n"},
    "Kaldi segments": media("a.wav")
    | {"wav.scp": "r a.wav\n", "segments": "u r 0 1.5\nv r 2 -1\n", "text": f"u {ONE}\nv {TWO}\n"},
    "pipes under any suffix": media("a.wav", "b.wav") | {"train.filelist": f"a|{ONE}\nb|{TWO}\n"},
    "pipes under any name": media("a.wav", "b.wav") | {"credit_card_calls.txt": f"a|{ONE}\nb|{TWO}\n"},
    "an empty last cell": media("a.wav", "b.wav") | {"metadata.csv": f"a|{ONE}|\nb|{TWO}|\n"},
    "a manifest named like its media": media("talk.wav")
    | {
        "talk.jsonl": lines(
            *({"path": "talk.wav", "start": n, "end": n + 1, "text": t} for n, t in enumerate([ONE, TWO]))
        )
    },
    "MLS": media("dev/audio/1/2/1_2_0.opus", "dev/audio/1/2/1_2_1.opus")
    | {"dev/transcripts.txt": f"1_2_1\t{TWO}\n1_2_0\t{ONE}\n", "dev/segments.txt": "1_2_0\thttp://x/a.mp3\t0\t9\n"},
    "VCTK with two microphones": media("wav/p1/a_mic2.flac", "wav/p1/b_mic2.flac")
    | {"txt/p1/a.txt": ONE, "txt/p1/b.txt": TWO},
    "WeNet": media("w/a.wav", "w/b.wav")
    | {
        "data/dev/data.list": lines(
            {"key": "u", "wav": "/old/w/a.wav", "txt": ONE}, {"wav": "/old/w/b.wav", "txt": TWO}
        )
    },
    "Lhotse pair": media("a.wav")
    | {"m/recordings.jsonl": lines(recording()), "m/supervisions.jsonl": lines(said(ONE, 0, 1), said(TWO, 2, 1))},
}


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "tar"])
@pytest.mark.parametrize("layout", FOLDERS)
def test_a_folder_and_its_tar_give_each_text_to_its_own_media(layout, packed):
    tar("in/all.tar", FOLDERS[layout]) if packed else write(FOLDERS[layout])

    assert [(source.text, source.error) for source in scanned()] == [(ONE, None), (TWO, None)]


@pytest.mark.parametrize(
    ("layout", "source"),
    [
        ("pipes above", "list.txt"),
        ("pipes in a parallel tree", "lists/l.txt"),
        ("pipes under any suffix", "train.filelist"),
        ("Kaldi", "data/x"),
        ("Lhotse pair", "m/recordings.jsonl"),
    ],
)
def test_a_manifest_as_the_source_finds_its_media(layout, source):
    write(FOLDERS[layout])

    assert [(source.text, source.error) for source in scanned(f"in/{source}")] == [(ONE, None), (TWO, None)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(
        st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join), min_size=1, max_size=6, unique=True
    )
)
def test_a_key_gives_its_text_only_to_a_file_that_it_alone_fits(keys):
    tar(
        "in/0.tar",
        media(*(f"w/{key}.flac" for key in keys)) | {"l.txt": lines(*(f"{key}|{ONE} {key}" for key in keys))},
    )

    for source in scanned():
        key = source.name.removeprefix("0.tar/w/").removesuffix(".flac")
        assert source.text == ("" if source.error else f"{ONE} {key}")
        assert not source.error or any(f"/{a}".endswith(f"/{b}") for a in keys for b in keys if a != b)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (media("x/a.wav", "y/a.wav") | {"l.txt": f"a|{ONE}"}, "which fits both"),
        (media("x/a.wav", "y/a.wav") | {"txt/a.txt": ONE}, "in a parallel tree"),
        (media("a.wav") | {"metadata.csv": "file_name,text\na.wav,x\na.wav,y\n"}, "line 3 gives it a second text"),
        (media("a.wav") | {"l.txt": f"a|{ONE}", "m.txt": f"a|{TWO}"}, "gives it a second text"),
        (media("w/a.wav") | {"l.txt": f"a|{ONE}", "w/m.txt": f"a|{TWO}"}, "gives it a second text"),
        (media("a.wav") | {"cuts.jsonl": lines(cut(said(ONE, 1, 1), said(TWO, 3, 3)))}, "slices through"),
    ],
)
def test_a_text_in_doubt_is_a_reject_or_is_left_out(files, cause):
    write(files)

    assert all(cause in source.error.cause for source in scanned())
    assert {(s.text, s.error, s.record.columns.get("corpus_text")) for s in scanned(allow_missing_text=True)} == {
        ("", None, None)
    }


@pytest.mark.parametrize("row", ["{}\t16000", '"{}"\t"16000"', "{}\t1.6E+04", "{}\tn/a", "{}\t16000\t"])
def test_fairseq_takes_its_texts_line_by_line_whatever_the_lengths_look_like(row):
    rows = lines(str(Path("in/w").absolute()), row.format("x/b.flac"), row.format("a.flac"))
    write(media("w/a.flac", "w/x/b.flac") | {"m/valid.tsv": rows, "m/valid.wrd": lines(TWO, ONE)})

    assert [(s.text, s.columns["split"], s.error) for s in scanned("in/m/valid.tsv")] == [
        (ONE, "valid", None),
        (TWO, "valid", None),
    ]
    put("in/m/valid.wrd", lines(TWO))
    with pytest.raises(InputError, match=r"lists 2 files, but valid\.wrd has 1 lines"):
        scanned("in/m/valid.tsv")


@pytest.mark.parametrize("root", ["in", "in/all.csv"])
def test_speechbrains_samples_become_seconds_at_the_rate_that_its_durations_show(root):
    rows = [f"u,1.5,a.wav,22050,55125,ann,{ONE}", f"v,0.5,a.wav,88200,99225,bo,{TWO}"]
    write(media("a.wav") | {"all.csv": lines("ID,duration,wav,start,stop,spk_id,wrd", *rows)})

    assert texts_by_name(root) == {"a.wav#t=1,2.5": ONE, "a.wav#t=4,4.5": TWO}


@pytest.mark.parametrize(("stated", "rejected"), [(1.4, 0), (1.6, 1)])
def test_a_lhotse_cut_may_pass_the_end_of_its_file_by_half_a_second(run, stated, rejected):
    write_wav("in/a.wav", 1)
    item = cut(said(ONE, 0, stated - 0.1), start=0.1, duration=stated - 0.1, recording=recording(duration=stated))

    assert run(jsonl("in/cuts.jsonl", [item]))["rejected"] == rejected


def test_a_missing_file_is_not_taken_for_its_namesake():
    write(media("a.wav", "old/b.wav") | {"metadata.csv": f"file_name,text\na.wav,{ONE}\nb.wav,{TWO}\n"})

    assert texts_by_name() == {"a.wav": ONE, "old/b.wav": ""}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"l.txt": f"utt2|{ONE}\n"}, "l.txt: only 0 of its 1 rows"),
        ({"l.txt": f"utt1.wav|0.6|1.1|{ONE}\n"}, "l.txt: has two numbers.*add a header"),
        ({"metadata.csv": f"utt1|ann|600|1100|{ONE}\n"}, "metadata.csv: has two numbers"),
        ({"l.txt": f"utt1|{ONE}|5.0|1.5\n"}, "l.txt: has two numbers"),
        ({"transcripts.txt": f"utt1 0.6 1.1 {ONE}\n"}, "transcripts.txt: has two numbers"),
        ({"utt1_transcript.txt": ONE}, "beside NAME.wav as NAME.txt"),
        ({"1/text.txt": ONE}, "beside NAME.wav as NAME.txt"),
        ({"1/text.txt": "yes", "2/text.txt": "no"}, "beside NAME.wav as NAME.txt"),
        ({"utt1.lab": "0 2300000 yes\n"}, "utt1.lab: holds labels"),
        ({"utt1.lab": "#\n0.2 125 pau\n"}, "utt1.lab: holds labels"),
        ({"l.txt": f"utt1|{ONE}|der Kessel pfeift schon wieder\n"}, "Choose one of column2, column3"),
        ({"metadata.csv": f"file_name,said\nutt1.wav,{ONE}\n"}, "Choose one of said with --text-column"),
        ({"metadata.csv": "file_name,text\nutt1.wav,é\n".encode("cp1252")}, "metadata.csv: is not UTF-8"),
        ({"utt1.srt": "0:0:1 --> 0:0:2\né".encode("cp1252")}, "utt1.srt: is not UTF-8"),
        ({"stm/utt1.stm": f"utt1 1 s 0 1 {ONE}"}, "utt1.stm: seems to hold transcripts.*lhotse prepare"),
        ({"etc/txt.done.data": f'( utt1 "{ONE}" )\n'}, "txt.done.data: seems to hold transcripts"),
        ({"labels/utt1.txt": ONE}, "utt1.txt: is named like some media"),
        ({"utt1.json": '{"seconds": 3}', "utt1.stm": ONE}, "utt1.stm: seems to hold transcripts"),
        ({"utt1.txt": "\n", "l.txt": f"utt2|{ONE}\n"}, "l.txt: only 0 of its 1 rows"),
        ({"utt1.jsonl": lines({"start": 0, "end": 1, "text": "yes"})}, "utt1.jsonl: seems to hold transcripts"),
        ({"utt1.tsv": "start\tend\ttext\n0\t900\tyes\n"}, "utt1.tsv: seems to hold transcripts"),
        ({"utt1.json": json.dumps({"segments": [{"text": "yes"}]})}, "nested in the column segments"),
        ({"utt1.json": json.dumps([{"start": 0, "text": "yes"}])}, "nested in the column items"),
        ({"utt1.json": '{"text": "yes",}'}, "utt1.json: is not JSON"),
        ({"utt1.json": '{"text": "yes", "caption": "a man"}'}, "Choose one of text, caption"),
        ({"cuts.jsonl": lines(cut(type="MixedCut"))}, "cuts.jsonl: 1 of 1 rows are not used"),
        ({"all.json": lines({"data": {"label": [ONE], "name": ["utt1.wav"]}})}, "all.json: seems to hold transcripts"),
        ({"transcripts.txt": "utt1.wav,你好\n"}, "transcripts.txt: only 0 of its 1 rows"),
        ({"all.json": '{"utt1.wav": "yes"}'}, "all.json: seems to hold transcripts"),
        ({"Transcripts.xlsx": b"PK\3\4\0"}, "Transcripts.xlsx: seems to hold transcripts"),
        ({"all.csv": "文件名,文本\nutt1.wav,你好\n"}, "all.csv: seems to hold transcripts"),
        ({"all.csv": "Datei;Text\nutt1.wav;ja\n"}, "all.csv: seems to hold transcripts"),
        ({"l.txt": "utt1|山田太郎|はい\n"}, "Choose one of column2, column3"),
        ({"labels.csv": "utt1.wav,yes\n"}, "labels.csv: seems to hold transcripts"),
        ({"speakers.txt": "utt1|Ann Lee\n"}, "speakers.txt: seems to hold transcripts"),
    ],
)
def test_transcripts_that_would_be_lost_stop_the_run(files, cause):
    write(media("utt1.wav") | files)

    with pytest.raises(InputError, match=f"{cause}.*--allow-missing-text"):
        scanned()
    assert texts_by_name(allow_missing_text=True) == {"utt1.wav": ""}


@pytest.mark.parametrize("root", ["in", "in/l.txt", "all.tar"])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("yes", "no", ["yes", "no"]),
        ("7", "8", ["7", "8"]),
        ("Yes|yes", "No|no", ["Yes", "No"]),
        ("It cost 5 pounds.|It cost five pounds.", f"{TWO}|{TWO}", ["It cost 5 pounds.", TWO]),
        ("欧阳娜娜|ZH|今天天气很好", "欧阳娜娜|ZH|我们去公园吧", ["今天天气很好", "我们去公园吧"]),
    ],
)
def test_a_pipe_list_gives_its_texts_however_short(root, first, second, expected):
    write(files := media("a.wav", "b.wav") | {"l.txt": f"a.wav|{first}\nb.wav|{second}\n"})
    tar("all.tar", files)

    assert [source.text for source in scanned(root)] == expected


@pytest.mark.parametrize("root", ["in", "in/l.txt", "all.tar"])
@pytest.mark.parametrize(
    ("speaker", "text"), [("Mary Smith", "yes"), ("spk1", "7"), ("3", "7"), ("Juan Carlos de la Cruz", "no")]
)
def test_a_speaker_is_never_taken_for_a_short_text(root, speaker, text):
    write(files := media("a.wav", "b.wav") | {"l.txt": f"a.wav|{speaker}|{text}\nb.wav|{speaker}|{text}\n"})
    tar("all.tar", files)

    with pytest.raises(InputError, match="Choose one of column2, column3 with --text-column"):
        scanned(root)
    assert [source.text for source in scanned(root, text_column="column3")] == [text, text]


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_a_list_that_may_hold_texts_or_labels_stops_the_run_until_it_is_given(separator):
    write(media("a.wav", "b.wav") | {"l.txt": f"a{separator}yes\nb{separator}{TWO}\n"})

    with pytest.raises(InputError, match=r"l\.txt: seems to hold transcripts.*give it as CORPUS"):
        scanned()
    assert texts_by_name("in/l.txt") == {"a.wav": "yes", "b.wav": TWO}


def test_each_of_many_recordings_may_have_its_own_manifest():
    for name in "abcdefghijklmnopqrstuvwxyz":
        write(media(f"{name}.wav") | {f"{name}.jsonl": lines({"audio": f"{name}.wav", "text": name})})

    assert "".join(texts_by_name().values()) == "abcdefghijklmnopqrstuvwxyz"


def test_metadata_wins_over_any_other_table_and_a_warning_says_so(caplog):
    write(media("w/a.wav") | {"metadata.csv": f"file_name,text\nw/a.wav,{ONE}\n", "w/old.txt": f"a|{TWO}\n"})

    assert texts_by_name() == {"w/a.wav": ONE}
    assert "w/old.txt gives other texts than metadata.csv" in caplog.text


def test_unread_transcripts_of_a_few_sources_are_warned_of():
    write(media("a.wav", "b.wav") | {"a.txt": ONE, "b.jsonl": lines({"text": TWO})})
    with pytest.raises(InputError, match=r"b\.jsonl: seems to hold transcripts.*1 of 2 sources"):
        scanned("in")
    write(media(*(f"utt{n}.wav" for n in range(8))) | {f"utt{n}.txt": ONE for n in range(8)})

    (partition,) = Corpus("in", "audio").partitions()

    assert "b.jsonl: seems to hold transcripts" in partition.scan().warnings[0]


@pytest.mark.parametrize("root", ["in", "in/0.tar"])
def test_a_manifest_beside_a_tar_stops_the_run_only_if_the_tar_has_no_texts(root):
    tar("in/0.tar", media("a.wav")), jsonl("in/list.jsonl", [{"audio": "b.wav", "text": ONE}])

    with pytest.raises(InputError, match=r"list\.jsonl: names none of the media"):
        scanned(root)
    tar("in/0.tar", media("a.wav") | {"a.txt": TWO})
    assert texts_by_name(root) == {"0.tar/a.wav": TWO}


def test_a_corpus_with_no_transcripts_gets_none_and_goes_on():
    about = {
        "README.txt": f"utt1.wav: {ONE}",
        "speakers.txt": "utt1 Ann Lee\n",
        "metadata.csv": "file_name,label\nutt1.wav,dog",
        "meta/classes.tsv": "path\tlabel\nutt1.wav\tdog\n",
        "durations.txt": "utt1 1.5\n",
        "run.log": f"2024-01-01 10:00 | INFO | {ONE}\n",
        "utt1.info.json": json.dumps({"id": "utt1", "title": ONE}),
        "utt1.description": ONE,
        "utt1.npy": b"\x93NUMPY\x01\x00a|b",
    }
    write(files := media("utt1.wav") | about)
    tar("all.tar", files)

    assert [source.text for root in ("in", "all.tar") for source in scanned(root)] == ["", ""]


def test_a_list_of_labels_does_not_stop_a_corpus_of_videos():
    write(media("a.mp4") | {"labels.csv": "a.mp4,abseiling\n"})

    assert [source.text for source in Corpus("in", "video").partitions()[0].scan().sources] == [""]


def test_the_stop_comes_before_anything_is_encoded(mtk, whispervq_checkpoint):
    write_wav("in/a.wav", 0.1), put("in/a.stm", ONE)

    found = mtk("whispervq", "tokenize", "in", "--out", "out", "--checkpoint", whispervq_checkpoint)

    assert (found.code, list(Path("out").rglob("*.parquet"))) == (2, [])


def test_a_part_of_a_sample_does_not_take_the_samples_text():
    tar("in/0.tar", media("talk.wav", "talk.part2.wav") | {"talk.txt": ONE})
    tar("pairs.tar", media("1.source.wav", "1.target.wav") | {"1.txt": ONE})

    assert texts_by_name() == {"0.tar/talk.part2.wav": "", "0.tar/talk.wav": ONE}
    with pytest.raises(InputError, match="--media-column"):
        scanned("pairs.tar")


@pytest.mark.parametrize(
    ("item", "channel", "expected"),
    [
        (cut(said("own", 0, 4), said("before", -2, 3), said("after", 3.95, 2)), "auto", ["own"]),
        (cut(said("own", 1, 1), said("after", 3.95, 2), said("outside", 5, 1)), "auto", ["own"]),
        (cut(said("left", 0, 1, channel=0), said("right", 1, 9, channel=1)), "auto", ["left"]),
        (cut(said("own", 0, 4), recording=recording(transforms=[{"name": "Resample"}])), "auto", ["own"]),
        *(
            (
                cut(
                    said("l", 0, 1, channel=0),
                    said("r", 1, 1, channel=1),
                    channel=[0, 1],
                    recording=recording(channels=(0, 1)),
                ),
                *case,
            )
            for case in [("auto", ["l r"]), (1, ["r"]), ("each", ["l", "r"])]
        ),
    ],
)
def test_a_cut_has_the_words_that_are_in_it(item, channel, expected):
    write(media("a.wav") | {"cuts.json": json.dumps([item], indent=2)})

    assert [source.text for source in scanned("in/cuts.json", channel=channel)] == expected


@pytest.mark.parametrize("root", ["in", "in/audio_{0..1}.tar"])
def test_nemos_tarred_set_has_its_offsets(root):
    for number in (0, 1):
        tar(f"in/audio_{number}.tar", media("_a.flac"))
    rows = [("_a.flac", 0, 0, ONE), ("_a-sub1.flac", 0, 2, TWO), ("_a.flac", 1, 0, "other")]
    jsonl(
        "in/m.json",
        [{"audio_filepath": p, "shard_id": s, "offset": o, "duration": 1, "text": t} for p, s, o, t in rows],
    )

    assert texts_by_name(root) == {
        "audio_0.tar/_a.flac#t=0,1": ONE,
        "audio_0.tar/_a.flac#t=2,3": TWO,
        "audio_1.tar/_a.flac#t=0,1": "other",
    }


def test_a_shar_shards_stamp_follows_its_own_cuts_alone():
    def add(number, text):
        jsonl(
            f"in/cuts.{number:06d}.jsonl.gz",
            [cut(said(text, 0, 9), start=0, duration=9, recording=recording("", "shar"))],
        )
        if not Path(name := f"in/recording.{number:06d}.tar").exists():
            tar(name, media("c.flac"))
        return [partition.stamp for partition in Corpus("in", "audio").partitions()]

    add(0, ONE)
    before, added, edited = add(1, "old"), add(2, "new"), add(1, TWO)

    assert added[:2] == before
    assert [old == new for old, new in zip(added, edited, strict=True)] == [True, False, True]
    assert [source.text for source in scanned()] == [ONE, TWO, "new"]


def test_a_clip_that_is_already_cut_is_taken_whole():
    write_wav("in/a.wav", 0.5), write_wav("in/b.wav", 2)
    put("in/metadata.csv", "file_name,start,end,text\na.wav,0.3,0.8,x\nb.wav,0.3,0.8,y\n")

    assert texts_by_name() == {"a.wav": "x", "b.wav#t=0.3,0.8": "y"}


def test_a_file_in_two_splits_is_held_out():
    write(media("a.wav", "b.wav") | {"all_train.txt": f"a|{ONE}\nb|{TWO}", "some_dev.txt": f"b|{TWO}"})

    for root in ("in", "in/*.txt"):
        assert [source.columns["split"] for source in scanned(root)] == ["train", "dev"]


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "tar"])
@pytest.mark.parametrize("times", [",", "1,2"], ids=["files", "segments"])
@pytest.mark.parametrize(
    "held_out",
    [
        {"test_list.txt": "w/b.wav\r\n"},
        {"lists/testset.txt": "b\n"},
        {"test.csv": "file,speaker\nw/b.wav,ann\n"},
        {"testlist01.txt": "w/b.wav 4\n"},
        {"train_test.csv": "file,subset\nw/b.wav,test\n", "train_val.csv": "file,is_train\nw/a.wav,1\n"},
        {"test-clean/manifest.json": lines({"audio_filepath": "../w/b.wav"})},
        {"test.jsonl": lines({"path": "w/b.wav"})},
        {"filelists/testList.txt": f"DUMMY/b.wav|{ONE}\n"},
    ],
)
def test_a_list_that_gives_no_text_still_gives_its_split(held_out, times, packed):
    rows = lines("file_name,start,end,text", f"w/a.wav,{times},{ONE}", f"w/b.wav,{times},{TWO}")
    files = media("w/a.wav", "w/b.wav") | {"metadata.csv": rows} | held_out
    tar("in/all.tar", files) if packed else write(files)

    assert [(source.text, source.columns.get("split")) for source in scanned()] == [(ONE, None), (TWO, "test")]


def test_lists_of_splits_beside_tars_hide_no_texts_and_ask_for_none():
    tar("in/train.tar", media("a.wav")), tar("in/test.tar", media("b.wav")), put("in/test.txt", "b.wav\n")
    assert list(texts_by_name().values()) == ["", ""]

    write({"train.txt": "a.wav\n", "metadata.csv": lines("file_name,text", f"a.wav,{ONE}", f"b.wav,{TWO}")})
    assert texts_by_name() == {"train.tar/a.wav": ONE, "test.tar/b.wav": TWO}


@pytest.mark.parametrize("folder", ["in", "in/shards"])
@pytest.mark.parametrize("held_out", ["test.txt", "test-0.txt", "testlist01.txt", "test_2024.txt"])
def test_a_list_of_a_split_serves_tars_that_have_their_own_manifests(folder, held_out):
    for n, text in enumerate([ONE, TWO]):
        tar(f"{folder}/audio_{n}.tar", media(f"u{n}.wav"))
        jsonl(f"{folder}/manifest_{n}.json", [{"audio_filepath": f"u{n}.wav", "text": text}])
    put(f"in/{held_out}", "u1.wav\n")

    assert [(source.text, source.columns.get("split")) for source in scanned()] == [(ONE, None), (TWO, "test")]


def test_tars_that_each_have_a_manifest_of_a_split_may_repeat_their_keys():
    for n, (split, text) in enumerate([("train", ONE), ("test", TWO)]):
        tar(f"in/audio_{n}.tar", media("u.wav"))
        jsonl(f"in/{split}_{n}.json", [{"audio_filepath": "u.wav", "text": text}])

    assert [(source.text, source.columns["split"]) for source in scanned()] == [(ONE, "train"), (TWO, "test")]


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "tar"])
def test_texts_of_audio_files_do_not_stop_a_corpus_of_videos(packed):
    files = media("v.mp4", "a.wav") | {"metadata.csv": lines("file_name,text", f"a.wav,{ONE}")}
    tar("in/all.tar", files) if packed else write(files | {"l.txt": f"a|{ONE}"})

    (partition,) = Corpus("in", "video").chosen_partitions()

    assert [(source.text, source.error) for source in partition.scan(None).sources] == [("", None)]


def test_a_segment_has_the_cues_that_are_heard_in_it_and_may_not_cut_through_one():
    cues = "0:0:0.9 --> 0:0:3.1\none\n\n0:0:3.9 --> 0:0:9.0\ntwo\n"
    spans = lines("file_name,start,end", "a.wav,1,4", "a.wav,4,9", "a.wav,6,9")
    write(media("a.wav") | {"a.srt": cues, "metadata.csv": spans})

    first, second, sliced = scanned()

    assert (first.text, second.text, sliced.text) == ("one", "two", "")
    assert "cuts through the cue 'two'" in str(sliced.error)


def test_a_split_column_in_any_case_wins_over_the_manifests_name():
    write(media("a.wav") | {"train_test.csv": "path,Split\na.wav,train\n"})

    assert [source.columns for source in scanned()] == [{"Split": "train"}]


def test_one_unclear_list_among_clear_ones_stops_the_run():
    write(media("a.wav", "b.wav", "c.wav") | {"train.txt": f"a|{ONE}|0\nb|{TWO}|0\n", "val.txt": "c|Yes.|0\n"})

    with pytest.raises(InputError, match=r"val\.txt: does not show which cell is the text"):
        scanned()
    assert list(texts_by_name(text_column="column2").values()) == [ONE, TWO, "Yes."]


def test_samples_in_an_arrow_file_become_audio_with_the_same_values():
    samples = np.random.default_rng(0).uniform(-1, 1, (2, 50)).astype("float32")
    rows = pa.Table.from_pylist([{"audio": {"array": samples.tolist(), "sampling_rate": 8000}, "text": ONE}])
    with pa.ipc.new_stream("0.arrow", rows.schema) as file:
        file.write(rows)

    (source,) = scanned("0.arrow")

    (data,) = map(b"".join, extract(source.files[0], [source.member]))
    found, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    assert (source.text, rate, found.T.tolist()) == (ONE, 8000, samples.tolist())


@pytest.mark.parametrize("column", [{"file_name": ["w/a.wav"]}, {"audio": [{"bytes": None, "path": "w/a.wav"}]}])
def test_parquet_with_paths_gives_loose_media_their_texts(column):
    write(media("w/a.wav"))
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()}) if "audio" in column else pa.string()
    pq.write_table(
        pa.table({name: pa.array(cells, kind) for name, cells in column.items()} | {"text": [ONE]}),
        "in/metadata.parquet",
    )

    assert texts_by_name() == texts_by_name("in/metadata.parquet") == {"w/a.wav": ONE}


@pytest.mark.parametrize(
    ("column", "cells", "values"),
    [
        ("label", "2 2.5", ["2", "2.5"]),
        ("x", "1.10 2", ["1.10", "2"]),
        ("x", "1.10 2.25", [1.1, 2.25]),
        ("label", "1 2", [1, 2]),
    ],
)
def test_a_label_keeps_its_spelling(column, cells, values):
    write(media("a.wav", "b.wav") | {"m.csv": "path,{}\na.wav,{}\nb.wav,{}\n".format(column, *cells.split())})

    assert [source.columns[column] for source in scanned("in/m.csv")] == values


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{0..9}.tar", "9 of the 10 files that it names are missing"),
        ("{0..9999}{0..9999}.tar", "over 1,000,000 names"),
        ("blank.csv.gz", "over 99 blank lines"),
        ("big.jsonl.gz", "over the limit of"),
        ("0.tar", "over the limit of"),
    ],
)
def test_missing_shards_and_inputs_past_a_limit_are_refused(source, cause, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_BLANK_LINES", 99), monkeypatch.setattr(texts, "SPARE_BYTES", 1000)
    record = json.dumps({"path": "a.wav", "x": "x" * 200_000})
    tar("0.tar", {"a.wav": "audio", "a.json": record}), jsonl("big.jsonl.gz", [record])
    put("blank.csv.gz", gzip.compress(b"\n" * 100))

    with pytest.raises(InputError, match=cause):
        scanned(source)


def test_a_row_that_fits_members_of_two_tars_is_not_published(run):
    for seed, name in enumerate("ab"):
        tar(f"in/{name}.tar", {"0.wav": write_wav("one.wav", 0.1, seed=seed).read_bytes()})
    jsonl("in/all.jsonl", [{"audio_filepath": "0.wav", "text": ONE}])

    with pytest.raises(InputError, match=r"fits both a\.tar/0\.wav and b\.tar/0\.wav"):
        run("in")


def test_an_unreadable_shard_weighs_as_much_as_the_others(run):
    tar("in/a.tar", dict.fromkeys((f"{n}.wav" for n in range(20)), write_wav("one.wav", 0.1).read_bytes()))
    put("in/b.tar", "not downloaded")

    with pytest.raises(CheckFailed, match="50% of the sources"):
        run("in", max_rejected_share=0.1)
