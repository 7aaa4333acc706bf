"""Make a clip's samples: interleave its streams by time, cut the result into windows, and frame each by a template."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from string import Formatter
from typing import Any

import numpy as np

from mtk_assets.dataset.export.clips import Clip
from mtk_assets.dataset.export.tables import Track
from mtk_assets.dataset.format import MARKERS, TEXT, Span, Window, fill_template
from mtk_assets.dataset.settings import WINDOW_TOKENS, TrainingSettings
from mtk_assets.dataset.spelling import Spelling, Stream
from mtk_assets.errors import InputError
from mtk_assets.sources.source import Cue
from mtk_assets.sources.subtitles import LOOSE

DEFAULT_TEMPLATE = "{text}{media}"
# Times are fractions stored as floats. This is far above their rounding, and far below a tick of any container's clock.
SAME_INSTANT = 1e-9
TOUCHING = 0.05  # two cues that overlap by less, in seconds, count as one after the other
LONGEST_CUE = 7  # seconds, by the usual rules for subtitles
FASTEST_SPEECH = 30  # characters a second
ROUNDED = 1e-6  # a window's times are stored in microseconds

# Part of a window: whether it has a video chunk, and the audio frames that follow, each as the index of its stream.
Step = tuple[bool, np.ndarray]


class Template:
    """The order of a sample's parts, such as "{text}{media}". The text that fills a field is never parsed."""

    def __init__(self, text: str, spelling: Spelling, audio: Collection[Stream], columns: Collection[str]) -> None:
        try:
            parsed = list(Formatter().parse(text.replace("\\n", "\n")))
        except ValueError as error:
            raise InputError("template", f"cannot be read: {error}. Write a brace itself as {{{{ or }}}}.") from None
        groups = {"audio": set(audio)} | {stream: {stream} for stream in spelling.streams}
        known = [TEXT, "media", *groups, *columns]
        self.parts: list[tuple[str, str | None]] = []  # framing, and the field after it
        for framing, name, style, conversion in parsed:
            if name is not None and (name not in known or style or conversion):
                raise InputError("template", f"has a field that is not one of {', '.join(f'{{{n}}}' for n in known)}.")
            if self.parts and self.parts[-1][1] is None:  # the parser stops at each doubled brace
                framing = self.parts.pop()[0] + framing
            self.parts.append((framing, name))
        if token := spelling.lookalike.search("".join(framing for framing, _ in self.parts)):
            raise InputError("template", f"holds the media token {token[0]}. Each block gets its markers by itself.")

        names = [name for _, name in self.parts if name]
        self.fields = set(names)
        self.streams = groups | {"media": set(spelling.streams).difference(*(groups.get(n, ()) for n in names))}
        for stream in spelling.streams:
            if (count := sum(stream in self.streams.get(name, ()) for name in names)) != 1:
                cause = f"has {count} places for the {stream} ids, and needs one: {{{stream}}} or {{media}}."
                raise InputError("template", cause)

    def sequence(self, blocks: list[Span], text: str, columns: Mapping[str, Any]) -> list[Span]:
        by_field = {name: [block for block in blocks if block[0] in own] for name, own in self.streams.items()}
        return fill_template(self.parts, text, columns, by_field)


def frames_per_chunk(chunk_starts: np.ndarray, frame_starts: np.ndarray) -> list[int]:
    """How many audio frames follow each chunk. A frame follows the last chunk that starts by then, or the first."""
    chunk = np.searchsorted(chunk_starts, frame_starts + SAME_INSTANT, side="right") - 1
    return np.bincount(chunk.clip(0), minlength=len(chunk_starts)).tolist()


def cut(chunk_ids: int, after: list[np.ndarray], widths: np.ndarray, max_tokens: int) -> Iterator[list[Step]]:
    """Each window's steps. `after` has the frames of each chunk, and `widths` the ids in a frame of each stream.

    Frames that do not fit beside their own chunk, as when the audio outlasts the video, get windows with no chunk.
    """
    held: list[Step] = []
    room = max_tokens
    for frames in after:
        fits, cost = _fitting(frames, widths, max_tokens - chunk_ids - MARKERS)
        if (cost := cost + chunk_ids + MARKERS) > room:
            yield held
            held, room = [], max_tokens
        held.append((True, frames[:fits]))
        room -= cost
        if fits < len(frames):
            yield held
            yield from _without_video(frames[fits:], widths, max_tokens)
            held, room = [], max_tokens
    if held:
        yield held


