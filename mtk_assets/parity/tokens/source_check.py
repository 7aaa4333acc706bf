"""Judge ids by the source that they were made from: encode it on the reference path, and measure each difference."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import soundfile
from pydantic import BaseModel

from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.media.audio import AudioBlock, read_audio
from mtk_assets.media.blocks import Channel
from mtk_assets.media.images import read_image_as_stored
from mtk_assets.parity.tokens.causes import Cause, undo_spelling
from mtk_assets.parity.tokens.frames import Framing, agreement_in_words, place_in_words
from mtk_assets.pipeline.audio import WINDOW_SECONDS, AudioModel
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.verifier import Judgement, Verifier

Inputs = Callable[[], Iterator[Any]]  # what the encoder takes for each row
RIGHT = "right"
SLIPS = {
    "int16_scale": "samples that were not divided by 32768",
    "mix_down": "the mean of the channels, where the reference takes the first",
    "not_resampled": "samples that were not resampled to the model's rate",
    "padded_to_30_s": "audio that was padded with zeros to 30 s",
    "bgr": "images whose colours are in the order blue, green, red",
}


class IdCounts(BaseModel, frozen=True):
    """How some ids compare with the reference's."""

    ids: int = 0
    unequal: int = 0
    near_ties: int = 0  # of those, so near their boundary that fp32 rounding explains them
    faults: int = 0  # of those, further than the precision explains, or with no partner
    distance: float = 0.0  # of the unequal id furthest from its boundary

    @classmethod
    def of(cls, found: Judgement, **fields: Any) -> Self:
        counts = {name: int(getattr(found, name).sum()) for name in ("unequal", "near_ties", "faults")}
        return cls(ids=len(found.unequal), distance=found.furthest, **counts, **fields)


class Judged(IdCounts, frozen=True):
    """One side of a comparison against the reference."""

    knock_ons: int = 0  # unequal ids that are right, given the changed id before them in their frame
    equal_by_codebook: list[float] = []
    first_fault: int | None = None  # its position, and then the same place as far as the ids are in frames
    frame: int | None = None
    codebook: int | None = None
    seconds: float | None = None
    causes: list[Cause] = []
    slip: str | None = None  # the usual mistake that gives these ids

    @property
    def detail(self) -> str:
        words = [f"{self.unequal} of {counted(self.ids, 'id')} differed from the reference's."]
        if self.unequal:
            words += [f"They have {counted(self.faults, 'fault')} and {counted(self.near_ties, 'near-tie')}."]
            words += [f"The other {self.knock_ons} only follow from those."] if self.knock_ons else []
            words += agreement_in_words(self.equal_by_codebook)
        if self.first_fault is not None:
            words += [
                f"The first fault is at {place_in_words(self.first_fault, self.frame, self.codebook, self.seconds)}."
            ]
            words += [f"They are the ids of {SLIPS[self.slip]}."] if self.slip else []
        return " ".join(words + [cause.detail for cause in self.causes])


def audio_inputs(model: AudioModel, file: Path, channel: Channel | None) -> dict[str, Inputs]:
    """The right inputs, and those of each slip that could apply. `channel` is the table's, if a side is one."""
    if channel is None:  # other implementations have no "auto", and read the first
        channel = 0 if model.settings.single_channel == "auto" else model.settings.single_channel

    def blocks() -> Iterator[AudioBlock]:
        return read_audio(file, model.settings.limits, channel)

    def padded() -> Iterator[AudioBlock]:
        count = 0
        for block in blocks():
            count += len(block.samples)
            yield block
        yield block._replace(samples=np.zeros(-count % (WINDOW_SECONDS * block.rate), np.float32))

    def mixed() -> Iterator[AudioBlock]:
        for samples in soundfile.blocks(file, 1 << 16, dtype="float32"):
            yield AudioBlock(samples.mean(axis=1), rate)

    rate = next(blocks()).rate
    ways = {RIGHT: blocks, "int16_scale": lambda: (b._replace(samples=b.samples * 32768) for b in blocks())}
    ways["padded_to_30_s"] = padded
    if rate != model.sample_rate:
        ways["not_resampled"] = lambda: (block._replace(rate=model.sample_rate) for block in blocks())
    with suppress(soundfile.LibsndfileError):  # the audio track of a video is not tried
        if soundfile.info(file).channels > 1:
            ways["mix_down"] = mixed
    return {name: AudioInputs(model, way) for name, way in ways.items()}


@dataclass(frozen=True)
class AudioInputs:
    model: AudioModel
    blocks: Callable[[], Iterator[AudioBlock]]

    def __call__(self) -> Iterator[Any]:
        return (item.data for item in self.model.windows(self.blocks()))


