"""Judge ids by the source that they were made from: encode it on the reference path, and measure each difference."""

import io
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.media.audio import AudioBlock, read_audio, read_channels
from mtk_assets.media.blocks import Channel, one_channel
from mtk_assets.media.images import read_image_as_stored
from mtk_assets.parity.tokens.causes import Cause, undo_layout
from mtk_assets.parity.tokens.frames import Framing, agreement_in_words, place_in_words
from mtk_assets.pipeline.audio import WINDOW_SECONDS, AudioModel
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.verifier import Judgement, Verifier

log = logging.getLogger(__name__)

Reader = Callable[[], Iterator[Any]]  # gives a recording's blocks, or a chunk's pixels
SLIPS = {
    "int16_scale": "samples that were not divided by 32768",
    "mix_down": "the mean of the channels, where the reference takes one",
    "first_channel": "channel 0 alone, which is not what the reference takes",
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


class SourceCheck:
    """The reference's ids for one source, by which any other ids for it are judged.

    `read` gives the source, and each of `slips` gives it as a careless port would. With `row`, only that row counts.
    """

    def __init__(self, verifier: Verifier, read: Reader, slips: dict[str, Reader], row: int | None) -> None:
        self.verifier, self.model, self.network = verifier, verifier.model, verifier.reference.network
        self.read, self.slips, self.row, self.first_row = read, slips, row, row or 0
        self.expected = [verifier.expected(data) for _, data in self._chosen_rows()]
        if not self.expected:
            raise InputError("--row", f"the source is too short to have a row {row}.")
        self.ids = np.concatenate([each.ids.ravel() for each in self.expected])
        self.tries_ports = hasattr(self.network, "encode_like_a_port") and not self.first_row

    def judge(self, ids: np.ndarray) -> Judged:
        """Judge flat ids. An offset and swapped axes are undone first, and are named among the causes."""
        framing = Framing.of(self.model.recipe)
        causes, _, undone = undo_layout(self.ids, ids, self.expected[0].ids.size)
        causes, ids = (causes, undone) if len(undone) == len(ids) == len(self.ids) else ([], ids)
        starts = np.cumsum([0, *(expected.ids.size for expected in self.expected[:-1])])
        by_row = map(self._judge_row, self.expected, np.split(ids, starts[1:]))
        found = Judgement(*map(np.concatenate, zip(*by_row, strict=True)))
        fields: dict[str, Any] = {
            "knock_ons": int((found.unequal & ~found.faults & ~found.near_ties).sum()),
            "equal_by_codebook": framing.agreement(found.unequal),
        }
        if found.faults.any():
            first = int(found.faults.argmax())
            row = int(np.searchsorted(starts, first, side="right")) - 1
            explained = self._port_causes(ids, found.distances)
            slip = None if explained else self._slip(row, ids[starts[row] :])
            if not (explained or slip):
                detail = "None of the usual mistakes that were tried gives these ids."
                explained = [Cause(cause="unexplained", detail=detail, position=first).placed(framing)]
            causes += explained
            fields |= {"first_fault": first, "slip": slip, **framing.place(first)}
        return Judged.of(found, causes=causes, **fields)

    def dump(self, store: Store) -> None:
        """Write each stage of the reference, for each row, as a .npy file."""
        for (row, data), expected in zip(self._chosen_rows(), self.expected, strict=True):
            given = "samples" if isinstance(self.model, AudioModel) else "pixels"
            stages = {given: getattr(data, "samples", data), "latents": expected.latents, "ids": expected.ids}
            if hasattr(self.network, "mel"):
                stages["mel"] = self.network.mel(data)
            for name, values in stages.items():
                np.save(file := io.BytesIO(), values)
                store.write(f"{row}.{name}.npy", file.getvalue())

    def _rows(self, read: Reader) -> Iterator[Any]:
        """What the encoder takes for each row."""
        return (item.data for item in self.model.windows(read())) if isinstance(self.model, AudioModel) else read()

    def _chosen_rows(self) -> Iterator[tuple[int, Any]]:
        return islice(enumerate(self._rows(self.read)), self.row, None if self.row is None else self.row + 1)

    def _judge_row(self, expected: Encoded, ids: np.ndarray) -> Judgement:
        return self.verifier.judge(expected, ids, self.model.exact_gate)

    def _port_causes(self, ids: np.ndarray, distances: np.ndarray) -> list[Cause]:
        codebooks = self.model.recipe.codebooks
        if not (self.tries_ports and isinstance(self.model, AudioModel)) or len(ids) % codebooks:
            return []
        from mtk_assets.parity.tokens.ports import PortSearch  # imports torch

        has_later_rows = self.row is not None and next(islice(self._rows(self.read), 1, None), None) is not None
        search = PortSearch(self.model, self.network, self.read, ids.reshape(-1, codebooks))
        shared = distances[: min(len(ids), len(self.ids))].reshape(-1, codebooks)
        return search.causes(shared, whole_source=len(ids) >= len(self.ids) and not has_later_rows)

    def _slip(self, row: int, ids: np.ndarray) -> str | None:
        """The slip that explains every fault in a row, if one does. `ids` start at that row, and may run past it."""
        right = self.expected[row]
        for name, read in self.slips.items():
            if name == "padded_to_30_s" and self.tries_ports and len(ids) <= right.ids.size:
                continue  # such a model is causal, so padding could only have added ids
            data = next(islice(self._rows(read), self.first_row + row, None), None)
            if data is None or not (slipped := self.verifier.reference.queue([data])[0]).is_finite:
                continue
            own = ids[: slipped.ids.size]
            fits = not self._judge_row(slipped, own).faults[: len(own)].any()
            # Ids that fit with no slip at all are only too many.
            if fits and len(own) in (right.ids.size, slipped.ids.size) and self._judge_row(right, own).faults.any():
                return name
        return None


def check_frames(verifier: Verifier, files: Sequence[Path]) -> SourceCheck:
    model = verifier.model
    pixels = model.input_from_images([read_image_as_stored(file, model.settings.limits) for file in files])
    return SourceCheck(verifier, lambda: iter([pixels]), {"bgr": lambda: iter([pixels[..., ::-1].copy()])}, row=0)


def check_audio(verifier: Verifier, file: Path, row: int | None, channel: Channel | None, a: np.ndarray) -> SourceCheck:
    """`channel` is a table's own, or None if neither side is a table. `a` holds side A's flat ids.

    Where "auto" mixes the channels, a file of ids may still be of channel 0, as those of `mtk whispervq ids` and of
    other implementations are. A file does not say, so the reading that is nearer to A counts.
    """
    settings = verifier.model.settings
    chosen = [settings.single_channel if channel is None else channel]
    if chosen == ["auto"]:
        read = partial(read_channels, file, settings.limits)
        (last,) = deque(one_channel(read(), "auto", str(file), read), maxlen=1)
        chosen = [0] if not last.measured or last.measured.auto != "mix" else ["mix"] if channel else ["mix", 0]
    checks = {each: SourceCheck(verifier, *_audio_readers(verifier.model, file, each), row) for each in chosen}
    best = max(checks, key=lambda each: (checks[each].ids[: len(a)] == a[: len(checks[each].ids)]).sum())
    if len(checks) > 1:
        reading = "their mean" if best == "mix" else "channel 0"
        log.info("%s: its channels differ. The reference reads %s, which is nearer to A's ids.", file, reading)
    return checks[best]


def _audio_readers(model: Any, file: Path, channel: Channel) -> tuple[Reader, dict[str, Reader]]:
    """The right way to read a recording, and the way of each slip that could apply to it."""
    limits = model.settings.limits
    read = partial(read_audio, file, limits, channel)

    def padded() -> Iterator[AudioBlock]:
        count = 0
        for block in read():
            count += len(block.samples)
            yield block
        yield block._replace(samples=np.zeros(-count % (WINDOW_SECONDS * block.rate), np.float32))

    slips: dict[str, Reader] = {
        "int16_scale": lambda: (block._replace(samples=block.samples * 32768) for block in read()),
        "padded_to_30_s": padded,
    }
    first = next(read_channels(file, limits))
    if first.rate != model.sample_rate:
        slips["not_resampled"] = lambda: (block._replace(rate=model.sample_rate) for block in read())
    if first.samples.shape[1] > 1 and channel != "mix":
        slips["mix_down"] = partial(read_audio, file, limits, "mix")
    if channel != 0:
        slips["first_channel"] = partial(read_audio, file, limits, 0)
    return read, slips
