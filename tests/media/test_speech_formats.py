"""Telephone audio, NIST SPHERE, and what recorders get slightly wrong."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mtk_assets import InputError
from mtk_assets.media.audio import read_audio
from mtk_assets.media.file import HEADERLESS
from mtk_assets.media.limits import MAYBE_FALSE_GAPS
from mtk_assets.sources.names import AUDIO
from tests.support.clips import cut_off, tone, write_audio, write_wav
from tests.support.tokenizers import counts


def decoded(path):
    blocks = list(read_audio(Path(path)))
    return np.concatenate([block.samples for block in blocks]), blocks[0].rate


@pytest.mark.parametrize(
    ("name", "subtype", "rate"),
    [
        ("a.ulaw", "ULAW", 8000),
        ("a.PCMU", "ULAW", 8000),
        ("a.alaw", "ALAW", 8000),
        ("a.sln16", "PCM_16", 16000),
        ("a.gsm", "GSM610", 8000),
    ],
)
def test_telephone_audio_is_known_by_its_suffix(name, subtype, rate):
    sound = np.concatenate([np.zeros(160), tone(1, rate)])  # mu-law's silence looks like the start of an MP3 frame
    soundfile.write(name, sound, rate, subtype, format="RAW")
    expected, _ = soundfile.read(
        name, len(sound), dtype="float32", format="RAW", subtype=subtype, samplerate=rate, channels=1
    )

    samples, found = decoded(name)

    assert (len(samples), found) == (len(sound), rate)
    assert np.abs(samples - expected).max() < 1e-3
    assert AUDIO.issuperset(HEADERLESS)


def test_telephone_audio_whose_suffix_is_corrected_is_encoded_again(update):
    soundfile.write("in/call.ulaw", tone(1, 8000), 8000, "ALAW", format="RAW")
    assert update().counts == counts(encoded=4)

    Path("in/call.ulaw").rename("in/call.alaw")

    assert update().counts == counts(encoded=1, reused=3)


def test_g722_is_read_at_16_khz():
    samples, rate = decoded(write_audio("a.g722", tone(1.01)[None], 16000, "g722", "mono"))

    assert (len(samples), rate) == (16160, 16000)


def test_a_header_wins_over_a_telephone_suffix():
    assert np.array_equal(decoded(write_wav("a.ulaw"))[0], decoded(write_wav("a.wav"))[0])


def write_shorten(path, channels, coding="pcm"):
    """SPHERE at 16 kHz, with each block of 256 int16 samples coded as its differences."""

    def rice(value, width):
        return "0" * (value >> width) + "1" + (f"{value % 2**width:0{width}b}" if width else "")

    def number(value):
        return rice(value.bit_length(), 2) + rice(value, value.bit_length())

    little_endian, differences, new_size, end = 5, rice(1, 2), rice(5, 2), rice(4, 2)
    bits = [number(value) for value in (little_endian, len(channels), 256, 0, 0, 0)]
    steps = np.diff(channels.astype(int), prepend=0)
    for block in np.split(steps, range(256, steps.shape[1], 256), axis=1):
        bits += [new_size, number(block.shape[1])] if block.shape[1] < 256 else []
        for channel in block.tolist():
            bits += [
                differences,
                rice(11, 3),
                *(rice(2 * step if step >= 0 else -2 * step - 1, 12) for step in channel),
            ]
    stream = "".join([*bits, end])
    stream += "0" * (-len(stream) % 32)
    coding += ",embedded-shorten-v2.00"
    header = (
        f"NIST_1A\n   1024\nchannel_count -i {len(channels)}\nsample_count -i {channels.shape[1]}\n"
        "sample_rate -i 16000\nsample_n_bytes -i 2\nsample_byte_format -s2 01\n"
        f"sample_coding -s{len(coding)} {coding}\nend_head\n"
    )
    Path(path).write_bytes(header.ljust(1024).encode() + b"ajkg\2" + int(stream, 2).to_bytes(len(stream) // 8))
    return path


@pytest.mark.parametrize(("channels", "seconds"), [(1, 0.1), (2, 2.5)])
def test_shorten_gives_its_exact_samples_and_a_part_of_it_is_refused(channels, seconds):
    sound = np.stack([(tone(seconds) * 20000).astype(np.int16)] * channels)

    samples, rate = decoded(write_shorten("a.wv1", sound))

    assert rate == 16000
    assert np.array_equal(samples * 32768, sound[0])
    with pytest.raises(InputError, match=r"cut off|damaged"):
        decoded(cut_off("a.wv1", 0.9))


def test_a_corpus_of_shortened_mu_law_is_refused_with_the_way_to_convert_it(mtk, whispervq_checkpoint):
    write_shorten("a.sph", np.zeros((2, 300)), "ulaw")

    result = mtk("whispervq", "tokenize", ".", "--out", "out", "--checkpoint", whispervq_checkpoint)

    assert result.code == 2
    assert "with shorten, which FFmpeg cannot decode. Convert it with `sph2pipe" in result.err


@pytest.mark.parametrize(("subtype", "over"), [("PCM_16", 8), ("PCM_24", 1), ("FLOAT", 12)])
def test_a_wav_header_that_is_a_few_bytes_over_is_read_whole(subtype, over):
    soundfile.write("clean.wav", tone(0.5), 16000, subtype)
    data = bytearray(Path("clean.wav").read_bytes())
    for at in (4, data.index(b"data") + 4):
        struct.pack_into("<I", data, at, struct.unpack_from("<I", data, at)[0] + over)
    Path("a.wav").write_bytes(data)

    assert np.array_equal(decoded("a.wav")[0], decoded("clean.wav")[0])


@pytest.mark.parametrize("rates", [(16000, 48000), (48000, 16000, 44100)])
def test_adts_whose_rate_changes_gets_no_silence(rates):
    parts = [write_audio(f"{rate}.aac", tone(1, rate)[None], rate, "aac", "mono") for rate in rates]

    blocks = list(read_audio(b"".join(part.read_bytes() for part in parts)))

    for rate, part in zip(rates, parts, strict=True):
        assert sum(len(block.samples) for block in blocks if block.rate == rate) == len(decoded(part)[0])


def test_rows_in_which_an_earlier_release_may_have_made_up_silence_are_made_again(update, speech, monkeypatch):
    earlier = speech()
    items = earlier.items
    earlier.items = lambda source: (replace(item, notes=(MAYBE_FALSE_GAPS,)) for item in items(source))
    with monkeypatch.context() as patch:
        patch.setattr("mtk_assets.tables.cache.MAYBE_FALSE_GAPS", "no such note")
        patch.setattr("mtk_assets.media.limits.RULES", 2)
        update(earlier)

    assert update().counts == counts(encoded=3)
