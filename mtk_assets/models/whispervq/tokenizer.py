"""WhisperVQ as a tokenizer for tables."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mtk_assets.core.settings import CodePath
from mtk_assets.models.whispervq.config import SAMPLE_RATE, WhisperVQConfig, read_config
from mtk_assets.models.whispervq.spec import SpeechSettings
from mtk_assets.models.whispervq.upstream import Upstream
from mtk_assets.pipeline.audio import AudioModel
from mtk_assets.pipeline.model import DeviceLock, Encoder
from mtk_assets.tables.agreement import Gate

if TYPE_CHECKING:
    import torch


class WhisperVQModel(AudioModel):
    # The padding fault of batched encoders keeps 99% of ids, so the exact gate rests on margins and latents.
    exact_gate = Gate(distance=1e-4, latent_error=1e-4)
    lossy_gate = Gate(distance=np.inf, latent_error=0.5, equal_share=0.97, enough_ids=300, own_distance=1e-4)
    sample_rate = SAMPLE_RATE

    settings: SpeechSettings

    @cached_property
    def config(self) -> WhisperVQConfig:
        return read_config(self.checkpoint.folder)

    @property
    def codebook_size(self) -> int:
        return self.config.quantize_vocab_size

    @property
    def samples_per_id(self) -> int:
        return self.config.samples_per_id

    def load(self, path: CodePath, dtype: "torch.dtype") -> Encoder:
        if path == "fast":
            from mtk_assets.models.whispervq.model import FastEncoder

            return FastEncoder(self.checkpoint.folder, self.device, dtype, self.kernel())
        from mtk_assets.models.whispervq.reference import ReferenceEncoder  # transformers takes seconds to import

        return ReferenceEncoder(self.checkpoint.folder, self.device, dtype)

    def upstream_check(self, lock: DeviceLock) -> Upstream | None:
        folder = self.settings.reference_dir
        return Upstream(folder, self.settings.reference_python, self, lock) if folder else None
