"""WhisperVQ as a tokenizer for tables."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.settings import CodePath, GpuSettings, Precision
from mtk_assets.media.audio import AudioBlock
from mtk_assets.models.whispervq.checkpoint import find_whispervq
from mtk_assets.models.whispervq.config import SAMPLE_RATE, WINDOW_SAMPLES, WINDOW_SECONDS, read_config
from mtk_assets.models.whispervq.margins import margins
from mtk_assets.models.whispervq.settings import CODE_VERSION, SpeechSettings
from mtk_assets.models.whispervq.upstream import Upstream
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Encoder, Item, Tokenizer
from mtk_assets.sources.audio import source_audio
from mtk_assets.sources.isolated import decode
from mtk_assets.sources.listing import Source
from mtk_assets.tables.agreement import Gate
from mtk_assets.tables.format import IDS, TIME_COLUMNS


class WhisperVQTokenizer(Tokenizer):
    name, kind, code_version = "whispervq", "audio", CODE_VERSION
    columns = (*TIME_COLUMNS, IDS)
    # The padding fault of batched encoders keeps 99% of ids, so the exact gate rests on margins and latents.
    exact_gate = Gate(distance=1e-4, latent_error=1e-4)
    lossy_gate = Gate(distance=np.inf, latent_error=0.5, equal_share=0.97, enough_ids=300)

    settings: SpeechSettings

    def __init__(self, settings: SpeechSettings, gpu: GpuSettings, hub: HubClient) -> None:
        super().__init__(settings, gpu, hub)
        self.config = read_config(self.checkpoint.folder)
        if settings.reference_dir:
            self.witness = Upstream(settings.reference_dir, settings.reference_python, self)

    def find_checkpoint(self) -> Checkpoint:
        return find_whispervq(self.settings, self.hub)

    @property
    def codebook_size(self) -> int:
        return self.config.quantize_vocab_size

    @property
    def preprocessing(self) -> dict[str, str | int]:
        return {
            "sample_rate": SAMPLE_RATE,
            "window_seconds": WINDOW_SECONDS,
            "samples_per_id": self.config.samples_per_id,
        }

    def items(self, source: Source) -> Iterator[Item]:
        return window_items(decode(source_audio, source, self.limits))

    def load(self, path: CodePath, precision: Precision) -> Encoder:
        from mtk_assets.core.devices import DTYPES

        if path == "fast":
            from mtk_assets.models.whispervq.model import FastEncoder

            return FastEncoder(self.checkpoint.folder, self.device, DTYPES[precision])
        from mtk_assets.models.whispervq.reference import ReferenceEncoder  # transformers takes seconds to import

        return ReferenceEncoder(self.checkpoint.folder, self.device, DTYPES[precision])

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        reference: Any = self.reference
        return margins(expected.latents, expected.ids, ids, reference.codebook)

    def latent_error(self, expected: np.ndarray, actual: np.ndarray) -> float:
        """The largest error of a row, as a share of its length."""
        lengths = np.linalg.norm(expected, axis=1).clip(min=np.finfo(np.float32).tiny)
        return float((np.linalg.norm(actual - expected, axis=1) / lengths).max())


def window_items(sounds: Iterable[AudioBlock]) -> Iterator[Item]:
    from mtk_assets.media.resample import windows

    for index, window in enumerate(windows(sounds, SAMPLE_RATE, WINDOW_SECONDS)):
        times = {"start": float(window.start + index * WINDOW_SECONDS), "duration": len(window.samples) / SAMPLE_RATE}
        yield Item(window.samples, times, load=len(window.samples) / WINDOW_SAMPLES, notes=window.notes)
