import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.media.blocks import AudioBlock
from mtk_assets.segmenting.cutting import FRAME_MS, Activity, choose_clips, listen
from tests.support.talks import RATE, talk


def activity(*frames):
    """From the lengths of a pause, speech, a pause and so on."""
    scores = np.repeat(np.arange(len(frames)) % 2, frames).astype(np.float32)
    return Activity(scores, scores.copy(), len(scores) * FRAME_MS)


@pytest.mark.parametrize(("snr_db", "max_seconds", "gain"), [(30, 30, 1), (20, 8, 0.03), (10, 15, 1)])
def test_no_cut_falls_inside_a_word_and_the_speech_is_kept(snr_db, max_seconds, gain):
    samples, sentences = talk([1, 0.3, 0.5, 0.35, 0.4, 0.3, 0.6, 0.4, 3, 1.2, 0.3, 6], snr_db, seed=snr_db)

    clips = choose_clips(listen([AudioBlock(gain * samples, RATE)]), 1, max_seconds)

    spans = [(clip.start_ms / 1000, clip.end_ms / 1000) for clip in clips if not clip.left_out]
    assert [cut for cut in np.ravel(spans) for each in sentences if each.start < cut < each.end] == []
    assert all(any(start <= each.start and each.end <= end for start, end in spans) for each in sentences)
    assert all(1 <= end - start <= max_seconds for start, end in spans)
    assert sum(end - start for start, end in spans) < len(samples) / RATE - 8  # the long pauses are in no clip


def test_silence_noise_and_music_give_no_clip():
    random, time = np.random.default_rng(0), np.arange(RATE // 2) / RATE
    pitches = 220 * 2 ** (random.integers(0, 18, (30, 1)) / 12) * np.array([1, 1.25, 1.5, 2, 3])
    chords = np.sin(2 * np.pi * pitches[..., None] * time).sum(axis=1) * np.exp(-4 * time) / 8
    samples = np.concatenate([np.zeros(5 * RATE), random.normal(0, 0.1, 5 * RATE), chords.ravel()])

    clips = choose_clips(listen([AudioBlock(samples.astype(np.float32), RATE)]), 1, 30)

    assert [clip for clip in clips if not clip.left_out] == []


def test_a_long_stretch_is_cut_in_its_longest_pause():
    first, second = choose_clips(activity(0, 100, 4, 100, 15, 100, 6, 100), 1, 12)

    assert 204 * FRAME_MS < first.end_ms <= second.start_ms < 219 * FRAME_MS


def test_a_short_word_joins_a_near_neighbour_and_is_otherwise_left_out():
    clips = choose_clips(activity(20, 10, 40, 100, 200, 10, 20), 1, 30)

    assert clips == [(340, 5740, ""), (11540, 12460, "too_short")]


def test_speech_with_no_pause_is_left_out_and_not_cut():
    assert [clip.left_out for clip in choose_clips(activity(0, 400, 10, 100), 1, 10)] == ["no_pause", ""]


def test_a_brief_dip_is_a_pause_only_in_speech_that_is_too_long_for_a_clip():
    heard = activity(0, 200, 2, 200)
    heard.scores[200:202] = 0.4

    assert choose_clips(heard, 1, 30) == [(0, 12864, "")]
    assert choose_clips(heard, 1, 10) == [(0, 6416, ""), (6416, 12864, "")]


@given(st.lists(st.integers(1, 150), min_size=2, max_size=30), st.floats(0, 3), st.floats(3.1, 30))
def test_clips_are_in_order_hold_all_the_speech_and_keep_to_their_lengths(frames, least, most):
    heard = activity(*frames)

    clips = choose_clips(heard, least, most)

    edges = [0, *(edge for clip in clips for edge in clip[:2]), heard.length_ms]
    assert all(before <= after for before, after in pairwise(edges))
    middles = (np.flatnonzero(heard.scores) + 0.5) * FRAME_MS
    assert (np.searchsorted(edges[1:-1], middles) % 2 == 1).all()
    assert not np.isin(edges, middles).any()
    lengths = [clip.end_ms - clip.start_ms for clip in clips if not clip.left_out]
    assert all(round(1000 * least) <= length <= round(1000 * most) for length in lengths)


@pytest.mark.slow
def test_loading_the_detector_leaves_torchs_threads_alone():
    script = "import torch; from mtk_assets.segmenting.cutting import detector; torch.set_num_threads(3); detector()"

    assert subprocess.check_output([sys.executable, "-c", f"{script}; print(torch.get_num_threads())"]) == b"3\n"
