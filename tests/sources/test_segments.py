"""Segments and channels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtk_assets import InputError, read_rejects, read_sources, read_table
from mtk_assets.media import audio, blocks
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.models.cosmos.chunks import chunk_pixels, chunk_plans
from mtk_assets.sources import segments
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.listing import source_at
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.segments import source_audio
from mtk_assets.sources.source import Span
from tests.support.clips import number_of, numbered, tone, write_audio, write_frames, write_video
from tests.support.decoders import counting_passes
from tests.support.layouts import put, scanned
from tests.support.tokenizers import ids_by_source

RATE = 8000
STEREO = np.stack([tone(2, RATE, 1), tone(2, RATE, 2)], axis=1)


def segment(name, *span, channel=None):
    return replace(source_at(".", name), span=Span(*span), channel=channel)


def samples_of(source, limits=DEFAULT_LIMITS):
    return np.concatenate([block.samples for block in source_audio(source, limits)])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 11_999), st.integers(1, 4000), st.integers(0, 1)), min_size=1, max_size=8))
def test_any_segments_have_their_own_samples_from_one_pass(monkeypatch, cuts):
    soundfile.write("a.wav", STEREO, RATE, subtype="FLOAT")
    passes = []
    for module in (audio, blocks):
        monkeypatch.setattr(module, "BLOCK", 2000)
    monkeypatch.setattr(segments, "read_channels", lambda *args: passes.append(1) or audio.read_channels(*args))

    for source in Reader([segment("a.wav", a / RATE, n / RATE, channel=c) for a, n, c in cuts], "audio"):
        first, count = round(source.span.offset * RATE), round(source.span.duration * RATE)
        assert np.array_equal(samples_of(source), STEREO[first : first + count, source.channel])

    assert passes == [1]


def test_each_long_segment_gets_its_own_channel_from_two_passes_in_all(monkeypatch):
    call = STEREO * np.repeat([[1, 0], [0, 1]] * 2, RATE // 2, axis=0).astype(np.float32)
    soundfile.write("a.wav", call, RATE, subtype="FLOAT")
    passes = []
    for module in (audio, blocks):
        monkeypatch.setattr(module, "BLOCK", 2000)
    monkeypatch.setattr(blocks, "HELD_BLOCKS", 1)
    monkeypatch.setattr(segments, "read_channels", lambda *args: passes.append(1) or audio.read_channels(*args))

    found = map(samples_of, Reader([segment("a.wav", n / 2, 0.5, channel="auto") for n in range(4)], "audio"))

    assert np.array_equal(np.concatenate(list(found)), call[:, 0] + call[:, 1] / 2)
    assert passes == [1, 1]


def test_a_thousand_segments_decode_their_file_once():
    write_audio("a.mp3", tone(21, 16000)[None], 16000, "libmp3lame", "mono")
    sources = [segment("a.mp3", number / 50, 0.5) for number in reversed(range(1000))]

    assert sum(sum(decode(counting_passes, each, DEFAULT_LIMITS)) for each in Reader(sources, "audio")) == 1


def test_a_segments_rows_are_on_the_files_clock(run):
    soundfile.write(put("in/a.wav", ""), STEREO, RATE)
    put("in/metadata.csv", "file_name,offset,duration,text\na.wav,0:01.25,0.5,late\na.wav,0.5,,rest\n")

    run("in")

    rows = read_table("out")[["source", "start", "duration"]].values.tolist()
    assert rows == [["a.wav#t=0.5", 0.5, 1.5], ["a.wav#t=1.25,1.75", 1.25, 0.5]]


@pytest.mark.parametrize(("duration", "seconds"), [(1.95, 2), (2.05, 2), (1.5, 1.5)])
def test_a_lone_duration_near_the_files_own_is_the_whole_file(duration, seconds):
    soundfile.write("a.wav", STEREO, RATE)

    assert len(samples_of(segment("a.wav", 0, duration, True))) == seconds * RATE


def test_max_seconds_is_of_the_segment():
    soundfile.write("a.wav", STEREO, RATE)
    limits = replace(DEFAULT_LIMITS, max_seconds=1)

    assert len(samples_of(segment("a.wav", 0.5, 1), limits)) == RATE
    with pytest.raises(InputError, match="max_seconds"):
        samples_of(segment("a.wav", 0.5), limits)


def test_channels_are_those_saved_alone(run):
    Path("in").mkdir(), Path("alone").mkdir()
    soundfile.write("in/a.wav", STEREO, RATE, subtype="FLOAT")
    put("in/junk.wav", "junk")
    for name, samples in {"0": STEREO[:, 0], "1": STEREO[:, 1], "mix": STEREO.mean(axis=1)}.items():
        soundfile.write(f"alone/{name}.wav", samples, RATE, subtype="FLOAT")
    run("alone", "expected")
    expected = ids_by_source(read_table("expected"))

    for channel in (0, 1, "mix"):
        run("in", channel=channel)
        assert ids_by_source(read_table("out")) == {"a.wav": expected[f"{channel}.wav"]}
    assert run("in", channel="each")["reused"] == 2
    assert ids_by_source(read_table("out")) == {f"a.wav#channel={n}": expected[f"{n}.wav"] for n in (0, 1)}
    assert read_rejects("out").source.tolist() == ["junk.wav"]
    run("in", channel=2)
    assert read_rejects("out").cause[0] == "has no channel 2. It has 2, numbered from 0."
    with pytest.raises(InputError, match='a number from 0, "mix" or "each"'):
        run("in", channel="left")


@pytest.mark.parametrize("root", ["in", "in/metadata.csv"])
def test_a_row_with_no_times_is_heard_on_its_own_channel(root, run):
    Path("in").mkdir(), Path("alone").mkdir()
    for name, samples in {"left": STEREO[:, 0], "right": STEREO[:, 1]}.items():
        soundfile.write(f"alone/{name}.wav", samples, RATE, subtype="FLOAT")
    for name, samples in {"both": STEREO, "first": STEREO, "second": STEREO, "mono": STEREO[:, 1]}.items():
        soundfile.write(f"in/{name}.wav", samples, RATE, subtype="FLOAT")
    rows = ["both.wav,0,left", "both.wav,1,right", "first.wav,0,left", "second.wav,1,right", "mono.wav,1,right"]
    put("in/metadata.csv", "\n".join(["file_name,channel,text", *rows]))
    put("in/test.txt", "both.wav\nfirst.wav\nsecond.wav\n")
    run("alone", "expected")
    expected = ids_by_source(read_table("expected"))

    run(root, channel="auto")

    texts = dict(read_sources("out")[["source", "text"]].to_numpy())
    assert list(texts) == ["both.wav", "both.wav#channel=1", "first.wav", "mono.wav", "second.wav#channel=1"]
    assert ids_by_source(read_table("out")) == {name: expected[f"{text}.wav"] for name, text in texts.items()}
    if root == "in":
        assert [source.columns.get("split") for source in scanned()] == ["test"] * 3 + [None, "test"]


def frames_of(source):
    return [number_of(frame) for pixels, _, _ in chunk_pixels(source, DEFAULT_LIMITS, "square") for frame in pixels]


@pytest.mark.parametrize(("name", "rate"), [("a.mp4", 25), ("a.mkv", 30)])
def test_a_video_segment_has_the_frames_of_the_segment_saved_alone(name, rate):
    write_video(name, numbered(50), rate)
    cuts = [(3, 16), (19, 10), (20, 30)]

    for source in Reader([segment(name, first / rate, count / rate) for first, count in cuts], "video"):
        first, count = round(source.span.offset * rate), round(source.span.duration * rate)
        write_video(f"alone-{name}", numbered(50)[first : first + count], rate)
        assert frames_of(source) == frames_of(source_at(".", f"alone-{name}"))
    assert next(chunk_plans(segment(name, 1, 0.5), DEFAULT_LIMITS, "square"))["start"] == 1


def test_a_frame_that_is_held_over_a_segment_fills_it():
    write_video("a.mkv", numbered(3), times=[0, 33, 3000])

    assert frames_of(segment("a.mkv", 1, 16 / 30)) == [1] * 16


def test_a_folder_of_frames_has_segments_too():
    write_frames("a", numbered(24))

    assert frames_of(segment("a", 0.2, 8 / 30)) == list(range(6, 14))
    with pytest.raises(InputError, match=r"ends at 0\.80 s"):
        frames_of(segment("a", 0.5, 1))
