import tomllib
from pathlib import Path

import pytest

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.cli.fetch import finders
from mtk_assets.config import load_config
from mtk_assets.errors import InputError
from mtk_assets.models.registry import spec_named
from tests.support.hub import COMMIT, COSMOS, GLM_TTS, QWEN, QWEN_TOKENIZER, WHISPER, WHISPER_CONFIG, hub_server

MIMI = "kyutai/mimi"
SPEECH = ["config.json", "preprocessor_config.json", "model.safetensors"]
CODEC = ["config.json", "model.safetensors"]


@pytest.fixture
def repos():
    names = {
        COSMOS: ["encoder.jit", "decoder.jit", "autoencoder.jit"],
        GLM_TTS: [*(f"speech_tokenizer/{name}" for name in SPEECH), "llm/model.safetensors"],
        MIMI: [*CODEC, "README.md"],
        QWEN_TOKENIZER: CODEC,
        WHISPER: ["model.safetensors", "model.fp32-00001-of-00002.safetensors", "merges.txt"],
        QWEN: [*(f"speech_tokenizer/{name}" for name in CODEC), *CODEC],
    }
    repos = {repo: {path: f"{repo}/{path}".encode() for path in paths} for repo, paths in names.items()}
    repos[WHISPER]["config.json"] = WHISPER_CONFIG.encode()
    return repos


@pytest.fixture
def requests(repos, monkeypatch):
    monkeypatch.setenv("MTK_HUB_CACHE_DIR", "hub")
    with hub_server(repos, monkeypatch) as requests:
        yield requests


def downloaded():
    return {file.read_text() for file in Path("hub").glob("*/snapshots/**/*") if file.is_file()}


def test_what_it_prints_pins_what_a_node_with_no_network_finds(mtk, requests, monkeypatch):
    monkeypatch.setenv("MTK_HUB_OFFLINE", "true")

    result = mtk("fetch")

    assert result.code == 0
    assert downloaded() == {
        f"{COSMOS}/encoder.jit",
        f"{COSMOS}/decoder.jit",
        *(f"{GLM_TTS}/speech_tokenizer/{name}" for name in SPEECH),
        *(f"{MIMI}/{name}" for name in CODEC),
        *(f"{QWEN_TOKENIZER}/{name}" for name in CODEC),
        *(f"{QWEN}/speech_tokenizer/{name}" for name in CODEC),
        *(WHISPER_CONFIG, f"{WHISPER}/model.safetensors", f"{WHISPER}/merges.txt"),
    }
    requests.clear()
    pins = tomllib.loads(result.out)
    for settings in ("", result.out):
        Path("mtk.toml").write_text(settings)
        config = load_config()
        find = finders(config, config.hub)
        assert {group: (find[group]().commit, find[group]().digest) for group in find} == {
            group: (COMMIT, pins[group]["digest"]) for group in pins if group != "segment"
        }
        assert config.segment.find_asr(config.hub).commit == COMMIT
        assert (
            spec_named("cosmos").find_decoder(config.video, config.hub).digest
            == pins["video"]["decoder_digest"]
            != pins["video"]["digest"]
        )
    assert [pin["revision"] for pin in pins.values()] == [COMMIT] * 6
    assert not requests


def test_it_takes_the_groups_that_are_on_or_those_it_is_given(mtk, requests):
    Path("mtk.toml").write_text('[speech]\nsources = "talks"')

    assert list(tomllib.loads(mtk("fetch").out)) == ["speech"]
    assert all(name.startswith(GLM_TTS) for name in downloaded())
    assert list(tomllib.loads(mtk("fetch", "--only", "parity").out)) == ["parity"]


