"""Compare a sample of a run's real batches with the reference path."""

import time

import numpy as np

from mtk_assets.encoded import Encoded
from mtk_assets.errors import WAY_ROUND, Mismatch
from mtk_assets.tables.tokenizer import Tokenizer

EARLY_ITEMS = 3
TIME_SHARE = 0.03  # of the run, for the checks between the early ones and the last


class Check:
    """Takes the first items of a run, its first batch of mixed shapes, its last batch, and more as time allows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.began = time.perf_counter()
        self.seen_mixed = False
        self.turn = 0

    def consider(self, names: list[str], batch: list[np.ndarray], results: list[Encoded], last: bool) -> None:
        tokenizer = self.tokenizer
        if tokenizer.is_reference:
            return
        by_size = sorted(range(len(batch)), key=lambda i: batch[i].size)
        mixed = len({data.shape for data in batch}) > 1
        if tokenizer.agreement.items < EARLY_ITEMS or (mixed and not self.seen_mixed):
            # Padding faults show in the shortest item, and position faults in the longest.
            chosen = {by_size[0], by_size[len(batch) // 2], by_size[-1]}
            self.seen_mixed |= mixed
        elif last or tokenizer.check_seconds < TIME_SHARE * (time.perf_counter() - self.began):
            self.turn += 1
            chosen = {by_size[self.turn % len(batch)]}
        else:
            return

        began = time.perf_counter()
        for i in sorted(chosen):
            (expected,) = tokenizer.encode([batch[i]], on_reference=True)
            tokenizer.agreement += tokenizer.compare(expected, results[i])
            if fault := tokenizer.gate.fault(tokenizer.agreement):
                advice = [WAY_ROUND] if tokenizer.path == "fast" else []
                advice += ["fp32 is exact."] if tokenizer.gpu.precision != "fp32" else []
                raise Mismatch(
                    f"{names[i]}: the {tokenizer.path} path in {tokenizer.gpu.precision} does not match the "
                    f"reference: {fault}, with {tokenizer.agreement}. Nothing was published. {' '.join(advice)}"
                )
        tokenizer.check_seconds += time.perf_counter() - began
