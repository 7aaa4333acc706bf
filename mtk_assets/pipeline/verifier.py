"""Compare a sample of a run's real batches with the reference path."""

import time

import numpy as np

from mtk_assets.errors import WORKAROUND, Mismatch
from mtk_assets.pipeline.encoded import Encoded
from mtk_assets.pipeline.model import Tokenizer

EARLY_ITEMS, EARLY_SECONDS = 3, 6  # whichever comes first: on a small CPU, one long item can take longer
TIME_SHARE = 0.02  # of the run, up to which further batches are sampled


class Check:
    """Takes the first items of a run, its first batch of mixed shapes, its last batch, and more as time allows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.began = time.perf_counter()
        self.seconds = 0.0  # spent on the reference path, loading it included
        self.comparing = self.dearest = 0.0  # without loading it: in all, and for one item
        self.seen_mixed = False
        self.turn = 0

    def consider(self, names: list[str], batch: list[np.ndarray], results: list[Encoded], last: bool) -> None:
        if self.tokenizer.is_reference:
            return
        by_size = sorted(range(len(batch)), key=lambda i: batch[i].size)
        first_mixed = not self.seen_mixed and len({data.shape for data in batch}) > 1
        self.seen_mixed |= first_mixed
        self.turn += 1
        # Padding faults show in the shortest item, and position faults in the longest.
        if self._is_early() or first_mixed:
            chosen = list(dict.fromkeys([by_size[0], by_size[-1], by_size[len(batch) // 2]]))
        elif last or self.comparing + self.dearest < TIME_SHARE * (time.perf_counter() - self.began):
            chosen = [by_size[self.turn % len(batch)]]
        else:
            return
        for i in chosen:
            self._compare(names[i], batch[i], results[i])
            if self.comparing >= EARLY_SECONDS:
                break

    def _is_early(self) -> bool:
        return self.tokenizer.agreement.items < EARLY_ITEMS and self.comparing < EARLY_SECONDS

    def _compare(self, name: str, data: np.ndarray, result: Encoded) -> None:
        tokenizer, began = self.tokenizer, time.perf_counter()
        path, precision = tokenizer.settings.path, tokenizer.gpu.precision
        _ = tokenizer.reference
        loaded = time.perf_counter()
        (expected,) = tokenizer.encode([data], on_reference=True)
        tokenizer.agreement += tokenizer.compare(expected, result)
        if fault := tokenizer.gate.fault(tokenizer.agreement):
            advice = [WORKAROUND] if path == "fast" else []
            advice += ["fp32 is exact."] if precision != "fp32" else []
            raise Mismatch(
                f"{name}: the {path} path in {precision} does not match the reference: {fault}, "
                f"with {tokenizer.agreement}. Nothing was published. {' '.join(advice)}"
            )
        ended = time.perf_counter()
        self.seconds += ended - began
        self.comparing, self.dearest = self.comparing + ended - loaded, max(self.dearest, ended - loaded)