def frame_inputs(model: Model, files: Sequence[Path]) -> dict[str, Inputs]:
    images = [read_image_as_stored(file, model.settings.limits) for file in files]
    pixels = model.input_from_images(images)
    return {RIGHT: lambda: iter([pixels]), "bgr": lambda: iter([pixels[..., ::-1].copy()])}


class SourceCheck:
    def __init__(self, model: Model, inputs: dict[str, Inputs], row: int | None, dump: Store | None) -> None:
        """With `row`, only that row of the source counts. `dump` gets each stage of the reference as a .npy file."""
        self.model, self.inputs, self.first, self.one_row = model, inputs, row or 0, row is not None
        self.verifier = Verifier(model)
        self.reference = self.verifier.reference
        self.expected: list[Encoded] = []
        for number, data in islice(enumerate(inputs[RIGHT]()), row, None if row is None else row + 1):
            self.expected += self.reference.encode([data])
            if dump:
                self._dump(dump, number, data, self.expected[-1])
        if not self.expected:
            raise InputError("--row", f"the source is too short to have a row {row}.")

    def judge(self, ids: np.ndarray) -> Judged:
        """Of flat ids. An offset and swapped axes are undone first, and are named among the causes."""
        right, framing = np.concatenate([row.ids.ravel() for row in self.expected]), Framing.of(self.model.recipe)
        causes, _, undone = undo_spelling(right, ids, self.expected[0].ids.size)
        causes, ids = (causes, undone) if len(undone) == len(ids) == len(right) else ([], ids)
        starts = np.cumsum([0, *(expected.ids.size for expected in self.expected[:-1])])
        rows = np.split(ids, starts[1:])
        found = Judgement(*map(np.concatenate, zip(*map(self._judge, self.expected, rows), strict=True)))
        fields: dict[str, Any] = {
            "knock_ons": int((found.unequal & ~found.faults & ~found.near_ties).sum()),
            "equal_by_codebook": framing.agreement(found.unequal),
        }
        if found.faults.any():
            first = int(found.faults.argmax())
            row = int(np.searchsorted(starts, first, side="right")) - 1
            proved = self._port_causes(ids, found.distances[: min(len(ids), len(right))], len(right))
            slip = None if proved else self._slip(row, ids[starts[row] :])
            if not (proved or slip):
                detail = "The reference does not give these ids in any of the usual wrong or different ways."
                proved = [Cause(cause="unexplained", detail=detail, position=first).placed(framing)]
            causes += proved
            fields |= {"first_fault": first, "slip": slip, **framing.place(first)}
        return Judged.of(found, causes=causes, **fields)

    def _port_causes(self, ids: np.ndarray, distances: np.ndarray, expected: int) -> list[Cause]:
        """For a reference that can run as its ports do, and ids that start where the source does."""
        source, network, codebooks = self.inputs[RIGHT], self.reference.network, self.model.recipe.codebooks
        if not (isinstance(source, AudioInputs) and hasattr(network, "encode_like_a_port")):
            return []
        if self.first or len(ids) % codebooks:
            return []
        from mtk_assets.parity.tokens.ports import PortSearch  # imports torch

        to_the_end = len(ids) >= expected and not (self.one_row and next(islice(source(), 1, None), None))
        search = PortSearch(source.model, network, source.blocks, ids.reshape(-1, codebooks))
        return search.causes(distances.reshape(-1, codebooks), to_the_end)

    def _judge(self, expected: Encoded, ids: np.ndarray) -> Judgement:
        return self.verifier.judge(expected, ids, self.model.exact_gate)

    def _slip(self, row: int, ids: np.ndarray) -> str | None:
        """The slip that explains every fault in a row, if one does. `ids` start at that row, and may run past it."""
        least = self.expected[row].ids.size
        for name in (name for name in self.inputs if name != RIGHT):
            data = next(islice(self.inputs[name](), self.first + row, None), None)
            if data is None or not (expected := self.reference.queue([data])[0]).is_finite:
                continue
            own = ids[: expected.ids.size]
            faults = self._judge(expected, own).faults[: len(own)]
            if len(own) in (least, expected.ids.size) and not faults.any() and not self._is_right(row, own):
                return name
        return None

    def _is_right(self, row: int, ids: np.ndarray) -> bool:
        """Whether the ids fit the reference with no slip. Their fault is then a surplus, which no slip explains."""
        return not self._judge(self.expected[row], ids).faults.any()

    def _dump(self, store: Store, row: int, data: Any, expected: Encoded) -> None:
        name = "samples" if isinstance(self.model, AudioModel) else "pixels"
        stages = {name: getattr(data, "samples", data), "latents": expected.latents, "ids": expected.ids}
        if hasattr(self.reference.network, "mel"):
            stages["mel"] = self.reference.network.mel(data)
        for name, values in stages.items():
            np.save(file := io.BytesIO(), values)
            store.write(f"{row}.{name}.npy", file.getvalue())
