"""Ids as frames of codebooks: places among them, and the patterns in which an encoder's usual differences show."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from mtk_assets.core.wording import percent
from mtk_assets.tables.format import Recipe

ATTENTION_SECONDS = 10  # the window of every tokenizer whose frames have several ids
BURST = 0.55  # the least share of ids that change in the first three frames after a cut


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
    """The size of the pieces, if ids of (frames, codebooks) differ from `start` on as they do after cuts."""
    shared = min(len(a), len(b))
    wrong = (a[:shared] != b[:shared]).mean(axis=1)

    def is_burst(frame: int) -> bool:
        return bool(wrong[frame : frame + 3].mean() >= BURST)

    if start < 2 or shared - start < 4 or not is_burst(start):
        return None
    seconds = math.ceil(start * frame_seconds - 1e-6)
    size = seconds / frame_seconds
    if 0.01 < size - start < 0.99:
        # Each piece is padded to whole frames, so that side grows, and its second piece is half a frame off.
        short, long = sorted((a, b), key=len)
        surplus = (len(short) - 1) // size * (math.ceil(size) - size)
        second = slice(start + 1, min(2 * start, len(short) - 1))
        related = max((short[second, 0] == long[at:][second, 0]).mean() for at in (0, 1)) > 0.15
        if abs(len(long) - len(short) - surplus) <= 1 and related and wrong[second].mean() > 0.6:
            return seconds
    later = range(2 * start, shared - 2, start)
    if later:
        rise = np.mean([wrong[seam : seam + 2].mean() - wrong[max(seam - 3, 0) : seam].mean() for seam in later])
        repeats = rise > 0.1 and np.mean(list(map(is_burst, later))) >= 0.6
    else:  # only a round size tells a single cut from a change in the audio
        repeats = abs(size - start) < 0.01
    # A piece recovers as it gains context, but not wholly.
    recovers = (a[start:shared, 0] == b[start:shared, 0]).mean() > 0.25 and (wrong[start + 3 :] > 0).mean() > 0.3
    return round(start * frame_seconds, 3) if len(a) == len(b) and recovers and repeats else None


def outgrows_the_window(unequal: np.ndarray, start: int, frame_seconds: float) -> bool:
    """Whether differences set in gently once the attention window is full, and go on to the end."""
    window, frames = round(ATTENTION_SECONDS / frame_seconds), np.asarray(unequal.any(axis=1))
    later = frames[(start + len(frames)) // 2 :]
    gentle = unequal[start : start + 8].mean() < BURST
    return bool(window <= start < window + 40 and gentle and frames[start:].sum() >= 3 and later.mean() > 0.1)


def is_scattered(unequal: np.ndarray) -> bool:
    """Whether differences are all over, and rare in the first codebook, as after a small change to the latents."""
    shares, halves = unequal.mean(axis=0), np.array_split(unequal, 2)
    return bool(shares[0] < 0.3 and shares[-1] > shares[0] and all(half.any() for half in halves))
