"""Show a dataset's first samples as a model would get them."""

import json
import tarfile
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from mtk_assets.dataset.format import Info, read_info
from mtk_assets.dataset.loading.module import AVLMDataModule
from mtk_assets.dataset.versions import INFO
from mtk_assets.dataset.vocabulary import BYTES, PLACEHOLDERS, Vocabulary

SHOWN_BLOCKS, SHOWN_IDS = 6, 3
WHOLE = 2**40  # a seq_length that splits nothing
RAW_LENGTH = 10_000  # each of a raw video's frames is a token, and is held in memory


def samples(module: AVLMDataModule, split: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each key and its token ids, from a module that neither batches nor splits."""
    for batch in module.read_split(split):
        yield batch["__keys__"][0], batch["tokens"][0].numpy()


def preview(path: str | Path, split: str, count: int, full: bool) -> Iterator[str]:
    info = read_info(path) if Path(path, INFO).exists() else None
    module = AVLMDataModule(path, seq_length=WHOLE if info else RAW_LENGTH, num_workers=0, pin_memory=False)
    if info:
        splits = " and ".join(f"{samples:,} {name}" for name, samples in info.samples.items())
        weights = " The ids come from stand-in weights." if info.stand_in else ""
        yield f"{path}: {splits} samples, from {info.counts['sources']:,} sources.{weights}"
    places = dict(islice(_places(Path(path), info, split), count)) if info else {}
    for key, tokens in islice(samples(module, split), count):
        lines = list(_lines(tokens.tolist(), module.vocabulary, full))
        if not full and len(lines) > SHOWN_BLOCKS:
            lines[SHOWN_BLOCKS:] = [f"... and {len(lines) - SHOWN_BLOCKS} more blocks"]
        yield "\n  ".join([f"\n{key}: {places.get(key, '')}{len(tokens):,} tokens", *lines])


def _places(folder: Path, info: Info, split: str) -> Iterator[tuple[str, str]]:
    """Where each sample comes from, in the order in which they are read."""
    for shard in (name for name in info.shards if name.startswith(f"{split}-")):
        with tarfile.open(folder / shard) as tar:
            for member in tar:
                if member.name.endswith(".json") and (part := tar.extractfile(member)):
                    facts = json.load(part)
                    place = f"{facts['source']!r} from {facts['start']:.2f} to {facts['end']:.2f} s, "
                    yield member.name.removesuffix(".json"), place


def _lines(tokens: list[int], vocabulary: Vocabulary, full: bool) -> Iterator[str]:
    """A line for each text, block and run of placeholders. Text is quoted, so it cannot pass for a token."""
    ends = {end for _, end in vocabulary.markers.values()}
    for kind, grouped in groupby(tokens, lambda token: PLACEHOLDERS.get(token, "text" if token < BYTES else "ids")):
        run = list(grouped)
        if kind == "text":
            yield repr(vocabulary.decode(run))
        elif kind != "ids":
            yield f"{kind} x {len(run)}"
        else:
            start = 0
            for stop in (place for place, token in enumerate(run, 1) if token in ends):
                block, start = run[start:stop], stop
                if full or len(block) <= SHOWN_IDS + 2:
                    yield vocabulary.decode(block)
                else:
                    rest = f" ... {len(block) - 2 - SHOWN_IDS} more "
                    yield vocabulary.decode(block[: SHOWN_IDS + 1]) + rest + vocabulary.decode(block[-1:])
