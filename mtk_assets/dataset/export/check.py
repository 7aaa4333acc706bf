"""Read a new export as a trainer would, and compare it with the token tables."""

import hashlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from megatron import energon
from tqdm import tqdm

from mtk_assets.dataset.export.corpus import Corpus
from mtk_assets.dataset.format import read_info
from mtk_assets.dataset.loading.loaders import open_loader
from mtk_assets.dataset.loading.module import AVLMDataModule
from mtk_assets.dataset.spelling import Stream
from mtk_assets.dataset.vocabulary import BYTES, Vocabulary
from mtk_assets.errors import CheckFailed, MtkError, brief

WHOLE = 2**40  # a seq_length that splits nothing


class Run(NamedTuple):
    """A stretch of ids, in little memory."""

    length: int
    digest: bytes

    @classmethod
    def of(cls, ids: np.ndarray) -> "Run":
        return cls(len(ids), hashlib.blake2b(ids.astype(np.int64).tobytes(), digest_size=16).digest())


def check(folder: Path, corpus: Corpus) -> None:
    """Raises CheckFailed unless the samples hold each id of the tables once, in order, and txt.gz spells the same."""
    try:
        _compare(_read(folder), corpus)
    except (MtkError, ValueError, OSError) as error:
        raise CheckFailed(f"The new dataset fails its check, so it was not published: {brief(error)}.") from error


def samples(module: AVLMDataModule, split: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each key and its token ids, from a module that neither batches nor splits."""
    for batch in module.read_split(split):
        yield batch["__keys__"][0], batch["tokens"][0].numpy()


def _read(folder: Path) -> dict[Stream, dict[str, Run]]:
    module = AVLMDataModule(folder, seq_length=WHOLE, num_workers=0, pin_memory=False)
    vocabulary = module.vocabulary
    streams = vocabulary.spelling.streams
    codes = {stream: _codes(vocabulary, stream) for stream in streams}
    runs: dict[Stream, dict[str, Run]] = {stream: {} for stream in streams}
    for split, expected in read_info(folder).samples.items():
        both = zip_longest(samples(module, split), _spelled(folder, split)) if expected else iter(())
        count = 0
        for loaded, spelled in tqdm(both, "checking", expected, unit=" samples", disable=None, delay=1, leave=False):
            key, tokens = loaded or ("a sample", np.empty(0, np.int64))
            if vocabulary.spelling.lookalike.search(vocabulary.decode(tokens[tokens < BYTES])):
                tokens = tokens[tokens >= BYTES]  # such text is left out of txt.gz
            if spelled != (key, vocabulary.decode(tokens)):
                raise CheckFailed(f"{key} is not what its txt.gz spells")
            if key in runs[streams[0]]:
                raise CheckFailed(f"{key} comes twice")
            for stream in streams:
                found = codes[stream][tokens]
                runs[stream][key] = Run.of(found[found >= 0])
            count += 1
        if count != expected:
            raise CheckFailed(f"{count} of the {expected} {split} samples can be read")
    return runs


def _codes(vocabulary: Vocabulary, stream: Stream) -> np.ndarray:
    """For each token id, its number in the stream, or -1."""
    codes = np.full(vocabulary.size, -1)
    codes[vocabulary.lookup[stream]] = np.arange(len(vocabulary.lookup[stream]))
    return codes


def _spelled(folder: Path, split: str) -> Iterator[tuple[str, str]]:
    """Each key and its text, as stock Energon reads them."""
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0, global_error_handler=energon.reraise_exception)
    encoder = energon.DefaultTaskEncoder()
    dataset = energon.get_val_dataset(
        folder, split_part=split, worker_config=workers, batch_size=1, task_encoder=encoder
    )
    for batch in open_loader(dataset, pin_memory=False):
        yield batch.__key__[0], batch.text[0]


def _compare(runs: dict[Stream, dict[str, Run]], corpus: Corpus) -> None:
    for tokens in corpus.tokens.values():
        stream = tokens.stream
        clips = {clip.digests.get(stream): clip for clip in corpus.clips}
        for digest, track in tokens.tracks():
            if corpus.owner(stream, digest) is not tokens:
                continue
            ids, window = corpus.spelling.numbers(stream, track.ids), 0
            while digest in clips and (run := runs[stream].pop(key := clips[digest].key(window), None)):
                if run != Run.of(ids[: run.length]):
                    raise CheckFailed(f"{key} does not have the {stream} ids of {tokens.names[digest][0]}")
                ids, window = ids[run.length :], window + 1
            if len(ids):
                raise CheckFailed(f"{len(ids)} {stream} ids of {tokens.names[digest][0]} are in no sample")
    for stream, left in runs.items():
        if extra := [key for key, run in left.items() if run.length]:
            raise CheckFailed(f"{extra[0]} has {stream} ids that are in no table")
