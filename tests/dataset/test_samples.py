"""A sample is right by default: its text is what is said in it, its split does not leak, and it leaks no path."""

import json
import random
import shutil
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mtk_assets
from mtk_assets.dataset.export import build
from mtk_assets.dataset.format import STAND_IN_FILE, split_of
from mtk_assets.errors import InputError
from mtk_assets.sources import partitions
from mtk_assets.sources.splits import split_in_path
from mtk_assets.tables.format import Stored
from mtk_assets.tables.table import Table, manifest_name
from tests.support.corpora import Planned, put, stored, tokenize


def exported(*tables, **settings):
    """The rows of a Parquet export, each with the split of its shard as `in`."""
    mtk_assets.export(list(tables or ["media-speech"]), "out", **{"format": "parquet", "val_share": 0} | settings)
    shards = Path("out").glob("*.parquet")
    rows = [row | {"in": split_of(shard.name)} for shard in shards for row in pq.read_table(shard).to_pylist()]
    return sorted(rows, key=lambda row: (row["source"], row["start"]))


def splits(*tables, **settings):
    return {row["source"]: row["in"] for row in exported(*tables, **settings)}


def recordings(*names, speech=4, text=None):
    for name in names:
        put(f"media/{name}", speech=speech, seed=name)
        if text:
            Path("media", name).with_suffix(".txt").write_text(text)


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_cues(path, cues):
    def time(seconds):
        return f"00:{int(seconds // 60):02d}:{seconds % 60:06.3f}"

    Path(path).write_text("".join(f"1\n{time(start)} --> {time(end)}\n{text}\n\n" for start, end, text in cues))


def plan_segments(monkeypatch):
    """Give each segment 50 ids of its own."""
    whole = Planned.plan

    def plan(self, source):
        return whole(self, source) | ({"speech": 50, "seed": list(source.media.encode())} if source.span else {})

    monkeypatch.setattr(Planned, "plan", plan)


def write_segments(path, file):
    segments = [{"audio_filepath": file, "offset": n, "duration": 2, "text": f"at {n}"} for n in range(12)]
    write_lines(path, segments)


def rewrite_in_format_2(table):
    """mtk 0.2 stored neither the digest of a segment's file nor the reason why a text could not be read."""
    manifest = table.manifest()
    folder, sources = Path(table.store.path(manifest.folder)), table.sources(manifest)
    shutil.rmtree(folder / "sources.parquet")
    pq.write_table(sources.select(range(8)), folder / "sources.parquet")
    pq.write_table(sources.select(["source", "text", "cues", "columns", "media"]), folder / "records.parquet")
    parts = [path.name for path in (folder / "rows").iterdir()]
    files = {name: Stored.of((folder / name).read_bytes()).model_dump() for name in ("records.parquet",)}
    fields = manifest.model_dump(mode="json", exclude={"partitions", "with_text", "with_text_fault"})
    fields |= {"format_version": 2, "parts": parts, "row_sums": dict.fromkeys(parts, "0"), "files": files}
    table.store.write(manifest_name(manifest.version), json.dumps(fields).encode())


def test_a_transcribed_utterance_stays_whole():
    recordings("long.wav", speech=3000, text="all of it")
    recordings("bare.wav", speech=3000)
    tokenize("media", ["speech"])

    lengths = [(row["text"], len(row["speech_ids"])) for row in exported()]

    assert lengths == [("", 1918), ("", 1082), ("all of it", 3000)]


def test_an_utterance_over_max_tokens_is_left_out_up_to_a_tenth(caplog):
    recordings(*(f"{n}.wav" for n in range(9)), text="short")
    recordings("long.wav", speech=99, text="long")
    tokenize("media", ["speech"])

    assert len(exported(max_tokens=101)) == 10
    assert [row["text"] for row in exported(max_tokens=100)] == ["short"] * 9
    assert "they exceed max_tokens: 1 sample" in caplog.text
    with pytest.raises(InputError, match="1 of 9 utterances have over 100 tokens"):
        exported(max_tokens=100, where="source != '0.wav'")


