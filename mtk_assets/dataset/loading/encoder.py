"""The default task encoder, for token datasets, raw-media datasets and blends of the two."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from megatron.energon import Cooker, TaskEncoder, stateless

from mtk_assets.dataset.format import FORMAT_VERSION, Window
from mtk_assets.dataset.loading.batches import (
    BatchFormat,
    Piece,
    Row,
    SampleError,
    collate,
    first_fit,
    for_megatron,
    for_transformers,
)
from mtk_assets.dataset.loading.exported import too_long_error
from mtk_assets.dataset.raw.encoder import RawEncoder
from mtk_assets.dataset.raw.samples import MediaSample, from_crude
from mtk_assets.dataset.vocabulary import IGNORE, LossOn, Vocabulary, encode_sample
from mtk_assets.errors import InputError, brief

PIECE_MARK = "#"  # the second piece of the sample KEY is KEY#2


@stateless
def _unchanged(sample: Any) -> Any:
    return sample


class AVLMTaskEncoder(TaskEncoder):
    decoder = None  # every part arrives as bytes
    cookers = (
        *(Cooker(_unchanged, has_subflavors={"mtk_format": number}) for number in range(1, FORMAT_VERSION + 1)),
        Cooker(from_crude),
    )

    def __init__(
        self,
        vocabulary: Vocabulary,
        raw: RawEncoder,
        micro_batch_size: int,
        seq_length: int,
        loss_on: LossOn,
        packed: bool,
        batch_format: BatchFormat,
    ) -> None:
        self.vocabulary, self.raw, self.batch_format = vocabulary, raw, batch_format
        self.micro_batch_size, self.seq_length = micro_batch_size, seq_length
        self.loss_on, self.packed = loss_on, packed
        self.shifted = batch_format != "transformers"  # so a row has the end token only as a label

    @stateless
    def encode_sample(self, sample: Any) -> Iterator[Row]:
        is_window = isinstance(sample, dict)
        fields = sample if is_window else {"__key__": sample.__key__, "__restore_key__": sample.__restore_key__}
        key = fields["__key__"]
        if not (is_window or isinstance(sample, MediaSample)):  # only where Energon is given a dataset unchanged
            raise SampleError(f"sample {key}: is a {type(sample).__name__}, which needs a task_encoder of your own.")
        try:
            pieces = self._pieces(key, Window.from_parts(sample)) if is_window else [self.raw.encode(sample)]
        except InputError as error:
            raise SampleError(f"sample {key}: {error}") from None
        except (ValueError, KeyError, IndexError, TypeError, EOFError) as error:
            raise SampleError(f"sample {key}: cannot be encoded: {brief(error)}.") from error
        for piece in pieces:
            yield Row([piece], fields["__restore_key__"])

    def unsplittable_length(self, window: Window) -> int:
        """The room that a sample needs in one row because it has a text, which a cut would part from its media."""
        return len(encode_sample(window, self.vocabulary, "all").ids) - self.shifted if window.has_text else 0

    def _pieces(self, key: str, window: Window) -> list[Piece]:
        (sequence, labels, spans), shifted = encode_sample(window, self.vocabulary, self.loss_on), self.shifted
        if window.has_text and len(sequence) - shifted > self.seq_length:
            raise too_long_error([(len(sequence) - shifted, window)], self.seq_length)
        cuts, place = [0], 0
        for tokens, frames in spans:
            for length in self._unsplittable_runs(window.source, tokens, frames):
                if place + length - cuts[-1] > self.seq_length and place < len(sequence) - 1:
                    cuts.append(place)
                place += length

        pieces = []
        for number, (start, stop) in enumerate(pairwise([*cuts, len(sequence) - shifted]), 1):
            name, stop = f"{key}{PIECE_MARK}{number}" if start else key, min(stop, start + self.seq_length)
            # Shifted before the cut, a sample loses no label. Transformers shifts within a row, so there it loses one.
            targets = labels[start + 1 : stop + 1] if shifted else np.append(IGNORE, labels[start + 1 : stop])
            pieces.append(Piece(name, sequence[start:stop], targets))
        return pieces

    def _unsplittable_runs(self, source: str, length: int, frames: int) -> list[int]:
        """The lengths of what no cut may split: a whole span if it fits a row, or else each frame of a block."""
        runs = [length]
        if length > self.seq_length and frames:
            runs = [(length - 2) // frames] * frames
            runs[0] += 1  # a marker stays with the frame beside it
            runs[-1] += 1
        if max(runs) > self.seq_length:
            what = {0: "text", 1: "block"}.get(frames, "frame")
            cause = f"has a {what} of {max(runs)} tokens, but seq_length is {self.seq_length}. Raise it."
            raise InputError(source, cause)
        return runs

    def select_samples_to_pack(self, samples: list[Row]) -> list[list[Row]]:
        bins = first_fit([len(row.pieces[0].tokens) for row in samples], self.seq_length)
        # In the order in which they came, or lengths would fall from each batch to the next.
        return [[samples[index] for index in indices] for indices in sorted(bins)]

    @stateless
    def pack_selected_samples(self, samples: list[Row]) -> Row:
        return Row([piece for row in samples for piece in row.pieces])

    @stateless
    def batch(self, samples: list[Row]) -> dict[str, Any]:
        if self.batch_format == "megatron":
            return for_megatron(samples, self.vocabulary.pad, self.packed, self.micro_batch_size, self.seq_length)
        if self.batch_format == "transformers":
            return for_transformers(samples, self.vocabulary.pad, self.packed)
        return collate(samples, self.vocabulary.pad, self.packed)
