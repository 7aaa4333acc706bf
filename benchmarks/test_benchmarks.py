import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import decoding, measure
from benchmarks.engine_search import original
from mtk_assets.core.devices import exact_inference
from mtk_assets.kernels.plain import Linear, conv3x3
from tests.support.engine_systems import SYSTEMS
from tests.support.engine_trials import Trial

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_models_benchmark_runs_with_only_the_models_packages(cosmos_checkpoint):
    blocked = "dagster av pyarrow pandas pydantic soundfile PIL torchvision psutil".split()
    script = (
        "import runpy, sys\n"
        f"sys.modules.update(dict.fromkeys({blocked}))\n"
        "runpy.run_module('benchmarks.models', run_name='__main__')"
    )
    flags = "--device cpu --cases square short mimi-short --size narrow --batch-sizes 2 --rounds 1".split()
    flags += ["--cosmos", cosmos_checkpoint]

    done = subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    names = ["reference", "ONNX Runtime", "fast"] * 3
    assert [row[1].split(",")[0] for row in rows] == names
    assert [row[4].split(" of ")[1] for row in rows[:3]] == ["400"] * 3
    assert all(float(miss) < 1e-4 and float(error) < 1e-4 for *_, miss, error in rows)


@pytest.mark.slow
def test_the_decoding_benchmark_finds_the_same_pixels(capsys):
    decoding.main("--seconds 44 --height 72 --decoders 2".split())

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [(row[0], row[-1]) for row in rows] == [("| 1", "165 of 165 |"), ("| 2", "165 of 165 |")]


def test_flops_are_those_that_run():
    def count(function, *args):
        with measure.flop_counter() as counter, exact_inference():
            function(*args)
        return counter.get_total_flops()

    conv, image, heads = (
        conv3x3(torch.ones(5, 3, 3, 3), torch.ones(5)),
        torch.ones(1, 1, 8, 8, 3),
        torch.ones(1, 2, 7, 8),
    )
    conv(image)

    assert count(Linear(torch.ones(5, 3), None), torch.ones(2, 7, 3)) == 2 * (2 * 7) * 3 * 5
    assert count(conv, image) == 2 * (8 * 8) * (9 * 3) * 5 / 4
    assert count(torch.nn.functional.scaled_dot_product_attention, heads, heads, heads) == 2 * 2 * (2 * 7 * 7 * 8)


def test_the_benchmarks_port_of_the_original_script_gives_its_recorded_answers():
    answers = {name: original(Trial(system, sigma=0)) for name, system in SYSTEMS.items()}

    assert answers == {name: system["original"]["bs_opt"] for name, system in SYSTEMS.items()}
