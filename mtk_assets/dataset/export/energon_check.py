"""Read new Energon shards twice: through AVLMDataModule, and as the text that stock Energon gives."""

import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import numpy as np
import yaml
from megatron import energon

from mtk_assets.dataset.export.check import NumberFinder
from mtk_assets.dataset.export.writer import Numbers
from mtk_assets.dataset.loading.loaders import open_loader
from mtk_assets.dataset.loading.module import AVLMDataModule
from mtk_assets.dataset.vocabulary import BYTES, Vocabulary
from mtk_assets.errors import CheckFailed

WHOLE = 2**40  # a seq_length that splits nothing


def samples(module: AVLMDataModule, split: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each key and its token ids, from a module that neither batches nor splits."""
    for batch in module.read_split(split):
        yield batch["__keys__"][0], batch["tokens"][0].numpy()


def read_back(folder: Path, shards: list[str]) -> Iterator[tuple[str, Numbers]]:
    with tempfile.TemporaryDirectory(prefix="mtk-") as scratch:
        (splits := Path(scratch, "split.yaml")).write_text(yaml.safe_dump({"split_parts": {"new": shards}}))
        module = AVLMDataModule(folder, seq_length=WHOLE, num_workers=0, pin_memory=False, split_config=str(splits))
        find_numbers = NumberFinder(module.vocabulary)
        for loaded, spelled in zip_longest(samples(module, "new"), _spelled(folder, splits)):
            key, tokens = loaded or ("a sample", np.empty(0, np.int64))
            if not spelled or spelled[0] != key or not _spells(spelled[1], tokens, module.vocabulary):
                raise CheckFailed(f"{key} is not what its txt.gz spells")
            yield key, find_numbers(tokens)


def _spells(text: str, tokens: np.ndarray, vocabulary: Vocabulary) -> bool:
    lookalike = vocabulary.spelling.lookalike
    if lookalike.search(vocabulary.decode(tokens[tokens < BYTES])):  # such text is left out of txt.gz
        return lookalike.findall(text) == lookalike.findall(vocabulary.decode(tokens[tokens >= BYTES]))
    return text == vocabulary.decode(tokens)


def _spelled(folder: Path, splits: Path) -> Iterator[tuple[str, str]]:
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0, global_error_handler=energon.reraise_exception)
    where = {"split_config": str(splits), "split_part": "new"}
    dataset = energon.get_val_dataset(
        folder, **where, worker_config=workers, batch_size=1, task_encoder=energon.DefaultTaskEncoder()
    )
    for batch in open_loader(dataset, pin_memory=False):
        yield batch.__key__[0], batch.text[0]
