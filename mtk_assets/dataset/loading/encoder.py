"""The default task encoder, for token datasets, raw-media datasets and blends of the two."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from megatron.energon import Cooker, TaskEncoder, stateless

from mtk_assets.dataset.format import FORMAT_VERSION, Window
from mtk_assets.dataset.loading.batches import IGNORE, Piece, Row, SampleError, collate, first_fit
from mtk_assets.dataset.raw.encoder import RawEncoder
from mtk_assets.dataset.raw.samples import MediaSample, from_crude
from mtk_assets.dataset.vocabulary import Vocabulary, encode_spans
from mtk_assets.errors import InputError, brief

LossOn = Literal["all", "text", "media"]
PIECE_MARK = "#"  # the second piece of the sample KEY is KEY#2


@stateless
def _as_it_is(sample: Any) -> Any:
    return sample


class AVLMTaskEncoder(TaskEncoder):
    decoder = None  # every part arrives as bytes
    cookers = (
        *(Cooker(_as_it_is, has_subflavors={"mtk_format": number}) for number in range(1, FORMAT_VERSION + 1)),
        Cooker(from_crude),
    )

    def __init__(self, vocabulary: Vocabulary, raw: RawEncoder, seq_length: int, loss_on: LossOn, packed: bool) -> None:
        self.vocabulary, self.raw = vocabulary, raw
        self.seq_length, self.loss_on, self.packed = seq_length, loss_on, packed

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

    def _pieces(self, key: str, window: Window) -> list[Piece]:
        """Shift first and cut afterwards, so that no label is lost at a cut."""
        spans = encode_spans(window, self.vocabulary)
        sequence = np.concatenate([*(tokens for _, tokens, _ in spans), [self.vocabulary.end]])
        labels = sequence.copy()
        cuts, place, is_text = [0], 0, False
        for kind, tokens, frames in spans:
            is_text = kind == "text"
            if self.loss_on == ("media" if is_text else "text"):
                labels[place : place + len(tokens)] = IGNORE
            for length in self._whole_runs(window.source, len(tokens), frames):
                if place + length - cuts[-1] > self.seq_length:
                    cuts.append(place)
                place += length
        if self.loss_on == ("media" if is_text else "text"):
            labels[-1] = IGNORE
        return [
            Piece(f"{key}{PIECE_MARK}{number}" if start else key, sequence[start:stop], labels[start + 1 : stop + 1])
            for number, (start, stop) in enumerate(zip(cuts, [*cuts[1:], place], strict=True), 1)
        ]

    def _whole_runs(self, source: str, length: int, frames: int) -> list[int]:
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
        return collate(samples, self.vocabulary.pad, self.packed)
