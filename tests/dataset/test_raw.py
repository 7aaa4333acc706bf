import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from megatron import energon
from megatron.energon.cli.main import main as energon_command
from PIL import Image

from mtk_assets.dataset import AVLMDataModule, AVLMSampleConfig
from mtk_assets.dataset.raw.decode import Item, decode
from mtk_assets.errors import MtkError
from mtk_assets.media.video import read_video
from mtk_assets.samples import SAMPLES
from tests.support.corpora import byte_tokenizer, write_tar

NEMO = {"__module__": "nemo.collections.avlm.data.energon.media_to_text_config", "__class__": "MediaToMediaSample"}
MEDIA = {"image": "png", "video": "mp4", "audio": "wav", "offset": "json[offset]", "duration": "json[duration]"}
PIXELS = np.random.default_rng(0).integers(256, size=(3, 20, 3), dtype=np.uint8)
RAMP = np.linspace(0, 0.8, 16000, dtype=np.float32)
FILM = (SAMPLES / "video/bunny_640x360_25fps_audio.mp4").read_bytes()
TURNS = ["Say yes. <audio>", "yes", "Or <|eos|> <image>?", "Say yes."]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|done|>\n{% endfor %}"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    Image.fromarray(PIXELS).save(png := io.BytesIO(), "png")
    soundfile.write(wav := io.BytesIO(), np.stack([RAMP, 0 * RAMP], 1), 16000, "FLOAT", format="wav")
    conversations = [{"from": ["human", "gpt"][n % 2], "value": value} for n, value in enumerate(TURNS)]
    talk = {"offset": 0.25, "duration": 0.5, "conversations": conversations}
    film = {"offset": 0.4, "duration": 0.2, "conversations": None}
    samples = {
        "talk": {"png": png.getvalue(), "wav": wav.getvalue(), "json": json.dumps(talk).encode(), "txt": b"hi"},
        "film": {"mp4": FILM, "json": json.dumps(film).encode(), "txt": b"a rabbit\n"},
    }
    write_tar(folder / "shard.tar", samples)
    flags = "--non-interactive --split-ratio 1,0,0 --skip-dataset-yaml --num-workers 1 --no-progress".split()
    energon_command(["prepare", str(folder), *flags], standalone_mode=False)
    return folder


@pytest.fixture
def load(prepared):
    """Each batch of a copy of the dataset, by its first key."""

    def read(config, **arguments):
        shutil.copytree(prepared, "raw", dirs_exist_ok=True)
        Path("raw/.nv-meta/dataset.yaml").write_text(yaml.dump(config))
        module = AVLMDataModule("raw", **{"num_workers": 0} | arguments)
        return {batch["__keys__"][0]: batch for batch in module.read_split("train")}

    return read


def mapped(**fields):
    return {"sample_type": NEMO, "field_map": MEDIA | fields}


def answered(batch):
    return batch["labels"][batch["loss_mask"].bool()].tolist()


def test_the_original_yaml_loads_images_audio_and_video(load):
    batches = load(mapped(text="txt"), num_workers=1)
    talk, film = batches["talk"], batches["film"]

    assert talk["tokens"].tolist() == [[-200, -300, *b"\nhi"]]
    assert np.array_equal(talk["images"][0].permute(1, 2, 0), PIXELS)
    assert np.array_equal(talk["audios"][0], RAMP[4000:12000] / 2)
    assert film["tokens"].tolist() == [[-200] * 5 + [-300, *b"\na rabbit"]]
    assert answered(film) == [*b"a rabbit", 257]
    tenth = next(frame for number, frame in enumerate(read_video(FILM)) if number == 10)
    assert np.array_equal(film["images"][0].permute(1, 2, 0), tenth.image())
    assert (film["audio_lengths"].tolist(), film["image_sizes"].tolist()) == ([3200], [[360, 640]] * 5)
    assert not any(name.startswith("nemo") for name in sys.modules)
    assert yaml.safe_load(Path("raw/.nv-meta/dataset.yaml").read_text()) == mapped(text="txt")


def test_encoder_configs_set_the_placeholders_and_a_processor_makes_tiles(load):
    from transformers import CLIPImageProcessor

    config = AVLMSampleConfig(
        audio_encoder_config={"model_type": "whisper", "window_stride": 0.01, "num_mel_bins": None},
        image_encoder_config={"model_type": "vit", "img_width": 28, "img_height": 28, "patch_size": 14},
        video_frame_rate=10,
        audio_video_tokens_concatenate_pattern="audio_video",
    )
    processor = CLIPImageProcessor(size=28, crop_size=28)

    (batch,) = load(
        mapped(), multimodal_sample_config=config, image_processor=processor, packing_buffer_size=4
    ).values()

    assert batch["tokens"].tolist() == [[-200] * 4 + [-300] * 26 + [-300] * 11 + [-200] * 8]
    assert (batch["images"].shape, batch["num_image_tiles"].tolist()) == ((3, 3, 28, 28), [1, 1, 1])
    assert (batch["audios"].shape, batch["cu_seqlens"].tolist()) == ((2, 8000), [0, 30, 49])
    assert torch.equal(batch["images"][0], processor(Image.fromarray(PIXELS), return_tensors="pt").pixel_values[0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"audio_encoder_config": {"encoder_downsampling": 4}}, "encoder_downsampling"),
        ({"audio_encoder_config": {"model_type": "whisper"}, "audio_sample_rate": 24000}, "must equal"),
    ],
)
def test_a_config_that_would_miscount_the_placeholders_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        AVLMSampleConfig(**settings)


