"""WebDataset shards for Megatron-Energon, and the files that make a folder of them a dataset.

Energon's own `prepare_dataset` would read the unchanged shards again, in a forked worker that swallows Ctrl-C.
"""

import io
import json
import sqlite3
import tarfile
import tempfile
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from megatron import energon
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.indexing import SqliteIndexWriter

from mtk_assets.dataset.export.tables import stable_hash
from mtk_assets.dataset.export.writer import NumberFinder, ReadSample, Sample, Writer
from mtk_assets.dataset.format import SPLITS, Info, split_of
from mtk_assets.dataset.loading.loaders import open_loader
from mtk_assets.dataset.loading.module import AVLMDataModule
from mtk_assets.dataset.preview import WHOLE, samples
from mtk_assets.dataset.versions import META
from mtk_assets.dataset.vocabulary import BYTES, Vocabulary
from mtk_assets.errors import CheckFailed, MtkError, brief
from mtk_assets.sources.source import Source
from mtk_assets.tables.originals import local_paths


class EnergonWriter(Writer):
    suffix, index_suffix = ".tar", ".tar.idx"

    def write(self, shard: Path, samples: list[Sample]) -> None:
        """The samples are shuffled, since Energon reads a shard in order."""
        offsets = [0]  # of each sample, and of the end
        with tarfile.open(shard, "w", format=tarfile.GNU_FORMAT) as tar:
            for key, clip, window in sorted(samples, key=lambda sample: stable_hash("order", sample.key)):
                for part, data in window.to_parts(self.spelling).items():
                    tar.addfile(_member(f"{key}.{part}", len(data)), io.BytesIO(data))
                for part, source in clip.files.items() if key == window.media_key else ():
                    _store(source, tar, f"{key}.{part}")
                offsets.append(tar.offset)
        np.array(offsets, np.uint64).tofile(f"{shard}.idx")

    def finish(self, folder: Path, info: Info) -> None:
        module = {"__module__": "megatron.energon"}
        counts = {name: shard.samples for name, shard in info.shards.items()}
        # `energon lint` needs all three splits, even if they are empty.
        splits = {split: [name for name in counts if split_of(name) == split] for split in SPLITS}
        configs: dict[str, dict[str, Any]] = {
            "dataset.yaml": {"sample_type": module | {"__class__": "TextSample"}, "field_map": {"text": "txt.gz"}},
            "crude.yaml": module | {"__class__": "CrudeWebdataset", "subflavors": {"mtk_format": info.format_version}},
            "split.yaml": {"split_parts": splits, "exclude": []},
            ".info.yaml": {"shard_counts": counts},  # for Energon 5
        }
        for name in ("dataset.yaml", "crude.yaml") if info.stand_in else ():  # Energon gives them to every sample
            configs[name]["subflavors"] = {**configs[name].get("subflavors", {}), "stand_in": True}
        for name, config in configs.items():
            (folder / META / name).write_text(yaml.safe_dump(config, sort_keys=False))
        facts = {"energon_version": version("megatron-energon"), "shard_counts": counts}
        (folder / META / ".info.json").write_text(json.dumps(facts, indent=2))
        (folder / META / "index.uuid").write_text(str(uuid.UUID(info.digest[:32])))
        if self.settings.index:
            _write_key_index(folder, list(info.shards))

    def read_back(self, folder: Path, shards: list[str]) -> Iterator[ReadSample]:
        """Read through AVLMDataModule, and compare each sample with the text that stock Energon gives."""
        with tempfile.TemporaryDirectory(prefix="mtk-") as scratch:
            (splits := Path(scratch, "split.yaml")).write_text(yaml.safe_dump({"split_parts": {"new": shards}}))
            module = AVLMDataModule(folder, seq_length=WHOLE, num_workers=0, pin_memory=False, split_config=str(splits))
            find_numbers = NumberFinder(module.vocabulary)
            for loaded, spelled in zip_longest(samples(module, "new"), _spelled(folder, splits)):
                key, tokens = loaded or ("a sample", np.empty(0, np.int64))
                if not spelled or spelled[0] != key or not _spells(spelled[1], tokens, module.vocabulary):
                    raise CheckFailed(f"{key} is not what its txt.gz spells")
                yield key, find_numbers(tokens)


def _store(source: Source, tar: tarfile.TarFile, stem: str) -> None:
    with local_paths(source) as paths:
        for number, path in enumerate(paths):
            part = (f"{stem}.{number:06d}" if source.is_folder else stem) + path.suffix.lower()
            with path.open("rb") as file:
                tar.addfile(_member(part, path.stat().st_size), file)


def _member(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)  # its time and owner are zero
    member.size = size
    return member


def _write_key_index(folder: Path, shards: list[str]) -> None:
    """The database in which Energon looks a sample up by its key. It takes a pass over every shard."""
    try:
        with SqliteIndexWriter(EPath(folder / META / "index.sqlite")) as index:
            for number, name in enumerate(shards):
                offsets = np.fromfile(folder / f"{name}.idx", np.uint64).tolist()
                with tarfile.open(folder / name) as tar:
                    for place, (key, members) in enumerate(groupby(tar, lambda member: member.name.split(".")[0])):
                        sample = (number, key, place, offsets[place], offsets[place + 1] - offsets[place])
                        parts = [(number, place, m.name.split(".", 1)[1], m.offset_data, m.size) for m in members]
                        index.db.execute("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", sample)
                        index.db.executemany("INSERT INTO sample_parts VALUES (?, ?, ?, ?, ?)", parts)
    except sqlite3.Error as error:
        raise MtkError(f"{folder / META}: the index cannot be written: {brief(error)}.") from None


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
