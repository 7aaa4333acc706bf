"""How much faster one long 1080p file is tokenized with several decoders than with one, when the model is tiny."""

import argparse
import itertools
import tempfile
import time
import zlib
from pathlib import Path
from typing import Self

import av
import numpy as np
import torch

from benchmarks import measure
from benchmarks.contenders import timed_run
from mtk_assets import read_table
from mtk_assets.core.machine import usable_cpus
from mtk_assets.core.settings import CodePath
from mtk_assets.models.benchmark import print_header, print_row, random_checkpoint
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.models.cosmos.tokenizer import CosmosModel
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.samples import SAMPLES
from tests.support.tokenizers import open_model

RATE, GOP_SECONDS = 24, 4


class Checksums(CosmosModel):
    """Its ids are the bytes of each frame's CRC-32, so equal tables mean equal pixels."""

    def load(self, path: CodePath, dtype: torch.dtype) -> Self:
        return self

    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        sums = [np.array([zlib.crc32(frame) for frame in chunk], np.uint32).view(np.uint8) for chunk in batch]
        return [Encoded(each.astype(np.int32), each.astype(np.float32)) for each in sums]


def write_clip(path: Path, seconds: int, height: int) -> None:
    """One GOP of the sample film as H.264 with B-frames, whose packets are repeated."""
    width, gop = height * 16 // 9, RATE * GOP_SECONDS
    with av.open(next(SAMPLES.glob("video/bunny*"))) as sample:
        frames = [frame.reformat(width, height, "yuv420p").to_ndarray() for frame in sample.decode(video=0)][:gop]
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", RATE, {"preset": "veryfast"}, width=width, height=height, bit_rate=2 * width * height
        )
        stream.thread_type = "FRAME"  # as in the ffmpeg command. PyAV's default makes a slice for each core.
        images = itertools.islice(itertools.cycle(frames + frames[::-1]), gop)
        packets = [p for each in images for p in stream.encode(av.VideoFrame.from_ndarray(each, format="yuv420p"))]
        packets += stream.encode()
        for first, packet in itertools.product(range(0, seconds * RATE, gop), packets):
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
            copy.pts, copy.dts, copy.duration = first + packet.pts, first + packet.dts, 1
            container.mux(copy)


def describe(clip: Path) -> str:
    with av.open(clip) as container:
        video, seconds = container.streams.video[0], container.duration / av.time_base
        kind = f"{video.height}p {video.codec_context.name} at {float(video.guessed_rate):g} fps"
    return f"{seconds:.0f} s of {kind} and {8e-6 * clip.stat().st_size / seconds:.1f} Mbit/s"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", type=Path, help="a video of your own, in place of the one that is written")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--convention", choices=["square", "aspect"], default="square")
    parser.add_argument("--decoders", type=int, default=max(2, usable_cpus()), help="to compare with one")
    parser.add_argument(
        "--model", choices=["checksums", "narrow"], default="checksums", help="narrow is a small Cosmos"
    )
    flags = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (media := scratch / "media").mkdir()
        if flags.clip:
            (clip := media / flags.clip.name).symlink_to(flags.clip.resolve(strict=True))
        else:
            write_clip(clip := media / "long.mp4", flags.seconds, flags.height)
        options = {"checkpoint": random_checkpoint("cosmos", "narrow", scratch), "convention": flags.convention}
        options |= {"kind": Checksums, "path": "reference"} if flags.model == "checksums" else {"batch_size": 4}
        print(measure.hardware(torch.device("cpu")))
        print(describe(clip), end="\n\n")
        print_header("decoders", "seconds", "chunks a second", "ratio", "waits for decoding", "equal rows")
        first = None
        for decoders in (1, flags.decoders):
            model, out = open_model(COSMOS, decoders=decoders, **options), scratch / f"table-{decoders}"
            began = time.perf_counter()
            timing = timed_run(model, media, out)
            seconds = time.perf_counter() - began
            rows = [(row.start, row.duration, row.ids.tobytes()) for row in read_table(out).itertuples()]
            first_seconds, first_rows = first = first or (seconds, rows)
            equal = sum(row == expected for row, expected in itertools.zip_longest(rows, first_rows))
            print_row(
                decoders,
                f"{seconds:.1f}",
                f"{len(rows) / seconds:.1f}",
                f"{first_seconds / seconds:.2f}",
                f"{timing.wait_seconds / seconds:.0%}",
                f"{equal} of {len(first_rows)}",
            )


if __name__ == "__main__":
    main()
