"""The data module: Energon loaders for this rank, and the state from which they resume."""

import logging
import math
import sys
import warnings
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import torch.distributed as dist
from megatron import energon

from mtk_assets.dataset.format import STAND_IN_NOTICE
from mtk_assets.dataset.loading.batches import BatchFormat
from mtk_assets.dataset.loading.encoder import AVLMTaskEncoder
from mtk_assets.dataset.loading.exported import require_fit
from mtk_assets.dataset.loading.loaders import (
    STATE_VERSION,
    OnePass,
    Resumable,
    data_to_resume,
    open_loader,
    restore_loader,
)
from mtk_assets.dataset.loading.prepared import Prepared
from mtk_assets.dataset.raw.encoder import AVLMSampleConfig, RawEncoder
from mtk_assets.dataset.vocabulary import LossOn, Vocabulary
from mtk_assets.errors import InputError

if TYPE_CHECKING or find_spec("lightning"):
    from lightning.pytorch import LightningDataModule as Base
else:
    Base = object

log = logging.getLogger(__name__)

TRAINING_ONLY = {"batch_drop_last", "parallel_shard_iters", "repeat", "shuffle_over_epochs_multiplier"}
TRAINING_ONLY |= {"split_part", "virtual_epoch_length"}
ENERGON_OPTIONS = TRAINING_ONLY | {"dataset_config", "part_filter", "split_config", "subflavors"}


