"""Shards are the unit of work."""

import json
import random
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mtk_assets import InputError, read_rejects, read_sources, read_table
from mtk_assets.core import digests
from mtk_assets.core.store import Store
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.layouts import parquet
from mtk_assets.sources.layouts import tar as tar_layout
from mtk_assets.sources.partitions import Partition, Share
from tests.support.clips import cut_off, numbered, write_video, write_wav
from tests.support.layouts import put, scanned, tar, write_layout
from tests.support.tokenizers import ids_by_source


def shard(number, count=2, name="in/{}.tar", mode="w"):
    members = {}
    for key in reversed(range(count)):
        members[f"{key}.wav"] = write_wav("one.wav", 0.1, seed=10 * number + key).read_bytes()
        members[f"{key}.json"] = json.dumps({"text": f"{number} {key}", "shard": number})
    return tar(name.format(number), members, mode)


@pytest.fixture
def opened(monkeypatch):
    """The name of each shard, each time that it is opened."""
    names = []
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    for layout in (tar_layout, parquet):

        def open_file(location, *args, real=layout.open_file, **options):
            names.append(Path(location).name)
            return real(location, *args, **options)

        monkeypatch.setattr(layout, "open_file", open_file)
    return names


def test_only_a_new_shard_is_read(run, opened):
    shard(0), shard(1)
    run("in")
    assert sorted(opened) == ["0.tar", "0.tar", "1.tar", "1.tar"]  # once for its digests, and once to decode

    opened.clear()
    assert run("in")["reused"] == 4
    shard(2)
    assert run("in")["encoded"] == 2

    assert opened == ["2.tar", "2.tar"]


def test_unchanged_shards_are_not_looked_into_unless_the_table_or_a_setting_changed(run, opened, monkeypatch):
    shard(0)
    first = run("in")
    with monkeypatch.context() as patch:
        patch.setattr(Partition, "scan", None)
        assert run("in") | {"seconds": 0} == first | {"encoded": 0, "reused": 2, "seconds": 0}

    next(Path("out/current").iterdir()).unlink()
    assert (run("in")["version"], len(read_table("out"))) == (2, 2)
    assert run("in", where="text = '0 1'")["sources"] == 1


def test_jobs_read_only_their_own_shards_and_the_commit_none(mtk, whispervq_checkpoint, opened):
    command = ["whispervq", "tokenize", "in", "--out", "out", "--checkpoint", whispervq_checkpoint]
    for number in (0, 1, 2, 3):
        shard(number)

    for job in range(2):
        own = {f"{number}.tar" for number in range(4) if Share(job, 2).has(f"{number}.tar")}
        assert json.loads(mtk(*command, "--shard", f"{job}/2").out)["encoded"] == 2 * len(own) > 0
        assert set(opened) == own
        opened.clear()

    assert json.loads(mtk(*command, "--commit").out)["reused"] == 8
    assert opened == []


def test_a_new_shard_moves_no_other_to_another_job():
    def jobs():
        return [{partition.name for partition in Corpus("in", "audio").partitions(Share(job, 3))} for job in range(3)]

    for number in range(1, 10):
        put(f"in/{number}.tar", "")
    before = jobs()
    put("in/0.tar", "")

    assert all(before)
    assert [job - {"0.tar"} for job in jobs()] == before


@pytest.mark.parametrize("trial", [{"limit": 1}, {"where": "shard = 0"}])
def test_a_refused_trial_leaves_the_table_remembering_every_shard(trial, run, opened, monkeypatch):
    for number in range(4):
        shard(number, 4)
    run("in")
    with pytest.raises(InputError, match="For a trial, give another --out"):
        run("in", **trial)

    monkeypatch.setattr(Partition, "scan", None)
    assert run("in")["version"] == 1


def test_a_resharded_corpus_is_not_encoded_again(run):
    members = {f"{key}.wav": write_wav("one.wav", 0.1, seed=key).read_bytes() for key in range(12)}
    tar("in/all.tar", members)
    run("in")
    Path("in/all.tar").unlink()
    for number in range(3):
        tar(f"in/{number}.tar", dict(list(members.items())[number::3]))

    assert run("in")["reused"] == 12


def test_a_trial_stops_at_the_shards_that_it_needs(opened):
    for number in range(4):
        shard(number)

    assert [source.text for source in scanned(store=Store("out"), limit=3, where="shard > 0")] == ["1 0", "1 1", "2 0"]
    assert opened == ["0.tar", "1.tar", "2.tar"]


