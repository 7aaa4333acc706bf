import re
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.errors import InputError
from mtk_assets.sources.source import Cue, Span
from mtk_assets.sources.subtitles import cues_within, read_cues

CUES = [Cue(1.5, 3, "Tom & Jerry: 1 < 2"), Cue(3661.25, 3662, "1984")]
SAVED = {
    "srt": "1\n00:00:01,500 --> 00:00:03,000\nTom & Jerry:\n1 < 2\n\n2\n01:01:01,250 --> 01:01:02,000\n1984\n",
    "styled": "7\n1:1:1.25 --> 1:1:2\n{\\an8}<i>1984</i>\n8\n"
    "0:0:1.5-->0:0:3 X1:4\n<font color=red>Tom & Jerry: 1 < 2\n",
    "vtt": "WEBVTT\n\nSTYLE\n::cue {}\n\none\n00:01.500 --> 00:03.000 line:0\n"
    "<v Ann>Tom &amp; <00:02.000>Jerry: 1 &lt; 2"
    "\n\nNOTE not spoken\n\nlast\n01:01:01.250 --> 01:01:02.000\n1984\n\n01:02:00.000 --> 01:03:00.000\n\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_subtitles_give_their_cues_however_they_were_saved(name):
    assert read_cues("a", SAVED[name]) == CUES


@given(st.lists(st.tuples(st.integers(0, 10**8), st.sampled_from(["12", "a b", "é", "- No."])), max_size=6))
def test_each_cue_comes_back_and_falls_in_one_segment(written):
    def stamp(ms):
        return f"{ms // 3600000:02}:{ms // 60000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"

    cues = read_cues("a", "".join(f"{n}\n{stamp(t)} --> {stamp(t + 9)}\n{s}\n\n" for n, (t, s) in enumerate(written)))

    assert sorted((round(cue.start * 1000), cue.text) for cue in cues) == sorted(written)
    assert len(cues_within(cues, Span(0, 1)) + cues_within(cues, Span(1))) == len(cues)


@pytest.mark.parametrize(("content", "cause"), [("just words", "no timed text"), ("1\n00:0x --> 9\nhi", "line 2")])
def test_what_is_not_subtitles_is_refused(content, cause):
    with pytest.raises(InputError, match=cause):
        read_cues("a", content)


def saved(kind, screens):
    """Each screen is its length in milliseconds and its text."""
    ends = list(accumulate(length for length, _ in screens))
    stamps = [f"00:{ms // 60000:02}:{ms // 1000 % 60:02}.{ms % 1000:03}" for ms in (0, *ends)]
    cues = [f"{a} --> {b}\n{text}\n\n" for (a, b), (_, text) in zip(pairwise(stamps), screens, strict=True)]
    return "WEBVTT\n\n" + "".join(cues) if kind == "vtt" else "".join(f"{n}\n{cue}" for n, cue in enumerate(cues))


def texts(content):
    return [cue.text for cue in read_cues("a", content)]


@given(
    st.lists(
        st.tuples(st.sampled_from(["no", "no no", "[Music]", "12", "a b"]), st.booleans()), min_size=1, max_size=9
    ),
    st.sampled_from(["vtt", "srt"]),
    st.sampled_from([" ", ""]),  # an editor may strip the blank line's space
)
def test_youtubes_rolling_captions_give_each_line_once_even_if_it_is_said_twice(said, kind, blank):
    screens, above = [], blank
    for line, pause in said:
        timed = re.sub(" (.*)", r"<00:00:00.100><c> \1</c>", line) if kind == "vtt" else line
        screens += [(1000, f"{above}\n{timed}"), (10, f"{line}\n{blank}")]
        screens += [(2000, f"{line}\n{blank}"), (10, f"{blank}\n{blank}")] if pause else []
        above = blank if pause else line

    cues = read_cues("a", saved(kind, screens))

    assert [cue.text for cue in cues] == [line for line, _ in said]
    assert {round(cue.end - cue.start, 3) for cue in cues} == {1}


def test_a_rolling_line_that_is_corrected_in_one_place_is_still_given_once():
    screens = [(900, " \nright"), (10, "write"), (900, "wright\nb"), (10, "b"), (900, "b\nc"), (10, "c")]

    assert texts(saved("vtt", screens)) == ["right", "b", "c"]


def test_three_lines_that_roll_with_no_cue_between_give_each_line_once():
    screens = ["a", "a\nb", "a\nb\nc", "b\nc\nd", "c\nd\nd"]

    assert texts(saved("srt", [(900, text) for text in screens])) == list("abcdd")


def test_a_line_that_is_repeated_in_ordinary_subtitles_is_kept():
    screens = ["No.", "No.", "No.\nNever.", "Why?", "Because."]

    assert texts(saved("srt", [(900, text) for text in screens])) == [text.replace("\n", " ") for text in screens]


def test_a_text_whose_words_light_up_in_turn_is_one_cue():
    screens = ["<u>go</u> on", "go on", "go <u>on</u>", "<u>stop</u>"]

    assert read_cues("a", saved("srt", [(500, text) for text in screens])) == [
        Cue(0, 1.5, "go on"),
        Cue(1.5, 2, "stop"),
    ]


@pytest.mark.parametrize(
    "ruby",
    [
        "<ruby>東京<rt>とうきょう</rt></ruby>",
        "<ruby>東<rt>とう</rt>京<rt.small><b>きょう</b></ruby>",
        "<ruby><rb>東京</rb><rp>(</rp><rt>とうきょう</rt><rp>)</rp></ruby>",
    ],
)
def test_a_ruby_reading_is_left_out(ruby):
    assert texts(saved("vtt", [(900, f"{ruby}へ行く")])) == ["東京へ行く"]


@pytest.mark.parametrize("arrow", ["\u2013->", "\u2014>", "-- >", "--->", "=>", "→", "--&gt;", "-", "--", ">", ""])
def test_a_cue_with_a_mistyped_arrow_is_still_its_own(arrow):
    content = saved("srt", [(1000, "10:30 - 11:00"), (1000, "two")])

    cues = read_cues("a", content.replace("01.000 -->", f"01.000 {arrow}"))

    assert cues == [Cue(0, 1, "10:30 - 11:00"), Cue(1, 2, "two")]


@pytest.mark.parametrize("timing", ["00:00:01,000 \u2014> 00:00:0", "00:00:01,000 - 00:00:O2,000"])
def test_times_that_cannot_be_read_never_become_text(timing):
    with pytest.raises(InputError, match="line 6"):
        read_cues("a", f"1\n00:00:00,000 --> 00:00:01,000\none\n\n2\n{timing}x\ntwo\n")