class AVLMDataModule(Base):
    """Batches from a token dataset, a raw-media dataset or a metadataset. docs/training.md describes the arguments."""

    def __init__(
        self,
        path: str | Path,
        tokenizer: Any = None,
        audio_processor: Any = None,
        image_processor: Any = None,
        seq_length: int = 2048,
        micro_batch_size: int = 1,
        global_batch_size: int = 1,
        num_workers: int = 1,
        num_val_workers: int | None = None,
        pin_memory: bool = True,
        shuffle_buffer_size: int = 100,
        max_samples_per_sequence: int | None = None,
        multimodal_sample_config: AVLMSampleConfig | None = None,
        task_encoder: energon.TaskEncoder | None = None,
        decoder_seq_length: int | None = None,
        packing_buffer_size: int | None = None,
        validation_task_encoder: energon.TaskEncoder | None = None,
        *,
        loss_on: LossOn = "all",
        batch_format: BatchFormat = "mtk",
        skip_bad_samples: bool = False,
        seed: int = 0,
        data_parallel_group: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.path, self.tokenizer = path, tokenizer
        self.audio_processor, self.image_processor = audio_processor, image_processor
        self.seq_length, self.decoder_seq_length = seq_length, decoder_seq_length
        self.micro_batch_size, self.global_batch_size = micro_batch_size, global_batch_size
        self.num_workers = num_workers
        self.num_val_workers = num_workers if num_val_workers is None else num_val_workers
        self.pin_memory, self.packing_buffer_size = pin_memory, packing_buffer_size
        self.shuffle_buffer_size, self.max_samples_per_sequence = shuffle_buffer_size, max_samples_per_sequence
        self.multimodal_sample_config = multimodal_sample_config or AVLMSampleConfig()
        self.loss_on, self.skip_bad_samples = loss_on, skip_bad_samples
        self.seed, self.data_parallel_group = seed, data_parallel_group
        self.batch_format, self.kwargs = batch_format, kwargs
        self._keys_in_batch = task_encoder is not None or batch_format != "transformers"
        self._prepared = Prepared(path)
        _check_arguments(self, self._prepared, default_encoder=task_encoder is None)
        _warn_of_unused(self, self._prepared, default_encoder=task_encoder is None)
        if any(info.stand_in for info in self._prepared.exports.values()):
            log.warning(STAND_IN_NOTICE)
        self.kwargs["auto_decode"] = False
        self.task_encoder = task_encoder or self._default_encoder()
        self.validation_task_encoder = validation_task_encoder or self.task_encoder
        self._train: Resumable | None = None
        self._val: OnePass | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Its `size` is the number of embeddings that a model needs."""
        return Vocabulary(self.tokenizer, self._prepared.spelling)

    def datasets_provider(self, worker_config: energon.WorkerConfig, split: str = "val") -> energon.SavableDataset:
        """Energon's dataset: endless and shuffled for "train", and one pass in order for any other split."""
        if split != "train":
            return self._one_pass(worker_config, split)
        shuffling = {name: getattr(self, name) for name in ("shuffle_buffer_size", "max_samples_per_sequence")}
        return self._dataset(energon.get_train_dataset, self.task_encoder, worker_config, self.kwargs | shuffling)

    def train_dataloader(self) -> Resumable:
        """It never ends. Its length is the batches that all ranks need for one pass, before packing or splitting."""
        if self._train is None:
            self._train = Resumable(*self._open_train(), self._keys_in_batch)
        return self._train

    def val_dataloader(self) -> OnePass:
        self._val = self._val or self.read_split("val")
        return self._val

    def test_dataloader(self) -> None:
        return None

    def read_split(self, split: str) -> OnePass:
        """This rank's share of any split, read as validation is."""
        if not any(size for size, _ in self._prepared.sizes(split, self.validation_task_encoder, self.kwargs)):
            warnings.warn(f"{self.path}: the {split} split is empty, so its loader yields nothing.", stacklevel=2)
            return OnePass(None)
        workers = self._worker_config(self.num_val_workers)
        return OnePass(lambda: open_loader(self._one_pass(workers, split), self.pin_memory), self._keys_in_batch)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this, and each gets the state of all."""
        train = self.train_dataloader()
        workers = train.loader.worker_config
        state = train.save_state()
        states = [state["dataloader_state"][workers.rank]] * workers.world_size
        if workers.world_size > 1:
            dist.all_gather_object(states, states[0], group=workers.data_parallel_group)
        return state | {"dataloader_state": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state. If `path` has since been exported again, go back to the version that was read."""
        trainer = getattr(self, "trainer", None)
        if trainer is not None and trainer.state.fn not in (None, "fit"):
            return  # Lightning restores it to validate too, which needs no place in the training data
        if trainer is not None:  # it does not see that this module resumes the loader
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        self._prepared = data_to_resume(state_dict, self._prepared, self._made_with())
        self._val = None
        if self._train is not None:
            self._train.restart(*self._open_train())
        train = self.train_dataloader()
        workers = train.loader.worker_config
        if isinstance(states := state_dict["dataloader_state"], dict) and workers.rank not in states:
            raise InputError("the saved loader state", f"is that of rank {min(states)}, not of rank {workers.rank}.")
        restore_loader(train.loader, states[workers.rank])
        train.batches = state_dict["consumed_samples"] // (self.micro_batch_size * workers.world_size)

    def _made_with(self) -> dict[str, Any]:
        """Everything except the data that decides which batch comes next."""
        names = "num_workers micro_batch_size seq_length shuffle_buffer_size max_samples_per_sequence".split()
        return {
            "world_size": self._worker_config(0).world_size,
            "energon_version": version("megatron-energon"),
            **{name: getattr(self, name) for name in (*names, "packing_buffer_size", "seed")},
            **({"batch_format": self.batch_format} if self.batch_format == "transformers" else {}),  # its cuts differ
            **{name: repr(value) for name, value in self.kwargs.items() if name not in ("auto_decode", "part_filter")},
        }

    def _default_encoder(self) -> AVLMTaskEncoder:
        raw = RawEncoder(self.vocabulary, self.image_processor, self.multimodal_sample_config, self.seq_length)
        shape, packed = (self.micro_batch_size, self.seq_length), bool(self.packing_buffer_size)
        encoder = AVLMTaskEncoder(self.vocabulary, raw, *shape, self.loss_on, packed, self.batch_format)
        if not self.skip_bad_samples and "split_config" not in self.kwargs:  # either may leave the long samples out
            with_text = {folder: info for folder, info in self._prepared.exports.items() if info.counts["with_text"]}
            splits = [self.kwargs.get("split_part", "train"), "val"]
            require_fit(with_text, splits, self.seq_length, encoder.unsplittable_length)
        return encoder

    def _worker_config(self, workers: int) -> energon.WorkerConfig:
        group, megatron = self.data_parallel_group, sys.modules.get("megatron.core.parallel_state")
        if group is None and megatron and megatron.is_initialized():
            group = megatron.get_data_parallel_group()
        config = energon.WorkerConfig.default_worker_config(workers, group)
        config.seed_offset = self.seed
        config.global_error_handler = _log_skipped if self.skip_bad_samples else energon.reraise_exception
        return config

    def _dataset(self, build: Any, encoder: Any, workers: energon.WorkerConfig, options: dict[str, Any]) -> Any:
        dataset = build(
            **options | self._prepared.arguments(encoder, options.get("dataset_config")),
            task_encoder=encoder,
            worker_config=workers,
            batch_size=self.micro_batch_size,
            packing_buffer_size=self.packing_buffer_size,
        )
        dataset.mtk_prepared = self._prepared  # a loader may outlive this module, and must still hold its versions
        return dataset

    def _one_pass(self, workers: energon.WorkerConfig, split: str) -> energon.SavableDataset:
        options = {name: value for name, value in self.kwargs.items() if name not in TRAINING_ONLY}
        options["split_part"] = split
        return self._dataset(energon.get_val_dataset, self.validation_task_encoder, workers, options)

    def _open_train(self) -> tuple[energon.SavableDataLoader, int, dict[str, Any]]:
        split, ranks = self.kwargs.get("split_part", "train"), self._worker_config(0).world_size
        sizes = self._prepared.sizes(split, self.task_encoder, self.kwargs)
        if not (epoch := sum(size * repetitions for size, repetitions in sizes)):
            raise InputError(self.path, f"has no samples in its {split} split.")
        if (least := min(size for size, _ in sizes)) < ranks:
            raise InputError(self.path, f"has {least} training samples, too few for {ranks} ranks.")
        if self.global_batch_size > 1 and self.global_batch_size % (self.micro_batch_size * ranks):
            cause = f"is not a multiple of micro_batch_size {self.micro_batch_size} times {ranks} ranks."
            raise InputError(f"global_batch_size {self.global_batch_size}", cause)
        if (workers := min(self.num_workers, least // ranks)) < self.num_workers:
            cause = f"has only {least} training samples, so each rank uses {workers} workers"
            warnings.warn(f"{self.path}: {cause}, not {self.num_workers}.", stacklevel=3)
        loader = open_loader(self.datasets_provider(self._worker_config(workers), "train"), self.pin_memory)
        # The same on every rank, or their epochs would end at different steps.
        length = self.kwargs.get("virtual_epoch_length") or math.ceil(epoch / (self.micro_batch_size * ranks))
        facts = {
            "format_version": STATE_VERSION,
            "dataset_digest": self._prepared.digest,
            "dataset_versions": dict(self._prepared.versions),
            "made_with": self._made_with(),
        }
        return loader, length, facts


def _check_arguments(module: AVLMDataModule, prepared: Prepared, default_encoder: bool) -> None:
    if unknown := set(module.kwargs) - ENERGON_OPTIONS - {"auto_decode"}:
        raise InputError(min(unknown), f"is no argument. Those for Energon are {', '.join(sorted(ENERGON_OPTIONS))}.")
    least = dict.fromkeys(["seq_length", "micro_batch_size", "global_batch_size", "packing_buffer_size"], 1)
    least |= {"max_samples_per_sequence": 1, "num_workers": 0, "num_val_workers": 0}
    for name, bound in least.items():
        if (value := getattr(module, name)) is not None and value < bound:
            raise InputError(name, f"is {value}, but must be at least {bound}.")
    for name, choices in (("loss_on", get_args(LossOn)), ("batch_format", get_args(BatchFormat))):
        if (value := getattr(module, name)) not in choices:
            raise InputError(name, f"is {value!r}, but must be one of {', '.join(choices)}.")
    if default_encoder and prepared.raw and module.batch_format == "transformers":
        raise InputError("batch_format", 'is "transformers", which has no place for raw media. Give a token dataset.')
    if not isinstance(module.multimodal_sample_config, AVLMSampleConfig):
        raise InputError("multimodal_sample_config", "must be a mtk_assets.dataset.AVLMSampleConfig.")
    if default_encoder and module.packing_buffer_size and module.micro_batch_size > 1:
        raise InputError("packing_buffer_size", "needs micro_batch_size=1. Raise seq_length for a larger batch.")


def _warn_of_unused(module: AVLMDataModule, prepared: Prepared, default_encoder: bool) -> None:
    given = {
        "audio_processor": module.audio_processor is not None,
        "decoder_seq_length": module.decoder_seq_length is not None,
        "auto_decode": bool(module.kwargs.get("auto_decode")),
        "image_processor": module.image_processor is not None,
        "multimodal_sample_config": module.multimodal_sample_config != AVLMSampleConfig(),
        "loss_on": module.loss_on != "all",
        "batch_format": module.batch_format != "mtk",
        "tokenizer": module.tokenizer is not None,
        "seq_length": module.seq_length != 2048,
    }
    reasons = {} if default_encoder else dict.fromkeys(given, "with a task_encoder of your own")
    if default_encoder and not prepared.raw:
        for name in ("dataset_config", "part_filter"):
            given[name], reasons[name] = name in module.kwargs, "on a token dataset, with the default task_encoder"
    reasons |= dict.fromkeys(["audio_processor", "decoder_seq_length", "auto_decode"], "in AVLMDataModule")
    if not prepared.raw:
        reasons |= dict.fromkeys(["image_processor", "multimodal_sample_config"], "on a token dataset")
    if not prepared.exports:
        reasons["loss_on"] = "on a raw-media dataset"
    for name, reason in reasons.items():
        if given[name]:
            warnings.warn(f"{name} has no effect {reason}.", stacklevel=3)
    has_text = prepared.raw or any(info.counts["with_text"] for info in prepared.exports.values())
    if default_encoder and module.loss_on == "text" and not has_text:
        raise InputError(module.path, 'has no sample with a text, but loss_on is "text".')


def _log_skipped(error: Exception, *_: Any) -> None:
    log.warning("Skipped %s", error)
