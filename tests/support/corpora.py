"""Real token tables, filled at once: each "media" file is JSON that says what its rows are."""

import io
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from mtk_assets.dataset.export import TableRef
from mtk_assets.dataset.format import Window
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.sources.source import ReadOptions
from mtk_assets.tables.build import RowProducer, in_this_process
from mtk_assets.tables.cache import ShardWriter
from mtk_assets.tables.format import IDS, TIME_COLUMNS, Outcome, Recipe
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table


def put(path, chunks=0, speech=0, seed=None, video_start=0.0, speech_start=0.0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    plan = {"chunks": chunks, "speech": speech, "video_start": video_start, "speech_start": speech_start}
    path.write_text(json.dumps(plan | {"seed": list((seed or path.name).encode())}))


class Planned:
    def __init__(self, kind, size, grid=(2, 2, 2)):
        self.kind, self.size, self.grid = kind, size, grid
        self.columns = [*TIME_COLUMNS, IDS, *([pa.field("grid", pa.list_(pa.int32()))] if kind == "video" else [])]

    @property
    def recipe(self):
        name, steps = "whispervq", {"sample_rate": 16000, "samples_per_id": 640}
        if self.kind == "video":
            name, steps = "cosmos", {"convention": "square", "frame_rate": 30}
        return Recipe(
            name=name, code_version=1, preprocessing=steps, checkpoint="planned", stand_in=True, codebook_size=self.size
        )

    @property
    def producer(self):
        def fill(cache, sources):
            ShardWriter(cache).write(self.make(sources))

        return RowProducer(self.recipe, self.kind, self.columns, DEFAULT_LIMITS, in_this_process(fill))

    def plan(self, source):
        return json.loads(source.paths[0].read_text())

    def make(self, sources):
        for source in sources:
            rows = self.rows(self.plan(source))
            yield Outcome(source.digest, "ok" if rows else "skipped"), rows

    def rows(self, plan):
        random = np.random.default_rng(plan["seed"])
        if self.kind == "video":
            ids = random.integers(self.size, size=(plan["chunks"], np.prod(self.grid)))
            starts = plan["video_start"] + np.arange(len(ids)) * 8 / 30
            return [
                {"start": t, "duration": 8 / 30, "ids": row, "grid": self.grid}
                for t, row in zip(starts, ids, strict=True)
            ]
        ids = random.integers(self.size, size=plan["speech"])
        rows = {plan["speech_start"] + first / 25: ids[first : first + 750] for first in range(0, len(ids), 750)}
        return [{"start": start, "duration": len(row) / 25, "ids": row} for start, row in rows.items()]


class PlannedFrames(Planned):
    """Mimi's shape: a frame of several codebooks for every two planned speech ids."""

    def __init__(self, size, codebooks=4, checkpoint="planned"):
        super().__init__("audio", size)
        self.codebooks, self.checkpoint = codebooks, checkpoint

    @property
    def recipe(self):
        steps = {"sample_rate": 24000, "samples_per_id": 1920, "codebooks": self.codebooks}
        return super().recipe.model_copy(update={"name": "mimi", "preprocessing": steps, "checkpoint": self.checkpoint})

    def rows(self, plan):
        ids = np.random.default_rng([1, *plan["seed"]]).integers(self.size, size=(plan["speech"] // 2, self.codebooks))
        rows = {plan["speech_start"] + first / 12.5: ids[first : first + 375] for first in range(0, len(ids), 375)}
        return [{"start": start, "duration": len(row) / 12.5, "ids": row.ravel()} for start, row in rows.items()]


def tokenize(root, streams=("video", "speech"), sizes=(500, 300), grid=(2, 2, 2), mimi=None, **options):
    """Tables beside `root`, by stream."""
    root = Path(root).absolute()
    plans = {"video": Planned("video", sizes[0], grid), "speech": Planned("audio", sizes[1])}
    plans["mimi"] = mimi or PlannedFrames(50)
    tables = {stream: Table(f"{root}-{stream}") for stream in streams}
    for stream, table in tables.items():
        update_table(table, root, replace(plans[stream].producer, options=ReadOptions(**options)))
    return tables


def refs(tables):
    """What `export` takes, from what `tokenize` returns."""
    return [TableRef(table) for table in tables.values()]


def stored(folder):
    """Each sample's shard and parts, by key, read with tarfile alone."""
    samples = {}
    for shard in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, part = member.name.split(".", 1)
                samples.setdefault(key, {"shard": shard.name})[part] = tar.extractfile(member).read()
    return dict(sorted(samples.items()))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stored_windows(folder):
    return [Window.from_parts(parts) for parts in stored(folder).values()]


def write_tar(path, samples):
    with tarfile.open(path, "w") as tar:
        for key, parts in samples.items():
            for part, data in parts.items():
                member = tarfile.TarInfo(f"{key}.{part}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def byte_tokenizer(words=()):
    """A Hugging Face tokenizer with byte-level merges learned from `words`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(words, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>", pad_token="<|pad|>")
