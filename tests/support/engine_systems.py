"""The simulated systems of tests/goldens/engine/curves.json, and the scoring that its README sets out.

The fake executables import this too, so it needs only the standard library.
"""

import json
import math
from pathlib import Path

GOLDENS = Path(__file__).parents[1] / "goldens/engine"
CURVES = json.loads((GOLDENS / "curves.json").read_text())
SYSTEMS = {system["name"]: system for system in CURVES["systems"]}
TARGET = CURVES["target_fps"]


def engine_ms(system, n):
    engine = system["engine"]
    step = engine.get("step", 1)
    plain = max(engine.get("floor_ms", 0), engine["fixed_ms"] + engine["per_image_ms"] * math.ceil(n / step) * step)
    return plain * math.prod(factor for first, last, factor in engine.get("slow", []) if first <= n <= last)


def qps(system, n):
    return 1000 / engine_ms(system, n)


def fps(system, n):
    """The rate of each of n streams, or 0 where the pipeline crashes."""
    if n > system.get("crash_above", n):
        return 0.0
    stages = [a + b * n + c * n * n for a, b, c in system["stages"].values()]
    return 1000 / max([engine_ms(system, n) + system["gpu_extra_ms"] * n, *stages])


def too_high(system, answer):
    return answer > 0 and fps(system, answer) < 0.98 * TARGET


def within_two_percent(system, answer):
    above = range(answer + 1, min(answer + 16, system["engine_max_batch"]) + 1)
    return not too_high(system, answer) and all(fps(system, n) < 1.02 * TARGET for n in above)
