"""What the hub's failures cost: never a checkpoint that is already in the cache."""

import socket
from pathlib import Path

import pytest
from huggingface_hub import close_session, constants

from mtk_assets.checkpoints import hub
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.sources.listing import list_sources
from tests.support.hub import COMMIT, hub_server

REPO, NEWER = "team/model", "b" * 40
REF = Path("hub/models--team--model/refs/main")


def download(**settings):
    return HubClient(cache_dir="hub", **settings).download(REPO, None, ["weights"])


@pytest.fixture
def _cached(monkeypatch):
    with hub_server({REPO: {"weights": b"old"}}, monkeypatch):
        assert download().name == COMMIT
    yield
    close_session()


@pytest.mark.usefixtures("_cached")
def test_the_caches_branch_moves_only_once_the_update_is_whole(monkeypatch, caplog):
    with hub_server({REPO: {"weights": b"new"}}, monkeypatch, NEWER, refuse_files=403):
        assert download().name == download(offline=True).name == REF.read_text() == COMMIT
    assert f"its cached commit {COMMIT} is used" in caplog.text

    with hub_server({REPO: {"weights": b"new"}}, monkeypatch, NEWER):
        download()

    assert (download(offline=True) / "weights").read_bytes() == b"new"


@pytest.mark.usefixtures("_cached")
def test_a_proxy_that_refuses_leaves_the_cache_in_use(monkeypatch):
    with hub_server({}, monkeypatch):  # it answers CONNECT with 501
        monkeypatch.setenv("https_proxy", constants.ENDPOINT)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("http", "https"))
        close_session()

        assert download().name == COMMIT


@pytest.mark.usefixtures("_cached")
def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")

        assert download().name == COMMIT


def test_a_refusal_names_the_licence_page(monkeypatch):
    with (
        hub_server({REPO: 403}, monkeypatch),
        pytest.raises(OSError, match=f"licence at https://huggingface.co/{REPO}"),
    ):
        download()


def test_a_repo_of_media_is_listed_afresh_each_time(monkeypatch):
    files = {"a.wav": b"a"}
    with hub_server({REPO: files}, monkeypatch):
        assert len(list_sources(f"hf://{REPO}", "audio")) == 1
        files["b.wav"] = b"b"

        assert len(list_sources(f"hf://{REPO}", "audio")) == 2
