"""Sources on a web server: its faults, and the credentials in its URLs."""

import base64
import errno
import io
import os
import pickle
import time
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import mtk_assets
from mtk_assets import read_rejects, read_sources, read_table
from mtk_assets.config import load_config
from mtk_assets.core import files
from mtk_assets.errors import MtkError
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.sources.dataframe import save_manifest
from mtk_assets.tables.table import Table
from tests.support.clips import write_wav
from tests.support.layouts import jsonl, tar
from tests.support.servers import web_server
from tests.support.tokenizers import counts

LOGIN = "Basic " + base64.b64encode(b"me:SECRET").decode()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(files, "_credentials", {})
    with web_server() as server:
        yield server


@pytest.fixture
def run(update, loudness):
    return lambda root="list.jsonl": update(loudness(), root=root)


def list_urls(pattern, names="abc"):
    jsonl("list.jsonl", [{"audio": pattern.format(name), "text": name, "cover": pattern.format("z")} for name in names])


def require_credentials(request):
    return None if request.headers["Authorization"] == LOGIN or "=SECRET" in request.path else 403


def all_that_is_in(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return str([pq.read_table(path).to_pylist() if path.suffix == ".parquet" else path.read_bytes() for path in paths])


@pytest.mark.parametrize(("status", "keeps_rows"), [(503, True), (429, True), (403, True), (404, False)])
def test_only_a_file_that_is_gone_loses_its_rows(status, keeps_rows, server, run):
    list_urls(f"http://{server.host}/in/{{}}.wav")
    run()
    server.refuse = lambda request: status if "b.wav" in request.path else None

    assert run().counts == counts(reused=2, rejected=1)
    assert (f"the server answered {status}" if keeps_rows else "no such file") in read_rejects("out").cause[0]
    assert read_table("out").source.nunique() == 2 + keeps_rows


@pytest.mark.parametrize("root", ["{0..1}.tar", "list.jsonl"])
def test_a_server_that_answers_403_for_what_it_lacks_is_read(root, server, run):
    server.refuse = lambda request: None if Path(request.path[1:]).exists() else 403
    for number, name in enumerate("ab"):
        tar(f"{number}.tar", {"a.wav": Path(f"in/{name}.wav").read_bytes()})
    Path("in").rename("clips")
    jsonl("list.jsonl", [{"path": "a.wav"}, {"path": "b.wav"}])

    assert run(f"http://{server.host}/{root}").counts == counts(encoded=2)


@pytest.mark.parametrize("hidden", [(), ["Last-Modified"], ["Last-Modified", "Content-Length"]])
def test_a_server_with_no_etag_is_read_and_its_changes_are_seen(hidden, server, run):
    server.hidden = hidden
    list_urls(f"http://{server.host}/in/{{}}.wav")
    for name in "abc":
        os.utime(f"in/{name}.wav", (time.time() - 60,) * 2)

    assert run().counts == counts(encoded=3)
    write_wav("in/a.wav", seconds=0.31, seed=9)  # of the same size
    assert run().counts == counts(encoded=1, reused=2)


@pytest.mark.parametrize("source", ["list.jsonl", "a.tar"])
def test_a_full_temporary_folder_ends_the_run_and_rejects_nothing(source, server, run, monkeypatch):
    if source == "a.tar":
        tar(source, {"a.wav": Path("in/a.wav").read_bytes()})
    else:
        list_urls(f"http://{server.host}/in/{{}}.wav")
    monkeypatch.setattr("mtk_assets.sources.isolated.Session._new_copy", lambda *_: io.FileIO("/dev/full", "w"))

    with pytest.raises(MtkError, match=f"has no room.*{os.strerror(errno.ENOSPC)}.*set TMPDIR"):
        run(source)

    assert not Table("out").versions()


@pytest.mark.parametrize(
    "url", ["me:SECRET@{host}/in/{{}}.wav", "{host}/in/{{}}.wav?Expires={n}&Signature=SECRET//{n}"]
)
def test_credentials_are_kept_nowhere_and_new_ones_name_the_same_source(url, server, run, caplog):
    server.refuse = require_credentials
    for number, expected in enumerate([counts(encoded=3, rejected=1), counts(reused=3, rejected=1)]):
        list_urls("http://" + url.format(host=server.host, n=number), "abcd")
        update = run()

        assert (update.counts, update.manifest.version) == (expected, 1)
    assert read_table("out").source.unique().tolist() == [f"http://{server.host}/in/{name}.wav" for name in "abc"]
    assert "d.wav is rejected" in caplog.text
    assert "SECRET" not in all_that_is_in("out") + caplog.text


@pytest.mark.parametrize(
    "root",
    [
        "me:SECRET@{}/list.jsonl",
        "me:SECRET@{}/a.tar",
        "{}/a.tar?download=1&token=SECRET",
        "{}/{{a..a}}.tar?sig=SECRET",
        "{}/{{a..a}}.tar?download=1&prefix=a/b&token=SECRET",
        "a DataFrame",
    ],
)
def test_a_corpus_behind_credentials_is_read_and_they_are_not_kept(root, server, run):
    server.refuse, signed = require_credentials, f"http://{server.host}/in/a.wav?sig=SECRET"
    jsonl("list.jsonl", [{"audio": "in/a.wav"}])
    tar("a.tar", {"a.wav": Path("in/a.wav").read_bytes(), "a.json": f'{{"from": "{signed}"}}'})
    os.utime("a.tar", (0, 0))
    if root == "a DataFrame":
        root = save_manifest(pd.DataFrame({"audio": [signed]}), Table("out").store)
    else:
        root = load_config({"speech": {"sources": "http://" + root.format(server.host)}}).speech.sources

    assert run(root).counts == counts(encoded=1)
    assert "SECRET" not in all_that_is_in("out") + root


def test_a_file_takes_its_credentials_to_a_worker(server):
    server.refuse = require_credentials
    Path("a.txt").write_text("text")
    sent = pickle.dumps(files.file_at(f"http://me:SECRET@{server.host}/a.txt"))
    files._credentials.clear()

    assert files.read_head(pickle.loads(sent).location, 2) == b"te"


def test_files_that_only_their_tokens_tell_apart_are_not_taken_for_one(server, run):
    def by_token(request):
        request.path = f"/in/{request.path[-1]}.wav"

    server.refuse = by_token
    list_urls(f"http://{server.host}/download?token={{}}")

    assert run().counts == counts(encoded=3)
    assert sorted(read_sources("out").text) == ["a", "b", "c"]


@pytest.mark.slow
def test_no_page_dataset_or_dagster_event_holds_credentials(server, mtk, whispervq_checkpoint):
    import dagster as dg

    server.refuse = require_credentials
    for name in "ab":
        write_wav(f"in/{name}.wav", seed=ord(name))
    list_urls(f"http://{server.host}/in/{{}}.wav?X-Amz-Signature=SECRET")
    speech = {"sources": f"http://me:SECRET@{server.host}/list.jsonl", "checkpoint": str(whispervq_checkpoint)}
    definitions = mtk_assets.mtk_definitions({"speech": speech | {"max_rejected_share": 0.5}})
    with dg.DagsterInstance.ephemeral() as instance:
        job = definitions.resolve_implicit_global_asset_job_def()
        keys = [dg.AssetKey(WHISPERVQ.sources_asset), dg.AssetKey(WHISPERVQ.tokens_asset)]
        events = instance.all_logs(job.execute_in_process(instance=instance, asset_selection=keys).run_id)
    table = "mtk-data/whispervq_tokens"
    files._credentials.clear()  # as in another process
    Path("mtk.toml").write_text(f'[speech]\nsources = "{speech["sources"]}"')
    results = [
        mtk("inspect", table, "--out", "mtk-data/page.html"),
        mtk("status", table),
        mtk("dataset", "export", "--table", table, "--format", "parquet", "--out", "mtk-data/dataset"),
    ]

    assert [result.code for result in results] == [0, 0, 0]
    assert "is not shown" not in results[0].err
    assert f"{server.host}/list.jsonl" in str(events)
    assert "SECRET" not in all_that_is_in("mtk-data") + str(results) + str(events)
