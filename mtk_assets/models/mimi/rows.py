"""One row of a source, with what an encoder needs to go on from the row before."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mtk_assets.models.mimi.config import FRAME_SAMPLES


@dataclass(frozen=True, eq=False)
class Row:
    """A stretch of one source, as float32 samples at 24 kHz. Only a source's last row may end inside a frame."""

    samples: np.ndarray
    start: int = 0  # in frames
    context: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # the whole frames just before it
    # Where each fast encoder keeps its state. A source's rows share one, so the state is freed with the last of them.
    carried: dict[object, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    @property
    def frames(self) -> int:
        return -(-len(self.samples) // FRAME_SAMPLES)

    def padded(self) -> np.ndarray:
        """The samples, with zeros to the end of the last frame, as Kyutai's code pads them."""
        return np.pad(self.samples, (0, -len(self.samples) % FRAME_SAMPLES))

    def followed_by(self, samples: np.ndarray, context_samples: int) -> "Row":
        """The source's next row."""
        context = np.concatenate([self.context, self.samples])[-context_samples:]
        return Row(samples, self.start + self.frames, context, self.carried)
