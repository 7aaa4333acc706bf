import json
from pathlib import Path

import numpy as np
import pytest

from mtk_assets.parity.audio.align import snr_db
from mtk_assets.parity.audio.chunking import Survey
from mtk_assets.parity.audio.faults import Judge
from tests.support.codec import CODEC_GOLDENS

CODES = np.load(CODEC_GOLDENS / "narrow/golden.npz")["long_codes"]


@pytest.fixture
def survey(mtk, model):
    def run(frames, *flags):
        np.save("client_0.codes.npy", CODES[:5])
        np.save("client_1.codes.npy", CODES[:frames])
        result = mtk("parity", "chunking", "--dir", ".", "--model", model, *flags)
        return result, [json.loads(line) for line in result.out.splitlines()]

    return run


@pytest.mark.slow
def test_the_costs_are_those_measured_on_upstreams_decoder(survey):
    result, (size,) = survey(330, "--chunks", 25, "--contexts", 0, 10, 25, 72, 144)
    trials = size["trials"]
    assert result.code == 0
    assert [trial["snr_db"] for trial in trials] == pytest.approx([6.6, 11.6, 14.8, 30.4, 58.5], abs=0.06)
    assert [trial["worst_frame_snr_db"] for trial in trials] == pytest.approx([-1.7, 5.2, 8.4, 21.3, 49.5], abs=0.06)
    assert [trial["verdict"] for trial in trials] == ["fails"] * 4 + ["passes"]
    assert trials[3]["first_error_frame"] == 75
    assert 72 < size["smallest_context"] < 144


def test_the_smallest_context_passes_and_one_less_fails(codec):
    codes, judge = CODES[:60], Judge(24000, 1920, min_snr_db=14, min_frame_snr_db=5)
    exact = codec.decode(codes).astype(float)

    def stateless(context):
        return np.concatenate([codec.decode(codes[max(i - context, 0) : i + 10])[-19_200:] for i in range(0, 60, 10)])

    size = Survey(codec, judge, codes).size(10, [5])
    assert judge.close(exact, stateless(size.smallest_context))
    assert not judge.close(exact, stateless(size.smallest_context - 1))
    assert size.trials[0].snr_db == pytest.approx(snr_db(exact, stateless(5)), abs=1e-3)
    assert size.trials[0].work == pytest.approx(85 / 60)


def test_a_short_stream_proves_nothing(survey):
    result, (size,) = survey(30, "--chunks", 25, "--contexts", 72)
    assert (result.code, size["trials"][0]["verdict"], size["smallest_context"]) == (1, "untested", None)
    assert "30 frames are too few" in result.err


def test_only_contexts_that_were_asked_for_must_pass(survey):
    assert survey(30, "--chunks", 10)[0].code == 0
    assert survey(30, "--chunks", 10, "--contexts", 2)[0].code == 1
    assert survey(30, "--chunks", 10, "--contexts", 2, "--min-snr-db", 3, "--min-frame-snr-db", -5)[0].code == 0
    assert json.loads(Path("chunking.json").read_text())["frames"] == 30
    assert "Chunks of 10" in Path("chunking.html").read_text()


def test_the_figures_are_printed_even_if_the_report_cannot_be_written(survey):
    Path("file").touch()
    result, (size,) = survey(10, "--chunks", 5, "--contexts", 2, "--out", "file")
    assert (result.code, size["chunk"]) == (2, 5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--stream", 7], "has no stream 7"), (["--chunks", 0], "1 or more"), (["--contexts", -1], "0 or more")],
)
def test_bad_flags_are_refused(survey, flags, words):
    result, _ = survey(10, *flags)
    assert result.code == 2
    assert words in result.err
