"""Write what makes a folder of shards an Energon dataset: the shards' indexes, and .nv-meta."""

import multiprocessing
import multiprocessing.util
import os
import sqlite3
import threading
import uuid
from pathlib import Path

import yaml
from megatron.energon import BaseWebdatasetFactory

from mtk_assets.dataset.format import Info
from mtk_assets.dataset.versions import INFO, META
from mtk_assets.errors import MtkError, brief


def write_index(folder: Path, info: Info) -> None:
    patterns = [(split, f"{split}-.*") for split in ("train", "val", "test")]  # `energon lint` needs all three
    guard = threading.Event()  # any object will do: the hook lasts as long as it does
    multiprocessing.util.register_after_fork(guard, lambda _: threading.Thread(target=_follow, daemon=True).start())
    try:
        # With one worker, the index's rows are always in the same order.
        BaseWebdatasetFactory.prepare_dataset(folder, list(info.shards), split_parts_patterns=patterns, workers=1)
    except sqlite3.Error as error:
        raise MtkError(f"{folder / META}: the index cannot be written: {brief(error)}.") from None
    energon = {"__module__": "megatron.energon"}
    configs = {
        "dataset.yaml": {"sample_type": energon | {"__class__": "TextSample"}, "field_map": {"text": "txt.gz"}},
        "crude.yaml": energon | {"__class__": "CrudeWebdataset", "subflavors": {"mtk_format": info.format_version}},
        ".info.yaml": {"shard_counts": {name: shard.samples for name, shard in info.shards.items()}},  # for Energon 5
    }
    for name, config in configs.items():
        (folder / META / name).write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / META / "index.uuid").write_text(str(uuid.UUID(info.digest[:32])))
    (folder / INFO).write_text(info.model_dump_json(indent=1), encoding="utf-8")


def _follow() -> None:
    """End Energon's forked worker if the export is killed.

    It would wait for ever on a full pipe, and the locks that it inherits would block every later export.
    """
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
