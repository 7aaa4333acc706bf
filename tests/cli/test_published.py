import shutil
from pathlib import Path

import pytest

from mtk_assets.models.cosmos.model import FastEncoder
from mtk_assets.models.whispervq.model import FastEncoder as FastSpeechEncoder
from tests.support.clips import cut_off
from tests.support.doctor import facts
from tests.support.hub import COMMIT, COSMOS, GLM_TTS, QWEN, put_stand_ins_in_hub_cache, snapshot

pytestmark = pytest.mark.slow

CODECS = ["mimi.reference", "mimi.fast", "qwen3.reference", "qwen3.fast"]
CHECKS = ["video.reference", "video.fast", "video.rebuilt", "video.fast_decoder", "speech.reference", "speech.fast"]


@pytest.fixture
def doctor(mtk, monkeypatch):
    put_stand_ins_in_hub_cache()
    monkeypatch.setenv("MTK_HUB_CACHE_DIR", "hub")
    return lambda: mtk("doctor", "--published")


def passed(result):
    return [name for name, fact in facts(result).items() if fact.startswith("ok: ")]


def test_the_report_names_the_machine_and_the_weights_and_holds_no_secret(doctor, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("MTK_WEBHOOK_URL", "https://example.invalid/secret")

    result = doctor()

    found = facts(result)
    assert (result.code, passed(result)) == (0, [*CHECKS, *CODECS, "parity.decoder"])
    assert {"mtk", "torch", "huggingface_hub", "cpu", "device"} <= set(found)
    assert found["speech.checkpoint"].startswith(f"stand-in ({GLM_TTS}@{COMMIT}), digest ")
    assert found["video.decoder"].startswith(f"stand-in ({COSMOS}@{COMMIT}), digest ")
    assert "secret" not in result.out + result.err
    assert len(result.out.splitlines()) < 45


def test_one_failure_hides_nothing_else(doctor, monkeypatch, cosmos_checkpoint):
    shutil.copy(cosmos_checkpoint / "decoder.jit", snapshot(COSMOS))  # it runs, and belongs to another encoder
    cut_off(snapshot(QWEN) / "speech_tokenizer/model.safetensors")
    monkeypatch.setattr(FastEncoder, "encode", lambda self, batch: {}["unforeseen"])
    encode = FastSpeechEncoder.encode
    monkeypatch.setattr(FastSpeechEncoder, "encode", lambda self, batch: encode(self, [clip * 0.9 for clip in batch]))

    result = doctor()

    assert (result.code, passed(result)) == (1, ["video.reference", "video.fast_decoder", "speech.reference", *CODECS])
    assert "These failed: video.fast, video.rebuilt, speech.fast, parity.decoder." in result.err
    assert facts(result)["video.fast"] == "PROBLEM: KeyError: 'unforeseen'."


def test_pins_on_the_published_repos_hold_and_other_checkpoints_are_not_taken(doctor):
    shutil.rmtree(snapshot(GLM_TTS))
    pin = f'digest = "{"0" * 16}"'
    Path("mtk.toml").write_text(f'[video]\n{pin}\n[parity]\ncheckpoint = "stand-in"\n{pin}')

    result = doctor()

    found = facts(result)
    assert (result.code, passed(result)) == (1, [*CODECS, "parity.decoder"])
    assert "not the pinned" in found["video.checkpoint"]
    assert "`mtk fetch` has not put it in the cache" in found["speech.checkpoint"]
    assert QWEN in found["parity.checkpoint"]
