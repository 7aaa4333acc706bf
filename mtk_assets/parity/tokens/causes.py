"""Say why B's ids differ from A's, from the ids alone. A cause is named only if undoing it explains differences."""

from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from mtk_assets.core.wording import counted
from mtk_assets.parity.tokens.frames import (
    ATTENTION_SECONDS,
    FLAT,
    Framing,
    changes_like_a_quantizer,
    chunk_seconds,
    is_scattered,
    only_the_last_frame_differs,
    onset,
    outgrows_the_window,
)

NEAR_SHIFTS = 64  # every shift up to this size is tried
SHIFT_WINDOW = 2000  # a shift or an offset is judged on at most this many ids
EVIDENCE = 8  # and any cause on at least this many
LOCAL_WINDOW, MOST_SHIFTS = 48, 8  # for a shift that another soon follows
MOST_CODEBOOKS = 32


Name = Literal["offset", "padding", "swapped_axes", "shift", "truncated", "extra_tail", "unexplained"]
EncoderName = Literal["last_frame", "chunked", "attention_window", "precision", "resampler"]

# Whether each is harmless, and why.
VERDICTS: dict[EncoderName, tuple[bool, str]] = {
    "last_frame": (True, "That is harmless: implementations pad a last frame that is not whole in different ways."),
    "chunked": (False, "That is not harmless: each piece starts without context. Carry the encoder's state."),
    "attention_window": (
        False,
        "That is not harmless: the model then sees more than it was trained on. transformers 4.57 does this.",
    ),
    "precision": (True, "That is harmless: rounding moves only ids that lie near a boundary."),
    "resampler": (True, "That is harmless: they are the ids of the same sound. Use one resampler throughout."),
}


class Cause(BaseModel, frozen=True):
    cause: Name | EncoderName
    detail: str
    size: int | None = None  # of the offset or the shift, or how many ids it concerns
    position: int | None = None  # in A, less any padding
    frame: int | None = None  # of that position, as are the next two
    codebook: int | None = None
    seconds: float | None = None
    chunk_seconds: float | None = None
    harmless: bool | None = None  # None where that is not known
    reproduced: bool = False  # whether the reference gave these ids when it was run that way

    @classmethod
    def in_the_encoder(cls, name: EncoderName, detail: str, **fields: Any) -> Self:
        harmless, why = VERDICTS[name]
        return cls(cause=name, detail=f"{detail} {why}", harmless=harmless, **fields)

    @property
    def is_in_the_encoder(self) -> bool:
        """Whether it arose while encoding, or may have, and not when the ids were stored."""
        return self.cause in (*VERDICTS, "unexplained")

    def placed(self, framing: Framing) -> Self:
        return self if self.position is None else self.model_copy(update=framing.place(self.position))


def find_causes(
    a: np.ndarray, b: np.ndarray, row_ids: int, framing: Framing = FLAT, precisions: Sequence[str] | None = None
) -> list[Cause]:
    """The causes of the differences between flat ids. Each is undone before the next is looked for.

    A row has `row_ids` ids. `precisions` are those of two tables whose recipes differ in nothing else.
    """
    causes, a, b = undo_layout(a, b, row_ids)
    shifts: list[Cause] = []
    while len(shifts) < MOST_SHIFTS and not np.array_equal(a, b) and (undone := _shift(a, b, row_ids, framing)):
        shift, a, b = undone
        shifts.append(shift)
    shared, surplus = min(len(a), len(b)), len(b) - len(a)
    unequal = a[:shared] != b[:shared]
    mostly_equal = unequal.sum() < shared / 2
    encoder = [] if shifts else _by_pattern(a, b, unequal, framing, precisions)
    causes += shifts + encoder
    if surplus and mostly_equal and not any(one.chunk_seconds for one in encoder):
        detail = f"B has {counted(abs(surplus), 'id')} {'more' if surplus > 0 else 'fewer'} at the end."
        name: Name = "extra_tail" if surplus > 0 else "truncated"
        causes.append(Cause(cause=name, detail=detail, size=abs(surplus), position=shared, harmless=False))
    if unequal.any():
        count, first = int(unequal.sum()), int(unequal.argmax())
        detail = f"No cause in the ids alone explains {count} of them, the first at {framing.where(first)}."
        if (frames := _as_frames(unequal, framing)) is not None and is_scattered(frames):
            detail += (
                " They are scattered, as by a 16-bit precision or another resampler, which are harmless, or by any"
                " other small change to the audio. Give --audio to find out which."
            )
        causes.append(Cause(cause="unexplained", detail=detail, size=count, position=first))
    return [cause.placed(framing) for cause in causes]


