"""What the model's process spends on a 5 s clip when the model does nothing, which caps how fast it can feed a GPU.

Times are of the CPU. Reading, hashing and resampling release the interpreter's lock, so threads can share them.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks import measure
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import GpuSettings
from mtk_assets.models.benchmark import print_header, print_row
from mtk_assets.models.mimi.config import Row
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.executors import LocalExecutor
from mtk_assets.pipeline.tokenize import token_producer
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table

SECONDS, RATES = 5, (24_000, 16_000, 44_100)


class Idle:
    def encode(self, batch: list[Row]) -> list[Encoded]:
        return [Encoded(np.zeros((row.frames, 8), np.int32), np.zeros((row.frames, 1), np.float32)) for row in batch]


def milliseconds_a_clip(clips: int, rate: int) -> tuple[float, float]:
    """In the whole process, and in the thread that runs the model."""
    settings = MIMI.settings(checkpoint="stand-in", path="reference")  # which is not checked
    model = MIMI.open(settings, GpuSettings(device="cpu", batch_size=16), HubClient())
    model.load = lambda *_: Idle()
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "clips")).mkdir()
        for number in range(clips):
            noise = np.random.default_rng(number).uniform(-0.5, 0.5, SECONDS * rate)
            soundfile.write(corpus / f"{number}.wav", noise, rate)
        process, thread = time.process_time(), time.thread_time()
        update_table(Table(Path(folder, "table")), corpus, token_producer(model, LocalExecutor(hub=HubClient())))
        return 1000 * (time.process_time() - process) / clips, 1000 * (time.thread_time() - thread) / clips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1000)
    clips = parser.parse_args().clips
    torch.set_num_threads(1)  # idle threads spin, and that would count
    milliseconds_a_clip(5, RATES[-1])  # imports what a run needs
    print(f"{measure.hardware(torch.device('cpu'))}. Milliseconds for a clip of {SECONDS} s.\n")
    print_header("the files' sample rate", "the process", "the model's thread")
    for rate in RATES:
        print_row(f"{rate:,}", *(f"{each:.2f}" for each in milliseconds_a_clip(clips, rate)))


if __name__ == "__main__":
    main()
