from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.engine.search import Fit, Measurement, first_guess, fit_power_law, probe_sizes, search
from mtk_assets.errors import MtkError
from tests.support import engine_systems as systems
from tests.support.engine_systems import CURVES, SYSTEMS
from tests.support.engine_trials import Trial, mtk, score


@pytest.mark.parametrize("system", SYSTEMS.values(), ids=SYSTEMS)
def test_without_noise_the_answer_is_exact(system):
    for size, (qps, images) in system["check"].items():
        assert systems.qps(system, int(size)) == pytest.approx(qps, abs=0.01)
        assert systems.fps(system, int(size)) * int(size) == pytest.approx(images or 0, abs=0.01)

    assert mtk(Trial(system, sigma=0)) == system["true"]["within_engine"]


def test_with_noise_it_is_close_rarely_too_high_and_quick():
    scored = score(mtk, CURVES["noise_sigma"])

    assert scored.within >= 0.97
    assert scored.too_high <= 0.02
    assert fmean(scored.runs) <= 5.5


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("thor-yolov7", "frame_rate"),
        ("oom-at-23", "crash"),
        ("profile-max-8", "engine_maximum"),
        ("cannot-hold-one", "nothing_holds"),
    ],
)
def test_it_says_what_stopped_it(name, stop):
    trial = Trial(SYSTEMS[name], sigma=0)

    assert search(trial.run, 5, trial.top, 30).stopped_by == stop


@given(st.integers(1, 1024), st.integers(1, 2000), st.randoms())
def test_whatever_the_rates_it_ends_with_evidence_for_its_answer(top, start, random):
    def erratic(n):
        assert 1 <= n <= top
        crashes = n > 1 and random.random() < 0.2
        return (
            Measurement(n, fault="crash")
            if crashes
            else Measurement(n, random.choice([0.01, 15, 29.9, 30, 30.1, 60, 5000]))
        )

    found = search(erratic, start, top, 30)

    def held(n):
        runs = [run for run in found.runs if run.streams == n]
        assert runs
        return not any(run.fault for run in runs) and fmean(run.fps for run in runs) >= 30

    assert found.streams == 0 or held(found.streams)
    assert found.streams == top or not held(found.streams + 1)


@given(st.integers(0, 1024), st.integers(1, 1024), st.floats(0.1, 3))
def test_any_falling_curve_gives_its_exact_answer(truth, start, slope):
    found = search(lambda n: Measurement(n, 30 * ((truth + 0.5) / n) ** slope), start, 1024, 30)

    assert found.streams == truth


def test_a_crash_with_one_stream_is_an_error_and_no_capacity():
    with pytest.raises(MtkError, match=r"single stream.*no decoder"):
        search(lambda n: Measurement(n, fault="no decoder"), 16, 64, 30)


def test_the_fit_is_the_original_scripts():
    assert fit_power_law({1: 600.024, 4: 176.757, 8: 91.0855}, 30) == Fit(665.6636, 0.9565, 16)


@given(st.integers(1, 1024), st.lists(st.floats(0.01, 1e5), min_size=3, max_size=3))
def test_any_probes_give_a_fit_and_a_guess(top, rates):
    qps = dict(zip(probe_sizes(top), rates, strict=False))

    assert 8 <= fit_power_law(qps, 30).predicted <= 128
    assert first_guess(qps, 30) >= 1
