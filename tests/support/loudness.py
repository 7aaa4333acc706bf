"""A tokenizer that is no part of mtk: each frame's loudness, as three residual digits."""

import numpy as np
from pydantic import Field

from mtk_assets.checkpoints.find import Layout
from mtk_assets.core.settings import CheckpointName
from mtk_assets.pipeline.audio import AudioModel
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.spec import TokenizerSettings, TokenizerSpec, TokenSpelling
from mtk_assets.tables.agreement import Gate

RATE, FRAME = 16_000, 800


class Settings(TokenizerSettings):
    checkpoint: CheckpointName = "stand-in"
    digits: int = Field(default=3, ge=1, le=6, description="Codebooks in a frame.")


def digits_of(samples, count, gain=1.0):
    loudness = gain * np.abs(np.pad(samples, (0, -len(samples) % FRAME))).reshape(-1, FRAME).mean(1, keepdims=True)
    return Encoded((loudness * 10.0 ** np.arange(1, count + 1) % 10).astype(np.int32), loudness)


class Digits:
    def __init__(self, gain, count):
        self.gain, self.count = gain, count

    def encode(self, batch):
        return [digits_of(samples, self.count, self.gain) for samples in batch]

    def distances(self, expected, ids):
        return np.where(ids == expected.ids, 0, np.inf)


class Loudness(AudioModel):
    exact_gate = lossy_gate = Gate(distance=1e-6, latent_error=0)
    sample_rate, samples_per_id, codebook_size = RATE, FRAME, 10

    @property
    def codebooks(self):
        return self.settings.digits

    def load(self, path, dtype):
        return Digits(float((self.checkpoint.folder / "gain.txt").read_text()), self.codebooks)


def build_stand_in(folder, hub):
    (folder / "gain.txt").write_text("1")
    return "a gain of 1."


LOUDNESS = TokenizerSpec(
    name="loudness",
    title="Loudness",
    section="levels",
    modality="audio",
    settings=Settings,
    layout=Layout(("gain.txt",), "loudness-1", build_stand_in),
    spelling=TokenSpelling("<level_{}>", "<levels>", "</levels>"),
    code_version=1,
    model=f"{__name__}:Loudness",
    sources_asset="loudness_sources",
    row="window of up to 30 s",
    options=("digits",),
)
