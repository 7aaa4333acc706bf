"""The reference encoder and decoder, on transformers' MimiModel.

Both run a few seconds at a time on transformers' own caches, since one pass would need 20 MB for each second.
Releases of transformers name arguments and nest modules differently, so arguments go by position, and modules are
found by the last part of their name or by their class.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import MimiConfig, MimiModel
from transformers.models.mimi.modeling_mimi import MimiConv1d, MimiDecoder
from transformers.utils import logging as transformers_logging

from mtk_assets.checkpoints.tensors import read_tensors
from mtk_assets.core.devices import exact_inference
from mtk_assets.errors import InputError, brief
from mtk_assets.models.mimi.config import (
    CODEBOOK_SIZE,
    FRAME_SAMPLES,
    STEP_SAMPLES,
    STEPS_PER_FRAME,
    Row,
    all_shapes,
    branches,
    encoder_shapes,
    read_config,
    read_settings,
)
from mtk_assets.pipeline.encoded import Encoded, margins

BLOCK_FRAMES = 50
DECODER_REACH = 8  # steps; the decoder's convolutions look back a little over 7


def load_model(folder: Path, device: torch.device, codebooks: int | None = None, part: str = "") -> Any:
    """mtk reads the tensors, since transformers would fill a missing one with random numbers.

    With `codebooks`, it reads only what encoding that many needs, and the rest are zeros.
    """
    sizes, path = read_config(folder, codebooks or 1, part), folder / "config.json"
    shapes = encoder_shapes(sizes, codebooks) if codebooks else all_shapes(sizes)
    tensors = read_tensors(folder, shapes, torch.device("cpu"), optional_prefix=part and f"{part}.")
    tensors |= {name: torch.zeros(shape) for name, shape in all_shapes(sizes).items() if name not in shapes}
    try:
        config = MimiConfig(**read_settings(folder, part))
    except StrictDataclassError as error:
        raise InputError(
            path, f"transformers refuses it: {brief(error).rstrip(':')}. Use a published config."
        ) from None
    showed_progress = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        model: Any = MimiModel.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
    finally:
        if showed_progress:
            transformers_logging.enable_progress_bar()
    return model.to(device).eval()


def part_of(model: nn.Module, name: str) -> nn.Module:
    return next(module for path, module in model.named_modules() if path.rpartition(".")[2] == name)


def _pad_to_stride(conv: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """transformers adds this padding in one pass, but not when it carries caches."""
    return nn.functional.pad(args[0], (0, -args[0].shape[2] % conv.conv.stride[0]), conv.pad_mode), *args[1:]


class ReferenceEncoder:
    """It keeps nothing between rows: each is encoded alone, after its context."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype, codebooks: int, part: str = "") -> None:
        self.device, self.dtype, self.codebooks = device, dtype, codebooks
        self.model = load_model(folder, device, codebooks, part)

    def encode(self, batch: list[Row]) -> list[Encoded]:
        return [self._encode(row) for row in batch]

    def encode_like_a_port(
        self, row: Row, dtype: torch.dtype, autocast: bool, window: bool, pad_layers: bool
    ) -> Encoded:
        """Encode a row as other implementations do, so that `mtk parity tokens` can reproduce their ids.

        The weights are cast to `dtype`, unless `autocast` applies it. Without `window`, a step attends to every step
        before it. With `pad_layers`, each layer pads its own input, as in transformers, and the samples are not padded.
        """
        model = self.model if autocast or dtype == torch.float32 else copy.deepcopy(self.model).to(dtype)
        config: Any = part_of(model, "encoder_transformer").config
        samples = np.concatenate([row.context, row.samples if pad_layers else row.padded()])
        with ExitStack() as changes:
            if not window:
                changes.callback(setattr, config, "sliding_window", config.sliding_window)
                config.sliding_window = len(samples)
            for module in model.modules():
                if isinstance(module, MimiConv1d):
                    changes.enter_context(module.register_forward_pre_hook(_pad_to_stride))
            return self._run(
                model, torch.from_numpy(samples).to(model.dtype), row.frames, dtype if autocast else torch.float32
            )

    def _encode(self, row: Row) -> Encoded:
        samples = torch.from_numpy(np.concatenate([row.context, row.padded()]))
        return self._run(self.model, samples, row.frames, self.dtype)

    def _run(self, model: Any, samples: Tensor, frames: int, autocast: torch.dtype) -> Encoded:
        """The last `frames` of the samples' frames."""
        ids: list[Tensor] = []
        latents: list[Tensor] = []
        caches = [None, None]  # of the attention and of the convolutions
        with (
            exact_inference(),
            torch.autocast(self.device.type, autocast, enabled=autocast != torch.float32),
            part_of(model, "downsample").register_forward_hook(lambda _, __, output: latents.append(output)),
        ):
            for block in samples.to(self.device)[None, None].split(BLOCK_FRAMES * FRAME_SAMPLES, dim=2):
                codes, *caches = model.encode(block, None, self.codebooks, *caches, True, return_dict=False)
                ids.append(codes)
        own_ids, own_latents = (torch.cat(parts, dim=2)[0, :, -frames:].T.contiguous() for parts in (ids, latents))
        return Encoded(own_ids.int().cpu().numpy(), own_latents.float().cpu().numpy())

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        """Each id's margin from the code that is nearest, given the ids before it in its branch. (frames, codebooks).

        After a near-tie, the rest of a branch quantizes another residual and rightly differs from `expected`.
        Following the given ids judges those too, so a wrong id cannot hide behind a near-tie.
        """
        result = np.zeros(ids.shape)
        frames, column = np.flatnonzero((ids != expected.ids).any(1)), 0
        for name, count in branches(self.codebooks).items():
            branch = self.model.get_submodule(name)
            whole = expected.latents[frames] @ _as_float64(branch.input_proj.weight[..., 0]).T
            residual = whole.copy()
            for layer in branch.layers[: count if len(frames) else 0]:
                codes, given = _as_float64(layer.codebook.embed), ids[frames, column]
                nearest = (np.square(codes).sum(1) - 2 * residual @ codes.T).argmin(1)
                result[frames, column] = margins(residual, nearest, given, codes, whole)
                residual -= codes[np.where((given >= 0) & (given < CODEBOOK_SIZE), given, nearest)]
                column += 1
        return result

    def own_distances(self, encoded: Encoded) -> np.ndarray:
        return self.distances(
            encoded._replace(ids=np.full_like(encoded.ids, -1)), encoded.ids
        )  # so no frame is skipped


