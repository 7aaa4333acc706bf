"""Encode outside a table, for Python and the `encode` commands: on the fast path, checked against the reference."""

import logging
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version

import numpy as np
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from mtk_assets.errors import InputError, Mismatch
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Item, LoadedEncoder, Model
from mtk_assets.pipeline.tuning import FIRST, Remembered
from mtk_assets.pipeline.verifier import GROWTH, TIME_SHARE, Verifier

log = logging.getLogger(__name__)

SHARES_A_BATCH = "shares a batch"


def remembered_pass(model: Model, *what: str) -> Remembered:
    """The record that `what` has matched the reference on this device, with these releases of mtk and torch."""
    from mtk_assets.core.devices import describe_device  # imports torch

    return Remembered("passes", [*what, describe_device(model.device), version("mtk"), version("torch")])


class Passed(BaseModel):
    """What the checks so far have covered. A short clip does not vouch for the code that only a long one reaches."""

    largest: int = 0
    traits: set[str] = set()
    seconds: float = 0.0  # that the slowest check took, with loading the reference


class CheckedEncoder:
    """Checks the fast path at first use, and then on a sample of the items.

    A pass is remembered for this recipe, kernel, device and release, so the next process need not load the reference.
    If no path is set, and the fast one cannot load or fails before it has given any ids, the reference takes over.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.verifier = model, Verifier(model)
        self.path_is_set = "path" in model.settings.model_fields_set
        self._has_given_ids, self._batches, self._encoding_seconds = False, 0, 0.0
        if not self.path_is_set and model.gpu.precision != "fp32":  # in 16 bits each path has ids of its own
            self._use(LoadedEncoder(model, "reference", model.gpu.precision))
            return
        if model.settings.path == "fast":
            with model.explained("choosing a kernel"):
                _ = model.kernel_name  # a wrong setting is no reason to use the reference
        try:
            self._use(model.encoder())
        except InputError as error:
            self._fall_back(error)

    def encode(self, recordings: Iterable[Iterable[Item]]) -> list[list[np.ndarray]]:
        """The ids of each item of each recording. Short recordings share a batch."""
        ids: dict[int, list[np.ndarray]] = {}
        for batch in tqdm(self._in_batches(recordings), unit=" batches", disable=None, delay=1, leave=False):
            for (number, _), result in zip(batch, self._encode([item for _, item in batch]), strict=True):
                ids.setdefault(number, []).append(result.ids)
        return list(ids.values())

    def _in_batches(self, recordings: Iterable[Iterable[Item]]) -> Iterator[list[tuple[int, Item]]]:
        batch: list[tuple[int, Item]] = []
        load = 0.0
        for number, items in enumerate(recordings):
            for item in items:
                if batch and load + item.load > FIRST[self.model.device.type]:
                    yield batch
                    batch, load = [], 0.0
                batch.append((number, item))
                load += item.load
        if batch:
            yield batch

    def _encode(self, items: list[Item]) -> list[Encoded]:
        kernel, began = self.encoder.kernel, time.perf_counter()
        try:
            results = self.encoder.encode([item.data for item in items])
            self._encoding_seconds += time.perf_counter() - began
            if self.encoder.kernel != kernel:  # it failed, and the plain one has taken its place
                self._use(self.encoder)
            if self.encoder.path == "fast":
                self._check(items, results)
        except Mismatch as error:
            if self.encoder.path != "fast":
                raise
            self.remembered.write("")
            self._use(self.encoder)
            advice = "" if self.encoder.workaround in str(error) else self.encoder.workaround
            if self._has_given_ids:
                raise Mismatch(f"{error} The ids before these may be wrong too. {advice}".strip()) from None
            if self.encoder.drop_kernel(str(error)):
                self._use(self.encoder)
            else:
                self._fall_back(Mismatch(f"{error} {advice}".strip()) if self.path_is_set else error)
            return self._encode(items)
        self._has_given_ids = True
        return results

    def _check(self, items: list[Item], results: list[Encoded]) -> None:
        passed, seconds = self.passed, self.verifier.seconds
        by_size = sorted(range(len(items)), key=lambda i: items[i].size)
        self._batches += 1
        has_time = seconds + passed.seconds < TIME_SHARE * self._encoding_seconds
        sampled = by_size[self._batches % len(items)] if has_time else None
        for i in reversed(by_size):
            # Packing faults show in the shortest item.
            traits = items[i].traits | ({SHARES_A_BATCH} if len(items) > 1 and i == by_size[0] else set())
            if i == sampled or traits - passed.traits or items[i].size >= GROWTH * passed.largest:
                began = time.perf_counter()
                self.verifier.verify(self.model.checkpoint.label, items[i], results[i])
                passed.seconds = max(passed.seconds, time.perf_counter() - began)
                passed.largest, passed.traits = max(passed.largest, items[i].size), passed.traits | traits
        if self.verifier.seconds > seconds:
            self.remembered.write(passed.model_dump_json())

    def _use(self, encoder: LoadedEncoder) -> None:
        self.encoder, self.remembered = encoder, remembered_pass(self.model, self.model.recipe.digest, encoder.kernel)
        self.verifier.start_over()
        try:
            self.passed = Passed.model_validate_json(self.remembered.read())
        except ValidationError:
            self.passed = Passed()

    def _fall_back(self, error: InputError | Mismatch) -> None:
        if self.path_is_set:
            raise error
        self._use(self.verifier.reference)
        log.warning("Going on with the reference path, which is slower. %s", error)
