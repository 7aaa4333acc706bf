"""Several decoders for one video give what one does, or give way to it."""

import zlib
from fractions import Fraction

import av
import numpy as np
import pytest

from mtk_assets.errors import InputError
from mtk_assets.media import parts as media_parts
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits
from mtk_assets.models.cosmos import chunks
from mtk_assets.models.cosmos.chunks import chunk_pixels
from mtk_assets.sources.listing import source_at
from mtk_assets.sources.source import Span
from tests.support.clips import cut_off, moving, remux, tone, write_video


@pytest.fixture(autouse=True)
def short_parts_in_this_process(monkeypatch):
    monkeypatch.setattr(media_parts, "SHORTEST_PART", 1)
    monkeypatch.setattr(chunks, "decode", lambda function, *args: function(*args))


def clip(name, options=None, turn=0, **more):
    def prepare(stream):
        stream.options = {"g": "20"} | (options or {})
        if turn:
            stream.set_display_rotation(turn)

    return write_video(name, moving(150), prepare=prepare, **more)


def x264(params):
    return {"x264-params": f"scenecut=0:b-adapt=0:{params}"}


def summary(chunks):
    return [(zlib.crc32(pixels), times, notes) for pixels, times, notes in chunks]


def whole(path, limits=DEFAULT_LIMITS, convention="square"):
    return summary(chunk_pixels(source_at(".", path.name), limits, convention))


def in_parts(path, limits=DEFAULT_LIMITS, convention="square"):
    return [summary(part) for part in chunks.chunk_pixels_in_parts(source_at(".", path.name), limits, convention, 3)]


def shifted(seconds):
    def change(packet):
        ticks = round(seconds / packet.time_base)
        packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks

    return change


def without_start(path):
    path.write_bytes(path.read_bytes()[20 * 188 :])  # whole packets of MPEG-TS
    return path


HELD = np.cumsum(np.random.default_rng(0).choice([5, 17, 33, 40, 300], 150, p=[0.1, 0.3, 0.3, 0.25, 0.05])).tolist()
OPEN_GOP = x264("open-gop=1:bframes=3")
FILES = {
    "B-frames": lambda: clip("a.mp4", x264("bframes=3"), sound=tone(5, 48000)),
    "open GOPs": lambda: clip("a.mp4", OPEN_GOP),
    "open GOPs in MPEG-TS": lambda: clip("a.ts", OPEN_GOP, sound=tone(5, 48000)),
    "open GOPs in HEVC": lambda: clip("a.mkv", {"x265-params": "log-level=none:open-gop=1"}, codec="libx265"),
    "MPEG-2": lambda: clip("a.ts", {"bf": "2"}, codec="mpeg2video", rate=25),
    "WebM": lambda: clip("a.webm", {"cpu-used": "8", "deadline": "realtime"}, codec="libvpx-vp9", rate=24),
    "VP8 with hidden frames": lambda: clip("a.webm", {"auto-alt-ref": "1", "lag-in-frames": "16"}, codec="libvpx"),
    "interlacing": lambda: clip("a.ts", x264("interlaced=1:bframes=3")),
    "a recording that starts inside a GOP": lambda: without_start(clip("a.ts", OPEN_GOP)),
    "a clock that wraps": lambda: remux(clip("in.mp4"), "a.ts", shifted(2**33 / 90000 - 3)),
    "FLV": lambda: clip("a.flv"),
    "29.97 fps": lambda: clip("a.mkv", rate=Fraction(30000, 1001)),
    "a variable rate": lambda: clip("a.mp4", times=HELD),
    "an edit list": lambda: remux(clip("in.mp4"), "a.mp4", shifted(-0.9)),
    "a late start": lambda: remux(clip("in.mp4"), "a.ts", shifted(1000)),
    "fragments": lambda: remux(clip("in.mp4"), "a.mp4", options={"movflags": "frag_keyframe+empty_moov"}),
    "rotation": lambda: clip("a.mov", turn=90),
}


@pytest.mark.parametrize("kind", FILES)
def test_parts_have_the_chunks_of_one_decoder(kind):
    path = FILES[kind]()

    found = in_parts(path)

    assert len(found) > 1
    assert all(found)
    assert [chunk for part in found for chunk in part] == whole(path)


def test_so_they_do_in_the_aspect_convention():
    path = clip("a.mp4", turn=270, rate=50)

    first, second, third = in_parts(path, convention="aspect")

    assert first + second + third == whole(path, convention="aspect")


def test_a_part_decodes_little_more_than_its_own_frames(monkeypatch):
    path, decoded, decode = clip("a.mp4"), [], media_parts.decode_packets
    monkeypatch.setattr(media_parts, "decode_packets", lambda *args: (decoded.append(f) or f for f in decode(*args)))

    *_, last = chunks.chunk_pixels_in_parts(source_at(".", path.name), DEFAULT_LIMITS, "square", 3)
    list(last)

    assert len(decoded) == 1 + 50


def test_what_has_no_place_to_cut_is_left_whole():
    segment = source_at(".", clip("a.mp4").name)
    segment.span = Span(0, 4)

    assert chunks.chunk_pixels_in_parts(segment, DEFAULT_LIMITS, "square", 3) == []
    assert in_parts(clip("a.avi")) == []
    assert in_parts(clip("a.mpg", codec="mpeg2video", rate=25)) == []
    assert in_parts(clip("one-keyframe.mp4", x264("keyint=999"))) == []
    assert in_parts(write_video("short.mp4", moving(50))) == []


def test_a_false_keyframe_is_found_out():
    """The decoder goes on from the wrong picture, and reports nothing."""
    path = clip("in.mkv", {"g": "999", "sc_threshold": "1000000000"}, codec="mpeg4")
    path = remux(path, "a.mov", lambda packet: setattr(packet, "is_keyframe", True))

    with pytest.raises(InputError, match="other frames after a seek"):
        in_parts(path)


def test_so_is_a_keyframe_that_only_begins_to_refresh_the_picture():
    with pytest.raises(InputError, match="lost"):
        in_parts(clip("a.mp4", x264("intra-refresh=1")))


def test_a_frame_that_a_late_decoder_drops_is_missed(monkeypatch):
    path, decode = clip("a.mp4"), media_parts.decode_packets
    monkeypatch.setattr(media_parts, "decode_packets", lambda *args: (f for f in decode(*args) if f.time * 30 != 140))

    with pytest.raises(InputError, match=r"lost .* at 4\.67 s"):
        in_parts(path)


def test_a_file_that_was_joined_to_itself_is_not_taken_for_one():
    path = clip("a.ts")
    path.write_bytes(path.read_bytes() * 2)

    with pytest.raises(InputError):
        in_parts(path)


@pytest.mark.parametrize("on_damage", ["reject", "conceal"])
@pytest.mark.parametrize("number", [39, 41, 75, 149])
def test_damage_anywhere_is_left_to_one_decoder(number, on_damage):
    with av.open(path := clip("a.mp4")) as container:
        position = list(container.demux())[number].pos
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(b"\xff" * 4)

    with pytest.raises(InputError, match="damaged"):
        in_parts(path, Limits(on_damage=on_damage))


def test_so_is_a_file_that_is_cut_off():
    with pytest.raises(InputError, match="cut off"):
        in_parts(cut_off(clip("a.mkv"), 0.9))
