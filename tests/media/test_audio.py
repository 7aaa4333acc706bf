from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch
import torchaudio.functional
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.errors import InputError, Unsuitable
from mtk_assets.media.audio import AudioBlock, read_audio
from mtk_assets.media.container import is_cut_off
from mtk_assets.media.file import MediaFile
from mtk_assets.media.resample import resample_sparsely, windows
from tests.support.clips import cut_off, numbered, tone, write_audio, write_video, write_wav

CODECS = {
    "wav": "pcm_s16le",
    "aiff": "pcm_s16be",
    "au": "pcm_s16be",
    "w64": "pcm_s16le",
    "flac": "flac",
    "oga": "flac",
    "mp3": "libmp3lame",
    "opus": "libopus",
    "m4a": "aac",
    "mka": "pcm_s24le",
    "webm": "libopus",
}
MAGIC = [b"OggS", b"RIFF", b"RIFF\0\1\0\0AVI ", b"RF64", b"\0\0\0\1ftyp", b"\x1aE\xdf\xa3\x18S\x80g", b"NIST", b".snd"]
STEREO = np.stack([tone(3, 48000, seed=1), tone(3, 48000, seed=2)])


def samples_of(media):
    return np.concatenate([sound.samples for sound in read_audio(media)])


@pytest.mark.parametrize(("suffix", "codec"), CODECS.items())
def test_each_format_gives_its_first_channel(suffix, codec):
    path = write_audio(f"talk.{suffix}", STEREO, 48000, codec)

    samples = samples_of(path)

    assert 0 <= len(samples) - STEREO.shape[1] < 1024  # AAC fills its last frame
    assert np.std(samples[: STEREO.shape[1]] - STEREO[0]) < 0.1 * np.std(STEREO[0])
    assert np.array_equal(samples_of(path.read_bytes()), samples)


@pytest.mark.parametrize(("suffix", "codec"), CODECS.items())
def test_each_format_is_refused_when_cut_off(suffix, codec):
    with pytest.raises(InputError, match="cut off"):
        samples_of(cut_off(write_audio(f"talk.{suffix}", STEREO, 48000, codec)))


@pytest.mark.parametrize(("layout", "count", "codec"), [("5.1", 6, "flac"), ("7.1", 8, "flac"), ("7.1", 8, "aac")])
def test_surround_sound_gives_its_first_channel(layout, count, codec):
    channels = np.stack([tone(1, 48000, seed) for seed in range(count)])

    samples = samples_of(write_audio("film.mp4", channels, 48000, codec, layout))

    assert np.corrcoef(samples[:48000], channels[0])[0, 1] > 0.99


@pytest.mark.parametrize("kind", ["RF64", "NIST"])
def test_other_headers_show_a_cut_too(kind):
    soundfile.write("talk.wav", STEREO.T, 48000, format=kind)

    assert len(samples_of(Path("talk.wav"))) == 3 * 48000
    with pytest.raises(InputError, match="cut off"):
        samples_of(cut_off("talk.wav"))


@given(st.sampled_from(MAGIC), st.binary(max_size=80))
def test_any_header_gives_a_verdict(magic, rest):
    assert is_cut_off(MediaFile(magic + rest, "bytes")) in (True, False)


@pytest.mark.parametrize("suffix", ["opus", "mp3"])
def test_files_joined_end_to_end_are_read_whole(suffix):
    parts = [write_audio(f"{n}.{suffix}", STEREO[:, : n * 48000], 48000, CODECS[suffix]).read_bytes() for n in (2, 1)]

    assert len(samples_of(b"".join(parts))) / 48000 == pytest.approx(3, abs=0.1)


