"""Make values in threads while the caller works on earlier ones."""

import threading
from collections.abc import Generator
from contextlib import closing, suppress
from queue import Empty, Queue
from typing import Any, TypeVar

T = TypeVar("T")


def prefetch(*generators: Generator[T, None, None]) -> Generator[T, None, None]:
    """The values of all, as they come. Each runs in a thread of its own, and at most two values ahead."""
    queue: Queue[tuple[bool, Any]] = Queue(len(generators))
    stopped = threading.Event()

    def run(generator: Generator[T, None, None]) -> None:
        fault = None
        try:
            with closing(generator):
                for value in generator:
                    if stopped.is_set():
                        return
                    queue.put((True, value))
        except BaseException as error:
            fault = error
        if not stopped.is_set():
            queue.put((False, fault))

    threads = [threading.Thread(target=run, args=[generator], daemon=True) for generator in generators]
    for thread in threads:
        thread.start()
    try:
        for _ in threads:
            while (message := queue.get())[0]:
                yield message[1]
            if message[1]:
                raise message[1]
    finally:
        stopped.set()
        with suppress(Empty):
            while True:  # make room for each thread's last value
                queue.get_nowait()
        for thread in threads:
            thread.join(1)  # one that waits for a hung decoder is left to its timeout