def _without_video(frames: np.ndarray, widths: np.ndarray, max_tokens: int) -> Iterator[list[Step]]:
    while len(frames):
        fits, _ = _fitting(frames, widths, max_tokens)
        yield [(False, frames[:fits])]
        frames = frames[fits:]


def _fitting(frames: np.ndarray, widths: np.ndarray, room: int) -> tuple[int, int]:
    """How many of the frames fit, as one block for each stream, and the tokens that they take."""
    costs = widths[frames[:room]]
    costs[np.unique(frames[:room], return_index=True)[1]] += MARKERS
    fits = int(np.searchsorted(np.cumsum(costs), room, side="right"))
    return fits, int(costs[:fits].sum())


def windows(clip: Clip, tracks: Mapping[Stream, Track], settings: TrainingSettings, template: Template) -> list[Window]:
    """Cut a clip into windows. A transcript or a cue is never cut, so its window may exceed max_tokens."""
    lead, max_tokens = tracks[clip.lead], settings.max_tokens or WINDOW_TOKENS
    times = {}
    for stream, track in tracks.items():
        if (needed := track.ids[0].size + MARKERS) > max_tokens:
            cause = f"one {'chunk' if track.is_video else 'frame'} is {needed} tokens, but max_tokens is {max_tokens}"
            raise InputError(clip.name(stream), f"{cause}. Raise it.")
        times[stream] = np.append(track.starts, track.end) + _shift(clip, tracks, stream)

    others = [stream for stream in tracks if stream != clip.lead or not lead.is_video]
    widths = np.array([tracks[stream].ids[0].size for stream in others], np.int64)
    starts = np.concatenate([np.empty(0), *(times[stream][:-1] for stream in others)])
    frames = np.repeat(np.arange(len(others)), [len(tracks[stream].ids) for stream in others])
    frames, starts = frames[np.argsort(starts, kind="stable")], np.sort(starts)
    after = np.split(frames, np.cumsum(frames_per_chunk(lead.starts, starts))[:-1]) if lead.is_video else []
    is_timed = settings.text and bool(clip.record.cues)
    cues = cues_of(clip, tracks) if is_timed else []
    if is_timed:
        cuts = list(_between_cues(lead, frames, starts, widths, cues, max_tokens))
    elif settings.text and clip.has_transcript:
        cuts = [[(True, each) for each in after] or [(False, frames)]]
    elif lead.is_video:
        cuts = list(cut(lead.ids[0].size, after, widths, max_tokens))
    else:
        cuts = list(_without_video(frames, widths, max_tokens))

    made, taken = [], dict.fromkeys(tracks, 0)
    for steps in cuts:
        blocks: list[tuple[Stream, int]] = []
        for has_chunk, following in steps:
            counts = zip(others, np.bincount(following, minlength=len(others)).tolist(), strict=True)
            blocks += [(stream, count) for stream, count in [(clip.lead, int(has_chunk)), *counts] if count]
        first = dict(taken)
        for stream, count in blocks:
            taken[stream] += count
        held = {stream: slice(first[stream], taken[stream]) for stream in tracks if first[stream] < taken[stream]}
        made.append(
            Window(
                source=clip.name(clip.lead),
                digest=clip.first.digest,
                sound=clip.name(clip.separate_audio) if clip.separate_audio else None,
                start=round(float(min(times[stream][part.start] for stream, part in held.items())), 6),
                end=round(float(max(times[stream][part.stop] for stream, part in held.items())), 6),
                chunk_starts=lead.starts[held.get(clip.lead, slice(0))].round(6).tolist() if lead.is_video else [],
                sequence=list(blocks),
                text="",
                media_key=None,
                stand_in=any(copies[0].table.recipe.stand_in for copies in clip.copies.values()),
                ids={stream: tracks[stream].ids[part] for stream, part in held.items()},
            )
        )
    # Only a caption has several windows, and it is true of each.
    texts = cue_texts(cues, made) if is_timed else [clip.record.text if settings.text else ""] * len(made)
    return [
        replace(window, text=text, sequence=template.sequence(window.sequence, text, clip.columns))
        for window, text in zip(made, texts, strict=True)
    ]


def _shift(clip: Clip, tracks: Mapping[Stream, Track], stream: Stream) -> float:
    """The seconds to add to a stream's times, so that a separate audio file starts with the video's first frame."""
    is_separate = clip.separate_audio and not tracks[stream].is_video
    return tracks[clip.lead].starts[0] - tracks[stream].starts[0] if is_separate else 0.0