def test_a_dropout_is_filled_so_that_later_sound_keeps_its_time():
    with av.open(write_audio("whole.webm", STEREO, 48000, "libopus")) as whole, av.open("call.webm", "w") as call:
        stream = call.add_stream_from_template(whole.streams.audio[0])
        for packet in whole.demux():
            if packet.size and not 1 <= packet.pts * packet.time_base < 2:
                packet.stream = stream
                call.mux(packet)

    samples = samples_of(Path("call.webm"))

    assert len(samples) / 48000 == pytest.approx(3, abs=0.01)
    assert not samples[50_000:94_000].any()
    (window,) = windows(read_audio(Path("call.webm")), 16000, 30)
    assert window.notes == ("gaps in the audio, filled with silence",)


def test_a_broken_packet_is_forgiven_only_at_an_end():
    data = write_audio("talk.mp3", STEREO, 48000, "libmp3lame").read_bytes()
    middle = len(data) // 2

    assert len(samples_of(data + bytes(3000))) == 3 * 48000
    with pytest.raises(InputError, match="damaged"):
        samples_of(data[:middle] + bytes(3000) + data[middle + 3000 :])


def test_an_mp3_that_declares_no_length_is_read_whole():
    quiet_start = np.concatenate([np.zeros((2, 48000), np.float32), STEREO], axis=1)

    samples = samples_of(write_audio("talk.mp3", quiet_start, 48000, "libmp3lame", options={"write_xing": "0"}))

    assert len(samples) >= 4 * 48000


@pytest.mark.parametrize("declared", [0xFFFFFFFF, 0x7FFFF000, 0])
def test_a_wav_that_was_written_to_a_pipe_is_whole(declared):
    path = write_wav("talk.wav")
    whole, data = samples_of(path), bytearray(path.read_bytes())
    data[4:8] = data[40:44] = declared.to_bytes(4, "little")
    path.write_bytes(data)

    assert np.array_equal(samples_of(path), whole)


def test_a_sound_track_starts_on_the_containers_clock():
    path = write_video("clip.ts", numbered(30), sound=tone(1, 48000))

    assert Fraction(1, 100) < next(read_audio(path)).start < 2
    with pytest.raises(Unsuitable, match="no audio track"):
        samples_of(write_video("silent.mp4", numbered(3)))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [([], "no samples"), ([0, np.nan], "not finite"), ([np.inf], "not finite"), ([1e30], "not finite")],
)
def test_samples_that_give_no_valid_ids_are_refused(samples, cause):
    soundfile.write("bad.wav", np.array(samples, np.float32), 16000, subtype="FLOAT")

    with pytest.raises(InputError, match=cause):
        samples_of(Path("bad.wav"))


@given(st.sampled_from([8000, 16000, 22050, 44100, 48000]), st.integers(1, 200_000), st.integers(1000, 90_000))
def test_windows_hold_what_resampling_the_whole_would_give(rate, length, block):
    samples = tone(length / rate, rate)
    blocks = [AudioBlock(samples[i : i + block], rate) for i in range(0, length, block)]

    cut = [window.samples for window in windows(blocks, 16000, 2)]

    assert {len(window) for window in cut[:-1]} <= {32000}
    assert 0 < len(cut[-1]) <= 32000
    whole = torchaudio.functional.resample(torch.from_numpy(samples), rate, 16000)
    np.testing.assert_allclose(np.concatenate(cut), whole, atol=1e-6)


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_the_sparse_resampler_is_torchaudios(rate):
    samples = tone(0.3, rate)
    exact = torchaudio.functional.resample(torch.from_numpy(samples).double(), rate, 16000)

    np.testing.assert_allclose(resample_sparsely(samples, rate, 16000), exact, atol=1e-6)


def test_a_rate_with_no_common_factor_is_resampled():
    (window,) = windows([AudioBlock(np.sin(np.arange(44101, dtype=np.float32) * np.float32(0.05)), 44101)], 16000, 30)

    expected = np.sin(np.arange(16000) * 0.05 * 44101 / 16000)
    np.testing.assert_allclose(window.samples[50:-50], expected[50:-50], atol=5e-3)
