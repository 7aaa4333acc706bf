"""Sources and tables at URLs: in fsspec's memory, and on a real S3 server."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from mtk_assets import InputError, read_rejects, read_sources
from mtk_assets.core.files import read_head
from mtk_assets.core.store import Store
from mtk_assets.tables.table import Table
from tests.support.clips import moving, numbered, write_frames, write_video, write_wav
from tests.support.layouts import jsonl, tar
from tests.support.servers import s3_server
from tests.support.tokenizers import before_reading, content, counts


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")):
        yield


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def bucket(request, monkeypatch):
    if request.param == "s3":
        request.getfixturevalue("s3")
    fs, name = fsspec.filesystem(request.param), uuid.uuid4().hex
    fs.mkdir(name)
    for rename in ("mv", "move", "rename"):
        monkeypatch.setattr(type(fs), rename, None)
    return f"{request.param}://{name}"


def upload(bucket, *names):
    for file in names or [file for file in Path("in").rglob("*") if file.is_file()]:
        Store(bucket).write(str(file), Path(file).read_bytes())


def test_sources_and_a_table_at_urls_give_the_local_table(bucket, update, mtk, monkeypatch):
    for number, name in enumerate(["ü/take [1] #2 %20+.WAV", ".hidden/x.wav", "ü/._x.wav"]):
        write_wav(f"in/{name}", seed=10 + number)
    Path("in/bad.mp3").write_text("not sound")
    upload(bucket)
    Store(bucket).write("in2/neighbour.wav", b"not in the folder")
    remote = {"root": f"{bucket}/in/", "out": f"{bucket}/table"}

    assert update(**remote).counts == update().counts == counts(encoded=4, rejected=1)
    assert content(remote["out"]) == content("out")
    assert read_rejects(remote["out"]).equals(read_rejects("out"))
    with monkeypatch.context() as patch:
        patch.setattr("mtk_assets.core.digests.open_file", None)
        assert update(**remote).manifest.version == 1

    upload(bucket, write_wav("in/a.wav", seconds=0.31, seed=20))
    assert update(**remote).counts == update().counts == counts(encoded=1, reused=3, rejected=1)
    assert mtk("gc", remote["out"], "--keep", 1, "--days", 0).code == 0
    assert Table(remote["out"]).versions() == [2]
    assert mtk("status", "--verify", remote["out"]).code == 0
    assert content(remote["out"]) == content("out")


def test_videos_and_frames_at_a_url_give_the_local_table(bucket, mtk, cosmos_checkpoint):
    write_video("in/a.mp4", numbered(8))
    write_frames("in/clip", moving(8))
    upload(bucket)

    for root, out in (("in", "out"), (f"{bucket}/in", f"{bucket}/table")):
        found = mtk("cosmos", "tokenize", root, "--out", out, "--checkpoint", cosmos_checkpoint)
        assert json.loads(found.out)["encoded"] == 2

    assert content(f"{bucket}/table") == content("out")


def test_an_object_that_is_replaced_while_it_is_read_is_tried_again(bucket, update, speech):
    upload(bucket)
    changing = before_reading(speech(), "b.wav", lambda: upload(bucket, write_wav("in/b.wav", seconds=0.71, seed=8)))

    assert update(changing, root=f"{bucket}/in").counts == counts(encoded=2, rejected=1)
    assert "changed while it was read" in read_rejects("out").cause[0]
    assert update(root=f"{bucket}/in").counts == counts(encoded=1, reused=2)


def test_the_head_of_an_object_is_its_first_bytes(bucket):
    Store(bucket).write("a.csv", b"0123456789")

    assert read_head(f"{bucket}/a.csv", 4) == b"0123"


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_tars_in_a_bucket_give_the_local_table_and_one_more_opens_no_other(bucket, update, monkeypatch):
    def add_tar(number):
        sound = write_wav("a.wav", seed=number).read_bytes()
        tar(f"in/shards/{number}.tar", {"a.wav": sound, "a.txt": f"text {number}"})
        upload(bucket, f"in/shards/{number}.tar")

    remote, s3fs, opened = {"root": f"{bucket}/in/shards", "out": f"{bucket}/table"}, type(Store(bucket).fs), set()
    for number in range(3):
        add_tar(number)
    assert update(**remote).counts == counts(encoded=3)
    add_tar(3)
    call = s3fs._call_s3

    async def watched(self, method, *args, **kwargs):
        opened.add((method, kwargs.get("Key", "")))
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs, "_call_s3", watched)

    assert update(**remote).counts == counts(encoded=1, reused=3)
    assert {key for _, key in opened if key.endswith(".tar")} == {"in/shards/3.tar"}
    update(root="in/shards")
    assert content(remote["out"]) == content("out")
    assert read_sources(remote["out"]).text.tolist() == [f"text {number}" for number in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_a_presigned_url_is_the_same_source_when_it_is_signed_again(bucket, update):
    upload(bucket)
    for seconds, expected in ((600, counts(encoded=1)), (900, counts(reused=1))):
        jsonl("list.jsonl", [{"audio": Store(bucket).fs.sign(f"{bucket}/in/a.wav", seconds)}])
        run = update(root="list.jsonl")

        assert (run.counts, run.manifest.version) == (expected, 1)
    assert read_sources("out").source[0].endswith("/in/a.wav")


@pytest.mark.slow
def test_a_table_in_a_missing_bucket_is_one_message(s3, update):
    with pytest.raises(InputError, match=r"^s3://absent/table: is in a bucket or folder that does not exist"):
        update(out="s3://absent/table")


def test_a_missing_folder_is_named(bucket, mtk):
    assert mtk("whispervq", "tokenize", f"{bucket}/none", "--out", "out")[::2] == (
        2,
        f"mtk: {bucket}/none: no such folder or file.\n",
    )


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_of_many_writers_one_commits(bucket):
    def commit(number):
        try:
            Store(bucket).create("manifest", b"%d" % number)
        except FileExistsError:
            return None
        return b"%d" % number

    with ThreadPoolExecutor(8) as threads:
        assert list(filter(None, threads.map(commit, range(8)))) == [Store(bucket).read("manifest")]


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.parametrize("variables", [{"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_ENDPOINT_URL": "nonsense"}])
def test_storage_that_refuses_is_one_message(bucket, variables, mtk, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(type(fsspec.filesystem("s3")), "_cache", {})

    found = mtk("status", f"{bucket}/table")

    assert found.code in (1, 2)
    assert found.err.startswith(f"mtk: {bucket}/table/manifests: ")
    assert found.err.count("\n") == 1