def test_a_sample_with_no_text_is_left_out_where_text_is_expected():
    recordings("bare.wav")
    tokenize("media", ["speech"])
    assert len(exported()) == 1
    with pytest.raises(InputError, match=r"names \{text\}, but no sample has one"):
        exported(template="{audio}{text}")

    recordings("0.wav", text="words")
    tokenize("media", ["speech"])
    assert (len(exported()), list(splits(template="{audio}{text}"))) == (2, ["0.wav"])

    recordings(*(f"{n}.wav" for n in range(9)), text="words")
    tokenize("media", ["speech"])
    assert ([row["text"] for row in exported()], len(exported(template="{audio}"))) == (["words"] * 9, 10)


def test_recordings_whose_list_of_transcripts_cannot_be_read_are_never_exported_with_no_text():
    recordings("ann/a.wav", "ann/b.wav", "ann/c.wav", text="words")
    recordings("bob/utt1.wav")
    Path("media/bob/transcripts.txt").write_bytes("utt1 we met at the café again\n".encode("latin-1"))

    with pytest.raises(InputError, match=r"transcripts\.txt.*1 of 4 sources.*--allow-missing-text"):
        tokenize("media", ["speech"])

    recordings(*(f"ann/{n}.wav" for n in range(6)), text="words")
    tokenize("media", ["speech"])
    assert [row["text"] for row in exported()] == ["words"] * 9


def test_a_video_is_cut_between_cues_on_its_own_clock():
    put("media/a.mp4", chunks=9, video_start=5.0)  # three chunks, or 0.8 s, fit a sample
    write_cues("media/a.srt", [(0, 0.5, "one"), (0.6, 1.05, "two"), (1.05, 1.8, "three"), (59, 60, "late")])
    tokenize("media", ["video"])

    rows = exported("media-video", max_tokens=30)

    assert [(row["text"], len(row["video_ids"]) // 8) for row in rows] == [
        ("one", 2),
        ("two", 2),
        ("three", 3),
        ("", 2),
    ]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        ([(2, 9, "two"), (9, 12, "late")], [("one", 2.0)]),
        ([(3.8, 9, "more than can be said")], [("one", 3.8)]),
        ([(2, 30, "two")], [("one two", 4.0)]),
    ],
)
def test_a_cue_whose_words_the_end_cuts_off_is_in_no_sample(cues, expected):
    recordings("a.wav", speech=100)
    write_cues("media/a.srt", [(0, 1, "one"), *cues])
    tokenize("media", ["speech"])

    assert [(row["text"], row["end"]) for row in exported()] == expected


def test_a_cue_with_no_length_is_not_parted_from_what_follows_it():
    recordings("a.wav", speech=100)
    write_cues("media/a.srt", [(0, 1, "one"), (1.8, 1.8, "two"), (3, 4, "three")])
    tokenize("media", ["speech"])

    assert [(row["text"], row["end"]) for row in exported(max_tokens=52)] == [("one", 1.8), ("two", 3), ("three", 4)]


def test_a_source_whose_cues_all_start_after_its_end_is_left_out_and_counted():
    for name, start in {"a": 0, "late": 600}.items():
        put(f"media/{name}.mp4", chunks=3)
        write_cues(f"media/{name}.srt", [(start, start + 0.5, "words")])
    tokenize("media", ["video"])

    assert [(row["source"], row["text"]) for row in exported("media-video")] == [("a.mp4", "words")]
    assert mtk_assets.export("media-video", "out", format="parquet", val_share=0)["samples_without_text"] == 1
    assert len(exported("media-video", text=False)) == 2


@pytest.mark.parametrize(
    ("column", "file", "samples"), [("text", "a.mp4", 2), ("text", "a.wav", 1), ("transcript", "a.mp4", 1)]
)
def test_only_a_caption_is_repeated(column, file, samples):
    put("media/a.mp4", chunks=150)
    put("media/a.wav", speech=1000)
    write_lines("media/metadata.jsonl", [{"file_name": file, column: "words"}])
    tokenize("media")

    assert [row["text"] for row in exported("media-video", "media-speech")] == ["words"] * samples


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("data/test-00000-of-00001.parquet/7", "test"),
        ("LibriSpeech/dev-clean/84/1.flac", "val"),
        ("TIMIT/TEST/DR1/SA1.WAV", "test"),
        ("training_data/eval2/a.wav", "test"),
        ("train/test_tone.wav", "train"),
        ("clips/valid_003.wav", "val"),
        ("Test Set/a.wav", "test"),
        ("devset/a.wav", "val"),
        ("TEST_NET/a.wav", "test"),
        ("Test-01.tar.gz/a.wav", "test"),
        ("Dev Patel/Train Station/a.wav", None),
        ("contest/device/Val Kilmer.wav", None),
    ],
)
def test_a_name_gives_a_split(path, split):
    assert split_in_path(path) == split


