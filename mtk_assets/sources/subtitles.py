"""Read SubRip and WebVTT subtitles."""

import html
import re
from bisect import bisect_left

from mtk_assets.errors import InputError
from mtk_assets.sources.source import Cue, Span

_TIME = r"(?:([0-9]{1,5}):)?([0-9]{1,2}):([0-9]{1,2})(?:[.,:]([0-9]{1,9}))?"
_TIMING = re.compile(rf"\s*{_TIME}\s*--?>\s*{_TIME}(?:\s.*)?")
_MARKUP = re.compile(r"</?(?:[biucv]|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[0-9:.]+>|\{\\[^{}]*\}", re.IGNORECASE)


def read_cues(file: str, content: str) -> list[Cue]:
    """By their start, with no markup, and each on one line."""
    lines, is_vtt = content.split("\n"), content.lstrip().startswith("WEBVTT")
    timings = {number: match for number, line in enumerate(lines) if ">" in line and (match := _TIMING.fullmatch(line))}
    for number, line in enumerate(lines):
        if "-->" in line and number not in timings and re.match(r"\s*-?[0-9]+:", line):
            raise InputError(file, f"line {number + 1} has times that cannot be read: {line.strip()!r:.60}.")
    if not timings and not is_vtt and content.strip():
        raise InputError(file, "holds no timed text.")
    cues = []
    for (number, match), following in zip(timings.items(), [*timings, None][1:], strict=True):
        body = lines[number + 1 : following]
        if is_vtt and "" in body:  # what follows is a comment, or the next cue's name
            body = body[: body.index("")]
        elif following and body and body[-1].strip().isdecimal():
            body.pop()
        text = _MARKUP.sub("", " ".join(body))
        if text := " ".join((html.unescape(text) if is_vtt else text).split()):
            cues.append(Cue(_seconds(*match.groups()[:4]), _seconds(*match.groups()[4:]), text))
    return sorted(cues, key=lambda cue: cue.start)


def cues_within(cues: list[Cue], span: Span) -> list[Cue]:
    """Those that start in a segment, on its own clock."""
    first, last = (bisect_left(cues, time, key=lambda cue: cue.start) for time in (span.offset, span.end))
    return [Cue(round(a - span.offset, 6), round(b - span.offset, 6), text) for a, b, text in cues[first:last]]


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}"), 6)
