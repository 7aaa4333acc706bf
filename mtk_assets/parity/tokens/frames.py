"""Ids as frames of codebooks: places among them, and the patterns in which an encoder's usual differences show."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from mtk_assets.core.wording import percent
from mtk_assets.tables.format import Recipe

ATTENTION_SECONDS = 10  # the window of every tokenizer whose frames have several ids
BURST = 0.55  # at least this share of the ids changes in the first frames after a cut


class Framing(NamedTuple):
    """How flat ids make frames."""

    codebooks: int = 1
    frame_seconds: float | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        hop, rate = (int(recipe.preprocessing.get(key, 0)) for key in ("samples_per_id", "sample_rate"))
        return cls(recipe.codebooks, hop / rate if hop and rate else None)

    def place(self, position: int) -> dict[str, Any]:
        """The frame, codebook and seconds of an id, as far as they are known."""
        frame, codebook = divmod(position, self.codebooks)
        place: dict[str, Any] = {"frame": frame, "codebook": codebook} if self.codebooks > 1 else {}
        return place | ({"frame": frame, "seconds": round(frame * self.frame_seconds, 3)} if self.frame_seconds else {})

    def where(self, position: int) -> str:
        return place_in_words(position, **self.place(position))

    def agreement(self, unequal: np.ndarray) -> list[float]:
        """The share of equal ids in each codebook, if there are several."""
        if self.codebooks == 1:
            return []
        frames = np.append(unequal, np.ones(-len(unequal) % self.codebooks, bool)).reshape(-1, self.codebooks)
        return (~frames).mean(axis=0).tolist()


FLAT = Framing()


def place_in_words(
    position: int, frame: int | None = None, codebook: int | None = None, seconds: float | None = None
) -> str:
    if frame is None:
        return f"position {position}"
    when = "" if seconds is None else f" ({seconds:.2f} s)"
    return f"frame {frame}{when}{'' if codebook is None else f', codebook {codebook}'}"


def agreement_in_words(shares: list[float]) -> list[str]:
    return [f"By codebook, {', '.join(percent(share, 0) for share in shares)} are equal."] if shares else []


def changes_like_a_quantizer(unequal: np.ndarray) -> bool:
    """Whether a change mostly runs on through the later codebooks of its frame, as it does when the latents move.

    `unequal` is (frames, codebooks). Ids that were damaged after encoding change one by one.
    """
    changed = unequal[:, 1:-1]  # the first codebook may be a branch of its own
    return not changed.any() or unequal[:, 2:][changed].mean() > 0.4


def onset(unequal: np.ndarray) -> int | None:
    """The first frame that differs and is soon followed by another. A lone one may be a near-tie."""
    frames = np.flatnonzero(unequal.any(axis=1))
    return next(map(int, frames[:-1][np.diff(frames) <= 25]), None)


def chunk_seconds(a: np.ndarray, b: np.ndarray, start: int, frame_seconds: float) -> float | None:
    """The size of the pieces, if ids of (frames, codebooks) differ from frame `start` on as they do after cuts."""
    shared = min(len(a), len(b))
    unequal = a[:shared] != b[:shared]
    if start < 2 or shared - start < 4:
        return None
    if len(a) == len(b) and _has_cuts_every(start, unequal, frame_seconds):
        return round(start * frame_seconds, 3)

    # Pieces of whole seconds may end inside a frame. Each is then padded, so that side grows and drifts out of step.
    seconds = math.ceil(start * frame_seconds - 1e-6)
    size, (short, long) = seconds / frame_seconds, sorted((a, b), key=len)
    growth = (len(short) - 1) // size * (math.ceil(size) - size)
    second = slice(start + 1, min(2 * start, len(short) - 1))
    related = max((short[second, 0] == long[lag:][second, 0]).mean() for lag in (0, 1)) > 0.15
    grew = 0.01 < size - start < 0.99 and abs(len(long) - len(short) - growth) <= 1
    return seconds if grew and related and unequal[second].mean() > 0.6 else None


def _has_cuts_every(size: int, unequal: np.ndarray, frame_seconds: float) -> bool:
    """A frame with no context changes even in its first codebook, which a change of level or some noise seldom moves.

    The frames after it recover as they gain context, but never wholly.
    """
    wrong, later_cuts = unequal.mean(axis=1), np.arange(2 * size, len(unequal) - 2, size)
    if not unequal[size, 0] or (wrong[size + 3 :] > 0).mean() <= 0.3:
        return False
    if len(later_cuts):
        rise = np.mean([wrong[cut : cut + 2].mean() - wrong[max(cut - 3, 0) : cut].mean() for cut in later_cuts])
        return bool(rise > 0.1 and unequal[later_cuts, 0].mean() > 0.6)
    is_round = abs(size * frame_seconds - round(size * frame_seconds)) < 1e-3  # else it may be any change in the audio
    return bool(is_round and wrong[size : size + 2].mean() >= BURST and unequal[size:, 0].mean() < 0.75)


def outgrows_the_window(unequal: np.ndarray, start: int, frame_seconds: float) -> bool:
    """Whether differences set in gently once the attention window is full, and go on to the end."""
    window, frames = round(ATTENTION_SECONDS / frame_seconds), np.asarray(unequal.any(axis=1))
    later = frames[(start + len(frames)) // 2 :]
    gentle = unequal[start : start + 8].mean() < BURST
    return bool(window <= start < window + 40 and gentle and frames[start:].sum() >= 3 and later.mean() > 0.1)


def only_the_last_frame_differs(unequal: np.ndarray) -> bool:
    """One frame in a hundred may differ before it, since a long recording has a few near-ties."""
    return bool(len(unequal) > 1 and unequal[-1].sum() > 1 and unequal[:-1].any(axis=1).mean() <= 0.01)


def is_scattered(unequal: np.ndarray) -> bool:
    """Whether differences are all over, and rare in the first codebook, as after a small change to the latents."""
    shares, halves = unequal.mean(axis=0), np.array_split(unequal, 2)
    return bool(shares[0] < 0.3 and shares[-1] > shares[0] and all(half.any() for half in halves))
