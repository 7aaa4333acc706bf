"""What the `encode` methods take."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from mtk_assets import Cosmos, InputError, WhisperVQ
from tests.support.clips import noise, tone, write_frames, write_wav


def test_audio_gives_the_same_ids_in_any_form(whispervq_checkpoint):
    encode, data = WhisperVQ(whispervq_checkpoint, path="fast").encode, write_wav("a.wav").read_bytes()
    samples, rate = soundfile.read("a.wav")
    forms = [
        [data],
        [io.BytesIO(data)],
        [{"bytes": data, "path": "elsewhere.wav"}],
        [{"bytes": None, "path": "a.wav"}],
        [{"array": samples.tolist(), "sampling_rate": rate, "path": None}],
        [torch.tensor(samples, requires_grad=True), rate],
        [torch.tensor(samples)[None], rate],
    ]

    assert [encode(*form).tolist() for form in forms] == [encode("a.wav").tolist()] * len(forms)


def test_a_decoder_from_hugging_face_gives_the_ids_of_its_file(whispervq_checkpoint):
    encode, stereo = WhisperVQ(whispervq_checkpoint, path="fast").encode, np.stack([np.zeros(8000), tone(1, 8000)])
    soundfile.write("a.wav", stereo.T, 8000, "FLOAT")
    # torchcodec needs FFmpeg's shared libraries, so this has only the method that mtk calls.
    decoder = SimpleNamespace(get_all_samples=lambda: SimpleNamespace(data=torch.tensor(stereo), sample_rate=8000))

    assert encode(decoder).tolist() == encode("a.wav").tolist()


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (("a.wav", "b.wav"), "is of type tuple. Give a path, bytes"),
        ({"text": "hello"}, "is of type dict"),
        (io.StringIO("RIFF"), "open as text"),
        (torch.zeros(2, 100), r"float32 \(2, 100\), not one channel"),
        (torch.zeros(100), "needs its sample_rate"),
        (b"", "is empty"),
    ],
)
def test_other_audio_is_refused_plainly(whispervq_checkpoint, audio, cause):
    with pytest.raises(InputError, match=cause):
        WhisperVQ(whispervq_checkpoint).encode(audio)


def test_frames_give_the_same_ids_in_any_form(cosmos_checkpoint):
    encode, frames = Cosmos(cosmos_checkpoint, path="fast").encode, noise(8, 160, 160)
    paths = sorted(write_frames("clip", frames).iterdir())
    mixed = [paths[0].read_bytes(), io.BytesIO(paths[1].read_bytes()), Image.open(paths[2]), torch.tensor(frames[3])]
    expected = encode(paths)

    assert np.array_equal(encode(iter([*mixed, {"bytes": paths[4].read_bytes()}, *frames[5:]])), expected)
    assert np.array_equal(encode(torch.tensor(np.stack(frames))), expected)


@pytest.mark.parametrize("frames", ["clip.mp4", Path("clip.mp4"), b"12345678", Image.new("RGB", (16, 16))])
def test_one_video_or_image_is_not_a_list_of_frames(cosmos_checkpoint, frames):
    with pytest.raises(InputError, match=r"is not a list of frames.*tokenize"):
        Cosmos(cosmos_checkpoint).encode(frames)
