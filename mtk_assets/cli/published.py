"""`mtk doctor --published`: try each published checkpoint on the sample media."""

import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.cli.report import Report, describe_checkpoint
from mtk_assets.config import PINS, Config
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import Mismatch
from mtk_assets.inspection.previews import psnr_db
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.parity.audio.align import snr_db
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.samples import SAMPLES
from mtk_assets.sources.listing import list_sources
from mtk_assets.tables.agreement import Agreement

SAMPLE_FOLDERS = {"video": SAMPLES / "video", "audio": SAMPLES / "speech"}
CODEC_FRAMES = 90  # more than the attention window
LEAST_DECODER_PSNR = 50  # dB between the two paths, which may round a pixel differently


def try_published(config: Config, report: Report) -> None:
    trials: list[tuple[str, str, Callable[[Config, HubClient, Report], None]]]
    trials = [(spec.title, spec.section, partial(_tokenizer, spec)) for spec in TOKENIZERS]
    for title, of_one_model in groupby([*trials, ("Qwen3-TTS", "parity", _codec)], key=lambda each: each[0]):
        report.heading(title)
        for _, group, trial in of_one_model:
            with report.step(f"{group}.checkpoint"), device_lock(config.gpu.device):
                trial(config, config.hub, report)


def _published(settings: Any) -> Any:
    """A section's defaults, which name the published checkpoint, with any pins that the user has put on that one."""
    section = type(settings)
    is_published = settings.checkpoint == section.model_fields["checkpoint"].default
    return section(**settings.model_dump(include=set(PINS) if is_published else set()))


def _tokenizer(spec: TokenizerSpec, config: Config, hub: HubClient, report: Report) -> None:
    model = spec.open(_published(config.section_of(spec)), config.gpu, hub)
    inputs, encoded = _both_paths(model, report)
    if encoded and spec.decoder:
        _video_decoder(model, hub, inputs[0], encoded[0].ids, report)


def _video_decoder(model: Model, hub: HubClient, chunk: np.ndarray, ids: np.ndarray, report: Report) -> None:
    spec, group = model.spec, model.spec.section
    with report.step(f"{group}.decoder"):
        checkpoint, exact = spec.find_decoder(model.settings, hub), GpuSettings(device=model.gpu.device)
        report.fact(f"{group}.decoder", describe_checkpoint(checkpoint))
        frames = spec.load_decoder(checkpoint, exact, "reference").decode(ids)
        psnr, flat = psnr_db(chunk, frames[: len(chunk)]), psnr_db(chunk, chunk.mean((0, 1, 2)))
        report.verdict(f"{group}.rebuilt", psnr > flat, f"PSNR {psnr:.1f} dB, where one flat colour gives {flat:.1f}")
        with report.step(f"{group}.fast_decoder"):
            psnr = psnr_db(frames, spec.load_decoder(checkpoint, exact, "fast").decode(ids))
            report.verdict(f"{group}.fast_decoder", psnr >= LEAST_DECODER_PSNR, f"PSNR {psnr:.1f} dB between the paths")


def _codec(config: Config, hub: HubClient, report: Report) -> None:
    """The decoder has one path, so it is given random codes, whole and as a stream."""
    settings = _published(config.parity)
    checkpoint = settings.find_checkpoint(hub)
    report.fact("parity.checkpoint", describe_checkpoint(checkpoint))
    with report.step("parity.decoder"):
        codec = settings.open_codec(hub, config.gpu.device)
        sizes = codec.config.decoder_config
        codes = np.random.default_rng(0).integers(sizes.codebook_size, size=(CODEC_FRAMES, sizes.num_quantizers))
        snr = snr_db(codec.decode(codes), codec.decoder.decode(codes, chunk=8)) or 0  # silence has none
        text = f"SNR {snr:.0f} dB between {CODEC_FRAMES} frames of random codes, whole and in chunks of 8"
        report.verdict("parity.decoder", snr >= settings.min_snr_db, text)


def _both_paths(model: Model, report: Report) -> tuple[list[Any], list[Encoded]]:
    """Returns the first item of each sample, and the reference path's results, if it ran."""
    group, modality, verifier = model.spec.section, model.spec.modality, Verifier(model)
    report.fact(f"{group}.checkpoint", describe_checkpoint(model.checkpoint))
    clips = [list(model.items(source)) for source in list_sources(SAMPLE_FOLDERS[modality], modality)]
    batch, expected = [items[0].data for items in clips], []
    with report.step(f"{group}.reference"):
        began = time.perf_counter()
        expected = [verifier.expected(data) for data in batch]
        ids = np.concatenate([result.ids.ravel() for result in expected])
        text = f"{ids.size} ids, {len(set(ids))} distinct, in {time.perf_counter() - began:.1f} s with loading"
        report.verdict(f"{group}.reference", len(set(ids)) > 1, text)
    with report.step(f"{group}.fast"):
        actual = model.encoder().encode(batch)
        if not expected:
            raise Mismatch("it ran, but there is no reference to compare it with.")
        found = sum(map(verifier.compare, expected, actual), Agreement())
        fault = model.gate.fault(found)
        text = f"{model.gpu.precision}: {found}, latents within {found.latent_error:.1e}"
        report.verdict(f"{group}.fast", not fault, f"{text}: {fault}" if fault else text)
    return batch, expected
