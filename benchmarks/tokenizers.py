"""From files on disk to a committed table: the fast path, the reference path, and Daft around the reference model.

Each contender is a warm process of its own, and they take turns. The models have the published sizes and random
weights, and the media are the demo's samples. The check's time is taken out of these short runs: --long measures it.
"""

import argparse
import math
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import soundfile

from benchmarks import measure
from benchmarks.contenders import Setup, Timing, flops_per_id, run_daft, run_mtk
from mtk_assets.core.child import Child
from mtk_assets.core.devices import resolve_device
from mtk_assets.core.digests import user_cache
from mtk_assets.errors import MtkError
from mtk_assets.models.benchmark import CASES, SIZES, print_header, print_row, random_checkpoint, speech_clips, spread
from mtk_assets.models.whispervq.config import SAMPLE_RATE
from mtk_assets.samples import SAMPLES

DAFT = "daft==0.7.26"
USUAL_CASES = ["square", "aspect", "short", "long"]
VIDEO = SAMPLES / "video/city_portrait_226x402_2997fps.mp4"
# The first clip is of middle length, since it warms the model and its FLOPs stand for all.
CLIP_SECONDS = {"short": list(np.roll(np.linspace(0.5, 3, 11), -5)), "long": [10, 14], "whole": [30]}


def installed(requirement: str, *arguments: str) -> Path:
    """A rival wants other releases of some packages than mtk has, so it gets its own folder. torch is shared."""
    name, _, release = requirement.partition("==")
    folder = user_cache() / f"benchmarks/{name}-{release}-{sysconfig.get_config_var('SOABI')}"
    if not folder.exists():
        print(f"Installing {requirement} in {folder}.", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments]
            if subprocess.run([*pip, "--target", f"{partial}/packages", requirement], stdout=sys.stderr).returncode:
                raise MtkError(f"pip could not install {requirement}. Pass --no-{name} to go without it.")
            Path(partial, "packages").rename(folder)
    return folder


class Contender:
    def __init__(
        self, name: str, setup: Setup, scratch: Path, packages: Path | None = None, function: Callable = run_mtk
    ) -> None:
        """`packages` come before mtk's own."""
        self.name, self.setup, self.scratch, self.function = name, setup, scratch, function
        with mock.patch.object(sys, "path", [str(packages), *sys.path] if packages else sys.path):
            self.child = Child()
        self.memory = 0  # the peak of the process and its decoders, in bytes

    def tokenize(self, media: Path) -> Timing:
        return self.ask(self.function, media, Path(tempfile.mkdtemp(dir=self.scratch)))

    def ask(self, function: Callable, *args: object) -> Any:
        process, thread = psutil.Process(self.child.process.pid), ThreadPoolExecutor(1)
        answer = thread.submit(lambda: list(self.child.stream(function, self.setup, *args)))
        thread.shutdown(wait=False)
        while not wait([answer], timeout=0.1).done:
            self.memory = max(self.memory, measure.memory(process))
        try:
            return answer.result()[0]
        except ChildProcessError as error:
            raise MtkError(f"The {self.name} contender {error}.") from None

    def close(self) -> None:
        self.child.stop()


def write_media(case: str, folder: Path, copies: int = 1) -> list[Path]:
    """No two files are equal, since mtk would encode those once."""
    folder.mkdir()
    if seconds := CLIP_SECONDS.get(case):
        for number, clip in enumerate(speech_clips(seconds * copies)):
            soundfile.write(folder / f"{number:06}.wav", clip, SAMPLE_RATE)
    else:
        for number in range(copies):
            ignored_box = (16).to_bytes(4) + b"free" + number.to_bytes(8)
            (folder / f"{number:06}.mp4").write_bytes(VIDEO.read_bytes() + ignored_box)
    return sorted(folder.iterdir())


def ids_of(timing: Timing) -> np.ndarray:
    return np.concatenate(pd.read_parquet(timing.parquet).sort_values(["source", "start"]).ids.tolist())


