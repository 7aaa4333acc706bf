"""`mtk doctor --published`: try each published checkpoint on the sample media."""

import time
from typing import TypeVar

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.cli.report import Report
from mtk_assets.config import Config
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import Mismatch
from mtk_assets.models.cosmos.checkpoint import find_cosmos
from mtk_assets.models.cosmos.decoder import Decoder
from mtk_assets.models.cosmos.settings import VideoSettings
from mtk_assets.models.cosmos.shapes import CHUNK_FRAMES
from mtk_assets.models.cosmos.tokenizer import CosmosTokenizer
from mtk_assets.models.qwen3_codec.checkpoint import Codec, codec_checkpoint
from mtk_assets.models.whispervq.settings import SpeechSettings
from mtk_assets.models.whispervq.tokenizer import WhisperVQTokenizer
from mtk_assets.parity.audio.align import snr_db
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Tokenizer
from mtk_assets.samples import SAMPLES
from mtk_assets.sources.listing import list_sources
from mtk_assets.tables.agreement import Agreement

Settings = TypeVar("Settings", VideoSettings, SpeechSettings, ParitySettings)

PINS = {"revision", "digest", "decoder_digest"}
CODEC_FRAMES = 90  # more than the attention window
LEAST_DECODER_PSNR = 50  # dB between the two paths, which may round a pixel differently


def try_published(config: Config, report: Report) -> None:
    hub = config.hub
    trials = [("Cosmos", "video", _cosmos), ("WhisperVQ", "speech", _whispervq), ("Qwen3-TTS", "parity", _codec)]
    for title, group, trial in trials:
        report.heading(title)
        with report.step(f"{group}.checkpoint"), device_lock(config.gpu.device):
            trial(config, hub, report)


def _published(settings: Settings) -> Settings:
    """A section's defaults, which name the published checkpoint, with any pins that the user has put on that one."""
    section = type(settings)
    is_published = settings.checkpoint == section.model_fields["checkpoint"].default
    return section(**settings.model_dump(include=PINS if is_published else set()))


def _cosmos(config: Config, hub: HubClient, report: Report) -> None:
    settings, gpu = _published(config.video), config.gpu
    chunks, encoded = _both_paths(CosmosTokenizer(settings, gpu, hub), "video", report)
    if not encoded:
        return
    with report.step("video.decoder"):
        checkpoint, exact = find_cosmos(settings, hub, "decoder"), GpuSettings(device=gpu.device)
        report.fact("video.decoder", _described(checkpoint))
        frames = Decoder(checkpoint, exact, "reference").decode(encoded[0].ids)
        psnr, flat = _psnr(chunks[0], frames[:CHUNK_FRAMES]), _psnr(chunks[0], chunks[0].mean((0, 1, 2)))
        report.verdict("video.rebuilt", psnr > flat, f"PSNR {psnr:.1f} dB, where one flat colour gives {flat:.1f}")
        with report.step("video.fast_decoder"):
            psnr = _psnr(frames, Decoder(checkpoint, exact, "fast").decode(encoded[0].ids))
            report.verdict("video.fast_decoder", psnr >= LEAST_DECODER_PSNR, f"PSNR {psnr:.1f} dB between the paths")


def _whispervq(config: Config, hub: HubClient, report: Report) -> None:
    _both_paths(WhisperVQTokenizer(_published(config.speech), config.gpu, hub), "speech", report)


def _codec(config: Config, hub: HubClient, report: Report) -> None:
    """The codec has one path and no encoder, so it is given random codes, whole and as a stream."""
    settings = _published(config.parity)
    checkpoint = codec_checkpoint(settings.checkpoint, settings.revision, hub, settings.digest)
    report.fact("parity.checkpoint", _described(checkpoint))
    with report.step("parity.decoder"):
        codec = Codec(checkpoint, config.gpu.device)
        sizes = codec.config.decoder_config
        codes = np.random.default_rng(0).integers(sizes.codebook_size, size=(CODEC_FRAMES, sizes.num_quantizers))
        snr = snr_db(codec.decode(codes), codec.decoder.decode(codes, chunk=8)) or 0  # silence has none
        text = f"SNR {snr:.0f} dB between {CODEC_FRAMES} frames of random codes, whole and in chunks of 8"
        report.verdict("parity.decoder", snr >= settings.min_snr_db, text)


def _both_paths(tokenizer: Tokenizer, group: str, report: Report) -> tuple[list[np.ndarray], list[Encoded]]:
    """Returns the first item of each sample, and the reference path's results, if it ran."""
    report.fact(f"{group}.checkpoint", _described(tokenizer.checkpoint))
    clips = [list(tokenizer.items(source)) for source in list_sources(SAMPLES / group, tokenizer.kind)]
    batch, expected = [items[0].data for items in clips], []
    with report.step(f"{group}.reference"):
        began = time.perf_counter()
        expected = [tokenizer.encode([data], on_reference=True)[0] for data in batch]
        ids = np.concatenate([result.ids.ravel() for result in expected])
        text = f"{ids.size} ids, {len(set(ids))} distinct, in {time.perf_counter() - began:.1f} s with loading"
        report.verdict(f"{group}.reference", len(set(ids)) > 1, text)
    with report.step(f"{group}.fast"):
        actual = tokenizer.encode(batch)
        if not expected:
            raise Mismatch("it ran, but there is no reference to compare it with.")
        found = sum(map(tokenizer.compare, expected, actual), Agreement())
        fault = tokenizer.gate.fault(found)
        text = f"{tokenizer.gpu.precision}: {found}, latents within {found.latent_error:.1e}"
        report.verdict(f"{group}.fast", not fault, f"{text}: {fault}" if fault else text)
    return batch, expected


def _described(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.label}, digest {checkpoint.digest[:16]}"


def _psnr(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / max(np.mean((expected.astype(float) - actual) ** 2), 1e-5)))