def test_a_corpus_keeps_its_splits_and_a_copy_in_two_is_held_out(caplog):
    recordings(*(f"train/{n}.wav" for n in range(12)), "test/a.wav")
    put("media/z-test/copy.wav", speech=4, seed="train/0.wav")
    tokenize("media", ["speech"])

    found = splits(val_share=0.5)

    assert {name for name in found if found[name] == "test"} == {"test/a.wav", "train/0.wav"}
    assert set(found.values()) == {"train", "val", "test"}  # it has no val of its own
    assert "val or test: 1 source." in caplog.text
    assert set(splits(corpus_splits=False).values()) == {"train"}
    recordings("dev-clean/b.wav")
    tokenize("media", ["speech"])
    assert [name for name, split in splits(val_share=0.5).items() if split == "val"] == ["dev-clean/b.wav"]
    assert "val" in splits(val_share=0.5, where="source LIKE 'train/%'").values()


def test_a_source_that_two_manifests_list_is_held_out():
    recordings("a.wav", "b.wav", "c.wav", "d.wav")
    write_lines("media/a-train.jsonl", [{"audio_filepath": f"{name}.wav", "text": name} for name in "abc"])
    write_lines("media/b-test.jsonl", [{"audio_filepath": f"{name}.wav", "text": name} for name in "cd"])
    expected = {"a.wav": "train", "b.wav": "train", "c.wav": "test", "d.wav": "test"}

    assert splits(tokenize("media", ["speech"])["speech"].store.location) == expected
    Path("media/b-test.jsonl").rename("media/b.jsonl")
    write_lines("media/b.jsonl", [{"audio_filepath": f"{n}.wav", "text": n, "split": "test-clean"} for n in "cd"])
    assert splits(tokenize("media/*.jsonl", ["speech"])["speech"].store.location) == expected


@pytest.mark.parametrize("old", [["segments", "media"], ["segments"], ["media"], []])
def test_a_recording_and_its_segments_share_a_split_in_tables_of_any_format(monkeypatch, old):
    plan_segments(monkeypatch)
    recordings("talk.wav", text="all of it")
    write_segments("media/test.jsonl", "talk.wav")
    tokenize("media/test.jsonl", ["speech"])
    Path("media/test.jsonl-speech").rename("segments-speech")
    Path("media/test.jsonl").unlink()
    tables = {"segments": Table("segments-speech"), "media": tokenize("media", ["speech"])["speech"]}
    for name in old:
        rewrite_in_format_2(tables[name])

    for val_share in (0.1, 0.5, 0.9):
        found = splits("segments-speech", "media-speech", val_share=val_share)
        assert (len(found), set(found.values())) == (13, {"test"})


def test_a_video_shares_the_split_of_the_segments_of_its_audio_file(monkeypatch):
    plan_segments(monkeypatch)
    put("media/talk.mp4", chunks=1)
    tokenize("media", ["video"])
    recordings("talk.wav")
    write_lines("media/metadata.jsonl", [{"file_name": "talk.wav", "start": 1, "end": 3, "text": "a", "split": "test"}])
    tokenize("media", ["speech"])

    assert splits("media-video", "media-speech") == {"talk.mp4": "test", "talk.wav#t=1,3": "test"}


def test_a_text_that_mtk_0_2_could_not_read_is_not_exported_as_no_text():
    recordings("a.wav", "b.wav", "c.wav", text="words")
    Path("media/c.txt").write_bytes("café".encode("latin-1"))
    rewrite_in_format_2(tokenize("media", ["speech"])["speech"])

    with pytest.raises(InputError, match=r"media-speech: was made by mtk 0\.2.* 1 of its 3 sources.*Tokenize"):
        exported()
    assert list(splits(template="{text}{audio}")) == list(splits(where="text <> ''")) == ["a.wav", "b.wav"]
    assert len(exported(text=False)) == 3


