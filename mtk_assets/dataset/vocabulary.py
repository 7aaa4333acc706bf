"""Map text and media ids to a language model's token ids."""

from collections.abc import Iterable
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from mtk_assets.dataset.format import FRAMING, TEXT, Window
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Spelling, Stream
from mtk_assets.errors import InputError

PUBLISHED = Spelling.of(TrainingSettings(), video=64_000, speech=32_768)
BYTES = 256
IGNORE = -100  # a label that has no loss
IMAGE_ID, AUDIO_ID = -200, -300  # in a sample of raw media
PLACEHOLDERS = {IMAGE_ID: "<image>", AUDIO_ID: "<audio>"}

LossOn = Literal["all", "text", "media"]


def media_tokens(spelling: Spelling) -> list[str]:
    """The markers of the streams in use, and then each one's tokens."""
    markers = [marker for stream in spelling.streams for marker in spelling.markers[stream]]
    return markers + [token for stream in spelling.streams for token in spelling.tokens(stream)]


def add_tokens(tokenizer: Any, spelling: Spelling) -> int:
    tokenizer = unwrapped(tokenizer)
    known = tokenizer.get_vocab()
    return tokenizer.add_tokens([token for token in media_tokens(spelling) if token not in known], special_tokens=True)


def unwrapped(tokenizer: Any) -> Any:
    inner = getattr(tokenizer, "tokenizer", tokenizer)  # as a processor or NeMo's wrapper holds it
    if not hasattr(inner, "get_vocab"):
        raise InputError("tokenizer", f"must be a Hugging Face tokenizer, not a {type(tokenizer).__name__}.")
    return inner


class Vocabulary:
    """With no tokenizer, the ids are 256 bytes, padding, the end token, and then `media_tokens` in order."""

    def __init__(self, tokenizer: Any = None, spelling: Spelling = PUBLISHED) -> None:
        self.tokenizer: Any = None if tokenizer is None else unwrapped(tokenizer)
        self.spelling = spelling
        wanted = media_tokens(spelling)
        if self.tokenizer is None:
            self.pad, self.end = BYTES, BYTES + 1
            ids = {token: place for place, token in enumerate(["<pad>", "<end>", *wanted], BYTES)}
        else:
            self.pad, self.end = self.tokenizer.pad_token_id or 0, self.tokenizer.eos_token_id
            ids = self.tokenizer.get_vocab()
        if self.end is None:
            raise InputError("tokenizer", "has no end token. Set its eos_token.")
        if missing := [token for token in wanted if token not in ids]:
            raise InputError(
                "tokenizer",
                f"lacks {len(missing):,} of the dataset's tokens, such as {missing[0]}. Call "
                "mtk_assets.dataset.add_media_tokens(tokenizer, path), then resize the model's embeddings.",
            )
        self.size: int = max(ids.values()) + 1
        self.lookup = {s: np.array([ids[token] for token in spelling.tokens(s)], np.int64) for s in spelling.sizes}
        self.markers = {s: [ids[marker] for marker in spelling.markers[s]] for s in spelling.streams}
        self._names = {ids[token]: token for token in wanted}
        self._spelled = self._names | PLACEHOLDERS

    @cached_property
    def special(self) -> set[int]:
        """The end token and those that were added, such as the media tokens and the one that closes a turn."""
        if self.tokenizer is None:
            return {self.pad, self.end, *self._names}
        return {self.end, *self.tokenizer.get_added_vocab().values()}

    def block(self, stream: Stream, codes: np.ndarray) -> np.ndarray:
        """Whole frames of a stream's ids, flat or as (frames, codebooks), between its markers."""
        block = np.empty(np.size(codes) + 2, np.int64)
        block[0], block[-1] = self.markers[stream]
        block[1:-1] = self.lookup[stream][self.spelling.numbers(stream, codes)]
        return block

    def text(self, text: str) -> list[int]:
        """The ids of a user's text. Whatever it says, they are no media token and no special one."""
        if self.tokenizer is None or not text:
            return list(text.encode())
        ids = self._plain(text)
        if self._names.keys().isdisjoint(ids):
            return ids
        # This tokenizer holds the media tokens as ordinary words, so each is cut in two.
        cuts = [0, *(match.start() + 1 for match in self.spelling.lookalike.finditer(text)), len(text)]
        ids = [token for start, stop in pairwise(cuts) for token in self._plain(text[start:stop])]
        if not self._names.keys().isdisjoint(ids):
            raise InputError("tokenizer", f"turns the text {text!r:.80} into a media token.")
        return ids

    def framing(self, text: str) -> list[int]:
        # Unlike a user's text, a template's own may hold the tokenizer's special tokens.
        return self.text(text) if self.tokenizer is None else self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Token ids as text, with media tokens and placeholders, and without padding, the end token or -100."""
        words = []
        hidden = {IGNORE, self.end, self.pad if self.tokenizer is None else self.tokenizer.pad_token_id}
        kept = (token for token in map(int, ids) if token not in hidden)
        for is_media, run in groupby(kept, self._spelled.__contains__):
            if is_media:
                words += [self._spelled[token] for token in run]
            elif self.tokenizer is None:
                words.append(bytes(run).decode(errors="replace"))
            else:
                words.append(self.tokenizer.decode(list(run)))
        return self.spelling.separator.join(words)

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def encode_spans(window: Window, vocabulary: Vocabulary) -> list[tuple[str, np.ndarray, int]]:
    """For each span of a sample: its kind, its token ids, and its frames, which are 0 for text."""
    spans = []
    for kind, value in window.spans():
        if not isinstance(value, str):
            spans.append((kind, vocabulary.block(kind, value), len(value)))
        else:
            ids = vocabulary.framing(value) if kind == FRAMING else vocabulary.text(value)
            spans.append((kind, np.array(ids, np.int64), 0))
    return spans


class EncodedSample(NamedTuple):
    ids: np.ndarray  # with the end token
    labels: np.ndarray  # not shifted
    spans: list[tuple[int, int]]  # the tokens of each, and its frames, which are 0 for text


def encode_sample(window: Window, vocabulary: Vocabulary, loss_on: LossOn) -> EncodedSample:
    spans = [*encode_spans(window, vocabulary), (FRAMING, np.array([vocabulary.end]), 0)]
    labels, role = [], None
    for kind, tokens, _ in spans:
        # Framing and the end token count with what they follow, so that a model learns to stop.
        role = role if kind == FRAMING else "text" if kind == TEXT else "media"
        labels.append(tokens if loss_on in ("all", role) else np.full_like(tokens, IGNORE))
    ids = np.concatenate([tokens for _, tokens, _ in spans])
    return EncodedSample(ids, np.concatenate(labels), [(len(tokens), frames) for _, tokens, frames in spans])