def compare(setup: Setup, scratch: Path, daft: Path | None, peak: float, rounds: int) -> None:
    first, *_ = write_media(setup.case, media := scratch / setup.case)
    (warming := scratch / f"{setup.case}-first").mkdir()
    shutil.copy(first, warming)
    plain = setup._replace(path="reference")
    with ExitStack() as stack:
        entries = [("reference", plain), *([("Daft", plain, daft, run_daft)] if daft else []), ("fast", setup)]
        field = [stack.enter_context(closing(Contender(name, how, scratch, *rest))) for name, how, *rest in entries]
        for contender in field:
            contender.tokenize(warming)
        timings: dict[str, list[Timing]] = {contender.name: [] for contender in field}
        for turn in range(rounds):
            for contender in np.roll(field, turn):
                timings[contender.name].append(contender.tokenize(media))

        reference = timings["reference"]
        expected, length = ids_of(reference[0]), pd.read_parquet(reference[0].parquet).duration.sum()
        for contender in field:
            runs, memory = timings[contender.name], contender.memory
            seconds, ids = statistics.median(run.seconds for run in runs), ids_of(runs[-1])
            if contender.name != "Daft":  # Daft runs the reference's model, so it keeps the count from the row before
                flops = contender.ask(flops_per_id, first) * len(ids)
            print_row(
                CASES[setup.case].title,
                contender.name,
                f"{length / seconds:.2f}",
                spread([theirs.seconds / ours.seconds for theirs, ours in zip(reference, runs, strict=True)]),
                f"{(ids == expected).sum():,} of {len(expected):,}",
                f"{memory / 2**30:.1f}",
                f"{statistics.median(run.wait_seconds / run.seconds for run in runs):.1%}",
                f"{flops / seconds / peak:.0%}",
            )


def long_run(setup: Setup, scratch: Path, minutes: float) -> None:
    """A short warm run gives the amount of media. The measured run is in a new process, which loads both models."""
    write_media(setup.case, media := scratch / setup.case)
    with closing(Contender("fast", setup, scratch)) as probe:
        probe.tokenize(media)
        copies = math.ceil(60 * minutes / probe.tokenize(media).seconds)
    files = write_media(setup.case, media := scratch / f"{setup.case}-long", copies)
    with closing(Contender("fast", setup, scratch)) as cold:
        timing = cold.tokenize(media)
    seconds = timing.seconds + timing.check_seconds
    print_row(
        CASES[setup.case].title,
        len(files),
        f"{seconds:.0f} s",
        f"{timing.check_seconds:.1f} s",
        f"{timing.check_seconds / seconds:.1%}",
        f"{timing.wait_seconds / seconds:.1%}",
        f"{cold.memory / 2**30:.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="of several, the first is used")
    parser.add_argument(
        "--cases", nargs="+", choices=[*USUAL_CASES, "whole"], help="default: all but whole; with --long, whole"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="of the fast path; default: 1 on a CPU, 8 on a GPU")
    parser.add_argument("--size", choices=SIZES, default="full", help="of the models")
    parser.add_argument("--no-daft", action="store_true")
    parser.add_argument("--long", type=float, metavar="MINUTES", help="time the check in a cold run of this length")
    args = parser.parse_args()
    if any(number is not None and not 0 < number < math.inf for number in (args.rounds, args.batch_size, args.long)):
        parser.error("--rounds, --batch-size and --long must be above 0")
    device = resolve_device(args.device)
    batch_size = args.batch_size or (8 if device.type == "cuda" else 1)

    print(f"{measure.hardware(device)}. Models of {args.size} size with random weights, in fp32.")
    if args.long:
        print()
        print_header("case", "files", "run", "check", "check's share", "waits for decoding", "peak GiB")
    else:
        daft, peak = None if args.no_daft else installed(DAFT), measure.matmul_peak(device)
        print(f"Matmul peak: {peak / 1e9:,.0f} GFLOP/s. Speeds are seconds of media a second.\n")
        print_header(
            *"case,contender,speed,ratio (range),equal ids,peak GiB,waits for decoding,of matmul peak".split(",")
        )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for case in dict.fromkeys(args.cases or (["whole"] if args.long else USUAL_CASES)):
            checkpoint = random_checkpoint(CASES[case].model, args.size, scratch)
            setup = Setup(case, checkpoint, "fast", str(device), batch_size)
            if args.long:
                long_run(setup, scratch, args.long)
            else:
                compare(setup, scratch, daft, peak, args.rounds)


if __name__ == "__main__":
    try:
        main()
    except MtkError as error:
        sys.exit(str(error))
