"""Images for the UI, as Markdown: what goes into a video tokenizer, and what comes back out."""

import base64
import contextlib
import io
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import InputError
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.originals import TableSources
from mtk_assets.tables.table import Table

SHEET_SOURCES = 5
WIDTH = 960  # pixels. Dagster stores several copies of an image with each run, so they stay near 100 kB.
REMEMBERED = "cache/reconstruction.json"


def contact_sheet(table: Table, manifest: Manifest, spec: TokenizerSpec, settings: TokenizerSettings) -> str | None:
    """The first chunk of the first few sources, a row each."""
    chunks = _first_chunks(table, manifest, spec, settings)
    rows = [pixels for _, pixels in islice(chunks, SHEET_SOURCES)]
    return _markdown("The first chunk of the first sources", rows) if rows else None


def reconstruction(
    table: Table,
    manifest: Manifest,
    spec: TokenizerSpec,
    settings: TokenizerSettings,
    checkpoint: Checkpoint,
    device: str,
) -> tuple[str, float] | None:
    """One chunk above the decode of its ids, and the PSNR. It is remembered, so a rerun loads no decoder."""
    key = [manifest.digest, checkpoint.digest]
    with contextlib.suppress(OSError, ValueError):
        stored_key, markdown, psnr = json.loads(table.store.read(REMEMBERED))
        if stored_key == key:
            return markdown, psnr
    for row, pixels in _first_chunks(table, manifest, spec, settings):
        ids, gpu = np.reshape(row["ids"], row["grid"]), GpuSettings(device=device)
        with device_lock(device):
            decoded = spec.load_decoder(checkpoint, gpu, settings.path).decode(ids)[: len(pixels)]
        psnr = psnr_db(pixels, decoded)
        markdown = _markdown("A chunk above the decode of its ids", [pixels, decoded])
        if checkpoint.stand_in:
            markdown += "\n\nDecoded with stand-in weights, which were fitted to the demo's sample clips."
        table.store.write(REMEMBERED, json.dumps([key, markdown, psnr]).encode())
        return markdown, psnr
    return None


def psnr_db(expected: np.ndarray, actual: np.ndarray) -> float:
    """Of pixels from 0 to 255."""
    return float(10 * np.log10(255**2 / max(np.mean((expected.astype(float) - actual) ** 2), 1e-5)))


def _first_chunks(
    table: Table, manifest: Manifest, spec: TokenizerSpec, settings: TokenizerSettings
) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    sources = TableSources(table, manifest, spec.modality)
    for part in table.parts(manifest):
        for row in part.filter(pc.field("index") == 0).slice(0, SHEET_SOURCES).to_pylist():
            try:
                source = sources.source(row["source"])
                pixels, _ = spec.model_class.first_frames(source, settings.limits, manifest.recipe, row["duration"])
            except (InputError, OSError, LookupError):  # it has changed since, and another will do
                continue
            yield row, pixels


def _markdown(caption: str, clips: list[np.ndarray]) -> str:
    longest = max(map(len, clips))  # a shorter clip holds its last frame
    strips = [Image.fromarray(np.concatenate([*clip, *[clip[-1]] * (longest - len(clip))], axis=1)) for clip in clips]
    strips = [strip.resize((WIDTH, max(1, strip.height * WIDTH // strip.width))) for strip in strips]
    file = io.BytesIO()
    Image.fromarray(np.concatenate([np.asarray(strip) for strip in strips])).save(file, "JPEG", quality=80)
    return f"![{caption}](data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()})"
