"""What shards and segments cost: a shard's size against memory, and a long file's segments.

The model is tiny, so that what is measured is mtk's own reading and bookkeeping. A time is that of a whole
`mtk whispervq tokenize`, from start to exit, and its memory is the peak of the sum over all its processes.
"""

import argparse
import io
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from benchmarks import measure
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.listing import source_at
from mtk_assets.sources.reader import Reader
from mtk_assets.sources.source import Span
from tests.support.checkpoints import write_whispervq
from tests.support.clips import tone, write_audio
from tests.support.decoders import counting_passes
from tests.support.layouts import tar


def tokenize(source: Path, checkpoint: Path) -> str:
    command = ["whispervq", "tokenize", source, "--out", f"{source}-table", "--checkpoint", checkpoint]
    mtk = Path(sys.executable).with_name("mtk")
    output, seconds, peak = measure.run_command([mtk, *command, "--batch-size", "1"])
    summary = json.loads(output)
    assert not summary["rejected"]
    return f"{summary['encoded']:,} | {seconds:.1f} s | {peak:.2f} GiB"


def utterance(number: int, padding: int = 0) -> bytes:
    """A WAV of 40 ms. Padding makes it large, and no more work for the model."""
    random = np.random.default_rng(number)
    soundfile.write(file := io.BytesIO(), random.integers(-3000, 3000, 640, np.int16), 16000, format="WAV")
    return file.getvalue() + random.bytes(padding)


def write_tar(path: Path, numbers: range, padding: int = 0) -> Path:
    def members() -> Iterator[tuple[str, bytes | str]]:
        for number in numbers:
            text = f"Utterance {number} says about as much as one sentence of a podcast or an audiobook does."
            yield f"{number:08d}.wav", utterance(number, padding)
            columns = {"text": text, "speaker": f"S{number // 50}", "language": "en", "dnsmos": 3 + number % 97 / 100}
            yield f"{number:08d}.json", json.dumps(columns)

    return tar(path, members())


def large_shards(scratch: Path, kind: str, count: int, megabytes: int, checkpoint: Path) -> None:
    (folder := scratch / f"{count}-{megabytes}-{kind}").mkdir()
    for shard in range(count):
        numbers = range(4 * megabytes * shard, 4 * megabytes * (shard + 1))
        if kind == "tar":
            write_tar(folder / f"{shard}.tar", numbers, 2**18)
        else:  # in one row group
            rows = pa.table({"wav": [utterance(number, 2**18) for number in numbers]})
            pq.write_table(rows, folder / f"{shard}.parquet", write_batch_size=16)
    print(f"| {count} x {megabytes:,} MiB of {kind} | {tokenize(folder, checkpoint)} |", flush=True)
    shutil.rmtree(folder)


def segments(scratch: Path, count: int) -> None:
    """Only the decoding, of 2 s each."""
    write_audio(scratch / "long.mp3", np.tile(tone(2), count)[None], 16000, "libmp3lame", "mono")
    whole = source_at(scratch, "long.mp3")
    list(decode(counting_passes, replace(whole, span=Span(0, 1)), DEFAULT_LIMITS))  # starts the decoder
    for spans in ([Span(0, 2 * count)], [Span(2 * number, 2) for number in range(count)]):
        began, sources = time.perf_counter(), Reader([replace(whole, span=span) for span in spans], "audio")
        passes = sum(sum(decode(counting_passes, source, DEFAULT_LIMITS)) for source in sources)
        print(f"{len(spans):,} segments of a {2 * count:,} s MP3: {passes} pass, {time.perf_counter() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[64, 1024])
    parser.add_argument("--segments", type=int, default=1000, help="0 leaves this part out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, checkpoint = Path(folder), write_whispervq(Path(folder, "whispervq"))
        print("| shards | encoded | time | memory |\n---|---|---|---|")
        for kind in ("tar", "parquet"):
            for count, megabytes in [*((1, megabytes) for megabytes in args.megabytes), (8, 192)]:
                large_shards(scratch, kind, count, megabytes, checkpoint)
        if args.segments:
            segments(scratch, args.segments)


if __name__ == "__main__":
    main()
