"""How the commands' time and memory grow with the number of sources and with the length of one.

The models are tiny, so that what is measured is mtk's own bookkeeping. Each figure is a whole `mtk ... tokenize`,
from start to exit, and its memory is the peak of the sum over all its processes.
"""

import argparse
import json
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import torch

from benchmarks import measure
from mtk_assets.models.cosmos import stand_in as cosmos_network
from mtk_assets.models.cosmos.stand_in import save_trace
from tests.support.checkpoints import write_whispervq
from tests.support.clips import noise, tone, write_audio, write_video


def tokenize(tokenizer: str, media: Path, checkpoint: Path) -> tuple[dict, float, float]:
    """The command's summary, its seconds and its peak GiB."""
    command = [Path(sys.executable).with_name("mtk"), tokenizer, "tokenize", media, "--out", f"{media}-table"]
    output, seconds, peak = measure.run_command([*command, "--checkpoint", checkpoint, "--batch-size", "1"])
    return json.loads(output), seconds, peak


def many_sources(scratch: Path, count: int, checkpoint: Path) -> str:
    media, samples = scratch / str(count), np.random.default_rng(0).integers(-3000, 3000, count + 640, np.int16)
    for number in range(count):
        (folder := media / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(samples[number : number + 640].tobytes())
    time.sleep(2)  # a fresher file is hashed again by the next run
    first, first_seconds, first_peak = tokenize("whispervq", media, checkpoint)
    again, seconds, peak = tokenize("whispervq", media, checkpoint)
    assert first["encoded"] == again["reused"] == count
    return f"| {count:,} | {first_seconds:.0f} s, {first_peak:.2f} GiB | {seconds:.1f} s, {peak:.2f} GiB |"


def one_long_source(scratch: Path, kind: str, minutes: int, checkpoint: Path) -> str:
    (media := scratch / f"{kind}{minutes}").mkdir()
    if kind == "video":
        write_video(media / "long.mp4", noise(2) * 900 * minutes)
    else:
        write_audio(media / "long.flac", np.tile(tone(60, 44100), minutes)[None], 44100, "flac", "mono")
    summary, _, peak = tokenize("cosmos" if kind == "video" else "whispervq", media, checkpoint)
    return f"| {kind}, {minutes} min | {summary['rows']:,} | {peak:.2f} GiB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--minutes", type=int, nargs="*", default=[6, 60])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        checkpoints = {"audio": write_whispervq(scratch / "whispervq"), "video": scratch}
        torch.manual_seed(0)
        save_trace(cosmos_network.encoder(4), scratch / "encoder.jit")
        print("| sources | first run | run with nothing to do |\n|---|---|---|")
        for count in args.sources:
            print(many_sources(scratch, count, checkpoints["audio"]), flush=True)
        print("\n| one source | rows | peak memory |\n|---|---|---|")
        for kind, checkpoint in checkpoints.items():
            for minutes in args.minutes:
                print(one_long_source(scratch, kind, minutes, checkpoint), flush=True)


if __name__ == "__main__":
    main()
