import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.core.files import File
from mtk_assets.sources.listing import _clip, list_sources
from tests.support.layouts import scanned


def touch(*names):
    for name in names:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()


def names(kind):
    return [source.name for source in list_sources(Path("in"), kind)]


def test_sources_are_found_by_suffix_in_any_case_and_hidden_files_are_not():
    touch("A b.MP4", "ü/talk.Wav", "shots/1.PNG", "shots/._1.PNG", "shots/Thumbs.db", ".git/x.mp4", "notes.txt")

    assert names("video") == ["A b.MP4", "shots"]
    assert names("audio") == ["A b.MP4", "ü/talk.Wav"]


def test_thumbnails_are_not_a_clip():
    touch("a.mp4", "a.jpg", "b.mkv", "b.webp")

    assert names("video") == ["a.mp4", "b.mkv"]


def test_links_are_followed_but_not_in_circles():
    touch("real/a.wav")
    Path("in/real/up").symlink_to("..")
    Path("in/self").symlink_to("self")
    Path("in/other").symlink_to("real")

    assert names("audio") == ["other/a.wav", "real/a.wav"]


def test_a_name_that_is_not_utf_8_is_spelled_out():
    touch(os.fsdecode(b"caf\xe9.wav"))

    assert names("audio") == ["caf\\xe9.wav"]


@given(st.lists(st.integers(0, 20_000), min_size=2, unique=True), st.sampled_from(["{}.png", "Take2_{:04d}.JPG"]))
def test_frames_go_by_number_and_gaps_are_noted(numbers, pattern):
    clip = _clip("clip", "", [File(pattern.format(number)) for number in numbers])

    assert [frame.name for frame in clip.files] == [pattern.format(number) for number in sorted(numbers)]
    assert bool(clip.note) == (max(numbers) - min(numbers) >= len(numbers))


@pytest.mark.parametrize(
    ("frames", "gaps"),
    [
        ("a.png b.png c.png", False),
        ("1_dog.png 2_cat.png 10_ant.png", True),
        ("f4_1080p.png f50_1080p.png", True),
        ("s1_9.png s1_10.png s2_1.png", False),
        ("t0.25.png t0.50.png t1.00.png", True),
    ],
)
def test_other_ways_to_name_frames(frames, gaps):
    clip = _clip("clip", "", [File(name) for name in reversed(frames.split())])

    assert ([frame.name for frame in clip.files], bool(clip.note)) == (frames.split(), gaps)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ("f1.png F01.jpg f2.png", "F01.jpg and f1.png are the same frame number"),
        ("1.png 2.png cover.jpg", "2.png and cover.jpg are named in two ways"),
        ("1.png 1_mask.png 2.png 2_mask.png", "1.png and 1_mask.png are named in two ways"),
        ("t0.25.png t0.5.png", "t0.5.png and t0.25.png could go in either order"),
    ],
)
def test_frames_with_no_clear_order_are_refused(frames, cause):
    touch(*frames.split())

    (clip,) = list_sources(Path("in"), "video")

    assert clip.error.cause.startswith(cause)


def test_a_frame_that_shares_its_name_with_a_sound_is_still_a_frame():
    touch("1.png", "1.wav", "2.png")

    assert len(list_sources(Path("in"), "video")[0].files) == 2


def test_files_of_unknown_kinds_are_counted(caplog):
    caplog.set_level("INFO", "mtk_assets")
    touch("a.wav", "a.txt", "b.ape", "c.APE")

    scanned()

    assert caplog.messages == [f"{Path.cwd()}/in: not read as media: 2 .ape."]
