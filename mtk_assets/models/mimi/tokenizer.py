"""Mimi as a tokenizer for tables."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mtk_assets.core.settings import CodePath
from mtk_assets.media.blocks import AudioBlock
from mtk_assets.models.mimi.config import (
    CODEBOOK_SIZE,
    CPU_LAYER,
    FRAME_SAMPLES,
    SAMPLE_RATE,
    STEPS_PER_FRAME,
    MimiConfig,
    Row,
    read_config,
)
from mtk_assets.models.mimi.spec import MimiSettings
from mtk_assets.pipeline.audio import AudioDecoder, AudioModel
from mtk_assets.pipeline.checked import remembered_pass
from mtk_assets.pipeline.model import Encoder, Item
from mtk_assets.tables.agreement import Gate

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

DECODER_ERROR = 1e-4  # as a share of the samples' RMS: 80 dB below them


class MimiModel(AudioModel):
    # One near-tie changes the rest of its frame's codes, so neither gate counts equal ids.
    # Near silence magnifies rounding. On 16-bit dither, correct fp32 paths differ by up to 1.6e-4; on speech, by 3e-6.
    exact_gate = Gate(distance=1e-4, latent_error=5e-4)
    # This one holds the first codebook and the latents: a wrong first id lies 0.2 or more from its boundary.
    # A random id of the last codebook lies about 0.02 from its own latents' choice, and a right one within 5e-4.
    lossy_gate = Gate(distance=0.15, latent_error=0.5, own_distance=0.01)
    sample_rate, samples_per_id, codebook_size = SAMPLE_RATE, FRAME_SAMPLES, CODEBOOK_SIZE
    cpu_layer = CPU_LAYER
    part = ""  # in a larger checkpoint, the prefix of Mimi's tensors and of its config's key

    settings: MimiSettings

    @cached_property
    def config(self) -> MimiConfig:
        return read_config(self.checkpoint.folder, self.settings.codebooks)

    @property
    def codebooks(self) -> int:
        _ = self.config  # so that no recipe is made for a checkpoint that cannot give it
        return self.settings.codebooks

    @property
    def most_codebooks(self) -> int:
        return self.config.num_quantizers

    def windows(self, blocks: Iterable[AudioBlock]) -> Iterator[Item]:
        row = None
        for item in super().windows(blocks):
            row = Row(item.data) if row is None else row.followed_by(item.data, self.config.context_samples)
            yield replace(item, data=row, traits=self._traits(row))

    def _traits(self, row: Row) -> frozenset[str]:
        windows = row.frames * STEPS_PER_FRAME / self.config.sliding_window
        shown = {
            "continues a row": row.start > 0,
            "outlasts the attention window": windows > 1,
            "outlasts it twice": windows > 2,  # a step or two past the window may hardly show a fault
        }
        return frozenset(trait for trait, is_shown in shown.items() if is_shown)

    def load(self, path: CodePath, dtype: "torch.dtype") -> Encoder:
        if path == "fast":
            from mtk_assets.models.mimi.model import FastEncoder

            return FastEncoder(self.checkpoint.folder, self.device, dtype, self.codebooks, self.kernel(), self.part)
        from mtk_assets.models.mimi.reference import ReferenceEncoder  # transformers takes seconds to import

        return ReferenceEncoder(self.checkpoint.folder, self.device, dtype, self.codebooks, self.part)

    def load_decoder(self) -> AudioDecoder:
        """The fast one, once it has matched transformers' on random ids. A pass is remembered."""
        if self.settings.path == "reference":
            return self._reference_decoder()
        from mtk_assets.kernels.probe import load_kernel
        from mtk_assets.models.mimi.model import FastDecoder

        kernel = self.kernel_name if self.device.type == "cpu" else "plain"  # a GPU's may overflow on later ids
        fast = FastDecoder(self.checkpoint.folder, self.device, load_kernel(kernel))
        passed = remembered_pass(self, "decoder", self.checkpoint.digest, kernel)
        if not passed.read():
            frames = self.config.sliding_window // STEPS_PER_FRAME + 10  # outlasts the attention window
            ids = np.random.default_rng(0).integers(CODEBOOK_SIZE, size=(frames, self.most_codebooks))
            reference = self._reference_decoder()
            expected, actual = (np.concatenate(list(decoder.decode(ids))) for decoder in (reference, fast))
            if not np.linalg.norm(actual - expected) <= DECODER_ERROR * np.linalg.norm(expected):
                log.warning(
                    "%s: the fast decoder does not match the reference, which runs instead.", self.checkpoint.label
                )
                return reference
            passed.write("passed")
        return fast

    def _reference_decoder(self) -> AudioDecoder:
        from mtk_assets.models.mimi.reference import Decoder

        return Decoder(self.checkpoint.folder, self.device)
