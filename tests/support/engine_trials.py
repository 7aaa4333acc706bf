"""Run a search for bs_opt on the simulated systems, and score its answers."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from mtk_assets.engine.search import PROBE_SIZES, Measurement, first_guess, search
from tests.support import engine_systems as systems
from tests.support.engine_systems import SYSTEMS, TARGET

REPEATS = 100


class Trial:
    """One system, each of whose measurements is multiplied by its own draw of noise."""

    def __init__(self, system: dict, sigma: float, repeat: int = 0) -> None:
        self.system, self.sigma, self.random = system, sigma, random.Random(f"{system['name']} {repeat}")
        self.top, self.runs = system["engine_max_batch"], 0

    def probe(self) -> dict[int, float]:
        return {n: systems.qps(self.system, n) * self.random.gauss(1, self.sigma) for n in PROBE_SIZES}

    def run(self, n: int) -> Measurement:
        self.runs += 1
        fps = systems.fps(self.system, n) * self.random.gauss(1, self.sigma)
        return Measurement(n, fps) if fps else Measurement(n, fault="out of memory")


def mtk(trial: Trial) -> int:
    return search(trial.run, first_guess(trial.probe(), TARGET), trial.top, TARGET).streams


@dataclass(frozen=True)
class Score:
    runs: list[int]
    exact: float
    within: float
    too_high: float


def score(method: Callable[[Trial], int], sigma: float) -> Score:
    trials = [Trial(system, sigma, repeat) for system in SYSTEMS.values() for repeat in range(REPEATS if sigma else 1)]
    answers = [(trial.system, method(trial)) for trial in trials]
    return Score(
        runs=[trial.runs for trial in trials],
        exact=fmean(answer == system["true"]["within_engine"] for system, answer in answers),
        within=fmean(systems.within_two_percent(*pair) for pair in answers),
        too_high=fmean(systems.too_high(*pair) for pair in answers),
    )
