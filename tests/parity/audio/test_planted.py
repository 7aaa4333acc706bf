"""Seeded cases of one or two faults in speech. benchmarks/codec.py scores a thousand of them."""

import numpy as np
import pytest

from mtk_assets.parity.audio.diagnose import diagnose
from tests.support.mimi import published_mimi
from tests.support.planted import decoded_speech, draw_case, read_speech, score, to_16_bits


def assert_faults_are_named(clips, cases):
    scores = {seed: score(draw_case(seed, clips)) for seed in range(cases)}
    assert all(found.found for found in scores.values())
    missed = {seed: found.missed for seed, found in scores.items() if found.missed}
    wrong = {seed: found.wrong for seed, found in scores.items() if found.wrong}
    assert len(missed) <= 0.05 * cases, missed
    assert len(wrong) <= 0.01 * cases, wrong


def assert_16_bits_pass(clips):
    for clip in clips:
        for audio in (clip.audio * level for level in (1, 0.1, 1e-3)):
            for stored in (to_16_bits(audio), np.round(audio * 32767) / 32768, np.trunc(audio * 32767) / 32768):
                assert diagnose(clip.judge, audio, stored, clip.rate) == []


@pytest.mark.slow
def test_faults_in_read_speech_are_named():
    assert_faults_are_named(read_speech(), 30)


def test_clean_16_bit_speech_passes_however_it_was_rounded():
    assert_16_bits_pass(read_speech())


@pytest.mark.slow
def test_faults_in_speech_that_the_published_mimi_decoded_are_named():
    clips = decoded_speech(published_mimi())
    assert_16_bits_pass(clips)
    assert_faults_are_named(clips, 120)
