"""Find the speech in a recording with Silero's voice activity detector, and choose the pauses to cut in."""

import math
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from mtk_assets.media.blocks import AudioBlock
from mtk_assets.media.resample import windows

RATE, FRAME = 16_000, 512  # the detector scores each 512 samples
FRAME_MS = 1000 * FRAME // RATE
WINDOW_SECONDS = 32  # a whole number of frames
LEAD_IN = 64 * FRAME  # the detector starts afresh in each window, so it first hears the end of the one before

# Speech is a run of frames that stays over the first score and reaches the second.
# Silero's own first score is 0.35, which in noise loses the quiet ends of words.
STAYS_OVER, REACHES = 0.2, 0.5
# Instruments can pass for speech at those scores, so a clip also needs some frames that leave no doubt.
SURE_SCORE, SURE_FRAMES = 0.97, 4
LAG = 2  # frames by which the score falls after the sound does

# Speech that leaks in from another channel is far quieter than the mix of the channels, and rises and falls with it.
CROSSTALK_LEVEL, CROSSTALK_CORRELATION = 0.5, 0.7

MARGIN_MS = 300  # of the pause, kept on each side of the speech
SENTENCE_PAUSE_MS = 800  # a longer pause ends a clip, unless the clip would be too short
LONGEST_PAUSE_MS = 2000  # inside a clip
LOSS_COST = 100.0  # of each millisecond of speech that is left out. A cut in the shortest pause costs 24.


class Activity(NamedTuple):
    """A recording, as two numbers for each frame. An hour takes under 1 MB."""

    scores: np.ndarray  # the probability of speech
    loudness: np.ndarray
    length_ms: int


class Clip(NamedTuple):
    start_ms: int
    end_ms: int
    left_out: str = ""  # why, if it is


@cache
def detector() -> Any:
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)  # importing silero_vad leaves the whole process with one
    return load_silero_vad(sequence=True)


def listen(blocks: Iterable[AudioBlock]) -> Activity:
    scores, loudness, count = [], [], 0
    lead_in = np.empty(0, np.float32)
    for window in windows(blocks, RATE, WINDOW_SECONDS):
        count += len(window.samples)
        frames = _frames(window)
        scores.append(detector().audio_forward(np.append(lead_in, frames))[len(lead_in) // FRAME :])
        loudness.append(frames.std(axis=1))
        lead_in = frames.ravel()[-LEAD_IN:]
    return Activity(np.concatenate(scores), np.concatenate(loudness), 1000 * count // RATE)


def _frames(window: AudioBlock) -> np.ndarray:
    return np.pad(window.samples, (0, -len(window.samples) % FRAME)).reshape(-1, FRAME)


def remove_crosstalk(activity: Activity, mix: Iterable[AudioBlock]) -> list[Clip]:
    """Silence the scores of speech that leaked in from another channel, and return those stretches."""
    mix_loudness = np.concatenate([_frames(window).std(axis=1) for window in windows(mix, RATE, WINDOW_SECONDS)])
    leaked = []
    for start, stop in _speech_runs(activity.scores, len(activity.scores)):
        own, mixed = activity.loudness[start:stop], mix_loudness[start:stop]
        is_quiet = np.linalg.norm(own) < CROSSTALK_LEVEL * np.linalg.norm(mixed)
        if is_quiet and np.cov(own, mixed, bias=True)[0, 1] > CROSSTALK_CORRELATION * own.std() * mixed.std():
            activity.scores[start:stop] = 0
            leaked.append(Clip(start * FRAME_MS, stop * FRAME_MS, "crosstalk"))
    return leaked


def choose_clips(activity: Activity, min_seconds: float, max_seconds: float) -> list[Clip]:
    """All the speech, in order. Speech that fits in no clip of an allowed length is returned with `left_out`.

    Of all the ways to cut only in pauses, this finds the one that keeps the most speech, and then uses the longest
    pauses. A cut costs more the shorter its pause is, and less than nothing in a pause between sentences.
    """
    shortest, longest = round(1000 * min_seconds), round(1000 * max_seconds)
    if not (runs := _speech_runs(activity.scores, (longest - 2 * MARGIN_MS) // FRAME_MS)):
        return []
    starts, ends = _edges(runs, activity)
    pauses = [math.inf, *((after[0] - before[1]) * FRAME_MS for before, after in pairwise(runs))]  # before each run

    # best[n] is the cheapest way to deal with the first n runs: its cost, its last clip's first run, and that clip.
    best = [(0.0, 0, Clip(0, 0))]
    for last, end in enumerate(ends):
        length = end - starts[last]
        lost = Clip(starts[last], end, "no_pause" if length > longest else "too_short")
        options = [(best[last][0] + _cut_cost(pauses[last]) + LOSS_COST * length, last, lost)]
        for first in range(last, -1, -1):
            if end - starts[first] > longest:
                break
            if end - starts[first] >= shortest:
                options.append((best[first][0] + _cut_cost(pauses[first]), first, Clip(starts[first], end)))
            if pauses[first] > LONGEST_PAUSE_MS:
                break
        best.append(min(options))

    clips, count = [], len(runs)
    while count:
        _, count, clip = best[count]
        scores = activity.scores[clip.start_ms // FRAME_MS : clip.end_ms // FRAME_MS]
        clips.append(clip if (scores > SURE_SCORE).sum() >= SURE_FRAMES else clip._replace(left_out="no_speech"))
    return clips[::-1]


def _cut_cost(pause_ms: float) -> float:
    return SENTENCE_PAUSE_MS / pause_ms - 1


def _speech_runs(scores: np.ndarray, most_frames: int) -> list[tuple[int, int]]:
    """The first frame of each run of speech, and the frame after its last.

    Edited speech has only brief pauses. So in a run that is too long for a clip, any frame under REACHES is a pause.
    """
    runs = []
    for start, stop in _true_runs(scores > STAYS_OVER):
        if not (parts := _true_runs(scores[start:stop] > REACHES)):
            continue
        inner = [start + edge for part in parts for edge in part][1:-1] if stop - start > most_frames else []
        edges = [start, *inner, stop]
        runs += list(zip(edges[::2], edges[1::2], strict=True))
    return runs


def _true_runs(mask: np.ndarray) -> list[list[int]]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _edges(runs: list[tuple[int, int]], activity: Activity) -> tuple[list[int], list[int]]:
    """Where a clip would start and end at each run. A pause too short for both margins is cut at its quietest frame."""
    starts = [max(0, start * FRAME_MS - MARGIN_MS) for start, _ in runs]
    ends = [min(activity.length_ms, stop * FRAME_MS + MARGIN_MS) for _, stop in runs]
    for index, ((start, stop), (next_start, _)) in enumerate(pairwise(runs)):
        if ends[index] > starts[index + 1]:
            first = max(start + 1, stop - LAG)
            quietest = first + int(activity.loudness[first:next_start].argmin())
            ends[index] = starts[index + 1] = quietest * FRAME_MS + FRAME_MS // 2
    return starts, ends
