import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest

from mtk_assets.dataset import AVLMDataModule
from mtk_assets.dataset.export import export, shards
from mtk_assets.dataset.format import Window, read_info
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.verify import RECORD
from mtk_assets.dataset.versions import INFO
from mtk_assets.errors import CheckFailed, InputError
from mtk_assets.tables.table import Table, read_table
from tests.support.corpora import files, put, refs, stored, stored_windows, tokenize
from tests.support.weights import GOLDENS

STOCK = """
import json, sys
sys.modules["mtk_assets"] = sys.modules["mtk_resources"] = None
from megatron.energon import WorkerConfig, get_loader, get_val_dataset
from megatron.energon.cli.main import main

main(["lint", sys.argv[1]], standalone_mode=False)
workers, texts = WorkerConfig(rank=0, world_size=1, num_workers=0), []
for split in ("train", "val"):
    for batch in get_loader(get_val_dataset(sys.argv[1], split_part=split, worker_config=workers, batch_size=4)):
        texts += zip(batch.__key__, batch.text)
print(json.dumps(texts))
"""


def run(root="media", out="out", streams=("video", "speech"), **settings):
    return export(refs(tokenize(root, streams)), out, TrainingSettings(**{"val_share": 0} | settings))


def speech_blocks(window):
    return [frames for kind, frames in window.sequence if kind == "speech"]


@pytest.mark.slow
def test_stock_energon_lints_it_and_finds_every_id_once(dataset, tables):
    done = subprocess.run([sys.executable, "-c", STOCK, dataset], capture_output=True, text=True, check=True)
    texts = sorted(json.loads(done.stdout.splitlines()[-1]))

    assert "Traceback" not in done.stderr
    assert len(texts) == sum(read_info(dataset).samples.values())
    for stream, pattern in (("video", r"<cosmos_(\d+)>"), ("speech", r"<\|audio_(\d+)\|>")):
        rows = read_table(tables[stream].store.location).sort_values(["digest", "index"])
        assert [int(n) for _, text in texts for n in re.findall(pattern, text)] == np.concatenate(
            list(rows.ids)
        ).tolist()


def test_a_sample_is_text_then_each_chunk_with_the_speech_that_starts_in_it():
    put("media/a.mp4", chunks=4, speech=26, video_start=1.4, speech_start=1.4)
    Path("media/a.txt").write_text("a caption")
    run(separator=" ", speech_begin="<speech>")

    (parts,) = stored("out").values()
    window = Window.from_parts(parts)
    assert (window.start, window.end, speech_blocks(window)) == (1.4, 2.466667, [7, 7, 6, 6])
    assert [(ids.shape, ids.dtype) for ids in window.ids.values()] == [((4, 2, 2, 2), np.uint16), ((26,), np.uint16)]
    chunk = r" <cosmos>( <cosmos_\d+>){8} </cosmos> <speech>( <\|audio_\d+\|>){6,7} <\|end_of_audio\|>"
    assert re.fullmatch(f"a caption({chunk}){{4}}", gzip.decompress(parts["txt.gz"]).decode())


def test_sound_files_join_their_videos_and_copies_count_once():
    put("media/a.mp4", chunks=3, video_start=1.4)
    put("media/a.wav", speech=20)
    put("media/z/copy.wav", speech=20, seed="a.wav")
    put("media/b.mp4", chunks=3, speech=5)
    put("media/b.wav", speech=9)  # b.mp4 has sound of its own
    for frame in range(3):
        put(f"media/take.1/{frame}.png", chunks=1)
    put("media/take.1.flac", speech=4)

    made = run(media=True)

    samples = {json.loads(parts["json"])["source"]: parts for parts in stored("out").values()}
    windows = {name: Window.from_parts(parts) for name, parts in samples.items()}
    assert {name: (w.sound, speech_blocks(w)) for name, w in windows.items()} == {
        "a.mp4": ("a.wav", [7, 7, 6]),
        "b.mp4": (None, [5]),
        "b.wav": (None, [9]),
        "take.1": ("take.1.flac", [4]),
    }
    assert made.summary["duplicates"] == 1
    for name, part, file in [("a.mp4", "media.mp4", "a.mp4"), ("a.mp4", "sound.wav", "a.wav")]:
        assert samples[name][part] == Path("media", file).read_bytes()
    assert samples["take.1"]["media.000002.png"] == Path("media/take.1/2.png").read_bytes()


