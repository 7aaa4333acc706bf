"""A source that asks too much, or breaks its decoder, is rejected, and the run goes on."""

import struct
import zlib
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import soundfile

from mtk_assets import InputError, read_rejects, read_table
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.models.cosmos.chunks import chunk_pixels, chunk_plans
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.listing import source_at
from mtk_assets.sources.segments import source_audio
from tests.support.clips import numbered, tone, write_audio, write_frames, write_video, write_wav
from tests.support.decoders import capped, misbehaving
from tests.support.tokenizers import counts


def refusal(function, name, *args, **limits):
    """With 256 MB to spare."""
    with pytest.raises(InputError) as raised:
        list(decode(capped, source_at(".", name), replace(DEFAULT_LIMITS, **limits), function, *args))
    return str(raised.value)


def test_a_decoder_that_crashes_or_hangs_costs_only_its_file(update, speech, monkeypatch):
    for number, name in enumerate(["a_crash", "b_hang", "b_stop"]):
        write_wav(f"in/{name}.wav", seed=10 + number)
    with monkeypatch.context() as patch:
        patch.setattr("mtk_assets.pipeline.audio.source_audio", misbehaving)
        assert update(speech(timeout_seconds=1.5)).counts == counts(encoded=3, rejected=3)

    causes = [cause.removeprefix("cannot be read: its decoder ") for cause in read_rejects("out").cause]
    assert [cause.partition(". The next")[0] for cause in causes] == [
        "died (Segmentation fault)",
        "gave nothing for 1.5 s",
        "gave nothing for 1.5 s",
    ]
    assert read_table("out").source.tolist() == ["a.wav", "b.wav", "c.wav"]
    assert psutil.STATUS_STOPPED not in [child.status() for child in psutil.Process().children()]
    assert update().counts == counts(encoded=3, reused=3)


def test_a_higher_limit_tries_its_rejects_again(update, speech):
    assert update(speech(max_seconds=1)).counts == counts(encoded=2, rejected=1)
    assert read_rejects("out").cause.tolist() == ["lasts over the 1 s that max_seconds allows."]
    assert update(speech(max_seconds=2)).counts == counts(encoded=1, reused=2)


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.aac", "aac"), ("a.m4a", "aac")])
def test_long_sound_is_refused_whether_or_not_it_declares_its_length(name, codec):
    write_audio(name, tone(3)[None], 16000, codec, "mono")

    assert refusal(source_audio, name, max_seconds=2).endswith(f"{name}: lasts over the 2 s that max_seconds allows.")


@pytest.mark.parametrize(("rate", "cause"), [(1, "max_seconds"), (2_000_000, "sample rate")])
def test_an_absurd_sample_rate_is_refused(rate, cause):
    soundfile.write("a.wav", np.zeros(100_000), rate)

    assert cause in refusal(source_audio, "a.wav")


@pytest.mark.parametrize("function", [chunk_pixels, chunk_plans])
@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "frames"])
@pytest.mark.parametrize(("limit", "value"), [("max_seconds", 0.9), ("max_pixels", 64 * 48 - 1)])
def test_a_video_just_past_a_limit_is_refused(function, name, limit, value):
    (write_video if "." in name else write_frames)(name, numbered(30))
    exact = replace(DEFAULT_LIMITS, max_seconds=1.04, max_pixels=64 * 48)

    assert len(list(function(source_at(".", name), exact, "square"))) == 4
    assert limit in refusal(function, name, "square", **{limit: value})


def png_of(side):
    """Black, and a thousandth of its decoded size."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 3, 0, 0, 0)) + chunk(b"PLTE", bytes(6))
    pixels = chunk(b"IDAT", zlib.compress(bytes(side * (1 + side // 8))))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("side", [12_000, 16_000])
def test_huge_pictures_are_refused_before_they_are_decoded(side):
    Path("frames").mkdir()
    for number in range(8):
        Path(f"frames/{number}.png").write_bytes(png_of(side))

    assert "frame 1 of 8" in (message := refusal(chunk_pixels, "frames", "square"))
    assert "max_pixels" in message


@pytest.mark.parametrize("declared", [64, 16_000])
def test_huge_frames_are_refused_whatever_the_container_declares(declared):
    with av.open("a.mov", "w") as container:
        stream = container.add_stream("png", rate=30)
        stream.width, stream.height, stream.pix_fmt = declared, declared, "monob"
        packet = av.Packet(png_of(16_000))
        packet.stream, packet.pts, packet.dts, packet.duration = stream, 0, 0, 1
        container.mux(packet)

    assert "max_pixels" in refusal(chunk_pixels, "a.mov", "square")


def test_a_sliver_is_refused_where_it_would_be_enlarged():
    write_frames("frames", numbered(8, width=2000, height=2))

    assert "frames: is over 8 times as long" in refusal(chunk_pixels, "frames", "aspect")


def test_reading_through_a_long_file_gives_signs_of_life(monkeypatch):
    signs = []
    monkeypatch.setattr("mtk_assets.media.container.still_working", lambda: signs.append(1))
    write_video("a.mp4", numbered(600, 16, 16))

    next(chunk_plans(source_at(".", "a.mp4"), DEFAULT_LIMITS, "square"))

    assert len(signs) == 2
    assert len(list(decode(chunk_plans, source_at(".", "a.mp4"), DEFAULT_LIMITS, "square"))) == 75