def test_a_member_has_the_rows_of_the_same_loose_file(run):
    loose = write_wav("loose/a.wav")
    run("loose")

    assert run(tar("a.tar", {"a.wav": loose.read_bytes()}))["reused"] == 1


def test_many_decoders_share_one_shard(run):
    run(shard(0, 6, "{}.tar.gz", "w:gz"), "alone")
    run("0.tar.gz", decoders=2)

    assert ids_by_source(read_table("out")) == ids_by_source(read_table("alone"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_off_shard_keeps_what_it_has_and_says_so(run, mode):
    cut_off(shard(0, 8, mode=mode), 0.5)

    assert 2 <= run("in")["encoded"] <= 5

    ((name, cause),) = read_rejects("out")[["source", "cause"]].values
    assert (name, cause[:27]) == ("0.tar", "is cut off or damaged after")
    assert read_sources("out").text.iloc[-1] == "0 7"


def test_no_cut_of_a_tar_passes_in_silence():
    whole = shard(0).read_bytes()
    end = len(whole.rstrip(b"\0")) // 512 * 512 + 512

    for length in range(0, end + 1, 256):
        put("in/0.tar", whole[:length])
        assert [source.name for source in scanned() if source.error] == ["0.tar"], length


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20_000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
def test_a_compressed_tar_with_a_wrong_checksum_gives_no_member(mode):
    size = 1_000_000 if mode == "w:bz2" else 50_000  # so that the damage is not in its first block
    flip_a_bit(tar("in/0.tar", {"a.wav": "audio", "b.wav": random.Random(0).randbytes(size)}, mode))

    (source,) = scanned()

    assert (source.name, type(source.error)) == ("0.tar", InputError)


def test_tars_joined_by_cat_lose_no_member_in_silence():
    put("in/0.tar", tar("a.tar", {"a.wav": "a"}).read_bytes() + tar("b.tar", {"b.wav": "b"}).read_bytes())

    whole, first = scanned()

    assert (first.name, first.error) == ("0.tar/a.wav", None)
    assert whole.error.cause.startswith("has more members after its end mark")


def test_a_sample_part_is_chosen_by_all_its_suffixes_as_webdataset_names_it():
    tar("in/0.tar", {"a.source.wav": "one", "a.target.wav": "other", "a.txt": "words"})

    assert [(s.name, s.text) for s in scanned(media_column="Target.wav")] == [("0.tar/a.target.wav", "words")]


def test_a_members_text_stays_as_written_and_another_text_column_opens_no_shard(opened):
    tar("in/0.tar", {"a.wav": "audio", "a.json": '{"text": 2.0e1, "Raw Words": 1.50}'})

    usual, named = (scanned(store=Store("out"), text_column=column)[0] for column in (None, "raw words"))

    assert (usual.text, usual.columns["Raw Words"], named.text, opened) == ("2.0e1", 1.5, "1.50", ["0.tar"])


@pytest.mark.parametrize(
    "kind", [pa.large_binary(), pa.binary_view(), pa.binary(5), pa.dictionary(pa.int32(), pa.binary())], ids=str
)
def test_every_kind_of_binary_column_is_media_or_is_left_out(kind):
    cells = pa.array([b"audio"], kind)
    pq.write_table(pa.table({"wav": cells, "thumbnail": cells, "text": ["words"]}), "0.parquet")

    (source,) = scanned("0.parquet")

    assert (source.member.size, source.columns) == (5, {"text": "words"})


def test_a_parquet_page_with_a_wrong_checksum_is_a_reject():
    pq.write_table(pa.table({"wav": [random.Random(0).randbytes(50_000)]}), "0.parquet", write_page_checksum=True)
    flip_a_bit(Path("0.parquet"))

    (source,) = scanned("0.parquet")

    assert source.error.cause.startswith("is cut off, damaged or not Parquet")


def test_a_cut_off_parquet_file_is_one_reject(run):
    cut_off(Path(write_layout("Parquet"), "train-00000-of-00002.parquet"))

    assert run("in/parquet")["encoded"] == 1
    assert read_rejects("out").cause[0].startswith("is cut off, damaged or not Parquet")


def test_bad_members_are_rejects_and_no_name_is_a_path(run, monkeypatch, tmp_path):
    wav = write_wav("one.wav", 0.1).read_bytes()
    members = [("../../up.wav", wav), (f"{tmp_path}/root.wav", wav), ("junk.wav", "junk"), ("._junk.wav", "junk")]
    tar("in/a.tar", [*members, ("big.wav", wav * 2), ("twice.wav", "old"), ("twice.wav", wav)])
    with tarfile.open("in/a.tar", "a") as packed:
        (link := tarfile.TarInfo("link.wav")).type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "one.wav")
        packed.addfile(link)
    monkeypatch.setattr(tar_layout, "MAX_MEMBER_BYTES", len(wav))

    run("in")

    assert set(read_sources("out").source) == {"a.tar/up.wav", f"a.tar{tmp_path}/root.wav", "a.tar/twice.wav"}
    assert [cause[:10] for cause in read_rejects("out").cause] == [
        "has 6,488 ",
        "is damaged",
        "is a link ",
        "is replace",
    ]
    assert not [*tmp_path.parent.glob("up.wav"), *tmp_path.rglob("up.wav"), *tmp_path.rglob("root.wav")]


def test_a_shard_that_cannot_be_read_keeps_its_rows_and_texts(run, monkeypatch):
    shard(0)
    run("in")
    before = read_sources("out")
    shard(0)

    def fail(*args, **options):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(tar_layout, "open_file", fail)
    run("in")

    assert read_rejects("out").retry.all()
    assert read_sources("out").equals(before)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("dnsmos > 3", ["0.tar/a.wav"]),
        ("keep", ["0.tar/a.wav"]),
        ("DNSMOS IS NULL AND text = 'x'", ["1.tar/a.wav"]),
        ("\"Speaker ID\" LIKE 'a%' AND tags.mood = 'calm'", ["0.tar/a.wav"]),
    ],
)
def test_a_column_that_one_shard_lacks_is_null_there(where, expected):
    columns = {"dnsmos": 3.5, "keep": True, "Speaker ID": "ann", "tags": {"mood": "calm"}}
    for number, own in enumerate([columns, {}]):
        tar(f"in/{number}.tar", {"a.wav": "audio", "a.json": json.dumps({"text": "x"} | own)})

    assert [source.name for source in scanned(where=where)] == expected


