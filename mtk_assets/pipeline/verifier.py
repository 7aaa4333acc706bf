"""Compare a sample of a run's real batches with the reference path."""

import time
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mtk_assets.errors import Mismatch
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Item, LoadedEncoder, Model
from mtk_assets.tables.agreement import Agreement, Gate

EARLY_ITEMS, EARLY_SECONDS = 3, 6  # whichever comes first: on a small CPU, one long item can take longer
TIME_SHARE = 0.02  # of the run, up to which further batches are sampled
GROWTH = 1.5  # an item this many times as large as any that was verified is verified too


class Judgement(NamedTuple):
    """Ids against the reference's for one item. Each array is flat, and as long as the longer of the two."""

    unequal: np.ndarray  # bool
    near_ties: np.ndarray  # bool: unequal, but so near the boundary that fp32 rounding explains it
    faults: np.ndarray  # bool: further from the boundary than the gate allows
    distances: np.ndarray  # from the boundary. Infinite for an id that has no partner, or is in no codebook.

    @property
    def furthest(self) -> float:
        """The largest distance of an unequal id that has one."""
        return float(self.distances.max(initial=0, where=self.unequal & np.isfinite(self.distances)))


class Verifier:
    """Owns the reference encoder, and the agreement with it that one run has shown."""

    def __init__(self, model: Model) -> None:
        self.model, self.began = model, time.perf_counter()
        self.seconds = 0.0  # spent on the reference path, loading it included
        self.start_over()

    def start_over(self) -> None:
        """Sample as at the start of a run."""
        self.agreement = Agreement()
        self._comparing = self._slowest = 0.0  # seconds without loading: the total, and the most for one item
        self._batches, self._seen_mixed = 0, False
        self._seen_traits: set[str] = set()
        self._largest = 0

    @cached_property
    def reference(self) -> LoadedEncoder:
        return self.model.reference()

    def expected(self, data: Any) -> Encoded:
        return self.reference.encode([data])[0]

    def judge(self, expected: Encoded, ids: np.ndarray, gate: Gate | None = None) -> Judgement:
        """Tell near-ties from faults among `ids`, of any shape or length. `gate` is the model's own by default."""
        right, ids = expected.ids.ravel(), ids.ravel()
        shared, unpaired = min(len(right), len(ids)), abs(len(right) - len(ids))
        given = np.append(ids[:shared], right[shared:]).reshape(expected.ids.shape)
        distances = self.reference.network.distances(expected, given).ravel()
        distances = np.append(distances[:shared], np.full(unpaired, np.inf))
        unequal = np.append(ids[:shared] != right[:shared], np.ones(unpaired, bool))
        far = ~(distances < (gate or self.model.gate).distance)  # NaN is far
        # In a residual quantizer, a changed id changes what is right for the rest of its frame, so an equal id can be
        # far too. It counts only where no wrong id accounts for it.
        faults = far & unequal if (far & unequal).any() else far
        near_ties = unequal & (distances < self.model.exact_gate.distance)
        if codebooks := getattr(self.model, "codebooks", None):  # ids that only follow from such a change are no ties
            changed = np.flatnonzero(unequal)
            near_ties[changed[1:][np.diff(changed // codebooks) == 0]] = False
        return Judgement(unequal, near_ties, faults, distances)

    def compare(self, expected: Encoded, actual: Encoded) -> Agreement:
        if (expected.ids.shape, expected.latents.shape) != (actual.ids.shape, actual.latents.shape):
            return Agreement(items=1, ids=expected.ids.size, distance=np.inf)
        return Agreement(
            items=1,
            ids=expected.ids.size,
            equal=int((expected.ids == actual.ids).sum()),
            distance=float(self.judge(expected, actual.ids).distances.max()),
            latent_error=self.model.latent_error(expected.latents, actual.latents),
        )

    def consider(self, names: list[str], items: list[Item], results: list[Encoded], last: bool) -> dict[int, Agreement]:
        """What it found in each item that it sampled. Raises Mismatch if one fails the model's gate.

        It samples a run's first items, the first with each trait, the first batch of mixed shapes, an item that is
        much larger than those before, the last batch, and more as time allows.
        """
        if self.model.is_reference or not items:
            return {}
        by_size = sorted(range(len(items)), key=lambda i: items[i].size)
        found = {}
        for i in self._sample(items, by_size, last):
            found[i] = self.verify(names[i], items[i], results[i])
            if self._comparing >= EARLY_SECONDS:
                break
        for i in reversed(by_size):
            if i not in found and (items[i].traits - self._seen_traits or items[i].size >= GROWTH * self._largest):
                found[i] = self.verify(names[i], items[i], results[i])
        return found

    def _sample(self, items: list[Item], by_size: list[int], last: bool) -> list[int]:
        first_mixed = not self._seen_mixed and len({item.data.shape for item in items}) > 1
        self._seen_mixed |= first_mixed
        self._batches += 1
        # Padding faults show in the shortest item, and position faults in the longest.
        if first_mixed or (self.agreement.items < EARLY_ITEMS and self._comparing < EARLY_SECONDS):
            return list(dict.fromkeys([by_size[0], by_size[-1], by_size[len(items) // 2]]))
        if last or self._comparing + self._slowest < TIME_SHARE * (time.perf_counter() - self.began):
            return [by_size[self._batches % len(items)]]
        return []

    def _quantizer_fault(self, result: Encoded) -> str | None:
        if (limit := self.model.gate.own_distance) is None:
            return None
        if (distance := float(self.reference.network.own_distances(result).max())) < limit:
            return None
        return f"an id lies {distance:.2g} from the one that its own latents give, past the {limit:g} allowed"

    def verify(self, name: str, item: Item, result: Encoded) -> Agreement:
        """Raises Mismatch if the item fails the model's gate."""
        began = time.perf_counter()
        _ = self.reference
        loaded = time.perf_counter()
        self.agreement += (found := self.compare(self.expected(item.data), result))
        self._largest = max(self._largest, item.size)
        self._seen_traits |= item.traits
        if fault := self.model.gate.fault(self.agreement) or self._quantizer_fault(result):
            path, precision = self.model.settings.path, self.model.gpu.precision
            raise Mismatch(
                f"{name}: the {path} path in {precision} does not match the reference: {fault}, with {self.agreement}."
            )
        ended = time.perf_counter()
        self.seconds += ended - began
        self._comparing, self._slowest = self._comparing + ended - loaded, max(self._slowest, ended - loaded)
        return found
