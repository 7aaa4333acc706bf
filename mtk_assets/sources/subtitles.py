"""Read SubRip and WebVTT subtitles as the words that are said, each once."""

import html
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from mtk_assets.errors import InputError
from mtk_assets.sources.source import Cue, Span

HELD = 0.05  # seconds. No one can read a shorter cue: it only holds the screen while the lines roll.
LOOSE = 0.5  # seconds by which a cue may be shown before or after its words
LOOK_BACK = 120  # seconds before a segment in which cues that reach into it are looked for

_TIME = r"(?:([0-9]{1,5}):)?([0-9]{1,2}):([0-9]{1,2})(?:[.,:]([0-9]{1,9}))?"
_FULL_TIME = r"[0-9]+(?::[0-9]+){1,2}[.,][0-9]{3}"
_ARROW = r"(?:[-=\u2010-\u2015\u2212][-=\u2010-\u2015\u2212 ]{0,4}(?:>|&gt;)|→)"  # editors turn hyphens into dashes
# Any mark will do between two times in milliseconds. Between others it must be an arrow: "10:30 - 11:00" is text.
_TIMING = re.compile(
    rf"(?=[0-9:.,]+\s*{_ARROW}|{_FULL_TIME}\W+{_FULL_TIME}){_TIME}\s*(?:{_ARROW}|\W{{1,8}})\s*{_TIME}(?:\s.*)?"
)
_BAD_TIMING = re.compile(rf"-?[0-9]+:.{{0,30}}{_ARROW}|[0-9]+:[0-9]+:[0-9]+[.,][0-9]{{3}}\W+[0-9]+:")
_READING = re.compile(r"<r[tp](?:[ .][^<>]*)?>(?:[^<]|<(?!/?r))*", re.IGNORECASE)  # of ruby text, such as furigana
_MARKUP = re.compile(r"</?(?:[biucv]|font|lang|ruby|r[btp])(?:[ .][^<>]*)?>|<[0-9:.]+>|\{\\[^{}]*\}", re.IGNORECASE)


class _Screen(NamedTuple):
    """A cue as it is shown."""

    start: float
    end: float
    lines: list[str]  # without markup. The first is "" where rolling captions leave the top line blank.
    written: str

    @property
    def seconds(self) -> float:
        return self.end - self.start


def read_cues(file: str, content: str) -> list[Cue]:
    """The cues of an SRT or VTT file in time order, each on one line and with no markup."""
    screens = list(_without_highlights(sorted(_screens(file, content), key=lambda screen: screen.start)))
    repeats = _repeated_lines(screens)
    cues = (
        Cue(screen.start, screen.end, " ".join(filter(None, screen.lines[repeated:])))
        for screen, repeated in zip(screens, repeats, strict=True)
    )
    return [cue for cue in cues if cue.text]


def cues_within(cues: list[Cue], span: Span) -> list[Cue]:
    """The cues that are heard in a segment, with times from the segment's start."""
    edges = span.offset - LOOK_BACK, span.end
    first, last = (bisect_left(cues, time, key=lambda cue: cue.start) for time in edges)
    return [
        Cue(round(start - span.offset, 6), round(end - span.offset, 6), text)
        for start, end, text in cues[first:last]
        if span.offset <= (start + end) / 2 < span.end or min(end, span.end) - max(start, span.offset) > LOOSE
    ]


def sliced_cue(cues: Iterable[Cue], span: Span) -> Cue | None:
    """The first of a segment's cues that reaches well outside it, so that some of its words may be said there."""
    return next((cue for cue in cues if cue.start < -LOOSE or span.offset + cue.end > span.end + LOOSE), None)


def _screens(file: str, content: str) -> Iterator[_Screen]:
    # Files that were joined have a byte order mark inside, and one from DOS ends in Ctrl-Z.
    lines = [line.strip() for line in content.replace("\ufeff", "").rstrip("\x1a").split("\n")]
    is_vtt = next(filter(None, lines), "").startswith("WEBVTT")
    for number, line in enumerate(lines, 1):
        if _BAD_TIMING.match(line) and not _TIMING.fullmatch(line):
            raise InputError(file, f"line {number} has times that cannot be read: {line!r:.60}.")
    if not any(lines[1::2]):  # each line end was converted twice
        lines = lines[::2]
    timings = {number: match for number, line in enumerate(lines) if (match := _TIMING.fullmatch(line))}
    if not timings and not is_vtt and any(lines):
        raise InputError(file, "holds no timed text.")
    for (number, match), following in zip(timings.items(), [*timings, None][1:], strict=True):
        body = lines[number + 1 : following]
        if following and body and (body[-1].isdecimal() or (is_vtt and body[-2:-1] == [""])):
            body.pop()  # the next cue's number or name
        blocks = ["\n".join(block) for is_text, block in groupby(body, bool) if is_text]
        if is_vtt:
            own = 1 if body and body[0] else 0
            blocks[own:] = [block for block in blocks[own:] if not re.match(r"(NOTE|STYLE|REGION|WEBVTT)\b", block)]
        text = _MARKUP.sub("", _READING.sub("", written := "\n".join(blocks)))
        shown = [" ".join(line.split()) for line in (html.unescape(text) if is_vtt else text).split("\n")]
        shown = [*([""] if body[:1] == [""] and text else []), *filter(None, shown)]
        yield _Screen(_seconds(*match.groups()[:4]), _seconds(*match.groups()[4:]), shown, written)


def _without_highlights(screens: list[_Screen]) -> Iterator[_Screen]:
    """Karaoke, such as Whisper's --highlight_words, shows one text again for each word, with other markup."""
    held = None
    for screen in screens:
        is_same = held and screen.lines == held.lines and abs(screen.start - held.end) <= HELD
        if held and is_same and screen.written != held.written and _MARKUP.search(screen.written + held.written):
            held = screen._replace(start=held.start)
            continue
        if held:
            yield held
        held = screen
    if held:
        yield held


def _repeated_lines(screens: list[_Screen]) -> list[int]:
    """How many of each cue's first lines were already on the screen.

    Rolling captions, such as YouTube's automatic ones, show a line in two or three cues. In a file that does not
    roll, a line that comes twice is said twice.
    """
    repeats, signs, follows_hold = [0] * len(screens), 0, False
    for number, (earlier, screen) in enumerate(pairwise(screens), 1):
        count, is_hold = _overlap(earlier.lines, screen.lines), screen.seconds <= HELD < earlier.seconds
        if count < len(screen.lines):
            signs += count > 0
        elif is_hold:
            signs += 2  # which is enough by itself in a short file
        # Around a hold, a line's place shows that it is a copy, even if someone has corrected only one of the copies.
        if is_hold:
            count = len(screen.lines)
        elif follows_hold and not count and earlier.lines and len(screen.lines) == 2:
            count = 1
        repeats[number], follows_hold = count, is_hold
    return repeats if signs >= max(2, len(screens) / 2) else [0] * len(screens)


def _overlap(earlier: list[str], lines: list[str]) -> int:
    """How many first lines repeat the earlier cue's last. The last line counts as new if it can, as words do recur."""
    counts = [*range(min(len(lines) - 1, 3), 0, -1), len(lines)]  # a screen has at most four lines
    return next((count for count in counts if lines[:count] == earlier[-count:]), 0)


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}"), 6)