def test_a_misspelt_column_stops_the_whole_run_and_bad_syntax_a_job_too(run):
    shard(0)

    with pytest.raises(InputError, match="shrad"):
        run("in", where="shrad = 0")
    with pytest.raises(InputError, match="syntax error"):
        scanned(where="shard =")


def test_subtitles_in_a_tar_go_only_to_their_own_source():
    tar("in/0.tar", {"a.mp4": "new", "a.old.mp4": "old", "a.old.srt": "0:0:1 --> 0:0:2\nwords"})

    assert [source.text for source in scanned()] == ["", "words"]


def test_a_filter_that_keeps_nothing_is_an_error(run):
    shard(0)

    with pytest.raises(InputError, match="none of its sources matches"):
        run("in", where="shard = 9")


def test_videos_and_their_subtitles_are_read_from_a_shard(mtk, cosmos_checkpoint):
    clip = write_video("loose/a.mp4", numbered(8)).read_bytes()
    tar("in/a.tar", {"a.mp4": clip, "a.en.vtt": "WEBVTT\n\n00:00.100 --> 00:00.200\nHello\n", "a.jpg": "thumbnail"})
    put("in/banner.png", "not a clip")

    for name in ("loose", "in"):
        assert mtk("cosmos", "tokenize", name, "--out", f"{name}.out", "--checkpoint", cosmos_checkpoint).code == 0

    assert ids_by_source(read_table("in.out"))["a.tar/a.mp4"] == ids_by_source(read_table("loose.out"))["a.mp4"]
    assert read_sources("in.out").cues[0] == [{"start": 0.1, "end": 0.2, "text": "Hello"}]


@pytest.mark.parametrize("pattern", ["*.tar", "{0..1}.tar", "[01].tar"])
def test_a_working_folder_with_brackets_in_its_name_is_no_part_of_a_pattern(pattern, monkeypatch):
    for number in range(2):
        shard(number, name="Talks [2024] {{a,b}}/{}.tar")
    monkeypatch.chdir("Talks [2024] {a,b}")

    assert list(Corpus(pattern, "audio").shards) == ["0.tar", "1.tar"]


def test_a_date_that_python_cannot_hold_rejects_its_shard_and_no_other():
    Path("in").mkdir()
    audio = [{"bytes": write_wav("one.wav", 0.1).read_bytes(), "path": "one.wav"}]
    for name, days in (("far", -800_000), ("near", 0)):
        pq.write_table(pa.table({"audio": audio, "date": pa.array([days], pa.date32())}), f"in/{name}.parquet")

    far, near = scanned()

    assert "date value out of range" in far.error.cause
    assert (near.error, near.columns["date"]) == (None, "1970-01-01")