def test_tables_of_two_splits_keep_them():
    for root in ("train-clean", "dev-clean"):
        put(f"{root}/{root[0]}.wav", speech=4)
        tokenize(root, ["speech"])

    assert splits("train-clean-speech", "dev-clean-speech") == {"t.wav": "train", "d.wav": "val"}
    assert splits("dev-clean-speech") == {"d.wav": "train"}


def test_splits_that_cannot_be_kept_stop_the_export_and_name_the_flag():
    recordings("test/a.wav", "b.wav")
    write_lines("media/metadata.jsonl", [{"file_name": "b.wav", "text": "b", "Split": "holdout"}])
    tokenize("media", ["speech"])

    with pytest.raises(InputError, match=r"b\.wav: has the split 'holdout'.*--no-corpus-splits"):
        splits()
    assert splits(where="split IS NULL") == {"test/a.wav": "test"}


def test_audio_whose_copies_have_different_transcripts_is_left_out_and_counted():
    for name, text in {"a": "Yes.", "a2": "No.", "b": "Well, yes.", "b2": "well yes"}.items():
        put(f"media/{name}.wav", speech=4, seed=name[0])
        Path(f"media/{name}.txt").write_text(text)
    tokenize("media", ["speech"])

    assert [row["text"] for row in exported()] == ["Well, yes."]
    assert mtk_assets.export("media-speech", "out", val_share=0, format="parquet")["texts_in_conflict"] == 1
    assert len(exported(text=False)) == 2


def test_a_transcript_that_differs_between_two_tables_of_one_recording_is_left_out():
    recordings("a.wav", "b.wav", text="as it was")
    tokenize("media", ["speech"])
    Path("media/a.txt").write_text("corrected")
    tokenize("media", ["mimi"])

    assert [row["source"] for row in exported("media-speech", "media-mimi")] == ["b.wav"]


def test_of_copies_of_a_video_the_one_beside_the_audio_gives_the_text():
    for name in "ab":
        put(f"media/{name}.mp4", chunks=1, seed="same")
        Path(f"media/{name}.txt").write_text(f"text {name}")
    recordings("b.wav")
    tokenize("media")

    assert [row["text"] for row in exported("media-video", "media-speech")] == ["text b"]


def test_an_empty_val_is_told_what_fills_it(caplog):
    recordings(*(f"{speaker}/{n}.wav" for speaker in "abc" for n in range(3)))
    tokenize("media", ["speech"])
    group_by = "split_part(source, '/', 1)"

    assert set(splits(group_by=group_by, val_share=0.001).values()) == {"train"}

    share = float(caplog.text.split("--val-share ")[1].split()[0])
    held = [name for name, split in splits(group_by=group_by, val_share=share).items() if split == "val"]
    assert (len(held), len({name[0] for name in held})) == (3, 1)


def test_no_row_holds_an_absolute_path(tmp_path):
    recordings("in/a.wav")
    put("elsewhere/wavs/b.wav", speech=4)
    paths = [str(tmp_path / name) for name in ("media/in/a.wav", "elsewhere/wavs/b.wav")]
    rows = [{"audio_filepath": path, "text": "/a/b.c", "was": {"at": [path]}, "ipa": "/ðə/"} for path in paths]
    write_lines("media/list.jsonl", rows)
    table = tokenize("media/list.jsonl", ["speech"])["speech"].store.location

    rows = exported(table, template="{was}{text}{audio}")

    assert [(row["source"], row["text"], row["ipa"]) for row in rows] == [
        (name, "/a/b.c", "/ðə/") for name in ("in/a.wav", "wavs/b.wav")
    ]
    assert str(tmp_path) not in repr(rows)


@pytest.mark.parametrize("format", ["energon", "megatron", "parquet"])
def test_every_format_marks_stand_in_ids(format):
    recordings("a.wav")
    tokenize("media", ["speech"])

    rows = exported(format=format)

    assert "stand-in weights" in Path("out", STAND_IN_FILE).read_text()
    rows += [json.loads(parts["json"]) for parts in stored("out").values()]
    assert [row["stand_in"] for row in rows] == ([] if format == "megatron" else [True])


def test_a_column_fills_a_template_as_it_was_meant():
    recordings("a.wav", "b.wav")
    rows = [{"file_name": "a.wav", "text": "a", "take": 2.0}, {"file_name": "b.wav", "text": "b", "Take": 2.5}]
    write_lines("media/metadata.jsonl", rows)
    tokenize("media", ["speech"])

    assert [row["spelled"].split(":")[0] for row in exported(template="{take}:{audio}")] == ["2", "2.5"]


