"""Checkpoints and settings that cannot be used get one message, and no table."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import MimiConfig

from mtk_assets import read_table
from mtk_assets.errors import InputError
from mtk_assets.models.mimi import config
from mtk_assets.models.mimi.reference import load_model
from tests.support.clips import cut_off, write_wav
from tests.support.hub import hub_server


@pytest.fixture
def folder(mimi_checkpoint):
    return Path(shutil.copytree(mimi_checkpoint, "weights"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def refusal(mtk):
    def run(checkpoint, *flags):
        write_wav("in/a.wav")
        result = mtk("mimi", "tokenize", "in", "--out", "out", "--checkpoint", checkpoint, *flags)
        assert (result.code, result.out) == (2, "")
        assert not Path("out/current").exists()
        return result.err.splitlines()[-1]

    return run


def test_the_stand_in_needs_no_network_and_is_labelled(mtk):
    write_wav("in/a.wav")

    result = mtk("mimi", "tokenize", "in", "--out", "out", "--checkpoint", "stand-in")

    assert result.code == 0
    assert "stand-in" in result.out + result.err
    assert list(read_table("out").grid[0]) == [7, 8]


def test_another_models_checkpoint_is_refused(refusal, whispervq_checkpoint):
    assert "config.json: has model_type = 'whisper', so it is not Mimi." in refusal(whispervq_checkpoint)


@pytest.mark.parametrize("codebooks", [0, 33])
def test_an_impossible_number_of_codebooks_is_refused(codebooks, refusal, folder):
    assert f"codebooks cannot be {codebooks}" in refusal(folder, "--codebooks", codebooks)


def test_more_codebooks_than_the_checkpoint_has_are_refused(refusal, folder):
    edit_config(folder, num_quantizers=4)

    assert "codebooks = 8: must be from 1 to 4" in refusal(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_causal_conv", False),
        ("pad_mode", "reflect"),
        ("rope_theta", 500.0),
        ("rope_parameters", {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2}),
        ("upsampling_ratios", [8, 5, 4, 2]),
        ("num_key_value_heads", 1),
        ("head_dim", 64),
        ("sliding_window", None),
        ("hidden_size", "32"),
    ],
)
def test_a_variant_that_the_fast_path_would_get_wrong_is_refused(key, value, folder):
    edit_config(folder, **{key: value})

    with pytest.raises(InputError, match=f"config.json: has {key} = "):
        config.read_config(folder)


def test_the_reference_reads_a_config_that_was_saved_on_windows(folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")

    assert load_model(folder, torch.device("cpu")).config.hidden_size == config.read_config(folder).hidden_size


def test_a_value_that_only_transformers_reads_is_named(folder):
    edit_config(folder, attention_dropout=None)

    with pytest.raises(InputError, match=r"config\.json: transformers refuses it: .*attention_dropout"):
        load_model(folder, torch.device("cpu"))


def test_the_defaults_are_those_of_transformers_and_a_config_that_it_saves_is_read(tmp_path):
    theirs = MimiConfig()
    theirs.save_pretrained(tmp_path)

    assert config.read_config(tmp_path) == config.MimiConfig()
    assert {key: getattr(theirs, key) for key in config.ARCHITECTURE if not key.startswith("rope")} == {
        key: value for key, value in config.ARCHITECTURE.items() if not key.startswith("rope")
    }


@pytest.mark.parametrize("path", ["fast", "reference"])
def test_damaged_weights_are_refused(path, refusal, folder):
    tensors = load_file(file := folder / "model.safetensors")
    del tensors["downsample.conv.weight"]
    save_file(tensors, file)
    assert "has no tensor downsample.conv.weight" in refusal(folder, "--path", path)

    cut_off(file)
    assert "model.safetensors: is cut off or damaged" in refusal(folder, "--path", path)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"model_type": "csm", "codec_config": {"model_type": "mimi"}}, "kyutai/mimi with 32 codebooks"),
        ({"model_type": "moshi", "num_codebooks": 12}, "--checkpoint kyutai/mimi --codebooks 12"),
        ({"model_type": "kyutai_speech_to_text"}, "kyutai/mimi with 32 codebooks"),
        ({"model_type": "stt", "mimi_name": "mimi.safetensors", "n_q": 32, "dep_q": 0}, "with 32 codebooks"),
        ({"model_type": "moshi", "mimi_name": "mimi.safetensors", "n_q": 16, "dep_q": 8}, "with 8 codebooks"),
        (None, "For Moshi, use kyutai/mimi with 8 codebooks"),
        ({"model_type": "llama"}, "so it is not Mimi"),
    ],
)
def test_a_larger_model_is_told_what_to_use_before_its_weights_are_fetched(settings, advice, refusal, monkeypatch):
    monkeypatch.setenv("MTK_HUB_CACHE_DIR", "hub")
    files = {"config.json": json.dumps(settings).encode()} if settings else {}
    Path("local").mkdir()
    for name, data in files.items():
        Path("local", name).write_bytes(data)

    with hub_server({"team/large": files | {"model.safetensors": b"gigabytes"}}, monkeypatch) as requests:
        assert advice in refusal("team/large")

    assert not [request for request in requests if request.path.endswith(".safetensors")]
    assert advice in refusal("local")
