import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import mtk_assets
from mtk_assets import InputError
from mtk_assets.samples import SAMPLES
from mtk_assets.segmenting import cutting
from mtk_assets.segmenting.manifest import Manifest
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.source import ReadOptions
from tests.support.talks import RATE, talk, write_talk
from tests.support.weights import GOLDENS

CLIPS = Path("clips.jsonl")


def cut(sources="raw", out=CLIPS, **settings):
    return mtk_assets.segment(sources, out, asr="none", **settings)


def rows(path=CLIPS):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def sources_of(manifest=CLIPS, **options):
    (partition,) = Corpus(manifest, "audio", ReadOptions(**options)).partitions()
    return partition.scan().sources


@pytest.mark.slow
def test_tokenize_takes_the_manifest_with_no_flag(mtk, whispervq_checkpoint):
    sentences = write_talk("raw/é a.wav")
    write_call("raw/call.wav")

    cutting = mtk("segment", "raw", "--out", CLIPS, "--asr", "none")
    tokenizing = mtk("whispervq", "tokenize", CLIPS, "--out", "tokens", "--checkpoint", whispervq_checkpoint)

    assert (cutting.code, json.loads(cutting.out)["clips"], tokenizing.code) == (0, 4, 0)
    assert list(mtk_assets.read_sources("tokens").channel) == ["mix", "mix", "0", "0"]
    table = mtk_assets.read_table("tokens")
    table = table[~table.source.str.contains("call")].sort_values("start")
    for row, sentence in zip(table.itertuples(), sentences, strict=True):
        assert row.source.startswith("raw/é a.wav#t=")
        assert (row.start, row.start + row.duration) == pytest.approx(sentence[:2], abs=0.5)


def test_a_second_run_cuts_only_new_recordings_and_keeps_corrections(monkeypatch):
    write_talk("raw/b.wav")
    cut()
    corrected = "\ufeff" + json.dumps(rows()[0] | {"text": "Corrected.", "duration": 3})  # and the other row deleted
    CLIPS.write_text(corrected)
    write_talk("raw/a.wav", [1], seed=1)

    report = cut()
    monkeypatch.delattr(cutting, "listen")

    assert (report["new"], report["reused"], report["clips"]) == (1, 1, 2)
    assert CLIPS.read_text().splitlines()[0] == corrected
    assert cut() == report | {"new": 0, "reused": 2}


def test_a_manifest_can_lie_among_its_recordings_and_move_with_them_without_its_log():
    write_talk("raw/a.wav")
    cut(out="raw/clips.jsonl")
    assert cut(out="raw/clips.jsonl")["reused"] == 1
    shutil.copytree("raw", "moved", ignore=shutil.ignore_patterns(".*"))

    assert cut("moved", "moved/clips.jsonl")["new"] == 0
    assert [source.location for source in sources_of("moved/clips.jsonl")] == [str(Path("moved/a.wav").absolute())] * 2


@pytest.mark.parametrize("out", ["raw/clips.jsonl", "raw/other.jsonl"])
def test_transcribed_clips_among_the_recordings_are_not_taken_for_recordings(out):
    write_talk("raw/a.wav")
    cut(out="raw/clips.jsonl")
    first = Path("raw/clips.jsonl")
    first.write_text(json.dumps(rows(first)[0] | {"text": "He was not an ill-disposed young man."}))
    write_talk("raw/b.wav", [1], seed=1)

    report = cut(out=out)

    assert (report["new"] + report["reused"], report["clips"]) == (2, 2 if out == "raw/clips.jsonl" else 3)


def test_transcripts_that_cannot_be_read_do_not_stop_it():
    write_talk("raw/a.wav")
    Path("raw/a.TextGrid").write_text('text = "He was not an ill-disposed young man."')

    assert cut()["clips"] == 2


def test_it_shows_progress_while_it_looks_for_speech(monkeypatch, caplog):
    write_talk("raw/a.wav", [30], seed=1)
    monkeypatch.setattr("mtk_assets.segmenting.run.LOG_EVERY_SECONDS", 0)

    with caplog.at_level("INFO", "mtk_assets"):
        cut()

    assert "Finding speech in a.wav, at 00:16" in caplog.text


def test_a_deleted_row_does_not_return_when_its_recording_changes():
    write_talk("raw/a.wav")
    cut()
    CLIPS.write_text(corrected := CLIPS.read_text().splitlines()[0])
    write_talk("raw/a.wav", snr_db=30)

    with pytest.raises(InputError, match=r"corrected rows of raw/a\.wav, which has changed"):
        cut()
    assert CLIPS.read_text() == corrected
    CLIPS.write_text("")
    assert cut()["clips"] == 2


def test_a_changed_recording_is_cut_again_unless_its_rows_were_corrected():
    write_talk("raw/a.wav")
    write_talk("raw/b.wav", [1], seed=1)
    cut()
    write_talk("raw/a.wav", [3], seed=1)

    assert cut()["new"] == 1
    assert [(row["audio_filepath"], round(row["offset"])) for row in rows()] == [("raw/b.wav", 1), ("raw/a.wav", 3)]

    CLIPS.write_text(corrected := CLIPS.read_text().replace('"asr"', '"text": "Corrected.", "asr"'))
    write_talk("raw/a.wav", [2], seed=1)
    with pytest.raises(InputError, match=r"corrected rows of raw/a\.wav, which has changed"):
        cut()
    assert CLIPS.read_text() == corrected


