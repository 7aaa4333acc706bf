"""An export for any language model in transformers: samples for its Trainer, and prompts and rules for `generate`."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, get_args

import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessor, LogitsProcessorList

from mtk_assets.dataset.format import FRAMING, STAND_IN_NOTICE, TEXT, Window, fill_template
from mtk_assets.dataset.loading.exported import open_export, read_window, require_fit, shards_of, too_long_error
from mtk_assets.dataset.spelling import Stream
from mtk_assets.dataset.vocabulary import IGNORE, LossOn, Vocabulary, encode_sample
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)

Sample = Mapping[str, Tensor]


class TokenDataset(torch.utils.data.Dataset):
    """One split of an export in the default format, for transformers' Trainer. Samples are read as they are asked for.

    A sample has `input_ids` and `labels`, each of shape (length,). `tokenizer` must have the export's tokens, and None
    stands for mtk's built-in vocabulary. `loss_on` is "all", "text" or "media". No sample is ever cut: one that is
    longer than `seq_length`, which is by default the tokenizer's `model_max_length`, is an error.
    Example: `data = TokenDataset("data", tokenizer)`, then `Trainer(model, args, data.collate, data).train()`.
    """

    def __init__(
        self,
        path: str | Path,
        tokenizer: Any = None,
        split: str = "train",
        *,
        loss_on: LossOn = "all",
        seq_length: int | None = None,
    ) -> None:
        if loss_on not in get_args(LossOn):
            raise InputError("loss_on", f"is {loss_on!r}, but must be one of {', '.join(get_args(LossOn))}.")
        self.path, self.loss_on = path, loss_on
        folder, self._info = open_export(path, "energon", self)
        if loss_on == "text" and not self._info.counts["with_text"]:
            raise InputError(path, 'has no sample with a text, but loss_on is "text".')
        names = shards_of(path, self._info, split)
        self._shards = [folder / name for name in names]
        self._starts = [0, *accumulate(self._info.shards[name].samples for name in names)]
        self.vocabulary = Vocabulary(tokenizer, self._info.spelling)
        self.seq_length = seq_length or getattr(self.vocabulary.tokenizer, "model_max_length", None)
        if self.seq_length:
            require_fit({folder: self._info}, [split], self.seq_length, self._length)
        if self._info.stand_in:
            log.warning(STAND_IN_NOTICE)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        shard = bisect_right(self._starts, index) - 1
        window = read_window(self._shards[shard], index - self._starts[shard])
        ids, labels, _ = encode_sample(window, self.vocabulary, self.loss_on)
        if self.seq_length and len(ids) > self.seq_length:
            raise too_long_error([(len(ids), window)], self.seq_length)
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}

    def collate(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """`input_ids`, `attention_mask` and `labels`, each of shape (samples, longest), padded on the right."""
        return pad_batch(samples, self.vocabulary.pad)

    def prompt(self, text: str | None = None, **columns: Any) -> list[int]:
        """The ids with which a sample of this text and these columns would start, through its media's opening marker.

        Where the media has several streams, it stops before the marker, and the model chooses one.
        Example: `model.generate(torch.tensor([data.prompt(text="Hello.", speaker="ann")]))`.
        """
        given = columns if text is None else {"text": text, **columns}
        template = self._template()
        media = next(place for place, (_, field) in enumerate(template) if self._streams_of(field))
        fields = list(dict.fromkeys(field for _, field in template[:media] if field))
        if set(given) != set(fields):
            wanted, got = (", ".join(names) or "nothing" for names in (fields, given))
            raise InputError(self.path, f"has a template whose prompt takes {wanted}, but it was given {got}.")
        values = {name: _plain(value) for name, value in given.items()}
        parts = [*template[:media], (template[media][0], None)]
        ids: list[int] = []
        for kind, words in fill_template(parts, values.get(TEXT, ""), values, blocks={}):
            ids += (self.vocabulary.framing if kind == FRAMING else self.vocabulary.text)(str(words))
        first, *others = self._streams_of(template[media][1])
        return ids if others else [*ids, self.vocabulary.markers[first][0]]

    def logits_processor(self) -> LogitsProcessorList:
        """For `generate`. Inside a block it allows only the next codebook's ids, and the end only after a whole frame.

        Example: `model.generate(prompts, logits_processor=data.logits_processor(), max_new_tokens=800)`.
        """
        _, last_field = self._template()[-1]
        last = self._streams_of(last_field)
        has_one_block = len(last) == 1 and self._info.spelling.sizes["video"] == 0
        return LogitsProcessorList([FrameOrder(self.vocabulary, last[0] if has_one_block else None)])

    def _length(self, window: Window) -> int:
        return len(encode_sample(window, self.vocabulary, "all").ids)

    def _template(self) -> list[tuple[str, str | None]]:
        if self._info.template is None:
            raise InputError(
                self.path, "was exported by an earlier mtk, which did not keep its template. Export again."
            )
        return self._info.template

    def _streams_of(self, field: str | None) -> list[Stream]:
        """The streams whose blocks fill a field of the template. A text or a column has none."""
        streams = self._info.spelling.streams
        if field == "media":
            others = [name for _, name in self._template() if name != "media"]
            return [stream for stream in streams if not any(stream in self._streams_of(name) for name in others)]
        return [stream for stream in streams if field == stream or (field == "audio" and stream != "video")]


def _plain(value: Any) -> Any:
    """A value from pandas or numpy, as the Python value that the export had."""
    return None if value is pd.NA else value.tolist() if hasattr(value, "tolist") else value


def pad_batch(samples: Sequence[Sample], pad: int) -> dict[str, Tensor]:
    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence([sample["labels"] for sample in samples], batch_first=True, padding_value=IGNORE),
    }


class FrameOrder(LogitsProcessor):
    """Allows only well-formed blocks. It keeps no state, so it suits padded batches, beams and any number of calls.

    After a block of the stream `final`, if there is one, only the end token may follow.
    """

    def __init__(self, vocabulary: Vocabulary, final: Stream | None) -> None:
        spelling = vocabulary.spelling
        self.size, self.end = vocabulary.size, vocabulary.end
        self.final_marker = vocabulary.markers[final][1] if final else None
        self.markers = torch.tensor([marker for pair in vocabulary.markers.values() for marker in pair])
        # By a block's opening marker: its closing marker, and its tokens as (codebooks, codebook size).
        self.blocks = {
            begin: (end, torch.from_numpy(vocabulary.lookup[stream]).view(spelling.codebooks.get(stream, 1), -1))
            for stream, (begin, end) in vocabulary.markers.items()
        }

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # (rows, length) and (rows, vocabulary)
        if scores.shape[1] < self.size:
            cause = f"predicts {scores.shape[1]:,} tokens, but the dataset has {self.size:,}. Resize its embeddings."
            raise InputError("the model", cause)
        allowed = torch.stack([self._allowed(row, scores.shape[1]) for row in input_ids.cpu()])
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)

    def _allowed(self, row: Tensor, size: int) -> Tensor:
        allowed = torch.zeros(size, dtype=torch.bool)
        places = torch.isin(row, self.markers).nonzero().flatten().tolist()
        if places and (block := self.blocks.get(int(row[places[-1]]))):
            end, tokens = block
            frames, codebook = divmod(len(row) - 1 - places[-1], len(tokens))
            allowed[tokens[codebook]] = True
            allowed[end] = frames > 0 and codebook == 0
        elif places and int(row[-1]) == self.final_marker:
            allowed[self.end] = True
        else:
            allowed[: self.size] = True
            for end, tokens in self.blocks.values():
                allowed[tokens.flatten()] = allowed[end] = False
        return allowed
