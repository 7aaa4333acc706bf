"""Export speed, and the loader against tokenizing the spelled-out text.

Run as `python -m benchmarks.dataset`.
The tables hold seeded random ids in the published shapes, since no step here depends on what the ids mean.
"""

import argparse
import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from megatron import energon

from mtk_assets.dataset import AVLMDataModule, add_media_tokens
from mtk_assets.dataset.export import export
from mtk_assets.dataset.loading.loaders import open_loader
from mtk_assets.dataset.settings import TrainingSettings
from tests.support.corpora import byte_tokenizer, put, refs, tokenize

CAPTION = "A cyclist crosses a bridge at dusk while a narrator describes the history of the city."


class Tokenizing(energon.TaskEncoder):
    """What a user of stock Energon would write for txt.gz."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def batch(self, samples: list[energon.TextSample]) -> dict[str, torch.Tensor]:
        return {"tokens": torch.tensor([self.tokenizer.encode(sample.text) for sample in samples])}


def timed(batches: Iterable[dict[str, Any]]) -> tuple[float, torch.Tensor]:
    began = time.perf_counter()
    tokens = [batch["tokens"][0] for batch in batches]
    return time.perf_counter() - began, torch.cat(tokens)


def export_and_load(folder: Path, films: int, rounds: int) -> None:
    for n in range(films):
        chunks = 10 + n % 80
        put(folder / f"media/{n}.mp4", chunks=chunks, speech=chunks * 20 // 3)
        (folder / f"media/{n}.txt").write_text(CAPTION)
    tables = tokenize(folder / "media", sizes=(64_000, 32_768), grid=(2, 10, 10))
    for label in ("export and check", "nothing to do"):
        began = time.perf_counter()
        made = export(refs(tables), out := folder / "dataset", TrainingSettings(val_share=0))
        print(f"{label}: {time.perf_counter() - began:.2f} s")
    ids = made.info.counts["video_ids"] + made.info.counts["speech_ids"]
    size = sum(shard.bytes for shard in made.info.shards.values())
    print(f"{made.info.samples['train']:,} samples, {ids:,} ids, {size / ids:.1f} bytes an id")

    add_media_tokens(tokenizer := byte_tokenizer([CAPTION]), out)
    module = AVLMDataModule(out, tokenizer, num_workers=0)
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    arguments = {"split_part": "train", "worker_config": workers, "batch_size": 1}
    ours, theirs = [], []
    for _ in range(rounds):
        text = open_loader(energon.get_val_dataset(out, task_encoder=Tokenizing(tokenizer), **arguments), False)
        (fast, looked_up), (slow, tokenized) = timed(module.read_split("train")), timed(text)
        assert torch.equal(looked_up, tokenized), "the two loaders disagree"
        ours.append(len(looked_up) / fast)
        theirs.append(len(tokenized) / slow)
    print(f"AVLMDataModule: {median(ours) / 1e6:.2f} M tokens/s")
    print(f"tokenizing txt.gz: {median(theirs) / 1e6:.2f} M tokens/s, with equal ids")
    print(f"ratio: {median(ours) / median(theirs):.1f}")

    packed = AVLMDataModule(out, tokenizer, seq_length=4096, packing_buffer_size=200, num_workers=0)
    _, tokens = timed(islice(packed.train_dataloader(), 500))
    print(f"packed rows of 4,096: {len(tokens) / (500 * 4096):.1%} full")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--films", type=int, default=240)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        args = parser.parse_args()
        export_and_load(Path(scratch), args.films, args.rounds)