def undo_layout(a: np.ndarray, b: np.ndarray, row_ids: int) -> tuple[list[Cause], np.ndarray, np.ndarray]:
    """Find an offset, padding and swapped axes. Returns those causes, and both sides without them."""
    a, b, causes = a.astype(np.int64), b.astype(np.int64), []
    for undo in (_offset, _padding, _overwritten_end, _axes):
        if not np.array_equal(a, b) and (undone := undo(a, b, row_ids)):
            cause, a, b = undone
            causes.append(cause.model_copy(update={"harmless": undo is not _overwritten_end}))  # only that loses ids
    return causes, a, b


def _as_frames(unequal: np.ndarray, framing: Framing) -> np.ndarray | None:
    """`unequal` as (frames, codebooks), or None unless it is whole frames that differ as two encoders' would."""
    if framing.codebooks == 1 or len(unequal) % framing.codebooks or not len(unequal):
        return None
    frames = unequal.reshape(-1, framing.codebooks)
    return frames if changes_like_a_quantizer(frames) else None


def _by_pattern(
    a: np.ndarray, b: np.ndarray, unequal: np.ndarray, framing: Framing, precisions: Sequence[str] | None
) -> list[Cause]:
    """The encoder's causes that show in where the ids differ. What they explain is cleared in `unequal`."""
    codebooks, seconds = framing

    def explain(name: EncoderName, start: int, detail: str, **fields: Any) -> list[Cause]:
        part = unequal[start * codebooks :]
        size, position = int(part.sum()), start * codebooks + int(part.argmax())
        part[:] = False
        return [Cause.in_the_encoder(name, detail, size=size, position=position, **fields)]

    frames = _as_frames(unequal, framing)
    if precisions and unequal.any() and unequal[::codebooks].mean() < 0.3:
        return explain("precision", 0, f"A was encoded in {precisions[0]}, and B in {precisions[1]}.")
    if frames is None or not seconds or len(a) % codebooks or len(b) % codebooks:
        return []
    if (start := onset(frames[:-1])) is not None:
        if size := chunk_seconds(a.reshape(-1, codebooks), b.reshape(-1, codebooks), start, seconds):
            detail = f"The ids differ as if one side was encoded in pieces of {size:g} s."
            return explain("chunked", start, detail, chunk_seconds=size)
        if outgrows_the_window(frames[:-1], start, seconds):
            detail = f"The ids drift apart after {ATTENTION_SECONDS} s, as if one side ignored the attention window."
            return explain("attention_window", start, detail)
    if len(a) == len(b) and only_the_last_frame_differs(frames):
        return explain("last_frame", len(frames) - 1, f"The last frame differs, in {frames[-1].sum()} of its ids.")
    return []


