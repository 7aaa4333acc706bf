import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from mtk_assets import InputError, WhisperVQ
from mtk_assets.cosmos.checkpoint import find_cosmos
from mtk_assets.cosmos.settings import VideoSettings
from mtk_assets.whispervq.checkpoint import find_whispervq
from mtk_assets.whispervq.settings import SpeechSettings
from mtk_resources import Hub
from tests.clips import cut_off, tone

COMMIT = "c0ffee" * 6 + "c0ff"


def put_in_hub_cache(repo, folder, subfolder=""):
    home = Path("hub", f"models--{repo.replace('/', '--')}")
    shutil.copytree(folder, home / "snapshots" / COMMIT / subfolder)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    return Hub(cache_dir="hub", offline=True)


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

    video, speech = find_cosmos(VideoSettings(), hub), find_whispervq(SpeechSettings(), hub)

    assert speech.origin == f"zai-org/GLM-TTS@{COMMIT}"
    assert speech.digest == find_whispervq(SpeechSettings(checkpoint=folder), hub).digest
    assert [file.name for file in video.files] == ["encoder.jit"]
    assert video.digest == find_cosmos(VideoSettings(checkpoint=cosmos_checkpoint / "encoder.jit"), hub).digest


def test_a_local_folder_wins_over_the_repo_of_its_name(folder):
    shutil.copytree(folder, "zai-org/GLM-TTS/speech_tokenizer")

    assert find_whispervq(SpeechSettings(), Hub(offline=True)).folder.is_relative_to(Path("zai-org").absolute())


def test_a_hub_that_cannot_be_reached_says_how_to_supply_the_files():
    with pytest.raises(InputError, match=r"^nvidia/Cosmos.*give a folder that holds encoder\.jit"):
        find_cosmos(VideoSettings(), Hub(cache_dir="hub", offline=True))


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
