import json
from pathlib import Path

import numpy as np
import pytest

from mtk_assets import read_table
from mtk_assets.tables.table import Table
from tests.support.clips import noise, write_frames, write_wav
from tests.support.weights import GOLDENS

AUDIO = GOLDENS / "whispervq/audio"
GOLDEN = np.load(GOLDENS / "whispervq/tts-narrow/goldens.npz")

# GLM-TTS's own code cannot ship here. This has its file and class names, and answers with mtk's golden ids.
CHECKOUT = """
from types import SimpleNamespace
import torch

class WhisperVQConfig:
    from_pretrained = staticmethod(lambda folder, **options: SimpleNamespace(pooling_kernel_size=2))

class WhisperVQEncoder(torch.nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, input_features, attention_mask):
        return SimpleNamespace(quantized_token_ids=torch.tensor([{ids}]))
"""


def write_checkout(ids):
    folder = Path("GLM-TTS/utils/whisper_models")
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("configuration", "modeling"):
        (folder / f"{name}_whisper.py").write_text(CHECKOUT.format(ids=ids))
    return "GLM-TTS"


@pytest.fixture
def whispervq(mtk, whispervq_checkpoint):
    flags = {"ids": "--model-dir", "tokenize": "--checkpoint"}
    return lambda action, *args: mtk("whispervq", action, flags[action], whispervq_checkpoint, *args)


@pytest.fixture
def one_recording():
    Path("in").mkdir()
    Path("in/talk.wav").symlink_to(AUDIO / "odd2_16k.wav")
    return GOLDEN["odd2_16k.ids"].tolist()


@pytest.mark.parametrize("name", ["stereo44k", "long16k"])
def test_ids_prints_the_original_scripts_line(name, whispervq):
    result = whispervq("ids", "--audio", AUDIO / f"{name}.flac", "--device", "cpu")

    ids = GOLDEN[f"{name}.ids"].tolist()
    assert result.out == json.dumps({"count": len(ids), "ids": ids}) + "\n"
    assert ("2 windows of 30 s are joined. The first gave 750" in result.err) == (name == "long16k")


def test_an_unreadable_recording_gets_one_message(whispervq):
    Path("talk.wav").touch()

    assert whispervq("ids", "--audio", "talk.wav") == (2, "", "mtk: talk.wav: is empty.\n")


def test_one_table_never_holds_two_tokenizers(whispervq, mtk, cosmos_checkpoint):
    write_wav("in/talk.wav")
    write_frames("in/clip", noise(8))
    whispervq("tokenize", "in", "--out", "out")

    result = mtk("cosmos", "tokenize", "in", "--out", "out", "--checkpoint", cosmos_checkpoint)

    assert (result.code, result.err) == (2, "mtk: out: holds a whispervq table. Choose another folder.\n")


def test_a_checkout_that_cannot_run_is_a_warning_for_ids_and_fails_a_table(whispervq, one_recording):
    flags = ["--reference-dir", write_checkout([]), "--reference-python", "gone/python"]

    ids = whispervq("ids", "--audio", "in/talk.wav", *flags)
    table = whispervq("tokenize", "in", "--out", "out", *flags)

    assert (ids.code, json.loads(ids.out)["ids"]) == (0, one_recording)
    assert "warning: The ids were not compared" in ids.err
    assert (table.code, Table("out").versions()) == (1, [])
    assert "gone/python: No such file" in table.err


@pytest.mark.slow
def test_the_cause_of_a_checkouts_crash_is_named(whispervq, one_recording):
    result = whispervq("ids", "--audio", "in/talk.wav", "--reference-dir", write_checkout("self.get_mask()"))

    assert result.code == 0
    assert "AttributeError: 'WhisperVQEncoder' object has no attribute 'get_mask'" in result.err


@pytest.mark.slow
def test_a_table_records_its_witness_and_one_wrong_id_fails(whispervq, one_recording):
    whispervq("tokenize", "in", "--out", "out")
    agreed = whispervq("tokenize", "in", "--out", "out", "--reference-dir", write_checkout(one_recording))
    assert json.loads(agreed.out)["witnessed"]["agreement"]["equal"] == len(read_table("out").ids[0])

    wrong = write_checkout([one_recording[0] + 1, *one_recording[1:]])
    for args in (["ids", "--audio", "in/talk.wav"], ["tokenize", "in", "--out", "out"]):
        result = whispervq(*args, "--reference-dir", wrong)
        assert (result.code, result.out) == (1, "")
        assert "do not match those of the checkout" in result.err
    assert Table("out").versions() == [1, 2]
