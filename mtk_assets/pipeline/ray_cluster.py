"""Workers on a running Ray cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from mtk_assets.pipeline.workers import Slot


class _Runner:
    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


class _Actor:
    def __init__(self, node: str, **resources: int) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        where = NodeAffinitySchedulingStrategy(node, soft=True)  # anywhere, once that node is gone
        self.handle: Any = ray.remote(_Runner).options(scheduling_strategy=where, **resources).remote()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future:
        return self.handle.call.remote(function, *args).future()

    def stop(self) -> None:
        import ray

        ray.kill(self.handle)


@contextmanager
def ray_slots(address: str, device: str) -> Iterator[Sequence[Slot]]:
    """One for each GPU, or else for each node. Raises OSError if the cluster cannot be used."""
    try:
        import ray
    except ImportError:
        raise OSError("Ray is not installed. Install mtk's ray extra: pip install '.[ray]'") from None
    try:
        if ours := not ray.is_initialized():
            ray.init(address, logging_level=logging.ERROR)
    except ValueError as error:
        raise OSError(str(error)) from None
    try:
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        gpus = [
            Slot("cuda", int(has.get("CPU", 0) // has["GPU"]), partial(_Actor, node, num_gpus=1, num_cpus=0))
            for node, has in nodes.items()
            for _ in range(int(has.get("GPU", 0)))
        ]
        whole_nodes = [
            Slot("cpu", cpus, partial(_Actor, node, num_cpus=cpus))
            for node, has in nodes.items()
            if (cpus := int(has.get("CPU", 0)))
        ]
        if not (slots := whole_nodes if device == "cpu" or (device == "auto" and not gpus) else gpus):
            raise OSError(f"the cluster has no node for the device {device!r}")
        yield slots
    finally:
        if ours:
            ray.shutdown()
