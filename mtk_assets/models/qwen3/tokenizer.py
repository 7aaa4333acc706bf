"""Qwen3-TTS as a tokenizer for tables: Mimi's two paths on its own weights, after upstream's resampler."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from mtk_assets.errors import InputError
from mtk_assets.media.blocks import AudioBlock
from mtk_assets.models.mimi.config import MimiConfig, read_config
from mtk_assets.models.mimi.tokenizer import MimiModel
from mtk_assets.models.qwen3.codec import Codec
from mtk_assets.models.qwen3.config import CODEBOOKS, CONFIG, require_encoder
from mtk_assets.pipeline.audio import AudioDecoder
from mtk_assets.pipeline.model import Item


class Qwen3Model(MimiModel):
    part = "encoder"

    @cached_property
    def config(self) -> MimiConfig:
        require_encoder(self.checkpoint.folder / CONFIG)
        return read_config(self.checkpoint.folder, CODEBOOKS, self.part)

    @property
    def codebooks(self) -> int:
        return self.most_codebooks

    @property
    def most_codebooks(self) -> int:
        return CODEBOOKS

    @property
    def preprocessing(self) -> dict[str, str | int]:
        _ = self.config  # so that no recipe is made for a checkpoint that cannot give it
        return super().preprocessing | {"resampler": "soxr_hq"}

    def windows(self, blocks: Iterable[AudioBlock]) -> Iterator[Item]:
        from mtk_assets.media.resample import resample_like_librosa  # imports torch

        return super().windows(resample_like_librosa(blocks, self.sample_rate))

    def load_decoder(self) -> AudioDecoder:
        codec = Codec(self.checkpoint, str(self.device))
        sizes = codec.config.decoder_config
        found = codec.config.output_sample_rate, codec.config.hop, sizes.num_quantizers, sizes.codebook_size
        if found != (self.sample_rate, self.samples_per_id, CODEBOOKS, self.codebook_size):
            cause = "has a decoder whose rate or codebooks are not the encoder's. Use `mtk parity decode` for it."
            raise InputError(self.checkpoint.folder / CONFIG, cause)
        return BlockDecoder(codec)


class BlockDecoder:
    def __init__(self, codec: Codec) -> None:
        self.network = codec.decoder

    def decode(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        return self.network.blocks(ids)
