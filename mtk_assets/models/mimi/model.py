"""The fast path: the rows of a batch packed end to end with no padding, and encoded in blocks with carried state.

Each layer takes a pack: stretches of several sources, end to end, as (time, channels). A layer that looks back in time
keeps what it needs of the past in each source's state. So a source may be cut anywhere between frames, and packed with
any others, and still gives the result of one pass. No operation is made once for each stretch, since on a GPU the
launches would take longer than the work.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.checkpoints.tensors import read_tensors
from mtk_assets.core.devices import download, exact_inference, upload
from mtk_assets.kernels.plain import PLAIN, Kernel, best_codes, elu
from mtk_assets.models.mimi.config import (
    FRAME_SAMPLES,
    NORM_EPS,
    ROPE_BASE,
    STEPS_PER_FRAME,
    STRIDES,
    MimiConfig,
    Row,
    all_shapes,
    branches,
    encoder_shapes,
    read_config,
)
from mtk_assets.pipeline.encoded import Encoded, Pending, split_rows

# Frames at once, for the two stages at the highest rates and for all the rest. On a CPU the activations of those (6 MB
# for a second of audio) must stay in the cache, while the other weights are large and need many frames to pay for
# reading them. The stage between takes four of the small blocks. On a GPU the sizes only bound the memory.
BLOCK_FRAMES = {"cpu": (12, 400), "cuda": (750, 6000)}
DECODED_FRAMES = 50  # in each block of samples


class Weights(NamedTuple):
    tensors: dict[str, Tensor]  # a layer takes its own out, so that they are not held twice
    kernel: Kernel


class Stretch(NamedTuple):
    """One source's part of a pack."""

    past: dict[object, Tensor]  # the source's state, by layer. Its tensors are replaced, never changed.
    start: int  # in frames
    frames: int