def test_only_answers_and_their_stop_token_have_a_loss(load):
    tokenizer = byte_tokenizer([" Say yes user assistant"])
    tokenizer.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE

    talk = load(mapped(conversations="json[conversations]"), tokenizer=tokenizer)["talk"]

    tokens = talk["tokens"][0].tolist()
    assert tokenizer.decode(answered(talk)) == " yes<|done|> Say yes.<|done|>"
    assert answered(talk)[:2] == tokenizer.encode(" yes<|done|>")
    assert tokens[: tokens.index(-300)] == tokenizer.encode("<|turn|>user: Say yes. ")
    assert tokens.index(-300) < tokens.index(-200)
    assert tokenizer.eos_token_id not in tokens


@pytest.mark.parametrize("facts", ["json.loads(raw['json'])", "raw['json']"])
def test_a_sample_loader_may_expect_bytes_or_parsed_json(load, facts):
    Path("raw/.nv-meta").mkdir(parents=True)
    Path("raw/.nv-meta/sample_loader.py").write_text(
        "import json\n"
        "def sample_loader(raw):\n"
        f"    sound = dict(media_value=raw.get('wav') or raw['mp4'], duration={facts}['duration'])\n"
        "    return dict(context=['<audio>What?', 'Sure?'], answers=[raw['txt'], 'yes'], audios=[sound])\n"
    )

    talk = load(
        {"sample_type": NEMO, "sample_loader": "sample_loader.py", "part_filter": ["wav", "mp4", "json", "txt"]}
    )["talk"]

    assert talk["tokens"].tolist() == [[-300, *b"What?\nhi", 257, *b"Sure?\nyes"]]
    assert answered(talk) == [*b"hi", 257, *b"yes", 257]
    assert np.array_equal(talk["audios"][0], RAMP[:8000] / 2)


def test_a_crude_dataset_is_read_by_suffix_and_can_be_previewed(load, mtk):
    batches = load({"__module__": "megatron.energon", "__class__": "CrudeWebdataset"})

    assert answered(batches["talk"]) == [*b"yes", 257, *b"Say yes.", 257]
    assert "film: 15 tokens\n  <image> x 5\n  <audio> x 1\n  '\\na rabbit'" in mtk("dataset", "preview", "raw").out


@pytest.mark.parametrize(("channels", "kind"), [(1, "wav"), (2, "flac"), (8, "flac"), (12, "wav")])
def test_sound_is_mixed_down_resampled_and_cut(channels, kind):
    levels = np.linspace(0.5, 0.1, channels)
    soundfile.write(file := io.BytesIO(), np.tile(levels, (44100, 1)), 44100, format=kind)

    (sound,) = decode(Item("audio", file.getvalue(), 0.5, 0.75), 16000, None, "sequential")

    assert sound.shape == (4000,)
    assert sound[50:-50] == pytest.approx(levels.mean(), abs=1e-3)
    with pytest.raises(MtkError, match="holds nothing in the stretch that starts at 2 s"):
        list(decode(Item("audio", file.getvalue(), 2), 16000, None, "sequential"))


class Untouched(energon.TaskEncoder):
    def batch(self, samples):
        return {"__keys__": [samples[0].__key__], "sample": samples[0]}


def test_a_users_encoder_gets_the_media_as_bytes(load):
    film = load(mapped(), task_encoder=Untouched())["film"]["sample"]

    assert (film.video, film.image, film.offset) == (FILM, None, 0.4)


@pytest.mark.parametrize(
    ("fields", "arguments", "cause"),
    [
        ({"image": "jpg"}, {}, "sample talk: has nothing where field_map looks for image. Its parts are json, png"),
        ({"text": "json[words]"}, {}, "looks for text"),
        ({"offset": "json[start]"}, {}, "looks for offset"),
        ({"picture": "png"}, {}, "field_map has picture"),
        ({"image": "png,txt", "text": "txt"}, {}, "sample film: image: must be the bytes of a file"),
        ({"image": "png,mp4"}, {}, "sample film: image: is not an image"),
        ({"offset": "txt"}, {}, "offset: must be a number of seconds"),
        ({"text": "txt"}, {"seq_length": 9}, "sample film: seq_length: is 9, and this sample is longer"),
    ],
)
def test_a_bad_sample_is_an_error_that_names_it(load, fields, arguments, cause):
    with pytest.raises(MtkError, match=cause):
        load(mapped(**fields), **arguments)
