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