def test_corpora_bring_their_checkpoints_each_once(mtk, repos, requests):
    repos["team/tuned"] = dict.fromkeys(CODEC, b"tuned")
    Path("mtk.toml").write_text(
        'corpus.a.mimi.sources = "a"\ncorpus.b.mimi.sources = "b"\n'
        'corpus.c.mimi = {sources = "c", checkpoint = "team/tuned"}'
    )
    assert "corpus.c.mimi.checkpoint  team/tuned, not downloaded yet" in (before := mtk("doctor").out)
    assert ("mimi group" in before, "speech group" in before) == (False, True)

    pins = tomllib.loads(mtk("fetch").out)

    assert (list(pins), list(pins["corpus"])) == (["mimi", "corpus"], ["c"])
    assert (pins["mimi"]["checkpoint"], pins["corpus"]["c"]["mimi"]["checkpoint"]) == (MIMI, "team/tuned")


def test_a_corpus_that_is_transcribed_brings_its_whisper(mtk, repos, requests):
    repos["team/whisper"] = {"config.json": WHISPER_CONFIG.encode(), "model-00001-of-00002.safetensors": b"shard"}
    Path("mtk.toml").write_text(
        'segment.revision = "v2"\n'
        'corpus.a = {segment = {sources = "a", asr = "team/whisper"}, mimi = {sources = "a.jsonl"}}\n'
        'corpus.b = {segment = {sources = "b", asr = "none"}, mimi = {sources = "b.jsonl"}}'
    )

    pins = tomllib.loads(mtk("fetch").out)

    assert (list(pins), "shard" in downloaded()) == (["mimi", "corpus"], True)
    assert pins["corpus"] == {"a": {"segment": {"asr": "team/whisper", "revision": COMMIT}}}
    assert load_config().corpora["a"].segment.revision is None  # the other model's


def test_one_failure_does_not_stop_the_rest(mtk, repos, requests):
    repos[COSMOS] = 401

    result = mtk("fetch")

    assert (result.code, list(tomllib.loads(result.out))) == (2, ["speech", "mimi", "qwen3", "parity", "segment"])
    assert "HTTP 401; a gated or private repo needs HF_TOKEN" in result.err


def test_a_folder_with_no_decoder_will_do_unless_one_is_pinned(mtk):
    Path("cosmos").mkdir()
    Path("cosmos/encoder.jit").write_text("weights")
    Path("mtk.toml").write_text('[video]\ncheckpoint = "cosmos"\n')

    result = mtk("fetch", "--only", "video")

    assert (result.code, list(tomllib.loads(result.out)["video"])) == (0, ["checkpoint", "digest"])
    Path("mtk.toml").write_text(f'{result.out}decoder_digest = "{"0" * 16}"')
    assert mtk("fetch", "--only", "video").code == 2


@pytest.mark.parametrize(("status", "transient"), [(403, False), (404, False), (408, True), (429, True), (503, True)])
def test_only_an_outage_is_worth_another_try(status, transient, repos, requests):
    repos[GLM_TTS] = status

    with pytest.raises(InputError, match=f"HTTP {status}") as raised:
        finders(load_config(), HubClient(cache_dir="hub"))["speech"]()

    assert raised.value.transient == transient


def test_a_name_that_the_hub_cannot_have_is_not_tried_again(requests):
    with pytest.raises(InputError, match="HFValidationError") as raised:
        finders(load_config(speech={"checkpoint": "a/b--c"}), HubClient(cache_dir="hub"))["speech"]()

    assert not raised.value.transient


def test_a_token_that_was_pasted_badly_is_not_quoted(mtk, requests, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token\x0b2")

    result = mtk("fetch", "--only", "speech")

    assert result.code == 2
    assert "hf_not_a_real_token" not in result.out + result.err


def test_part_of_a_file_is_asked_for_with_the_users_token(requests):
    assert HubClient().read_range(COSMOS, "encoder.jit", 1, 6) == b"vidia"
    assert (requests[0].headers["Range"], requests[0].headers["Authorization"]) == (
        "bytes=1-5",
        "Bearer hf_not_a_real_token",
    )
