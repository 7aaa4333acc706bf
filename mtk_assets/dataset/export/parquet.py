"""Parquet shards, with a row for each sample, which Hugging Face datasets loads by their names."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mtk_assets.core.digests import digest_of
from mtk_assets.dataset.export.writer import ReadSample, Sample, Writer
from mtk_assets.dataset.format import Info
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Spelling
from mtk_assets.sources.columns import Kind, arrow_type, as_array, printable

ROW_GROUP = 1000
RARE = "other_columns"


class ParquetWriter(Writer):
    """Every shard has the same schema, with a column for each of `kinds`. Rare columns share one, as a JSON object."""

    suffix = ".parquet"

    def __init__(
        self, settings: TrainingSettings, spelling: Spelling, kinds: Mapping[str, Kind], has_rare_columns: bool
    ) -> None:
        super().__init__(settings, spelling)
        types = dict.fromkeys(["key", "source", "text", "spelled"], pa.string())
        types |= dict.fromkeys(["start", "end"], pa.float64()) | {"stand_in": pa.bool_()}
        types |= {f"{stream}_ids": pa.list_(pa.int32()) for stream in spelling.streams}
        types |= {RARE: pa.string()} if has_rare_columns else {}
        self.own, self.kinds = pa.schema(types), kinds
        for column, kind in kinds.items():
            name = column
            while name in types or (name != column and name in kinds):
                name = f"corpus_{name}"  # its own name is taken
            types[name] = arrow_type(kind)
        self.schema = pa.schema(types)
        self.identity = {"schema": digest_of([[f"{name} {kind}" for name, kind in types.items()], kinds])}

    def write(self, shard: Path, samples: list[Sample]) -> None:
        with pq.ParquetWriter(shard, self.schema, compression="zstd", write_page_checksum=True) as file:
            for start in range(0, len(samples), ROW_GROUP):
                group = samples[start : start + ROW_GROUP]
                columns = [{printable(k): v for k, v in sample.clip.columns.items()} for sample in group]
                own = pa.Table.from_pylist(list(map(self._row, group, columns)), self.own)
                corpus = [as_array([each.get(name) for each in columns], kind) for name, kind in self.kinds.items()]
                file.write_table(pa.table([*own.columns, *corpus], schema=self.schema))

    def _row(self, sample: Sample, columns: dict[str, Any]) -> dict[str, Any]:
        window, spelling = sample.window, self.spelling
        row = {name: getattr(window, name) for name in ("source", "text", "start", "end", "stand_in")}
        row |= {f"{stream}_ids": np.array(window.ids.get(stream, ()), np.int32).ravel() for stream in spelling.streams}
        if rare := {name: value for name, value in columns.items() if name not in self.kinds}:
            row[RARE] = printable(json.dumps(rare, ensure_ascii=False))
        return row | {"key": sample.key, "spelled": window.spelled(spelling)}

    def finish(self, folder: Path, info: Info) -> None:
        """The shards need nothing else."""

    def read_back(self, folder: Path, shards: list[str]) -> Iterator[ReadSample]:
        spelling = self.spelling
        for shard in shards:
            with pq.ParquetFile(folder / shard, page_checksum_verification=True) as file:
                for rows in file.iter_batches(ROW_GROUP):
                    columns = {s: rows[f"{s}_ids"].to_numpy(zero_copy_only=False) for s in spelling.streams}
                    for place, key in enumerate(rows["key"].to_pylist()):
                        yield key, {stream: spelling.numbers(stream, ids[place]) for stream, ids in columns.items()}
