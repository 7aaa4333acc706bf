"""Thin wrappers of Energon's loader, and the state from which one resumes, in a form that a checkpoint can hold.

They are not DataLoaders: Lightning would stop a DataLoader's workers after `fit`, and asking for its state would hang.
"""

import dataclasses
import io
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.energon import SavableDataLoader, SavableDataset, get_savable_loader

from mtk_assets.dataset.loading.encoder import PIECE_MARK
from mtk_assets.dataset.loading.prepared import Prepared
from mtk_assets.errors import InputError, brief

STATE_VERSION = 1
AFRESH = 'To start the data afresh, leave its state out. In a Lightning checkpoint that is the key "AVLMDataModule".'


def open_loader(dataset: SavableDataset, pin_memory: bool) -> SavableDataLoader:
    # Energon's watchdog leaves a thread behind after each pass, and with no workers it would freeze the trainer's heap.
    collect = {} if dataset.worker_config.num_workers else {"gc_collect_every_n_steps": 0}
    loader = get_savable_loader(dataset, watchdog_timeout_seconds=None, **collect)
    loader.pin_memory = pin_memory and torch.cuda.is_available()
    return loader


class Loader:
    split_samples = 0  # how many of those yielded on this rank were longer than seq_length
    keys_in_batch = True  # or else they are taken out, for a model that is given the whole batch

    def _prepare(self, batch: Any) -> None:
        """Count its split samples, and take out its keys if they are not wanted."""
        keys = batch.get("__keys__", ()) if isinstance(batch, dict) else ()
        if count := sum(str(key).endswith(f"{PIECE_MARK}2") for key in keys):
            if not self.split_samples:
                cause = "Samples over seq_length are split between frames. The loader's split_samples counts them."
                warnings.warn(cause, stacklevel=3)
            self.split_samples += count
        if keys and not self.keys_in_batch:
            del batch["__keys__"]


class OnePass(Loader):
    """Each sample once, in order, from the start every time.

    It has no length: splitting and packing change the number of batches, and Lightning would stop at a wrong one.
    """

    def __init__(self, start: Callable[[], SavableDataLoader] | None, keys_in_batch: bool = True) -> None:
        self._start, self.keys_in_batch = start, keys_in_batch
        self._current_pass: Iterator[Any] = iter(())

    def __next__(self) -> Any:
        """Starts again after the last batch, since Megatron asks one iterator for every evaluation."""
        try:
            return next(self._current_pass)
        except StopIteration:
            self._current_pass = iter(self)
            return next(self._current_pass)

    def __iter__(self) -> Iterator[Any]:
        self.split_samples = 0
        if self._start:
            with closing(iter(self._start())) as batches:
                for batch in batches:
                    self._prepare(batch)
                    yield batch


class Resumable(Loader):
    """The training loader. It has a length, or Lightning would read one batch ahead and a resume would skip that."""

    def __init__(self, loader: SavableDataLoader, length: int, facts: dict[str, Any], keys_in_batch: bool) -> None:
        self._stop: weakref.finalize | None = None
        self.keys_in_batch = keys_in_batch
        self.restart(loader, length, facts)

    def restart(self, loader: SavableDataLoader, length: int, facts: dict[str, Any]) -> None:
        """`facts` go into each saved state."""
        if self._stop:
            self._stop()
        self.loader, self.length, self.facts, self.batches = loader, length, facts, 0
        self._running: Generator[Any, None, None] | None = None

    def save_state(self) -> dict[str, Any]:
        """This rank's state, for `AVLMDataModule.load_state_dict` on the same rank. No other rank has to call it."""
        workers = self.loader.worker_config
        consumed = self.batches * self.facts["made_with"]["micro_batch_size"] * workers.world_size
        return self.facts | {"dataloader_state": {workers.rank: save_loader(self.loader)}, "consumed_samples": consumed}

    def __next__(self) -> Any:
        return next(iter(self))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        # Lightning stops at an epoch's length, without reaching its end. The next epoch would then be empty.
        before = self.batches
        yield from self._rest_of_epoch()
        if self.batches == before:
            yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Iterator[Any]:
        while True:
            if self._running is None:
                self._running = iter(self.loader)
                # Left to the garbage collector, its queues would close first, and each worker take 5 s to stop.
                self._stop = weakref.finalize(self, self._running.close)
            try:
                batch = next(self._running)
            except StopIteration:
                self._running = None
                return
            self.batches += 1
            self._prepare(batch)
            yield batch


def save_loader(loader: SavableDataLoader) -> torch.Tensor:
    """The loader's state as bytes, since `torch.load` with `weights_only` refuses Energon's classes."""
    _Pickler(buffer := io.BytesIO(), protocol=4).dump(loader.save_state_rank())
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def restore_loader(loader: SavableDataLoader, saved: torch.Tensor) -> None:
    try:
        state = _Unpickler(io.BytesIO(saved.cpu().numpy().tobytes())).load()
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise InputError("the saved loader state", f"cannot be read: {brief(error)}.") from None
    loader.restore_state_rank(state)
    if state and loader.num_workers:
        # Energon forgets the batches that a worker is to skip, so a state saved before it yields would repeat them.
        loader._worker_sample_counters = [
            (worker.state.sample_index if worker.state else 0) + worker.offset - 1 for worker in state.worker_states
        ]


def data_to_resume(saved: Mapping[str, Any], prepared: Prepared, now: Mapping[str, Any]) -> Prepared:
    """The versions that a state was saved with. Raises unless they exist, and the loader is set up as it was."""

    def refuse(cause: str) -> InputError:
        return InputError(prepared.given, f"cannot resume exactly, because {cause}. {AFRESH}")

    if saved.get("format_version") != STATE_VERSION:
        raise refuse("the state was not saved by this version of AVLMDataModule")
    then = saved["made_with"]
    if changed := [name for name in {**now, **then} if then.get(name) != now.get(name)]:
        raise refuse("; ".join(f"{name} was {then.get(name)} and is {now.get(name)}" for name in changed))
    if saved["dataset_digest"] == prepared.digest:
        return prepared

    pins = {link: folder for link, folder in saved["dataset_versions"].items() if Path(folder).exists()}
    earlier, folders = Prepared(prepared.given, pins), ", ".join(saved["dataset_versions"].values())
    if saved["dataset_digest"] != earlier.digest:
        raise refuse(f"it is not the data that the state was saved with, which was in {folders}")
    if earlier.spelling != prepared.spelling:
        raise refuse(f"it now has other tokens. Give the earlier version, {folders}")
    warnings.warn(f"{prepared.given} has changed. Resuming on the version that the state was saved with.", stacklevel=3)
    return earlier


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> np.ndarray | None:
        return value.numpy() if isinstance(value, torch.Tensor) else None  # torch's own way nests a second pickle


class _Unpickler(pickle.Unpickler):
    """Builds only Energon's records and NumPy's arrays, so a checkpoint cannot run code."""

    def persistent_load(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype", "scalar") and found:
            return found
        is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, dict))
        if is_record and found.__module__.startswith("megatron.energon.") and name.endswith(("State", "Checkpoint")):
            return found
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a loader's state")
