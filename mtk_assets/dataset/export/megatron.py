"""The .bin and .idx files of Megatron's IndexedDataset, in which a sample is a document, and their vocabulary."""

import json
import struct
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.dataset.export.writer import NumberFinder, ReadSample, Sample, Writer
from mtk_assets.dataset.format import Info
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Spelling
from mtk_assets.dataset.vocabulary import BYTES, Vocabulary, add_tokens, encode_spans, media_tokens
from mtk_assets.errors import CheckFailed, InputError, brief
from mtk_assets.tables.format import Stored

# The magic bytes, the version, the type of an id, the sequences, and the documents' borders.
HEADER, MAGIC = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
TYPES: dict[int, np.dtype] = {8: np.dtype("<u2"), 4: np.dtype("<i4")}  # by Megatron's numbers for them
TOKENIZER = "tokenizer"


class MegatronWriter(Writer):
    suffix, index_suffix, sharded = ".bin", ".idx", False

    def __init__(self, settings: TrainingSettings, spelling: Spelling, hub: HubClient) -> None:
        super().__init__(settings, spelling)
        tokenizer = load_tokenizer(settings.tokenizer, hub) if settings.tokenizer else None
        if tokenizer is not None:
            add_tokens(tokenizer, spelling)
        self.vocabulary = Vocabulary(tokenizer, spelling)
        self.type_code = 8 if self.vocabulary.size <= 2**16 else 4
        self.vocabulary_files = _vocabulary_files(self.vocabulary)
        self.identity = {name: Stored.of(data).sha256 for name, data in self.vocabulary_files.items()}
        self.lengths: dict[str, array[int]] = {}  # of the documents in each new shard

    def write(self, shard: Path, samples: list[Sample]) -> None:
        lengths = self.lengths.setdefault(shard.name, array("i"))
        with shard.open("ab") as file:
            for _, _, window in samples:
                spans = [tokens for _, tokens, _ in encode_spans(window, self.vocabulary)]
                document = np.concatenate([*spans, [self.vocabulary.end]])
                file.write(document.astype(TYPES[self.type_code]).tobytes())
                lengths.append(len(document))

    def finish(self, folder: Path, info: Info) -> None:
        for shard, counted in self.lengths.items():
            lengths = np.array(counted, "<i4")
            with (folder / shard).with_suffix(".idx").open("wb") as file:
                file.write(HEADER.pack(MAGIC, 1, self.type_code, len(lengths), len(lengths) + 1))
                lengths.tofile(file)
                ((np.cumsum(lengths, dtype="<i8") - lengths) * TYPES[self.type_code].itemsize).tofile(file)
                np.arange(len(lengths) + 1, dtype="<i8").tofile(file)
        for name, data in self.vocabulary_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    def read_back(self, folder: Path, shards: list[str]) -> Iterator[ReadSample]:
        """Read through the index, with the tokenizer that was saved."""
        saved = load_tokenizer(str(folder / TOKENIZER), HubClient()) if self.settings.tokenizer else None
        vocabulary = Vocabulary(saved, self.spelling)
        find_numbers = NumberFinder(vocabulary)
        for shard in shards:
            index, data = (folder / shard).with_suffix(".idx").read_bytes(), np.memmap(folder / shard, mode="r")
            _, _, kind, count, _ = HEADER.unpack_from(index)
            lengths = np.frombuffer(index, "<i4", count, HEADER.size)
            offsets = np.frombuffer(index, "<i8", count, HEADER.size + lengths.nbytes)
            for number, (length, offset) in enumerate(zip(lengths, offsets, strict=True)):
                document = np.frombuffer(data, TYPES[kind], length, offset)
                if document[-1] != vocabulary.end:
                    raise CheckFailed(f"document {number} of {shard} does not close with the end token")
                yield None, find_numbers(document)


def load_tokenizer(name: str, hub: HubClient) -> Any:
    """Load a Hugging Face tokenizer from a folder or the hub. Code that comes with it is never run."""
    from transformers import AutoTokenizer

    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(name, "is no folder. Give the folder of a Hugging Face tokenizer, or its name on the hub.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, cache_dir=hub.cache_dir, local_files_only=hub.offline, trust_remote_code=False
        )
    except Exception as error:  # transformers raises many kinds, for a missing file or a damaged one
        raise InputError(name, f"cannot be loaded as a Hugging Face tokenizer: {brief(error)}.") from None
    if not tokenizer.vocab_size > len(tokenizer.all_special_ids):  # as when a folder has only a model's config
        raise InputError(name, "has no vocabulary, so it is not a Hugging Face tokenizer.")
    return tokenizer


def _vocabulary_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """The tokenizer's files or vocabulary.json, by their names in the export."""
    if vocabulary.tokenizer is None:
        tokens = [*(f"<0x{byte:02X}>" for byte in range(BYTES)), "<pad>", "<end>", *media_tokens(vocabulary.spelling)]
        return {"vocabulary.json": json.dumps(tokens).encode()}
    with tempfile.TemporaryDirectory(prefix="mtk-") as scratch:
        vocabulary.tokenizer.save_pretrained(Path(scratch, TOKENIZER))
        files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        return {str(path.relative_to(scratch)): path.read_bytes() for path in files}
