"""Mimi from files on disk to a committed table, on the published weights with 32 codebooks: the fast path against
transformers and moshi, and its memory against a source's length.

Each contender is a warm process of its own, and they take turns. The check's time is taken out, and shown apart.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import measure
from benchmarks.contenders import Setup, Timing
from benchmarks.mimi_contenders import RIVALS, run
from benchmarks.tokenizers import Contender, ids_of, installed
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.devices import resolve_device
from mtk_assets.errors import MtkError
from mtk_assets.models.benchmark import print_header, print_row, speech_clips, spread
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.models.whispervq.config import SAMPLE_RATE

# moshi asks for an older torch than mtk runs on, so it comes with only the packages that its Mimi imports.
MOSHI = "moshi==0.2.13", "--no-deps", "einops", "sentencepiece"
CASES = {"short": "24 clips of 0.5 to 3 s", "long": "2 clips of 30 s"}


def write_speech(folder: Path, seconds: list[float]) -> Path:
    folder.mkdir()
    for number, clip in enumerate(speech_clips(seconds)):
        soundfile.write(folder / f"{number:02}.wav", clip, SAMPLE_RATE)
    return folder


def start(name: str, setup: Setup, scratch: Path) -> Contender:
    setup = setup if name == "fast" else setup._replace(path="reference", batch_size=1)
    return Contender(name, setup, scratch, installed(*MOSHI) if name == "moshi" else None, partial(run, name))


def compare(case: str, field: list[Contender], scratch: Path, rounds: int) -> None:
    """Short clips get new lengths in each round, as a corpus has, since kernels are cached by shape."""
    timings: dict[str, list[Timing]] = {contender.name: [] for contender in field}
    lengths = []
    for turn in range(rounds):
        seconds = list(np.random.default_rng(turn).uniform(0.5, 3, 24)) if case == "short" else [30, 30]
        media = write_speech(scratch / f"{case}{turn}", seconds)
        lengths.append(sum(seconds))
        for contender in np.roll(field, turn):
            timings[contender.name].append(contender.tokenize(media))

    times = {name: np.array([timing.seconds for timing in runs]) for name, runs in timings.items()}
    best_rival = np.min([seconds for name, seconds in times.items() if name in RIVALS], axis=0)
    expected = ids_of(timings["transformers"][-1])
    for name, runs in timings.items():
        print_row(
            CASES[case],
            name,
            f"{np.median(lengths / times[name]):.1f}",
            spread(best_rival / times[name]),
            spread(times["reference"] / times[name]),
            f"{(ids_of(runs[-1]) == expected).sum():,} of {len(expected):,}",
            f"{statistics.median(timing.check_seconds for timing in runs):.1f} s" if name == "fast" else "",
        )


def one_long_source(minutes: int, setup: Setup, scratch: Path) -> None:
    """In a new process, which loads both models."""
    media = write_speech(scratch / f"{minutes}-minutes", [60 * minutes])
    with closing(start("fast", setup, scratch)) as cold:
        timing = cold.tokenize(media)
    seconds, check = timing.seconds + timing.check_seconds, timing.check_seconds
    print_row(minutes, f"{cold.memory / 2**30:.2f}", f"{seconds:.0f} s", f"{check:.0f} s ({check / seconds:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="of several, the first is used")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--minutes", nargs="*", type=int, default=[6, 60], help="lengths of the one long source")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="of the fast path; default: 1 on a CPU, 8 on a GPU")
    parser.add_argument("--no-moshi", action="store_true")
    args = parser.parse_args()
    if any(number is not None and number < 1 for number in (args.rounds, args.batch_size, *args.minutes)):
        parser.error("--rounds, --batch-size and --minutes must be above 0")
    device = resolve_device(args.device)
    checkpoint = MIMI.find_checkpoint(MIMI.settings(), HubClient())
    setup = Setup(
        "mimi", checkpoint.folder, "fast", str(device), args.batch_size or (8 if device.type == "cuda" else 1)
    )

    print(f"{measure.hardware(device)}. {checkpoint.label}, in fp32. Speeds are seconds of audio a second.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if args.cases:
            with ExitStack() as stack:
                names = ["transformers", *([] if args.no_moshi else ["moshi"]), "reference", "fast"]
                field = [stack.enter_context(closing(start(name, setup, scratch))) for name in names]
                warming = write_speech(scratch / "warming", [2])
                for contender in field:
                    contender.tokenize(warming)
                print()
                print_header(
                    "case",
                    "contender",
                    "speed",
                    "against the faster rival",
                    "against the reference",
                    "equal ids",
                    "check",
                )
                for case in dict.fromkeys(args.cases):
                    compare(case, field, scratch, args.rounds)
        if args.minutes:
            print()
            print_header("minutes in one source", "peak GiB", "run", "of which the check")
            for minutes in dict.fromkeys(args.minutes):
                one_long_source(minutes, setup, scratch)


if __name__ == "__main__":
    try:
        main()
    except MtkError as error:
        sys.exit(str(error))