def test_a_caption_is_on_every_window_and_text_like_a_token_is_counted(caplog):
    put("media/film.mp4", chunks=2, speech=900)
    put("media/odd.wav", speech=5)
    Path("media/metadata.csv").write_text("file_name,text\nfilm.mp4,a caption\nodd.wav,say <cosmos_5>\n")

    made = run(max_tokens=500, media=True)

    texts = sorted((window.source, window.text) for window in stored_windows("out"))
    assert texts == [("film.mp4", "a caption")] * 3 + [("odd.wav", "say <cosmos_5>")]
    assert not any(b"say" in gzip.decompress(parts["txt.gz"]) for parts in stored("out").values())
    assert sum(part.startswith("media.") for parts in stored("out").values() for part in parts) == 2
    assert made.summary["texts_like_tokens"] == 1
    assert "looks like a media token" in caplog.text


def test_equal_input_gives_equal_bytes_even_from_a_spreadsheet():
    for root in ("media", "other"):
        put(f"{root}/a.wav", speech=9)
        put(f"{root}/b.mp4", chunks=2)
    Path("media/metadata.csv").write_text('file_name,text\na.wav,"yes, no"\nb.mp4,film\n')
    Path("other/metadata.csv").write_bytes(b"\xef\xbb\xbfFile_Name;TEXT\r\n;\r\nb.mp4;film\r\n\r\na.wav;yes, no\r\n")

    first, second = run("media", "one"), run("other", "two")

    assert files(first.folder) | {INFO: b"", RECORD: b""} == files(second.folder) | {INFO: b"", RECORD: b""}
    assert first.info == second.info.model_copy(update={"tables": first.info.tables})
    assert sorted(window.text for window in stored_windows("two")) == ["film", "yes, no"]


def test_growth_moves_no_sample_and_leaves_readers_alone():
    for n in range(30):
        put(f"media/{n}.wav", speech=10)
    first = run(streams=["speech"], val_share=0.3)
    before, reader = files(first.folder), AVLMDataModule("out", num_workers=0)
    assert run(streams=["speech"], val_share=0.3).reused

    put("media/new.wav", speech=10)
    second = run(streams=["speech"], val_share=0.3)

    assert Path("out").resolve() == second.folder != first.folder
    assert files(first.folder) == before
    assert len(stored("out")) == 31
    assert all(stored("out")[key] == parts for key, parts in stored(first.folder).items())
    assert sum(1 for split in ("train", "val") for _ in reader.read_split(split)) == 30


def reversed_ids(windows):
    return [replace(window, ids={"speech": window.ids["speech"][::-1]}) for window in windows]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (reversed_ids, "does not have the speech ids of a.wav"),
        (lambda windows: windows[:-1], "2 speech ids of a.wav are in no sample"),
        (lambda windows: windows + windows[-1:], "does not have the speech ids"),
        (None, "is not what its txt.gz spells"),
    ],
)
def test_a_faulty_export_is_not_published(monkeypatch, fault, cause):
    put("media/a.wav", speech=10)
    os.makedirs("out.versions/good")
    os.symlink("out.versions/good", "out")
    if fault:
        monkeypatch.setattr(shards, "windows", lambda *args, cut=shards.windows: fault(cut(*args)))
    else:
        monkeypatch.setattr(Window, "spelled", lambda *_: "other")

    with pytest.raises(CheckFailed, match=cause):
        run(streams=["speech"], max_tokens=6)

    assert os.readlink("out") == "out.versions/good"
    assert sorted(os.listdir("out.versions")) == [".lock", ".survey", "good"]


def test_changed_media_is_not_stored_under_old_ids():
    put("media/a.wav", speech=10)
    tables = tokenize("media", ["speech"])
    put("media/a.wav", speech=11)

    with pytest.raises(InputError, match=r"a\.wav: has changed since it was tokenized"):
        export(refs(tables), "out", TrainingSettings(media=True))