def join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class CausalConv:
    """An optional ELU, then a convolution. Before a source's start come zeros, or copies of its first step."""

    def __init__(
        self, weights: Weights, name: str, dtype: torch.dtype, stride: int = 1, elu: bool = True, repeat: bool = False
    ) -> None:
        weight, bias = weights.tensors.pop(f"{name}.conv.weight"), weights.tensors.pop(f"{name}.conv.bias", None)
        self.conv = weights.kernel.conv1d(weight.to(dtype), None if bias is None else bias.to(dtype), stride)
        self.stride, self.history, self.elu, self.repeat = stride, weight.shape[2] - stride, elu, repeat

    def __call__(self, x: Tensor, pack: list[Stretch]) -> Tensor:
        history, end = self.history, self.history + len(x)
        padded = x.new_empty(end + 2 * history * (len(pack) - 1), x.shape[1])
        own = elu(x, padded[history:end]) if self.elu else padded[history:end].copy_(x)
        if not history:
            return self.conv(own)
        if len(pack) == 1:
            padded[:history] = pack[0].past.get(self, own[0] if self.repeat else 0)
            pack[0].past[self] = own[-history:].clone()
            return self.conv(padded)

        # A stretch's first outputs see the end of the stretch before it. So its first inputs come again at the end of
        # the pack, after their own history, and the outputs from there take the place of the wrong ones.
        bounds = np.cumsum([0, *(stretch.frames for stretch in pack)])
        bounds *= len(x) // bounds[-1]
        edges = np.stack([bounds[:-1], bounds[1:] - history])[..., None] + np.arange(history)
        heads, tails = F.embedding(upload(edges, x.device), own)
        blanks = heads[:, :1].repeat(1, history, 1) if self.repeat else torch.zeros_like(heads)
        pasts = torch.stack([stretch.past.get(self, blank) for stretch, blank in zip(pack, blanks, strict=True)])
        for stretch, tail in zip(pack, tails, strict=True):
            stretch.past[self] = tail
        padded[:history] = pasts[0]
        torch.cat([pasts[1:], heads[1:]], dim=1, out=padded[end:].view(len(pack) - 1, 2 * history, -1))
        y = self.conv(padded)
        starts = np.stack([bounds[1:-1], np.arange(end, len(padded), 2 * history)]) // self.stride
        wrong, right = upload((starts[..., None] + np.arange(history // self.stride)).reshape(2, -1), x.device)
        return y.index_copy_(0, wrong, y.index_select(0, right))[: len(x) // self.stride]


class Residual:
    def __init__(self, weights: Weights, name: str, dtype: torch.dtype) -> None:
        self.narrow, self.widen = (CausalConv(weights, f"{name}.block.{i}", dtype) for i in (1, 3))

    def __call__(self, x: Tensor, pack: list[Stretch]) -> Tensor:
        return self.widen(self.narrow(x, pack), pack).add_(x)


class Stage:
    """A residual block, then a convolution that lowers the rate and doubles the channels."""

    def __init__(self, weights: Weights, number: int, stride: int, dtype: torch.dtype) -> None:
        self.residual = Residual(weights, f"encoder.layers.{3 * number + 1}", dtype)
        self.down = CausalConv(weights, f"encoder.layers.{3 * number + 3}", dtype, stride)

    def __call__(self, x: Tensor, pack: list[Stretch]) -> Tensor:
        return self.down(self.residual(x, pack), pack)


class DecoderStage:
    """A transposed convolution that raises the rate and halves the channels, then a residual block."""

    def __init__(self, weights: Weights, number: int, stride: int) -> None:
        # It is a convolution of width 2, whose output channels are a stride's steps side by side.
        tensors, name = weights.tensors, f"decoder.layers.{3 * number + 2}"
        taps = tensors[f"{name}.conv.weight"].unflatten(2, (2, stride)).flip(2)  # (in, out, tap, step)
        tensors[f"{name}.conv.weight"] = taps.permute(3, 1, 0, 2).flatten(0, 1)
        tensors[f"{name}.conv.bias"] = tensors[f"{name}.conv.bias"].repeat(stride)
        self.up, self.stride = CausalConv(weights, name, torch.float32), stride
        self.residual = Residual(weights, f"decoder.layers.{3 * number + 3}", torch.float32)

    def __call__(self, x: Tensor, pack: list[Stretch]) -> Tensor:
        return self.residual(self.up(x, pack).reshape(len(x) * self.stride, -1), pack)


class WindowedAttention:
    """Attention for one pack, in which a step sees itself and the steps of its source just before it.

    The keys are laid out as each stretch's past, then its own. A step's keys are then one range.
    """

    def __init__(self, pack: list[Stretch], config: MimiConfig, device: torch.device, kernel: Kernel) -> None:
        self.pack, self.history = pack, config.sliding_window - 1
        positions, firsts, lasts, kept, taken = [], [], [], [], 0
        for stretch in pack:
            start, steps = stretch.start * STEPS_PER_FRAME, np.arange(stretch.frames * STEPS_PER_FRAME)
            own = taken + min(start, self.history) + steps
            positions.append(start + steps)
            firsts.append(np.maximum(taken, own - self.history))
            lasts.append(own)
            kept.append(np.arange(max(taken, own[-1] + 1 - self.history), own[-1] + 1))
            taken = own[-1] + 1
        self.steps, self.kept_counts = list(map(len, lasts)), list(map(len, kept))
        self.kept = upload(np.concatenate(kept), device)  # the keys that later steps will see
        self.attend = kernel.attention(np.concatenate(firsts), np.concatenate(lasts), device)
        # In float64: an hour in, float32 angles would move the latents by 5e-4.
        angles = np.concatenate(positions)[:, None] * ROPE_BASE ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        self.turns = upload(np.exp(1j * angles).astype(np.complex64), device)[:, None, None]

    def __call__(self, qkv: Tensor, layer: object) -> Tensor:
        """(steps, 3, heads, head width) to (steps, width). The pairs that RoPE turns are neighbours."""
        turned = qkv.float()
        torch.view_as_complex(turned[:, :2].unflatten(3, (-1, 2))).mul_(self.turns)
        qkv = turned.to(qkv.dtype)
        parts: list[Tensor] = []
        for stretch, own in zip(self.pack, qkv[:, 1:].contiguous().split(self.steps), strict=True):
            parts += [stretch.past[layer], own] if stretch.start else [own]
        kv = join(parts)
        for stretch, kept in zip(self.pack, kv.index_select(0, self.kept).split(self.kept_counts), strict=True):
            stretch.past[layer] = kept
        return self.attend(qkv[:, 0], kv)


class TransformerLayer:
    def __init__(self, weights: Weights, name: str, heads: int, dtype: torch.dtype) -> None:
        def take(part: str) -> Tensor:
            return weights.tensors.pop(f"{name}.{part}")

        def paired(weight: Tensor) -> Tensor:
            """RoPE turns a head's channel i with channel i + half. Side by side, they are a complex number."""
            return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)

        q, k, v, out = (take(f"self_attn.{part}_proj.weight") for part in "qkvo")
        matrices = torch.cat([paired(q), paired(k), v]), out, take("mlp.fc1.weight"), take("mlp.fc2.weight")
        self.heads = heads
        self.qkv, self.project, self.fc1, self.fc2 = (
            weights.kernel.linear(matrix.to(dtype), None) for matrix in matrices
        )
        self.attention_norm = take("input_layernorm.weight"), take("input_layernorm.bias"), NORM_EPS
        self.mlp_norm = take("post_attention_layernorm.weight"), take("post_attention_layernorm.bias"), NORM_EPS
        self.attention_scale, self.mlp_scale = take("self_attn_layer_scale.scale"), take("mlp_layer_scale.scale")

    def __call__(self, h: Tensor, attend: WindowedAttention) -> Tensor:
        """(steps, width), changed in place. It stays float32, since each layer adds only a little to it."""
        qkv = self.qkv(F.layer_norm(h, h.shape[1:], *self.attention_norm)).view(len(h), 3, self.heads, -1)
        h.addcmul_(self.project(attend(qkv, self)), self.attention_scale)
        wide = self.fc1(F.layer_norm(h, h.shape[1:], *self.mlp_norm))
        return h.addcmul_(self.fc2(torch.ops.aten.gelu_(wide)), self.mlp_scale)


def _codebook(tensors: dict[str, Tensor], name: str) -> Tensor:
    total, uses = (tensors.pop(f"{name}.codebook.{part}") for part in ("embed_sum", "cluster_usage"))
    return total / uses.clamp(min=1e-5)[:, None]


class ResidualQuantizer:
    """One branch, always in float32. Each codebook quantizes what those before it left over."""

    def __init__(self, weights: Weights, name: str, count: int) -> None:
        tensors, linear = weights.tensors, weights.kernel.linear
        self.project = linear(tensors.pop(f"{name}.input_proj.weight")[..., 0], None)
        self.codebooks = []
        for i in range(count):
            codes = _codebook(tensors, f"{name}.layers.{i}")
            # r·c - |c|²/2 is greatest for the nearest code
            self.codebooks.append((codes, linear(codes, codes.square().sum(1) / -2)))

    def __call__(self, latents: Tensor) -> Tensor:
        """(frames, width) to (frames, codebooks)."""
        residual, ids = self.project(latents), []
        for codes, score in self.codebooks:
            ids.append(best_codes(score(residual), latents))
            residual -= codes.index_select(0, ids[-1])
        return torch.stack(ids, dim=1)


Step = Callable[[Tensor, list[Stretch]], Tensor]


def in_blocks(step: Step, frames: int) -> Step:
    """The same step, run on at most `frames` frames at a time."""

    def run(x: Tensor, pack: list[Stretch]) -> Tensor:
        rate = len(x) // sum(stretch.frames for stretch in pack)
        return join([step(*block) for block in zip(x.split(frames * rate), _cut(pack, frames), strict=True)])

    return run


def _cut(pack: list[Stretch], size: int) -> Iterator[list[Stretch]]:
    block, room = [], size
    for past, start, frames in pack:
        while frames:
            taken = min(frames, room)
            block.append(Stretch(past, start, taken))
            start, frames, room = start + taken, frames - taken, room - taken
            if not room:
                yield block
                block, room = [], size
    if block:
        yield block


def _chain(*steps: Step) -> Step:
    def run(x: Tensor, pack: list[Stretch]) -> Tensor:
        for step in steps:
            x = step(x, pack)
        return x

    return run


class FastEncoder:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        codebooks: int,
        kernel: Kernel = PLAIN,
        part: str = "",
    ) -> None:
        self.config = config = read_config(folder, codebooks, part)
        self.device, self.kernel = device, kernel
        tensors = read_tensors(folder, encoder_shapes(config, codebooks), device, optional_prefix=part and f"{part}.")
        weights = Weights(tensors, kernel)
        # The first stage stays in float32: in bf16, it alone would move the latents of quiet speech by a quarter.
        first = CausalConv(weights, "encoder.layers.0", torch.float32, elu=False)
        stages = [Stage(weights, i, stride, dtype if i else torch.float32) for i, stride in enumerate(STRIDES)]
        last = CausalConv(weights, "encoder.layers.14", dtype)
        self.layers = [
            TransformerLayer(weights, f"encoder_transformer.layers.{i}", config.num_attention_heads, dtype)
            for i in range(config.num_hidden_layers)
        ]
        self.downsample = CausalConv(weights, "downsample", torch.float32, STEPS_PER_FRAME, elu=False, repeat=True)
        self.quantizers = [ResidualQuantizer(weights, name, count) for name, count in branches(codebooks).items()]

        early_frames, self.block_frames = BLOCK_FRAMES[device.type]
        early = in_blocks(_chain(first, *stages[:2]), early_frames)
        self.convolutions = _chain(in_blocks(_chain(early, stages[2]), 4 * early_frames), stages[3], last)

    def encode(self, batch: list[Row]) -> Sequence[Encoded]:
        """Each row's ids (frames, codebooks) and latents (frames, width), as one pass over its source gives them.

        A row goes on from the state that the row before it left. Out of order, it is encoded with its context.
        """
        spans = _spans(batch)
        pack, samples, sizes, owners = [], [], [], []
        for rows in spans:
            stretch, context = self._resume(rows[0])
            pack.append(stretch._replace(frames=stretch.frames + sum(row.frames for row in rows)))
            samples += [context, *(row.padded() for row in rows)]
            sizes += [stretch.frames, *(row.frames for row in rows)]
            owners += [None, *rows]
        with exact_inference():
            audio = upload(np.concatenate(samples), self.device)[:, None]
            latents = in_blocks(self._latents, self.block_frames)(audio, pack)
            ids = torch.cat([self._quantize(block) for block in latents.split(self.block_frames)]).int()
            arrays = download([ids, latents])
        # Only now, since a batch that runs out of memory is given again.
        for rows, stretch in zip(spans, pack, strict=True):
            rows[-1].carried[self] = rows[-1].start + rows[-1].frames, stretch.start + stretch.frames, stretch.past

        def results() -> list[Encoded]:
            by_row = dict(zip(owners, split_rows(arrays(), sizes), strict=True))
            return [by_row[row] for row in batch]

        return Pending(results)

    def _resume(self, row: Row) -> tuple[Stretch, np.ndarray]:
        """What comes before the row: a state to go on from, or else an empty one and the samples that fill it."""
        next_row, encoded, past = row.carried.get(self, (None, 0, {}))
        if next_row == row.start:
            return Stretch(dict(past), encoded, 0), row.context[:0]
        return Stretch({}, 0, len(row.context) // FRAME_SAMPLES), row.context

    def _latents(self, audio: Tensor, pack: list[Stretch]) -> Tensor:
        h, attend = (
            self.convolutions(audio, pack).float(),
            WindowedAttention(pack, self.config, self.device, self.kernel),
        )
        for layer in self.layers:
            h = layer(h, attend)
        return self.downsample(h, pack)

    def _quantize(self, latents: Tensor) -> Tensor:
        return torch.cat([quantizer(latents) for quantizer in self.quantizers], dim=1)


def _spans(batch: list[Row]) -> list[list[Row]]:
    """The batch as lists of consecutive rows of one source."""
    spans: list[list[Row]] = []
    awaited: dict[tuple[int, int], list[Row]] = {}  # each span, by the source and start of the row that would extend it
    for row in batch:
        if not (span := awaited.pop((id(row.carried), row.start), [])):
            spans.append(span)
        span.append(row)
        awaited[id(row.carried), row.start + row.frames] = span
    return spans


class FastDecoder:
    """The encoder's layers in the other order, always in float32."""

    def __init__(self, folder: Path, device: torch.device, kernel: Kernel = PLAIN) -> None:
        self.config = config = read_config(folder)
        self.device, self.kernel = device, kernel
        shapes = {name: shape for name, shape in all_shapes(config).items() if not name.startswith("encoder")}
        weights = Weights(tensors := read_tensors(folder, shapes, device), kernel)
        self.branches = [
            (
                [_codebook(tensors, f"{name}.layers.{i}") for i in range(count)],
                kernel.linear(tensors[f"{name}.output_proj.weight"][..., 0], None),
            )
            for name, count in branches(config.num_quantizers).items()
        ]
        self.upsample = tensors["upsample.conv.weight"]
        self.layers = [
            TransformerLayer(weights, f"decoder_transformer.layers.{i}", config.num_attention_heads, torch.float32)
            for i in range(config.num_hidden_layers)
        ]
        first = CausalConv(weights, "decoder.layers.0", torch.float32, elu=False)
        stages = [DecoderStage(weights, i, stride) for i, stride in enumerate(reversed(STRIDES))]
        late = _chain(*stages[2:], CausalConv(weights, "decoder.layers.14", torch.float32))
        self.convolutions = _chain(first, *stages[:2], in_blocks(late, BLOCK_FRAMES[device.type][0]))

    def decode(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """From ids (frames, any number of codebooks), blocks of float32 samples. Joined, they are one pass."""
        past: dict[object, Tensor] = {}
        for start in range(0, len(ids), DECODED_FRAMES):
            overlap = min(start, 1)  # the upsampling looks back one frame
            block = ids[start - overlap : start + DECODED_FRAMES]
            pack = [Stretch(past, start, len(block) - overlap)]
            with exact_inference():
                latents = self._latents(upload(block.T.astype(np.int64), self.device))
                steps = F.conv_transpose1d(
                    latents.T, self.upsample, None, STEPS_PER_FRAME, groups=self.config.upsample_groups
                )
                h = steps.T[overlap * STEPS_PER_FRAME : len(block) * STEPS_PER_FRAME].contiguous()
                attend = WindowedAttention(pack, self.config, self.device, self.kernel)
                for layer in self.layers:
                    h = layer(h, attend)
                samples = self.convolutions(h, pack)[:, 0]
            yield samples.cpu().numpy()

    def _latents(self, ids: Tensor) -> Tensor:
        """(codebooks, frames) to (frames, width). The first codebook is a branch of its own."""
        parts = []
        for (codebooks, project), own in zip(self.branches, (ids[:1], ids[1:]), strict=True):
            if codes := [F.embedding(row, codebook) for row, codebook in zip(own, codebooks, strict=False)]:
                parts.append(project(torch.stack(codes).sum(0)))
        return torch.stack(parts).sum(0)
