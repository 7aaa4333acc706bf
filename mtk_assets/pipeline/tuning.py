"""Find the batch size and the number of CPU workers by timing a run's real batches."""

import contextlib
import logging
import resource
import sys
import timeit
from collections.abc import Callable

from mtk_assets.core.digests import digest_of, user_cache
from mtk_assets.core.machine import usable_memory
from mtk_assets.core.store import Store

log = logging.getLogger(__name__)
FIRST = {"cpu": 1, "cuda": 4}
LARGEST = 64
TRIALS = 4  # batches of each size. The best counts, since the first also warms the device up.
GAIN = 1.1  # the speed-up that is worth doubling the size for
WORKERS_GAIN = 1.25  # likewise for the workers. It is higher, since a timed one has the caches to itself.
FEWEST_THREADS = 2  # for a worker


class Remembered:
    """What a probe found, kept in the user's cache. A cache that cannot be used is ignored."""

    def __init__(self, topic: str, key: object) -> None:
        self.store, self.name = Store(user_cache()), f"{topic}/{digest_of(key)[:32]}"

    def read(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return self.store.read(self.name).decode()
        return ""

    def write(self, value: object) -> None:
        with contextlib.suppress(OSError):
            self.store.write(self.name, str(value).encode())


class BatchSize:
    """With none given, it doubles the size while that pays, and remembers the best under `key`."""

    def __init__(self, given: int | None, kind: str, key: object) -> None:
        self.remembered = Remembered("batch-sizes", key)
        with contextlib.suppress(ValueError):
            given = given or int(self.remembered.read())
        self.size: float = given or FIRST[kind]
        self.probing = not given
        self._rates: list[float] = []
        self._to_beat = 0.0

    def record(self, size: float, rate: float) -> None:
        """A full batch, which was made up when the size was `size`, ran at this rate."""
        if not self.probing or size != self.size:
            return
        self._rates.append(rate)
        if len(self._rates) < TRIALS:
            return
        best, self._rates = max(self._rates), []
        if best < self._to_beat:
            self._settle(self.size / 2)
        elif self.size == LARGEST:
            self._settle(self.size)
        else:
            self.size, self._to_beat = self.size * 2, best * GAIN

    def halve(self, load: float) -> None:
        """A batch of this load did not fit. That is not remembered, since another job may have had the memory."""
        self.probing = False
        if load / 2 < self.size:
            self.size = load / 2
            log.warning("Memory ran out. Going on with batches of %g.", self.size)

    def _settle(self, size: float) -> None:
        self.size, self.probing = size, False
        log.info("Batches of %g are the fastest here.", size)
        self.remembered.write(int(size))


def fastest_workers(encode: Callable[[], object], cpus: int) -> int:
    """How many workers should share the cores. One operation spread over many threads leaves most of them waiting.

    `encode` runs a real batch. The workers, each as large as this process has been, may take half the memory.
    """
    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    threads = torch.get_num_threads()
    cores = min(cpus, threads)
    most = min(cores // FEWEST_THREADS, usable_memory() // 2 // peak)
    if most < 2:
        return 1

    def rate(workers: int) -> float:
        torch.set_num_threads(cores // workers)
        return workers / min(timeit.repeat(encode, number=1, repeat=2))

    try:
        workers, best = 1, rate(1)
        while 2 * workers <= most and (doubled := rate(2 * workers)) >= WORKERS_GAIN * best:
            workers, best = 2 * workers, doubled
    finally:
        torch.set_num_threads(threads)
    return workers
