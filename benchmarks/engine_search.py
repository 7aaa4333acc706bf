"""Score the search for bs_opt, and two others, on the simulated systems. Prints the table in docs/engines.md."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from mtk_assets.engine.search import PROBE_SIZES, Run, first_guess, fit_power_law, search
from tests.engine import systems
from tests.engine.systems import CURVES, SYSTEMS, TARGET

REPEATS = 100


class Trial:
    """One system, each of whose measurements is multiplied by its own draw of noise."""

    def __init__(self, system: dict, sigma: float, repeat: int = 0) -> None:
        self.system, self.sigma, self.random = system, sigma, random.Random(f"{system['name']} {repeat}")
        self.top, self.runs = system["engine_max_batch"], 0

    def probe(self) -> dict[int, float]:
        return {n: systems.qps(self.system, n) * self.random.gauss(1, self.sigma) for n in PROBE_SIZES}

    def run(self, n: int) -> Run:
        self.runs += 1
        fps = systems.fps(self.system, n) * self.random.gauss(1, self.sigma)
        return Run(n, fps) if fps else Run(n, fault="out of memory")


def mtk(trial: Trial) -> int:
    return search(trial.run, first_guess(trial.probe(), TARGET), trial.top, TARGET).streams


def bisection(trial: Trial) -> int:
    low, high = 0, trial.top + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if trial.run(middle).fps >= TARGET else (low, middle)
    return low


def original(trial: Trial) -> int:
    """The original script's rule. It times the whole process, start-up and any rebuild too, and ignores its exit."""
    predicted = fit_power_law(trial.probe(), TARGET).predicted
    for n in (predicted, predicted - max(1, round(predicted / 10))):
        run, (fixed, each) = trial.run(n), trial.system["startup_s"]
        seconds = fixed + each * n + 180 * (n > trial.top) + (0 if run.fault else CURVES["frames"] / run.fps)
        if CURVES["frames"] / seconds >= TARGET:
            return n
    return 1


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


def main() -> None:
    runs = "runs, mean / worst"
    print(f"| search | no noise: exact | {runs} | 2% noise: exact | within 2% | too high | {runs} |")
    print("|---" * 7 + "|")
    for name, method in {"mtk": mtk, "bisection": bisection, "the original script": original}.items():
        clean, noisy = score(method, 0), score(method, CURVES["noise_sigma"])
        print(
            f"| {name} | {clean.exact * len(SYSTEMS):.0f} of {len(SYSTEMS)} "
            f"| {fmean(clean.runs):.1f} / {max(clean.runs)} | {noisy.exact:.0%} | {noisy.within:.1%} "
            f"| {noisy.too_high:.1%} | {fmean(noisy.runs):.1f} / {max(noisy.runs)} |"
        )


if __name__ == "__main__":
    main()
