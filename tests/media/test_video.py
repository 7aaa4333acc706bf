from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.errors import InputError, Unsuitable
from mtk_assets.media.frame import Frame, at_rate
from mtk_assets.media.video import probe_video, read_video
from tests.support.clips import cut_off, noise, number_of, numbered, tone, write_audio, write_video

CONTAINERS = {
    "mp4": "libx264",
    "mov": "libx264",
    "mkv": "libx264",
    "ts": "libx264",
    "avi": "libx264",
    "flv": "libx264",
    "webm": "libvpx-vp9",
}


def numbers_at_30(path):
    return [number_of(frame.image()) for frame in at_rate(read_video(path), 30)]


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS.items())
def test_a_30_fps_clip_gives_each_frame_once_in_any_container(suffix, codec):
    path = write_video(f"clip.{suffix}", numbered(41), codec=codec)

    assert numbers_at_30(path) == list(range(41))
    assert [frame.time for frame in probe_video(path)] == [frame.time for frame in read_video(path)]


@pytest.mark.parametrize(("rate", "expected"), [(25, [0, 1, 2, 2, 3, 4, 5, 6, 7, 7, 8, 9]), (60, [0, 2, 4, 6, 8])])
def test_other_rates_take_the_nearest_frame(rate, expected):
    assert numbers_at_30(write_video("clip.mp4", numbered(10), rate)) == expected


def test_a_variable_rate_goes_by_each_frames_time():
    path = write_video("clip.mkv", numbered(4), times=[500, 533, 700, 733])

    assert numbers_at_30(path) == [0, 1, 1, 1, 1, 1, 2, 3]
    assert next(read_video(path)).time == Fraction(1, 2)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=30), st.integers(-500, 500))
def test_every_tick_gets_the_nearest_frame_that_starts_within_half_a_tick(gaps, offset):
    times = [Fraction(offset + sum(gaps[:i]), 1000) for i in range(len(gaps))]
    frames = [Frame(time, Fraction(gap, 1000), (1, 1), None) for time, gap in zip(times, gaps, strict=True)]

    chosen = [frame.time for frame in at_rate(frames, 30)]

    ticks = [times[0] + Fraction(k, 30) for k in range(len(chosen))]
    started = {tick: [time for time in times if time <= tick + Fraction(1, 60)] for tick in ticks}
    assert chosen == [min(started[tick], key=lambda time: abs(time - tick)) for tick in ticks]
    assert abs(len(chosen) - 30 * sum(gaps) / 1000) <= 1


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_frame_is_set_upright(degrees, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    path = write_video("clip.mp4", [stored], prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(stored, degrees // 90)
    expected = expected[:, ::-1] if mirrored else expected

    frame = next(read_video(path))

    assert np.array_equal(np.asarray(frame.image()) > 128, expected > 128)
    assert frame.size == expected.shape[1::-1]


def test_an_oblique_rotation_is_refused():
    with pytest.raises(InputError, match="no multiple of 90"):
        next(read_video(write_video("clip.mp4", numbered(1), prepare=lambda s: s.set_display_rotation(30))))


def test_wide_pixels_widen_the_displayed_size():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert next(read_video(write_video("clip.mp4", numbered(1), prepare=widen))).size == (96, 48)


def test_colour_tags_are_followed():
    colour = np.full((48, 64, 3), (200, 40, 90), np.uint8)
    with av.open("tagged.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=30, width=64, height=48, options={"crf": "1"})
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2  # BT.709, full range
        frame = av.VideoFrame.from_ndarray(colour).reformat(format="yuv420p", dst_colorspace=1, dst_color_range=2)
        container.mux([*stream.encode(frame), *stream.encode()])

    frame = next(read_video(Path("tagged.mp4")))

    assert np.abs(np.asarray(frame.image(), int) - colour).max() <= 3
    assert frame.notes == ()
    assert next(read_video(write_video("plain.mp4", [colour]))).notes == ("untagged colour, read as BT.601",)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp4", None),
        ("mp4", {"movflags": "faststart"}),
        ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("mp4", {"movflags": "faststart", "output_ts_offset": "100"}),
        ("mkv", None),
        ("flv", None),
        ("avi", None),
        ("asf", None),
    ],
)
@pytest.mark.parametrize("read", [read_video, probe_video])
def test_a_file_that_is_cut_off_is_refused(read, suffix, options, share):
    path = write_video(f"clip.{suffix}", noise(60), options=options)
    assert len(list(read(path))) == 60
    cut_off(path, share)

    with pytest.raises(InputError, match="cut off"):
        list(read(path))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_that_outlasts_the_picture_is_no_cut(suffix):
    assert len(numbers_at_30(write_video(f"clip.{suffix}", numbered(15), sound=tone(2, 48000)))) == 15


def test_a_timestamp_hours_ahead_is_refused_and_not_filled_with_frames():
    with pytest.raises(InputError, match=r"jumps from 0\.03 s to 7200\.00 s"):
        numbers_at_30(write_video("clip.mkv", numbered(3), times=[0, 33, 7_200_000]))


@pytest.mark.parametrize(("pix_fmt", "flags"), [("yuv420p10le", ""), ("yuv420p", "+ildct+ilme")])
def test_10_bit_and_interlaced_frames_are_converted_as_ffmpeg_does(pix_fmt, flags):
    def prepare(stream):
        stream.pix_fmt, stream.options = pix_fmt, {"flags": flags} if flags else {}

    path = write_video("clip.mkv", noise(1), prepare=prepare)
    with av.open(path) as container:  # what `ffmpeg -i clip.mkv frame.png` sets up
        graph = av.filter.Graph()
        source = graph.add_buffer(template=container.streams.video[0])
        steps = [graph.add("scale", "flags=bicubic"), graph.add("format", "rgb24"), graph.add("buffersink")]
        graph.link_nodes(source, *steps).configure()
        graph.push(next(container.decode(video=0)))

    assert np.array_equal(next(read_video(path)).image(), graph.pull().to_ndarray())


def test_a_damaged_packet_is_refused():
    path = write_video("clip.mp4", noise(30))
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)
    path.write_bytes(data)

    with pytest.raises(InputError, match="damaged"):
        list(read_video(path))


def test_a_colon_in_the_name_is_no_protocol():
    write_video("take:1.mp4", numbered(3))

    assert numbers_at_30(Path("take:1.mp4")) == [0, 1, 2]


def test_a_file_with_only_sound_is_unsuitable():
    with pytest.raises(Unsuitable, match="no video track"):
        next(read_video(write_audio("talk.mp4", tone(1)[None], 16000, "aac", "mono")))
