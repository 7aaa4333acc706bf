"""The plain models, exported to ONNX and run by ONNX Runtime on a CPU, one item at a time."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from transformers import WhisperFeatureExtractor
from transformers.models.mimi.modeling_mimi import MimiEncoder

from mtk_assets.checkpoints.tensors import load_jit
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.stand_in import encoder
from mtk_assets.models.mimi import reference as mimi
from mtk_assets.models.mimi.config import FRAME_SAMPLES, Row, branches
from mtk_assets.models.whispervq.config import SAMPLE_RATE
from mtk_assets.models.whispervq.reference import ReferenceEncoder
from mtk_assets.pipeline.encoded import Encoded


def _export(module: nn.Module, inputs: dict[str, Tensor], path: Path, **dynamic_axes: list[int]) -> None:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        example, names = tuple(inputs.values()), list(inputs)
        torch.onnx.export(module.eval(), example, str(path), input_names=names, dynamic_axes=dynamic_axes, dynamo=False)


def _session(export: Callable[[Path], None]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, as by default, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class OnnxCosmos:
    """For chunks of the example's size."""

    def __init__(self, path: Path, example: np.ndarray) -> None:
        weights = load_jit(path, torch.device("cpu")).state_dict()
        network = encoder(len(weights["encoder.conv_in.0.conv3d.bias"])).bfloat16().float()  # rounds the wavelets
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        self.session = _session(partial(_export, network[:-1], {"video": torch.from_numpy(self._video(example))}))

    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        latents = (np.moveaxis(self.session.run(None, {"video": self._video(clip)})[0][0], 0, -1) for clip in batch)
        return [Encoded(fsq.quantize(z), z) for z in latents]

    @staticmethod
    def _video(clip: np.ndarray) -> np.ndarray:
        return (np.ascontiguousarray(np.moveaxis(clip, -1, 0), np.float32)[None] / 255 - 0.5) / 0.5


class _WhisperVQ(nn.Module):
    def __init__(self, reference: ReferenceEncoder) -> None:
        super().__init__()
        self.layers, self.hidden, codes = reference.layers, reference.hidden, reference.weights["codebook.weight"]
        self.codes, self.offsets = codes.T.contiguous(), codes.square().sum(1) / -2

    def forward(self, mel: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(mel, real)
        return (hidden @ self.codes + self.offsets).argmax(1).int(), hidden


class OnnxWhisperVQ:
    def __init__(self, reference: ReferenceEncoder) -> None:
        self.config = reference.config
        self.extractor = WhisperFeatureExtractor(feature_size=self.config.num_mel_bins)
        example = self._inputs(np.zeros(SAMPLE_RATE))
        self.session = _session(partial(_export, _WhisperVQ(reference), example, mel=[2], real=[0]))

    def encode(self, batch: list[np.ndarray]) -> list[Encoded]:
        feeds = ({name: given.numpy() for name, given in self._inputs(samples).items()} for samples in batch)
        return [Encoded(*self.session.run(None, feed)) for feed in feeds]

    def _inputs(self, samples: np.ndarray) -> dict[str, Any]:
        features = self.extractor(
            [samples],
            sampling_rate=SAMPLE_RATE,
            padding="longest",
            pad_to_multiple_of=self.config.samples_per_id,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return {"mel": features.input_features, "real": features.attention_mask[0, ::2].bool()}


class _Mimi(nn.Module):
    """transformers' layers. The search of a codebook is a matrix product, since cdist exports to a slow graph."""

    def __init__(self, reference: mimi.ReferenceEncoder) -> None:
        super().__init__()
        model, self.window = reference.model, reference.model.config.sliding_window
        self.convolutions = next(module for module in model.modules() if isinstance(module, MimiEncoder))
        self.transformer, self.downsample = (
            mimi.part_of(model, "encoder_transformer"),
            mimi.part_of(model, "downsample"),
        )
        self.branches = []
        for name, count in branches(reference.codebooks).items():
            branch = model.get_submodule(name)
            codebooks = [layer.codebook.embed.detach() for layer in branch.layers[:count]]
            searches = [(codes, codes.T.contiguous(), codes.square().sum(1) / -2) for codes in codebooks]
            self.branches.append((branch.input_proj.weight.detach()[..., 0].T.contiguous(), searches))

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        steps = self.convolutions(samples[None, None]).transpose(1, 2)
        positions = torch.arange(steps.shape[1])[None]
        lag = positions.T - positions
        mask = torch.where((lag >= 0) & (lag < self.window), 0.0, -torch.inf)[None, None]
        steps = self.transformer(steps, mask, positions, None, False)[0]
        latents, ids = self.downsample(steps.transpose(1, 2))[0].T, []
        for projection, searches in self.branches:
            residual = latents @ projection
            for codes, columns, offsets in searches:
                ids.append((residual @ columns + offsets).argmax(1))
                residual = residual - codes[ids[-1]]
        return torch.stack(ids, dim=1).int(), latents


def export_mimi(reference: mimi.ReferenceEncoder, path: Path) -> None:
    """A graph from `samples`, in whole frames at 24 kHz, to their ids and latents."""
    _export(_Mimi(reference), {"samples": torch.zeros(3 * FRAME_SAMPLES)}, path, samples=[0])


class OnnxMimi:
    def __init__(self, reference: mimi.ReferenceEncoder) -> None:
        self.session = _session(partial(export_mimi, reference))

    def encode(self, batch: list[Row]) -> list[Encoded]:
        return [Encoded(*self.session.run(None, {"samples": row.padded()})) for row in batch]
