import os
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.media.sources import _clip, list_sources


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
    clip = _clip("clip", Path(), [Path(pattern.format(number)) for number in numbers])

    assert [frame.name for frame in clip.frames] == [pattern.format(number) for number in sorted(numbers)]
    assert bool(clip.note) == (max(numbers) - min(numbers) >= len(numbers))


def test_two_frames_with_one_number_are_refused():
    touch("f1.png", "F01.jpg", "f2.png")

    (clip,) = list_sources(Path("in"), "video")

    assert clip.error.cause == "F01.jpg and f1.png are the same frame number. Remove one."