def _as_float64(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class Decoder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.device, self.model = device, load_model(folder, device)
        self.upsample, self.transformer = part_of(self.model, "upsample"), part_of(self.model, "decoder_transformer")
        self.convolutions = next(module for module in self.model.modules() if isinstance(module, MimiDecoder))

    def decode(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """From ids (frames, any number of codebooks), blocks of float32 samples. Joined, they are one pass.

        MimiModel.decode carries no state for its convolutions, so here they are given their last inputs again.
        """
        cache, earlier = None, torch.empty(1, self.model.config.hidden_size, 0, device=self.device)
        for start in range(0, len(ids), BLOCK_FRAMES):
            overlap = min(start, 1)  # the upsampling looks back one frame
            codes = torch.from_numpy(ids[start - overlap : start + BLOCK_FRAMES].T.astype(np.int64)).to(self.device)
            with exact_inference():
                steps = self.upsample(self.model.quantizer.decode(codes[None]))[..., overlap * STEPS_PER_FRAME :]
                steps, cache = self.transformer(steps.mT, None, None, cache, True).to_tuple()
                steps = torch.cat([earlier, steps.mT], dim=2)
                samples = self.convolutions(steps)[0, 0, earlier.shape[2] * STEP_SAMPLES :]
                earlier = steps[..., -DECODER_REACH:]
            yield samples.cpu().numpy()
