"""The plain models, exported to ONNX and run by ONNX Runtime on a CPU, one item at a time."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from transformers import WhisperFeatureExtractor

from mtk_assets.checkpoints.tensors import load_jit
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.stand_in import encoder
from mtk_assets.models.whispervq.config import SAMPLE_RATE
from mtk_assets.models.whispervq.reference import ReferenceEncoder
from mtk_assets.pipeline.encoded import Encoded


def _exported(module: nn.Module, inputs: dict[str, Tensor], **dynamic_axes: list[int]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, as by default, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():
        path, example = f"{folder}/model.onnx", tuple(inputs.values())
        torch.onnx.export(module.eval(), example, path, input_names=[*inputs], dynamic_axes=dynamic_axes, dynamo=False)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class OnnxCosmos:
    """For chunks of the example's size."""

    def __init__(self, path: Path, example: np.ndarray) -> None:
        weights = load_jit(path, torch.device("cpu")).state_dict()
        network = encoder(len(weights["encoder.conv_in.0.conv3d.bias"])).bfloat16().float()  # rounds the wavelets
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        self.session = _exported(network[:-1], {"video": torch.from_numpy(self._video(example))})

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
        self.session = _exported(_WhisperVQ(reference), self._inputs(np.zeros(SAMPLE_RATE)), mel=[2], real=[0])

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