def _paired(a: np.ndarray, b: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """a[t] and b[t + shift], for every t at which both exist."""
    a, b = a[max(-shift, 0) :], b[max(shift, 0) :]
    return a[: len(b)], b[: len(a)]


def find_shift(a: np.ndarray, b: np.ndarray, row_ids: int) -> tuple[int, float] | tuple[None, None]:
    """The shift of `b` that repairs most of the differences, if one does, and the share of ids that it makes equal."""

    def unequal(shift: int) -> np.ndarray:
        ours, theirs = _paired(a, b, shift)
        return ours[:SHIFT_WINDOW] != theirs[:SHIFT_WINDOW]

    # Lossy precision changes under a fifth of the ids, and in a run of one id any shift would seem to repair those.
    unshifted = unequal(0)
    if unshifted.sum() < max(EVIDENCE, len(unshifted) / 5):
        return None, None
    shifts = sorted({*range(-NEAR_SHIFTS, NEAR_SHIFTS + 1), row_ids, -row_ids, len(b) - len(a)}, key=abs)
    left = {shift: float(pairs.mean()) for shift in shifts if len(pairs := unequal(shift)) >= EVIDENCE}
    best = min(left, key=left.__getitem__)
    return (best, 1 - left[best]) if left[best] <= left[0] / 4 else (None, None)


Undone = tuple[Cause, np.ndarray, np.ndarray] | None


def _offset(a: np.ndarray, b: np.ndarray, row_ids: int) -> Undone:
    """B is A plus a constant, as in a language model's vocabulary, or plus one that grows with each codebook."""
    shift = find_shift(np.diff(a), np.diff(b), row_ids)[0] or 0  # an offset cancels in the differences
    pairs = [_paired(a, b, shift)]
    pairs += [(np.sort(a), np.sort(b))] if len(a) == len(b) else []  # sorting undoes any swap of axes
    for ours, theirs in pairs:
        gaps = theirs - ours
        size = int(np.median(gaps))
        if size and (gaps == size).mean() >= 0.75 and _distinct(ours, gaps == size) >= 3:
            return Cause(cause="offset", detail=f"B's ids are A's {size:+}.", size=size), a, b - size
    shared = min(len(a), len(b), SHIFT_WINDOW)
    for count, transposed in product(range(2, min(MOST_CODEBOOKS, shared // 3) + 1), (False, True)):
        if transposed and (len(a) != len(b) or len(b) % count):
            continue
        gaps = (b.reshape(count, -1).T.flat[:shared] if transposed else b[:shared]) - a[:shared]
        first, step = int(np.median(gaps[::count])), int(np.median(gaps[1::count]) - np.median(gaps[::count]))
        fits = gaps == first + step * (np.arange(shared) % count)
        if step and fits.mean() >= 0.98 and _distinct(a, fits) > count + 1:
            books = np.arange(len(b)) // (len(b) // count) if transposed else np.arange(len(b)) % count
            detail = f"B's ids are A's {first:+}, and {step:+} more for each of {count} codebooks."
            return Cause(cause="offset", detail=detail, size=step), a, b - first - step * books
    return None


def _distinct(ids: np.ndarray, fits: np.ndarray) -> int:
    """How many different ids support a cause. A run of one id, as in silence, fits any offset and any shift."""
    return len(np.unique(ids[: len(fits)][fits]))


def _run_length(ids: np.ndarray) -> int:
    return int(np.append(ids != ids[0], True).argmax())


def _padding(a: np.ndarray, b: np.ndarray, row_ids: int) -> Undone:
    """The longer side has a run of one id at an end or at both, such as padding or a begin and an end token."""
    short, long = sorted((a, b), key=len)
    surplus = len(long) - len(short)
    lead, tail = (min(_run_length(ids), surplus) for ids in (long, long[::-1]))
    starts = [start for start in (0, lead, surplus - tail) if start <= lead and surplus - start <= tail]
    start = max(starts, key=lambda start: (long[start:][: len(short)] == short).sum(), default=None)
    if not surplus or start is None or ((kept := long[start:][: len(short)]) == short).mean() < 0.5:
        return None
    ends = {"start": long[:start], "end": long[start + len(short) :]}
    # One id at one end is padding only if it is not a usual id. Else the other side may simply lack it.
    if surplus == 1 and short.min() <= (long[0] if start else long[-1]) <= short.max():
        return None
    # If B has some of A's run, that is silence which B cut short.
    if long is a and ((start and a[0] == b[0]) or (len(ends["end"]) and a[-1] == b[-1])):
        return None
    runs = " and ".join(f"{len(ids)} at the {end}" for end, ids in ends.items() if len(ids))
    cause = Cause(
        cause="padding", detail=f"{'B' if long is b else 'A'} is padded with repeats of one id: {runs}.", size=surplus
    )
    return (cause, a, kept) if long is b else (cause, kept, b)


def _overwritten_end(a: np.ndarray, b: np.ndarray, row_ids: int) -> Undone:
    """B has the right length, but stops early and is filled up with one id."""
    size = _run_length(b[::-1])
    if len(a) != len(b) or not EVIDENCE <= size < len(b) or (a[:-size] == b[:-size]).mean() < 0.5:
        return None
    if _distinct(a[-size:], a[-size:] != b[-1]) < EVIDENCE:
        return None
    detail = f"B's last {size} ids are repeats of {b[-1]}, in place of A's."
    return Cause(cause="padding", detail=detail, size=size, position=len(a) - size), a[:-size], b[:-size]


def _axes(a: np.ndarray, b: np.ndarray, row_ids: int) -> Undone:
    swapped = unswap_axes(a, b, row_ids)
    return swapped and (swapped[0], a, b[swapped[1]])


def unswap_axes(a: np.ndarray, b: np.ndarray, row_ids: int) -> tuple[Cause, np.ndarray] | None:
    """If B is A with its axes swapped, that cause, and the index that puts B in A's order.

    Flat ids record no shape, so every shape of up to three axes is tried, for the whole and for a row.
    """
    wrong = np.flatnonzero(a != b) if len(a) == len(b) else np.zeros(0, int)
    if len(wrong) < max(EVIDENCE, len(a) / 5):
        return None
    for size in dict.fromkeys(size for size in (len(a), row_ids) if size and len(a) % size == 0):
        probes = wrong[:: len(wrong) // 32 + 1]
        rows, places = np.divmod(probes, size)
        for shape, order in _transposes(size):
            moved_shape = [shape[axis] for axis in order]
            index = np.unravel_index(places, shape)
            moved = np.ravel_multi_index([index[axis] for axis in order], moved_shape)
            if (b[rows * size + moved] == a[probes]).mean() >= 0.75:
                restored = np.arange(len(b)).reshape(-1, *moved_shape).transpose(0, *np.argsort(order) + 1).ravel()
                if (b[restored] != a).sum() <= len(wrong) / 4:
                    detail = f"B has its axes swapped: where A has the shape {list(shape)}, it has {moved_shape}"
                    detail += f", in the order {list(order)}."
                    return Cause(cause="swapped_axes", detail=detail, harmless=True), restored
    return None


def _transposes(size: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Shapes with two axes first, and then those with three, each with every other order of its axes."""
    small = [n for n in range(2, int(size**0.5) + 1) if size % n == 0]
    divisors = sorted({*small, *(size // n for n in small)})
    yield from (((n, size // n), (1, 0)) for n in divisors)
    for first in divisors:
        for second in (n for n in divisors if size // first % n == 0 and first * n < size):
            yield from (((first, second, size // first // second), order) for order in list(permutations(range(3)))[1:])


def _shift(a: np.ndarray, b: np.ndarray, row_ids: int, framing: Framing) -> Undone:
    shared = min(len(a), len(b))
    unequal = a[:shared] != b[:shared]
    # A stray difference may come before the shift, which starts where most of the rest is unequal.
    start = int(np.cumsum(np.where(unequal, 1, -1)[::-1])[::-1].argmax())
    if not (shift := _local_shift(a[start:], b[start:]) or find_shift(a[start:], b[start:], row_ids)[0]):
        return None
    detail = f"From {framing.where(start)}, B is {counted(abs(shift), 'id')} {'late' if shift > 0 else 'early'}."
    moved = np.concatenate([b[:start], a[start : start + max(-shift, 0)], b[start + max(shift, 0) :]])
    if len(a) == len(b):  # what was shifted in at one end pushed as much out at the other
        a, moved = a[: len(moved)], moved[: len(a)]
    return Cause(cause="shift", detail=detail, size=shift, position=start, harmless=False), a, moved


def _local_shift(a: np.ndarray, b: np.ndarray) -> int | None:
    """The shift that holds for the next few ids, whatever follows them."""
    if shift := find_shift(a[:LOCAL_WINDOW], b[:LOCAL_WINDOW], row_ids=0)[0]:
        ours, theirs = _paired(a[:LOCAL_WINDOW], b[:LOCAL_WINDOW], shift)
        return shift if _distinct(ours, ours == theirs) >= EVIDENCE else None
    return None
