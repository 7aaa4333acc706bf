"""What a table costs as its versions add up, one file at a time: python -m benchmarks.versions"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from mtk_assets.core.store import Store
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.sources.source import Source
from mtk_assets.tables.build import RowProducer, in_this_process
from mtk_assets.tables.cache import Cache, Rows, ShardWriter
from mtk_assets.tables.format import IDS, TIME_COLUMNS, Outcome, Recipe
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table
from mtk_assets.tables.verify import verify

IDS_EACH = 50_000  # about 100 kB


def fill(cache: Cache, sources: list[Source]) -> None:
    def rows(source: Source) -> Rows:
        ids = np.random.default_rng(int(source.digest, 16)).integers(32768, size=IDS_EACH)
        return [{"start": 0.0, "duration": 1.0, "ids": ids}]

    ShardWriter(cache).write((Outcome(source.digest), rows(source)) for source in sources)


def cost(table: Table) -> str:
    sizes, read, began = [], Store.read, time.perf_counter()
    with mock.patch.object(Store, "read", lambda store, name: sizes.append(len(data := read(store, name))) or data):
        verify(table)
    seconds, files = time.perf_counter() - began, len(Store(table.store.location).sizes(""))
    size = sum(stored.size for stored in table.manifest().files.values())
    return f"{size / 1e6:.1f} MB | {files:,} | {sum(sizes) / 1e6:,.0f} MB | {seconds:.2f} s"


def main(counts: tuple[int, ...] = (30, 100, 300)) -> None:
    recipe = Recipe(name="random", code_version=1, preprocessing={})
    producer = RowProducer(recipe, "audio", [*TIME_COLUMNS, IDS], DEFAULT_LIMITS, in_this_process(fill))
    print("| versions | newest version | files | --verify reads | in |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        table, root = Table(f"{folder}/table"), Path(folder, "in")
        root.mkdir()
        for version in range(1, max(counts) + 1):
            (root / f"{version}.wav").write_text(str(version))
            update_table(table, root, producer)
            if version in counts:
                print(f"| {version} | {cost(table)} |", flush=True)


if __name__ == "__main__":
    main()
