"""Whether cost follows the change: a small and a large corpus of tars, and then one more tar for each.

Each figure is of a whole process, from start to exit, and its memory is the peak of the sum over its processes.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import instant, measure
from tests.support.layouts import tar

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
TABLE, TAR_SOURCES, NEW_SOURCES = "data/instant_tokens", 1000, 50
SETTINGS = 'storage.root = "data"\ngpu = {device = "cpu", batch_size = 8}\ninstant.sources = "tars"\n'
API = f"import mtk_assets; mtk_assets.tokenize('tars', {TABLE!r}, 'instant')"
MATERIALIZE = [BIN / "dagster", "asset", "materialize", "-m", "mtk_assets.definitions", "--select", "+instant_tokens"]
TOKENIZE = {
    "the command": [BIN / "mtk", "instant", "tokenize", "tars", "--out", TABLE],
    "the API": [sys.executable, "-c", API],
    "Dagster": MATERIALIZE,
}
EXPORT = {
    f"{name} export": [BIN / "mtk", "dataset", "export", "--table", TABLE, "--format", name.lower(), "--out", name]
    for name in ("Parquet", "Energon")
}


def add_tar(count: int) -> None:
    number, members = len(list(Path("tars").glob("*.tar"))), {}
    for key in (f"{number:05d}_{place:04d}" for place in range(count)):
        text = f"Utterance {key} says about as much as one sentence of a podcast or an audiobook does."
        members[f"{key}.wav"] = key
        members[f"{key}.json"] = json.dumps({"text": text, "speaker": key[:-2], "language": "en", "dnsmos": 3.25})
    tar(f"tars/{number:05d}.tar", members)


def first_runs(sources: int) -> dict[str, tuple[float, float]]:
    """The seconds and the peak GiB of each step. A folder that is used again has them on file."""
    if not (saved := Path("first.json")).exists():
        Path("mtk.toml").write_text(SETTINGS)
        while len(list(Path("tars").glob("*.tar"))) < sources // TAR_SOURCES:
            add_tar(TAR_SOURCES)
        time.sleep(2)  # a fresher file is read again by the next run
        steps = {"tokenize": TOKENIZE["the command"], **EXPORT}
        saved.write_text(json.dumps({name: measure.run_command(command)[1:] for name, command in steps.items()}))
    return json.loads(saved.read_text())


def one_more_tar() -> Iterator[tuple[str, float]]:
    """The seconds of each way to tokenize a new tar, and of each export after it."""
    for way, command in TOKENIZE.items():
        add_tar(NEW_SOURCES)
        time.sleep(2)
        yield way, measure.run_command(command)[1]
        for name, export in EXPORT.items():
            yield name, measure.run_command(export)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, nargs=2, default=[50_000, 500_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the corpora and their tables here, for another run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        top = (args.folder or Path(scratch)).absolute()
        instant.install(top / "site")
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [top / "site", ROOT, *sys.path]))
        (small, large), first = args.sources, []
        for sources in args.sources:
            (top / str(sources)).mkdir(exist_ok=True)
            os.chdir(top / str(sources))
            first.append(first_runs(sources))
        print(
            f"| first run | {small:,} sources | {large:,} sources | memory for each further source |\n|---|---|---|---|"
        )
        for name in first[0]:
            cells = [f"{seconds:.0f} s, {peak:.2f} GiB" for seconds, peak in (each[name] for each in first)]
            growth = (first[1][name][1] - first[0][name][1]) * 2**30 / (large - small)
            print(f"| {name} | {' | '.join(cells)} | {growth:.0f} bytes |", flush=True)
        taken: dict[str, dict[int, list[float]]] = {name: {small: [], large: []} for name in TOKENIZE | EXPORT}
        for _ in range(args.rounds):
            for sources in args.sources:
                os.chdir(top / str(sources))
                for name, seconds in one_more_tar():
                    taken[name][sources].append(seconds)
        print(f"\n| one more tar | {small:,} sources | {large:,} sources | ratio |\n|---|---|---|---|")
        for name, by_size in taken.items() if args.rounds else ():
            few, many = map(median, by_size.values())
            print(f"| {name} | {few:.1f} s | {many:.1f} s | {many / few:.2f} |")


if __name__ == "__main__":
    main()
