import json
import shutil
from pathlib import Path

import dagster as dg
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mtk_assets import Cosmos, InputError, WhisperVQ
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.models.cosmos.spec import COSMOS, VideoSettings
from mtk_assets.models.whispervq.spec import WHISPERVQ, SpeechSettings
from tests.support.clips import cut_off, tone
from tests.support.codec import CODEC_GOLDENS, write_checkpoint
from tests.support.hub import COMMIT, put_in_hub_cache


@pytest.fixture
def folder(whispervq_checkpoint):
    return shutil.copytree(whispervq_checkpoint, Path("model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def ids(checkpoint):
    return WhisperVQ(checkpoint, path="fast").encode(tone(0.2), 16000).tolist()


def test_the_published_repos_are_the_defaults_and_a_digest_ignores_where_files_are(cosmos_checkpoint, folder):
    put_in_hub_cache("nvidia/Cosmos-0.1-Tokenizer-DV8x16x16", cosmos_checkpoint)
    hub = put_in_hub_cache("zai-org/GLM-TTS", folder, "speech_tokenizer")

    video, speech = COSMOS.find_checkpoint(VideoSettings(), hub), WHISPERVQ.find_checkpoint(SpeechSettings(), hub)

    assert speech.origin == f"zai-org/GLM-TTS@{COMMIT}"
    assert speech.digest == WHISPERVQ.find_checkpoint(SpeechSettings(checkpoint=folder), hub).digest
    assert [file.name for file in video.files] == ["encoder.jit"]
    assert (
        video.digest == COSMOS.find_checkpoint(VideoSettings(checkpoint=cosmos_checkpoint / "encoder.jit"), hub).digest
    )


def test_a_local_folder_wins_over_the_repo_of_its_name(folder):
    shutil.copytree(folder, "zai-org/GLM-TTS/speech_tokenizer")

    assert WHISPERVQ.find_checkpoint(SpeechSettings(), HubClient(offline=True)).folder.is_relative_to(
        Path("zai-org").absolute()
    )


def test_a_hub_that_cannot_be_reached_says_how_to_supply_the_files():
    with pytest.raises(InputError, match=r"^nvidia/Cosmos.*give a folder that holds encoder\.jit"):
        COSMOS.find_checkpoint(VideoSettings(), HubClient(cache_dir="hub", offline=True))


def test_a_pin_is_the_whole_digest_or_its_start(folder):
    digest = WHISPERVQ.find_checkpoint(SpeechSettings(checkpoint=folder), None).digest
    pinned = [SpeechSettings(checkpoint=folder, digest=pin) for pin in (digest, digest[:16])]
    assert [WHISPERVQ.find_checkpoint(settings, None).digest for settings in pinned] == [digest, digest]

    edit(folder / "config.json", pooling_kernel_size=4)

    for settings in pinned:
        with pytest.raises(InputError, match=f"not the pinned {settings.digest}, so nothing was loaded"):
            WHISPERVQ.find_checkpoint(settings, None)


def test_torchscript_that_is_not_the_pinned_file_is_never_loaded(cosmos_checkpoint, monkeypatch):
    settings = VideoSettings(checkpoint=cosmos_checkpoint)
    encoder, decoder = (find(settings, None).digest for find in (COSMOS.find_checkpoint, COSMOS.find_decoder))
    frames, grid = np.zeros((8, 16, 16, 3), np.uint8), np.zeros((2, 1, 1), int)

    def cosmos(**pins):
        Path("mtk.toml").write_text("[video]\n" + "".join(f'{key} = "{pin}"\n' for key, pin in pins.items()))
        return Cosmos(cosmos_checkpoint, path="fast")

    pinned = cosmos(digest=encoder, decoder_digest=decoder)
    assert pinned.decode(pinned.encode(frames)).shape == (9, 16, 16, 3)

    monkeypatch.setattr(torch.jit, "load", lambda *args, **kwargs: pytest.fail("it was loaded"))
    with pytest.raises(InputError, match=f"encoder.jit is {encoder}, not the pinned {decoder}"):
        cosmos(digest=decoder).encode(frames)
    with pytest.raises(InputError, match=f"decoder.jit is {decoder}, not the pinned {encoder}"):
        cosmos(decoder_digest=encoder).decode(grid)
    with pytest.raises(InputError, match=f'set decoder_digest = "{decoder}"'):
        cosmos(digest=encoder).decode(grid)


def test_the_codecs_pin_holds_for_commands_and_assets(mtk, monkeypatch):
    captures = CODEC_GOLDENS / "captures"
    monkeypatch.setenv("MTK_PARITY_DIGEST", "0" * 16)
    settings = {"checkpoint": write_checkpoint(Path("codec")), "captures": captures}
    defs = build_definitions(lambda: load_config({"parity": settings}))

    result = mtk("parity", "codec", "--dir", captures, "--model", "codec", "--out", "report")

    assert (result.code, "not the pinned" in result.err) == (2, True)
    with pytest.raises(dg.Failure, match="not the pinned"):
        dg.materialize(defs.assets, resources=defs.resources, selection=["codec_parity_report"])


def test_weights_may_be_split_over_files_and_the_config_saved_on_windows(folder):
    whole, tensors = ids(folder), load_file(folder / "model.safetensors")
    names = sorted(tensors)
    for part in range(2):
        save_file({name: tensors[name] for name in names[part::2]}, folder / f"model-{part}.safetensors")
    with pytest.raises(InputError, match="Keep one set of weights"):
        ids(folder)
    (folder / "model.safetensors").unlink()
    config = folder / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))

    assert ids(folder) == whole


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: cut_off(f / "model.safetensors"), "model.safetensors: is cut off or damaged"),
        (lambda f: cut_off(f / "config.json"), "config.json: is not valid JSON"),
        (lambda f: (f / "preprocessor_config.json").unlink(), "holds no preprocessor_config.json"),
        (lambda f: edit(f / "config.json", encoder_ffn_dim=100), "config.json calls for (100, 96)"),
        (lambda f: edit(f / "config.json", quantize_position=9), "has no tensor layers.5"),
        (lambda f: edit(f / "config.json", quantize_vocab_size=None), "has no usable quantize_vocab_size"),
        (lambda f: edit(f / "config.json", d_model="96"), "has no usable d_model"),
        (lambda f: edit(f / "config.json", activation_function="relu"), "activation_function = 'relu'"),
        (lambda f: edit(f / "config.json", pooling_position=0), "pooling_position = 0"),
        (lambda f: edit(f / "preprocessor_config.json", feature_size=80), "feature_size = 80"),
        (lambda f: edit(f / "preprocessor_config.json", dither=0.1), "dither = 0.1"),
    ],
)
def test_a_faulty_speech_checkpoint_is_named(damage, message, folder):
    damage(folder)

    with pytest.raises(InputError) as raised:
        ids(folder)

    assert message in str(raised.value)