def test_the_commands_export_and_preview(mtk, corpus, tables):
    os.mkdir("out")
    os.makedirs("out.versions/.draft/left by a killed export")
    result = mtk("dataset", "export", "--table", tables["video"].store.location, "--out", "out", "--val-share", 1e-6)

    summary = json.loads(result.out)
    assert (summary["train"], summary["val"], summary["video_ids"], summary["stand_in"]) == (8, 0, 80 * 8, True)
    assert "that split is empty" in result.err

    shown = mtk("dataset", "preview", "out", "-n", 8).out
    assert "8 train and 0 val samples, from 8 sources. The ids come from stand-in weights." in shown
    assert "'film1.mp4' from 0.00 to 1.33 s, 63 tokens\n  'film number 1'\n  <cosmos><cosmos_" in shown
    assert mtk("dataset", "preview", "out", "-n", 8, "--full").out.count("<cosmos_") == 80 * 8
    assert "the val split is empty" in mtk("dataset", "preview", "out", "--split", "val").err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out out", "needs at least one --table TABLE"),
        ("--table nowhere --out out", "holds no published table"),
        ("--table media-video --out media", "is in use"),
        ("--table media-video --out unmounted", "is in use"),
        ("--table media-video --out memory://x", "must be a path on this machine"),
        ("--table media-video --out out --max-tokens 9", "a.mp4: one chunk is 10 tokens"),
        ("--table media-video --out out --val-share 0.999999", "train would be empty"),
        ("--table media-speech --out out", "no ids to export"),
    ],
)
def test_bad_input_gets_one_message(mtk, flags, cause):
    put("media/a.mp4", chunks=1)
    tokenize("media")
    os.symlink("disk/data", "unmounted")

    result = mtk("dataset", "export", *flags.split())

    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
    assert not os.path.lexists("out")


@pytest.mark.parametrize("format", ["energon", "megatron", "parquet"])
def test_two_exports_of_one_version_are_equal_whatever_became_of_the_corpus(mtk, format):
    def exported(table, out):
        assert mtk("dataset", "export", "--table", table, "--out", out, "--val-share", 0, "--format", format).code == 0
        return files(out)

    put("media/0.wav", speech=3, seed="first")
    Path("media/0.txt").write_text("first words")
    tokenize("media", ["speech"])
    first = exported("media-speech@1", "first")

    put("media/0.wav", speech=3, seed="second")
    Path("media/0.txt").write_text("other words")
    assert exported("media-speech", "edited") == first
    tokenize("media", ["speech"])
    shutil.rmtree("media")

    assert exported("media-speech@1", "gone") == first != exported("media-speech@2", "newer")


def test_an_edited_text_arrives_with_the_next_version():
    put("media/a.wav", speech=3)
    for text in ("first", "edited"):
        Path("media/a.txt").write_text(text)
        run(streams=["speech"])
        assert stored_windows("out")[0].text == text


def test_media_that_are_gone_cannot_be_stored():
    put("media/a.wav", speech=3)
    tables = refs(tokenize("media", ["speech"]))
    shutil.rmtree("media")

    with pytest.raises(InputError, match=r"a\.wav: is gone"):
        export(tables, "out", TrainingSettings(media=True, val_share=0))


def test_a_table_that_kept_no_text_does_not_lose_it_in_silence(mtk):
    shutil.copytree(GOLDENS / "format-1/speech", "speech", symlinks=True)
    command = ["dataset", "export", "--table", "speech", "--out", "out", "--val-share", 0]

    assert "which kept no texts" in mtk(*command).err
    assert mtk(*command, "--no-text").code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse names that are not UTF-8")
def test_odd_names_keep_their_text_and_media():
    name = os.fsdecode(b"media/caf\xe9 [1]/r\xe9cit")
    put(f"{name}.wav", speech=3, seed="a")
    Path(f"{name}.txt").write_text("words")

    run(out="my data #1?%20{a,b}[é]", streams=["speech"], media=True)

    (parts,) = stored("my data #1?%20{a,b}[é]").values()
    assert (json.loads(parts["json"])["text"], parts["media.wav"]) == ("words", Path(f"{name}.wav").read_bytes())


def test_sources_and_tables_at_urls_give_the_same_dataset(tmp_path):
    for n in range(5):
        put(f"media/sub/{n}.wav", speech=5)
    put("media/film.mp4", chunks=2)
    put("media/film.wav", speech=9)
    for frame in (2, 10):
        put(f"media/take/{frame}.png", chunks=1)
    Path("media/take.txt").write_text("frames")
    Path("media/sub/0.txt").write_text("beside")
    Path("media/metadata.csv").write_text("file_name,text\nsub/1.wav,listed\n")
    local = run(media=True)
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    for manifest in Path().glob("media-*/manifests/*.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"source_root": f"{url}/media"}))
    for name in ("media", "media-video", "media-speech"):
        memory.put(name, f"{url}/{name}", recursive=True)
        shutil.rmtree(name)
    tables = {stream: Table(f"{url}/media-{stream}") for stream in ("video", "speech")}

    remote = export(refs(tables), "remote", TrainingSettings(val_share=0, media=True))

    assert (remote.info.digest, remote.info.counts) == (local.info.digest, local.info.counts)
    assert (remote.summary["with_text"], remote.info.tables["video"].location) == (3, f"{url}/media-video")
