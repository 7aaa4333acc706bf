"""The reference path: the graph in the checkpoint's own files, one item at a time.

It asks nothing of the graph's layout or names, so it runs files that the fast path refuses.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from mtk_assets.checkpoints.tensors import load_jit
from mtk_assets.core.devices import exact_inference
from mtk_assets.errors import InputError
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.ids import grid_of
from mtk_assets.pipeline.encoded import Encoded

_SCALAR_TYPES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}  # as graphs number them
_CONVOLUTIONS = {"aten::_convolution", "aten::_convolution_mode", "aten::conv3d", "aten::convolution"}


class _Traced:
    """A traced file, moved to another precision and device.

    A trace holds both as constants, out of reach of `.to`. It also holds each convolution's `allow_tf32`, out of
    reach of torch's switches.
    """

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "cpu" and dtype != torch.float32:
            cause = "runs in 16 bits only on CUDA, as torch has no such pooling on a CPU. Use fp32 or the fast path."
            raise InputError("the Cosmos reference path", cause)
        self.path, self.device, self.dtype = path, device, dtype
        self.module: Any = load_jit(path, device)
        if dtype != torch.bfloat16:
            self.module.to(dtype)
        with exact_inference():  # inlining would write a caller's autocast into the graph
            self.graph: Any = self.module.inlined_graph
        for node in list(self.graph.nodes()):
            if node.kind().startswith("aten::") and node.schema() != "(no schema)":
                self._move(node)

    def _move(self, node: Any) -> None:
        for place, argument in enumerate(torch._C.parse_schema(node.schema()).arguments[: node.inputsSize()]):
            value = node.inputsAt(place).toIValue()
            if argument.name == "dtype" and value == _SCALAR_TYPES[torch.bfloat16]:
                constant = self.graph.insertConstant(_SCALAR_TYPES[self.dtype])
            elif isinstance(value, torch.device) and value.type == "cuda":
                constant = self.graph.insertConstant(self.device)
            elif argument.name == "allow_tf32" and self.dtype == torch.float32:
                constant = self.graph.insertConstant(False)
            else:
                continue
            constant.node().moveBefore(node)
            node.replaceInput(place, constant)

    def function(self, *extra_outputs: Any) -> Any:
        """The graph as a function of one tensor, which returns (its own result, *extra_outputs)."""
        outputs = [*self.graph.outputs(), *extra_outputs]
        self.graph.eraseOutput(0)
        for output in outputs:
            self.graph.registerOutput(output)
        self.graph.makeMultiOutputIntoTuple()
        compiled, module = torch._C._create_function_from_graph(self.path.stem, self.graph), self.module._c

        def run(x: torch.Tensor) -> Any:
            # The optimizer fuses operators once it has seen a few calls, so results would depend on their order.
            with exact_inference(), torch.jit.optimized_execution(False):
                return compiled(module, x)

        return run


class ReferenceEncoder(_Traced):
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(path, device, dtype)
        convolutions = [node for node in self.graph.nodes() if node.kind() in _CONVOLUTIONS]
        if not convolutions or not isinstance(next(self.graph.outputs()).type(), torch.TupleType):
            raise InputError(path, "is not a Cosmos encoder. Give the encoder.jit of DV8x16x16.")
        self.run = self.function(convolutions[-1].output())  # the last convolution gives the latents

    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        return [self._encode(frames) for frames in batch]

    def distances(self, expected: Encoded, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == expected.ids, 0, fsq.distances(expected.latents, ids))

    def _encode(self, frames: np.ndarray) -> Encoded:  # uint8 (time, height, width, 3)
        grid = grid_of(*frames.shape[:3])
        video = (torch.tensor(frames).permute(3, 0, 1, 2).contiguous().float() / 255 - 0.5) / 0.5
        (ids, *_), latents = self.run(video[None].to(self.device, self.dtype))
        if ids.is_floating_point() or ids.shape != (1, *grid) or latents.shape != (1, 6, *grid):
            cause = f"gave {tuple(ids.shape[1:])} values where DV8x16x16 gives {grid} ids. Use that checkpoint."
            raise InputError(self.path, cause)
        return Encoded(ids[0].int().cpu().numpy(), latents[0].permute(1, 2, 3, 0).float().cpu().numpy())


class ReferenceDecoder(_Traced):
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(path, device, dtype)
        if not isinstance(next(self.graph.outputs()).type(), torch.TensorType):
            raise InputError(path, "is not a Cosmos decoder. Give the decoder.jit of DV8x16x16.")
        self.run = self.function()

    def decode(self, ids: np.ndarray) -> np.ndarray:
        """(steps, rows, columns) to float32 (time, height, width, 3), with black at -1 and white at 1."""
        (video,) = self.run(torch.tensor(ids, device=self.device)[None])
        return video[0].permute(1, 2, 3, 0).float().cpu().numpy()