def test_a_deeply_nested_cell_is_text_and_past_the_limit_its_row_is_named():
    def with_depth(depth):
        Path("media/metadata.jsonl").write_text(
            f'{{"file_name": "a.wav", "text": "a", "x": {"[" * depth}{"]" * depth}}}'
        )
        tokenize("media", ["speech"])
        return exported()

    recordings("a.wav")

    assert with_depth(400)[0]["x"] == "[" * 400 + "]" * 400
    with pytest.raises(InputError, match=r"a\.wav: has a column that is nested over 500"):
        with_depth(600)


@pytest.mark.parametrize("settings", [{"where": "acent = 1"}, {"group_by": "acent"}, {"template": "{acent}{media}"}])
def test_a_mistyped_column_does_not_wait_for_the_device(monkeypatch, settings):
    recordings("a.wav")
    tokenize("media", ["speech"])
    monkeypatch.setattr(build, "device_lock", lambda *_: pytest.fail("it waited"))

    with pytest.raises(InputError, match=r"is no column|is not one of"):
        exported(**settings)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_every_text_is_beside_its_own_audio_and_no_recording_is_in_two_splits(monkeypatch, seed):
    """Recordings are whole, cut into segments or subtitled. They have copies, speakers and listed splits."""
    draw, rows, recording_of, cues_of = random.Random(seed), [], {}, {}
    monkeypatch.setattr(partitions, "GROUP_SOURCES", 4)
    plan_segments(monkeypatch)
    for n in range(24):
        number = draw.randrange(16)  # a second file of one number is a copy
        name = f"{draw.choice(['train', 'train', 'other', 'other', 'test'])}/{n}.wav"
        put(f"media/{name}", speech=[2500, 40, 6000][number % 3], seed=f"recording {number}")
        recording_of[name] = number
        if number % 3 == 0:
            rows.append({"file_name": name, "text": f"all of {number}", "speaker": draw.randrange(40)})
        elif number % 3 == 1:
            for start in draw.sample(range(9), 3):
                own = {"text": f"{number} at {start}", "offset": start, "duration": 2, "speaker": draw.randrange(40)}
                rows.append({"file_name": name, **own})
        else:
            lots, end, cues = random.Random(number), 0.0, []
            while end < 220:
                start = round(max(end + lots.choice([0, 0, 0.013, 3, -0.5]), 0), 3)
                cues.append((start, end := round(start + lots.uniform(1, 9), 3), f"cue{len(cues)}"))
            write_cues(Path("media", name).with_suffix(".srt"), cues_of.setdefault(number, cues))
    write_lines("media/metadata.jsonl", rows)
    ids = mtk_assets.read_table(tokenize("media", ["speech"])["speech"].store.location).groupby("source").ids
    grouping = {"group_by": "speaker // 2", "corpus_splits": False} if seed % 2 else {}

    samples = exported(val_share=0.4, **grouping)

    places, heard = defaultdict(set), defaultdict(list)
    for sample in samples:
        number = recording_of[sample["source"].split("#")[0]]
        places[number].add(sample["in"])
        if grouping and sample["speaker"] is not None:
            places["speakers", sample["speaker"] // 2].add(sample["in"])
        whole = [each for row in ids.get_group(sample["source"]) for each in row]
        assert sample["speech_ids"] == whole[round(25 * sample["start"]) : round(25 * sample["end"])]
        if number in cues_of:
            low, high = sample["start"] - 0.021, sample["end"] + 0.021  # half a frame
            inside = [text for start, end, text in cues_of[number] if low <= start and end <= high]
            assert sample["text"].split() == inside
            heard[number] += inside
        else:
            start = sample["source"].partition("#t=")[2].split(",")[0]
            assert (sample["text"], sample["speech_ids"]) == (
                f"{number} at {start}" if start else f"all of {number}",
                whole,
            )
    assert heard == {number: [text for *_, text in cues] for number, cues in cues_of.items()}
    assert {len(found) for found in places.values()} == {1}
    assert set(recording_of.values()) <= set(places)
    tested = {number for name, number in recording_of.items() if name.startswith("test/") and not grouping}
    assert {key for key, found in places.items() if found == {"test"}} == tested
