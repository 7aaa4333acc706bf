"""The summaries that `segment`, `tokenize` and `export` log when they finish. They come from stored counts."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mtk_assets.core.wording import counted, duration
from mtk_assets.models.registry import spec_named

if TYPE_CHECKING:
    from mtk_assets.dataset.export.build import Export
    from mtk_assets.segmenting.run import Summary
    from mtk_assets.tables.format import Recipe
    from mtk_assets.tables.update import Update

NEXT_AFTER_EXPORT = {
    "energon": "mtk dataset preview {out}",
    "megatron": "give pretrain_gpt.py --train-data-path {folder}/train",
    "parquet": "in Python, datasets.load_dataset({name!r})",
    "qwen3-tts": "give sft_12hz.py --train_jsonl {out}/train.jsonl",
}


def _media(recipe: "Recipe", ids: int, rows: int | None = None) -> str:
    spec = spec_named(recipe.name)
    seconds = spec.seconds(recipe, ids, rows)
    tokens = counted(ids, f"{'stand-in ' if recipe.stand_in else ''}{spec.title} id", ",")
    return tokens if seconds is None else f"{duration(seconds)} of {spec.modality} as {tokens}"


def segment_summary(run: "Summary", out: str) -> Iterator[str]:
    kept = f"{duration(run.clip_seconds)} of {duration(run.seconds)} of audio"
    yield f"Manifest {out}: {counted(run.rows, 'clip', ',')}, with {kept}."
    if run.left_out:
        yield f"Clips left out: {', '.join(f'{count:,} {cause}' for cause, count in run.left_out.items())}."
    if run.rows:
        yield f"Next: mtk mimi tokenize {shlex.quote(out)} --out tokens"


def table_summary(run: "Update", out: str) -> Iterator[str]:
    manifest = run.manifest
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in run.counts.items() if count)
    yield f"Table {out}, version {manifest.version}: {_media(manifest.recipe, manifest.ids, manifest.rows)}."
    yield f"Sources: {outcomes or 'none'}. With text: {manifest.with_text:,} of {manifest.with_rows:,}."
    yield f"Check: {manifest.evidence}."


def next_after_table(out: str) -> str:
    table = shlex.quote(out)
    return f"Next: mtk inspect {table}, or mtk dataset export --table {table} --out data"


def dataset_summary(export: "Export", out: str) -> Iterator[str]:
    info, counts = export.info, export.info.counts
    streams = [_media(info.recipes[stream], counts.get(f"{stream}_ids", 0)) for stream in info.spelling.streams]
    samples = ", ".join(f"{count:,} in {split}" for split, count in info.samples.items())
    yield f"Dataset {out}, in the {info.format} format: {'; '.join(streams)}."
    yield f"Samples: {samples}. Sources with text: {counts['with_text']:,} of {counts['sources']:,}."
    step = NEXT_AFTER_EXPORT[info.format]
    yield f"Next: {step.format(name=out, out=shlex.quote(out), folder=shlex.quote(str(export.folder)))}"