def cues_of(clip: Clip, tracks: Mapping[Stream, Track]) -> list[Cue]:
    """The clip's cues on the clock of its first stream, without those that start after the media end.

    A cue with no length lasts until the next. One whose words the media's end cuts off has the text "".
    """
    if not clip.record.cues:
        return []
    zero = tracks[clip.lead].starts[0]
    last = max(track.end + _shift(clip, tracks, stream) for stream, track in tracks.items())
    written, seconds, cues = clip.record.cues, last - zero, []
    for (start, end, text), following in zip(written, [*(cue.start for cue in written[1:]), seconds], strict=True):
        if end <= start:
            end = max(start, min(following, start + LONGEST_CUE))
        # A last cue often stays on the screen after its words, so it is kept if there was time to say them.
        if end > seconds + LOOSE and (written[-1].start >= seconds or len(text) > FASTEST_SPEECH * (seconds - start)):
            text = ""
        cues.append(Cue(zero + start, min(zero + end, last), text))
    return [cue for cue in cues if cue.start < last]


def _between_cues(
    lead: Track, frames: np.ndarray, starts: np.ndarray, widths: np.ndarray, cues: list[Cue], max_tokens: int
) -> Iterator[list[Step]]:
    """Like `cut`, with each window as long as fits and ending between two cues. `starts` are those of the frames.

    A window is made of units: chunks with their frames, and then single frames where there is no video.
    """
    beside = int(np.searchsorted(starts, lead.end - SAME_INSTANT)) if lead.is_video else 0
    chunk_starts, chunks, rest = np.empty(0), [], frames[beside:]
    if lead.is_video:
        chunk_starts = lead.starts
        chunks = np.split(frames[:beside], np.cumsum(frames_per_chunk(chunk_starts, starts[:beside]))[:-1])
    costs = [lead.ids[0].size + widths[each].sum() + MARKERS * (1 + len(set(each))) for each in chunks]
    spent = np.cumsum([0, *costs, *widths[rest]])  # before each unit
    times = np.append(chunk_starts, starts[beside:])
    stops = np.append(np.flatnonzero(_may_cut(times, cues)), len(spent) - 1)
    # A cue that is cut off starts a window of its own, so that the cues before it keep their text.
    lost = next(((cue.start + cue.end) / 2 for cue in cues if not cue.text), np.inf)
    edge = stops[stops <= np.searchsorted(times, lost) - (lost < np.inf)].max(initial=0)
    reach = spent[stops] + MARKERS * len(widths) * (stops > len(chunks))
    first = 0
    while first < stops[-1]:
        furthest = np.searchsorted(reach, spent[first] + max_tokens, side="right") - 1
        stop = stops[max(furthest, np.searchsorted(stops, first, side="right"))]
        stop = min(stop, edge) if first < edge else stop
        alone = rest[max(first - len(chunks), 0) : max(stop - len(chunks), 0)]
        yield [*((True, each) for each in chunks[first:stop]), (False, alone)]
        first = stop


def _may_cut(starts: np.ndarray, cues: list[Cue]) -> np.ndarray:
    """Whether a window may begin at each of these times. Cues that overlap stay together.

    Where no time falls between two cues, as when one ends as the next begins, the nearest is taken.
    """
    runs: list[list[float]] = []
    for start, end, _ in cues:
        if runs and start < runs[-1][1] - TOUCHING:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    allowed = np.ones(len(starts), bool)
    for start, end in runs:
        allowed[np.searchsorted(starts, start + ROUNDED) : np.searchsorted(starts, end - ROUNDED)] = False
    for (_, end), (start, _) in pairwise(runs):
        following = int(np.searchsorted(starts, end - ROUNDED))
        if 0 < following < len(starts) and starts[following] > start + ROUNDED:
            allowed[following - (end - starts[following - 1] < starts[following] - start)] = True
    return allowed


def cue_texts(cues: list[Cue], made: list[Window]) -> list[str]:
    """For each window, the cues whose middle is in it. A window with a cue that is cut off has no text."""
    starts, texts = np.array([window.start for window in made]), [list[str]() for _ in made]
    for start, end, text in cues:
        texts[max(int(np.searchsorted(starts, (start + end) / 2 + ROUNDED, side="right")) - 1, 0)].append(text)
    return [" ".join(text) if all(text) else "" for text in texts]
