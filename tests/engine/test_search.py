from statistics import fmean, median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.engine.search import Fit, Measurement, contradiction, first_guess, fit_power_law, probe_sizes, search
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
        return not any(run.fault for run in runs) and median(run.fps for run in runs) >= 30

    assert found.streams == 0 or held(found.streams)
    assert found.streams == top or not held(found.streams + 1)


@given(st.integers(0, 1024), st.integers(1, 1024), st.floats(0.1, 3))
def test_any_falling_curve_gives_its_exact_answer(truth, start, slope):
    found = search(lambda n: Measurement(n, 30 * ((truth + 0.5) / n) ** slope), start, 1024, 30)

    assert found.streams == truth


def scripted(rates):
    """Each size gives its listed rates in turn. Any other size runs at 385 images/s."""
    return lambda n: Measurement(n, rates[n].pop(0) if rates.get(n) else 385 / n)


def test_a_miss_below_the_answer_is_measured_again_and_called_unsteady():
    found = search(scripted({10: [22], 9: [42]}), 10, 10**3, 30)

    assert found.streams == 12
    assert [run.fps for run in found.runs if run.streams == 10] == [22, 38.5]
    assert contradiction(found.runs, 12, 30) == "runs at a stream count of 10 gave from 22.0 to 38.5 fps"


def test_a_miss_that_repeats_is_reported_and_the_answer_above_it_is_confirmed():
    found = search(scripted({10: [22, 22], 9: [42]}), 10, 10**3, 30)

    assert [run.streams for run in found.runs].count(found.streams) == 2
    assert contradiction(found.runs, found.streams, 30) == "12 streams held the rate, but 10 ran at only 22.0 fps"


def test_one_slow_run_does_not_end_the_search_among_few_streams():
    found = search(scripted({5: [20]}), 5, 10**3, 30)

    assert found.streams == 12
    assert "from 20.0 to 77.0 fps" in contradiction(found.runs, 12, 30)


def test_a_miss_far_below_its_neighbour_is_measured_again():
    found = search(scripted({13: [18, 29.5, 29.6]}), 13, 10**3, 30)

    assert [run.fps for run in found.runs if run.streams == 13] == [18, 29.5, 29.6]


def test_more_streams_that_each_run_faster_are_a_contradiction():
    runs = [Measurement(8, 32.5), Measurement(9, 40.6), Measurement(10, 29)]

    assert contradiction(runs, 9, 30) == "9 streams ran at 40.6 fps, but 8 at only 32.5"


def test_a_third_run_settles_two_that_disagree():
    found = search(scripted({12: [31, 20, 32]}), 12, 10**3, 30, close=0.1)

    assert (found.streams, found.fps) == (12, 31)
    assert contradiction(found.runs, 12, 30)


def test_ordinary_noise_is_not_called_unsteady():
    trials = [Trial(SYSTEMS["t4-yolov8s"], CURVES["noise_sigma"], repeat) for repeat in range(100)]
    searches = [search(trial.run, 30, trial.top, 30) for trial in trials]

    assert sum(bool(contradiction(found.runs, found.streams, 30)) for found in searches) <= 2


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