def test_other_settings_are_refused_until_the_manifest_is_deleted():
    write_talk("raw/a.wav", [1], seed=1)
    cut()

    with pytest.raises(InputError, match=r"has raw/a\.wav with max_seconds = 30\.0, and this run has 10\.0"):
        cut(max_seconds=10)
    CLIPS.unlink()
    assert cut(max_seconds=10)["new"] == 1


@pytest.mark.parametrize("written", [0, 30, None])
def test_a_run_that_is_killed_while_it_appends_loses_and_repeats_no_row(written, monkeypatch):
    write_talk("raw/a.wav")
    log = Manifest._log

    def killed(self, *entries):
        if any("counts" in entry for entry in entries):
            raise KeyboardInterrupt
        log(self, *entries)

    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "_log", killed)
        with pytest.raises(KeyboardInterrupt):
            cut()
    whole = CLIPS.read_bytes()
    CLIPS.write_bytes(whole[:written])
    with open(".clips.jsonl.mtk/log.jsonl", "a") as file:
        file.write('{"file": "raw/a')

    assert cut()["clips"] == cut()["clips"] == 2
    assert CLIPS.read_bytes() == whole


def test_a_log_in_format_1_is_still_read():
    shutil.copy(SAMPLES / "speech/austen-0880.wav", "talk.wav")
    shutil.copytree(GOLDENS / "segment-log-1", ".clips.jsonl.mtk")
    CLIPS.touch()  # its one row was deleted

    report = cut("talk.wav")

    assert (report["reused"], report["clip_seconds"], rows()) == (1, 3.0, [])


def write_call(path="call.wav", second_starts=4, second_gain=1, leak=0):
    (left, _), (right, _) = talk([0.5], 60, seed=1), talk([second_starts], 60, seed=3)
    voices = np.stack([np.pad(left, (0, len(right) - len(left))), second_gain * right], axis=1)
    soundfile.write(path, voices + leak * voices[:, ::-1], RATE)


@pytest.mark.parametrize(
    ("second_starts", "second_gain", "leak"),
    [(4, 1, 0), (3.7, 1, 0.2), (4, 1, 0.03), (0.6, 0.05, 0)],
    ids=["apart", "loud crosstalk", "faint crosstalk", "a faint speaker who talks at the same time"],
)
def test_each_channel_of_a_call_is_a_speaker(second_starts, second_gain, leak):
    write_call("call.wav", second_starts, second_gain, leak)

    report = cut("call.wav", channel="each")

    assert list(report["left_out"]) == (["crosstalk"] if leak else [])
    assert [(source.channel, source.columns["speaker"], round(source.span.offset)) for source in sources_of()] == [
        (0, "call.wav#channel=0", 0),
        (1, "call.wav#channel=1", round(second_starts - 0.3)),
    ]


@pytest.mark.parametrize(("given", "heard"), [(None, ["mix", "mix"]), (1, [1])])
def test_the_manifest_names_the_channel_that_was_heard(given, heard):
    write_call()

    cut("call.wav", channel=given)

    assert [source.channel for source in sources_of(channel="auto")] == heard


def test_a_channel_column_that_is_no_audio_channel_is_only_a_column():
    write_call()
    lines = ["path,offset,duration,channel", "call.wav,,,News", "call.wav,1,1,40321", "call.wav,2,1,1"]
    Path("list.csv").write_text("\n".join(lines))

    assert [source.channel for source in sources_of("list.csv")] == [0, 0, 1]


def test_clips_of_a_listed_segment_keep_the_files_times_and_the_rows_columns():
    _, second = write_talk("a.wav")
    Path("list.csv").write_text("file,start,end,speaker,text\na.wav,7.5,11.5,Ann,All of it.\n")

    cut("list.csv")

    (row,) = rows()
    assert row.keys() == {"audio_filepath", "offset", "duration", "channel", "asr", "speaker"}
    assert (row["offset"], row["speaker"]) == (pytest.approx(second.start - 0.3, abs=0.1), "Ann")


def test_a_damaged_recording_is_rejected_whole_and_the_others_are_cut(mtk):
    write_talk("raw/a.flac")
    Path("raw/a.flac").write_bytes(Path("raw/a.flac").read_bytes()[:-20_000])
    write_talk("raw/b.wav", [1], seed=1)

    result = mtk("segment", "raw", "--out", CLIPS, "--asr", "none")

    assert (result.code, json.loads(result.out)["rejected"]) == (1, 1)
    assert "Rejected a.flac: is cut off" in result.err
    assert [row["audio_filepath"] for row in rows()] == ["raw/b.wav"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("raw.tar --out clips.jsonl", "raw.tar: is a shard, and a manifest cannot point into one"),
        ("raw --out raw/a.wav", "cannot be the manifest"),
        ("raw --out mine.jsonl", "mine.jsonl: has rows that `mtk segment` did not write"),
        ("raw --out broken.jsonl", "broken.jsonl: line 1 is not a clip's row"),
        ("mine.jsonl --out mine.jsonl", "is also the list of recordings"),
        ("raw --out clips.jsonl --max-seconds 40", "max_seconds can be over 30 only with"),
        ("raw --out clips.jsonl --min-seconds 30", "must be less than max_seconds"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, mtk):
    write_talk("raw/a.wav", [1], seed=1)
    with tarfile.open("raw.tar", "w") as tar:
        tar.add("raw")
    Path("mine.jsonl").write_text('{"audio_filepath": "raw/a.wav"}\n')
    Path("broken.jsonl").write_text('{"text": "He said "no"."}\n')

    result = mtk("segment", *arguments.split())

    assert (result.code, message in result.err) == (2, True)
