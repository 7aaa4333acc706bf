"""Write what makes a folder of shards an Energon dataset: the shards' indexes, and .nv-meta.

Energon's `prepare_dataset` would read the unchanged shards again, in a forked worker that swallows Ctrl-C.
"""

import json
import sqlite3
import tarfile
import uuid
from collections.abc import Mapping
from contextlib import closing
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import numpy as np
import yaml
from megatron.energon.bracecollapse import collapse
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.indexing import SqliteIndexWriter

from mtk_assets.dataset.format import SPLITS, Info, split_of
from mtk_assets.dataset.verify import read_record
from mtk_assets.dataset.versions import META
from mtk_assets.errors import MtkError, brief

DATABASE = f"{META}/index.sqlite"

# The index's tables. A row starts with its shard's number, and ends with an offset and a size in bytes.
TABLES = ("samples", "sample_parts")  # between those: the key and the sample's place; that place and the part's name

Rows = dict[str, list[tuple]]  # by table


def write_index(folder: Path, info: Info, reused: Mapping[str, Path]) -> None:
    old_shards = {old: list(record.shards) for old in set(reused.values()) if (record := read_record(old))}
    try:
        with SqliteIndexWriter(EPath(folder / DATABASE)) as index:
            for number, name in enumerate(info.shards):
                old = reused.get(name)
                rows = _copy(old, old_shards[old].index(name), number) if old else _scan(folder / name, number)
                for table in TABLES:
                    index.db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?)", rows[table])
    except sqlite3.Error as error:
        raise MtkError(f"{folder / META}: the index cannot be written: {brief(error)}.") from None

    energon, counts = {"__module__": "megatron.energon"}, {name: shard.samples for name, shard in info.shards.items()}
    # `energon lint` needs all three splits, even if they are empty.
    splits = {split: collapse([n for n in counts if split_of(n) == split], keep_order=True) for split in SPLITS}
    configs = {
        "dataset.yaml": {"sample_type": energon | {"__class__": "TextSample"}, "field_map": {"text": "txt.gz"}},
        "crude.yaml": energon | {"__class__": "CrudeWebdataset", "subflavors": {"mtk_format": info.format_version}},
        "split.yaml": {"split_parts": splits, "exclude": []},
        ".info.yaml": {"shard_counts": counts},  # for Energon 5
    }
    for name, config in configs.items():
        (folder / META / name).write_text(yaml.safe_dump(config, sort_keys=False))
    facts = {"energon_version": version("megatron-energon"), "shard_counts": counts}
    (folder / META / ".info.json").write_text(json.dumps(facts, indent=2))
    (folder / META / "index.uuid").write_text(str(uuid.UUID(info.digest[:32])))


def _scan(shard: Path, number: int) -> Rows:
    """A new shard's rows. It also writes the shard's own index: the offset of each sample, and of the end."""
    with tarfile.open(shard) as tar:
        by_key = [(key, list(members)) for key, members in groupby(tar, lambda member: member.name.split(".")[0])]
        offsets = [*(members[0].offset for _, members in by_key), tar.offset]
    np.array(offsets, np.uint64).tofile(f"{shard}.idx")
    samples, parts = [], []
    for place, (key, members) in enumerate(by_key):
        samples.append((number, key, place, offsets[place], offsets[place + 1] - offsets[place]))
        parts += [(number, place, m.name.split(".", 1)[1], m.offset_data, m.size) for m in members]
    return dict(zip(TABLES, (samples, parts), strict=True))


def _copy(old: Path, old_number: int, number: int) -> Rows:
    """A reused shard's rows, from the index of the version that it came from."""
    with closing(sqlite3.connect(f"{(old / DATABASE).as_uri()}?immutable=1", uri=True)) as index:
        query = "SELECT * FROM {} WHERE tar_file_id = ? ORDER BY rowid"
        return {t: [(number, *row[1:]) for row in index.execute(query.format(t), [old_number])] for t in TABLES}
