"""Time each model's fast path against its peers, and print a Markdown table.

Times run from arrays in host memory to ids in host memory. The contenders take turns, so all are in memory at once.
This needs only what the models need, so it runs on a GPU node with no Dagster or PyAV.
"""

import statistics
import tempfile
import time
import wave
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from mtk_assets.core.devices import DTYPES, describe_device
from mtk_assets.kernels.plain import PLAIN
from mtk_assets.kernels.probe import kernel_speeds, load_kernel
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos import model as cosmos
from mtk_assets.models.cosmos import reference as cosmos_reference
from mtk_assets.models.cosmos import stand_in as cosmos_stand_in
from mtk_assets.models.mimi import model as mimi
from mtk_assets.models.mimi import reference as mimi_reference
from mtk_assets.models.mimi import stand_in as mimi_stand_in
from mtk_assets.models.mimi.config import CPU_LAYER, MimiConfig, Row
from mtk_assets.models.mimi.config import SAMPLE_RATE as MIMI_RATE
from mtk_assets.models.whispervq import model as whispervq
from mtk_assets.models.whispervq import reference as whispervq_reference
from mtk_assets.models.whispervq.config import SAMPLE_RATE, WhisperVQConfig
from mtk_assets.models.whispervq.weights import random_weights, write_checkpoint
from mtk_assets.pipeline.encoded import Encoded, frame_error
from mtk_assets.samples import SAMPLES

Load = list[Any]  # what fills one place in a batch: a chunk of video, or up to 30 s of speech

SIZES = ("full", "narrow")
GLM_TTS = WhisperVQConfig(128, 1280, 20, 5120, 32768, pooling_kernel_size=2, pooling_type="avg", pooling_position=16)
SHORT_CLIPS = tuple(np.linspace(0.5, 2.9, 17))


class Case(NamedTuple):
    title: str
    model: str
    frame: tuple[int, ...] = ()  # of a chunk of video: height and width
    clips: tuple[float, ...] = ()  # of a load of speech, in seconds

    def loads(self, count: int) -> list[Load]:
        if self.frame:  # with no decoder at hand, the video is blobs of colour that change smoothly
            blobs = torch.rand(count, 1, 3, 3, 24, 24, generator=torch.Generator().manual_seed(0))
            chunks = (F.interpolate(blob, (8, *self.frame), mode="trilinear")[0] for blob in blobs)
            return [[(255 * chunk).byte().permute(1, 2, 3, 0).contiguous().numpy()] for chunk in chunks]
        seconds, each = self.clips * count, len(self.clips)
        clips = list(map(Row, speech_clips(seconds, MIMI_RATE))) if self.model == "mimi" else speech_clips(seconds)
        return [clips[start : start + each] for start in range(0, len(clips), each)]


CASES = {
    "square": Case("Cosmos, `square`", "cosmos", frame=(160, 160)),
    "aspect": Case("Cosmos, `aspect`", "cosmos", frame=(256, 448)),
    "short": Case("WhisperVQ, clips under 3 s", "whispervq", clips=SHORT_CLIPS),
    "long": Case("WhisperVQ, clips of 10 and 14 s", "whispervq", clips=(10, 14)),
    "whole": Case("WhisperVQ, whole 30 s windows", "whispervq", clips=(30,)),
    "mimi-short": Case("Mimi, clips under 3 s", "mimi", clips=SHORT_CLIPS),
    **{f"mimi-{seconds}": Case(f"Mimi, one clip of {seconds} s", "mimi", clips=(seconds,)) for seconds in (2, 8, 24)},
    "mimi-whole": Case("Mimi, whole 30 s rows", "mimi", clips=(30,)),
}
USUAL_CASES = ["square", "aspect", "short", "long", "mimi-short", "mimi-2", "mimi-8", "mimi-24"]


def speech_clips(seconds: Sequence[float], rate: int = SAMPLE_RATE) -> list[np.ndarray]:
    """The sample recordings, end to end and over again, cut to these lengths. At another rate they only play faster."""
    recordings = []
    for path in sorted(SAMPLES.glob("speech/*.wav")):
        with wave.open(str(path)) as file:
            recordings.append(np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15))
    ends = (np.cumsum(seconds) * rate).astype(int)
    return np.split(np.resize(np.concatenate(recordings), ends[-1]), ends[:-1])


def random_checkpoint(model: str, size: str, scratch: Path) -> Path:
    """A folder in `scratch`, written on first use. "full" has the published sizes."""
    if (folder := scratch / model).exists():
        return folder
    folder.mkdir(parents=True)
    if model == "cosmos":
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            network = cosmos_stand_in.encoder(128 if size == "full" else cosmos_stand_in.WIDTH)
            cosmos_stand_in.save_trace(network, folder / "encoder.jit")
    elif model == "whispervq":
        config = GLM_TTS if size == "full" else replace(GLM_TTS, d_model=80, encoder_ffn_dim=80)
        write_checkpoint(folder, config, random_weights(config))
    else:
        mimi_stand_in.build_stand_in(folder, MimiConfig() if size == "full" else mimi_stand_in.CONFIG)
    return folder


# Each model's fast encoder and its reference.
PATHS: dict[str, tuple[Any, Any]] = {
    "cosmos": (cosmos.FastEncoder, cosmos_reference.ReferenceEncoder),
    "whispervq": (whispervq.FastEncoder, whispervq_reference.ReferenceEncoder),
    "mimi": (mimi.FastEncoder, mimi_reference.ReferenceEncoder),
}
MIMI_CODEBOOKS = 8
GPU_BATCHES = 4  # in a turn, so that the host prepares one while the GPU runs another


@dataclass
class Contender:
    name: str
    encoder: Any
    batch_size: int | None = None  # in loads. A peer has none, and takes one item at a time.
    seconds: list[float] = field(default_factory=list)  # for a load, in each round
    results: list[Encoded] = field(default_factory=list)

    def take_turn(self, loads: list[Load], batches: int) -> None:
        size = self.batch_size or 1
        queue = list(islice(cycle(loads), max(len(loads), batches * size)))
        began = time.perf_counter()
        queued = [self.encoder.encode([*chain(*queue[i : i + size])]) for i in range(0, len(queue), size)]
        results = [*chain(*queued)]
        self.seconds.append((time.perf_counter() - began) / len(queue))
        self.results = results[: sum(map(len, loads))]


@dataclass(frozen=True)
class Race:
    device: torch.device
    rounds: int = 3
    batch_sizes: Sequence[int] = ()  # by default, 1 on a CPU and 16 on a GPU
    precisions: Sequence[str] = ("fp32",)
    every_kernel: bool = False  # and not only the probe's choice
    size: str = "full"  # of the models with random weights
    checkpoints: Mapping[str, Path] = field(default_factory=dict)  # by model, in place of random weights

    def run(self, cases: Sequence[str] = USUAL_CASES) -> None:
        speeds = kernel_speeds(self.device)
        weights = [f"{model}: {folder}" for model, folder in self.checkpoints.items()]
        print(
            f"{describe_device(self.device)}, torch {torch.__version__}.",
            f"GFLOP/s by kernel: {', '.join(f'{name} {speed / 1e9:,.0f}' for name, speed in speeds.items())}.",
            f"Weights: {'; '.join([*weights, f'random, of {self.size} size'])}.",
            "Speeds are chunks, or seconds of speech, a second. Ids and latents are against the reference.\n",
            sep="\n",
        )
        print_header(
            "case", "contender", "speed", "against the best peer", "equal ids", "furthest miss", "latent error"
        )
        with tempfile.TemporaryDirectory() as scratch:
            for case in map(CASES.__getitem__, cases):
                folder = self.checkpoints.get(case.model) or random_checkpoint(case.model, self.size, Path(scratch))
                own = kernel_speeds(self.device, CPU_LAYER) if case.model == "mimi" else speeds
                kernels = sorted(own, key=own.__getitem__, reverse=True)
                self._compare(case, folder, kernels if self.every_kernel else kernels[:1])

    def _compare(self, case: Case, folder: Path, kernels: list[str]) -> None:
        on_gpu = self.device.type == "cuda"
        loads = case.loads(4 if on_gpu else 2 if case.frame else 1)
        contenders = list(self._contenders(case, folder, loads[0][0], kernels))
        for turn in range(1 + self.rounds):  # the first warms the kernels of every shape
            for contender in contenders[:: -1 if turn % 2 else 1]:
                contender.take_turn(loads, GPU_BATCHES if on_gpu else 1)

        reference, peers = contenders[0], [contender for contender in contenders if not contender.batch_size]
        best = min((peer.seconds[1:] for peer in peers), key=statistics.median)
        latent_error = fsq.latent_error if case.frame else frame_error
        for contender in contenders:
            seconds, pairs = contender.seconds[1:], list(zip(reference.results, contender.results, strict=True))
            equal = np.concatenate([(expected.ids == actual.ids).ravel() for expected, actual in pairs])
            misses = [reference.encoder.distances(expected, actual.ids).max() for expected, actual in pairs]
            print_row(
                case.title,
                contender.name,
                f"{(sum(case.clips) or 1) / statistics.median(seconds):,.2f}",
                spread(np.divide(best, seconds).tolist()),
                f"{equal.sum():,} of {len(equal):,}",
                f"{np.max(misses):.1g}",
                f"{np.max([latent_error(expected.latents, actual.latents) for expected, actual in pairs]):.1g}",
            )

    def _contenders(self, case: Case, folder: Path, example: Any, kernels: list[str]) -> Iterator[Contender]:
        """The reference first."""
        plain, fast = _encoders(case.model, folder, self.device)
        reference = plain(torch.float32)
        yield Contender("reference", reference)
        if self.device.type == "cuda" and case.model == "cosmos":
            yield Contender("reference in bf16", plain(torch.bfloat16))
        if self.device.type == "cpu":
            from mtk_assets.models.onnx_peers import OnnxCosmos, OnnxMimi, OnnxWhisperVQ

            for_speech = OnnxMimi if case.model == "mimi" else OnnxWhisperVQ
            peer = OnnxCosmos(folder / "encoder.jit", example) if case.frame else for_speech(reference)
            yield Contender("ONNX Runtime", peer)
        for precision in self.precisions:
            for name in kernels if precision == "fp32" else [precision]:
                encoder = fast(DTYPES[precision], kernel=load_kernel(name) if precision == "fp32" else PLAIN)
                for size in self.batch_sizes or [16 if self.device.type == "cuda" else 1]:
                    yield Contender(f"fast, {name}, batch of {size}", encoder, size)


def _encoders(model: str, folder: Path, device: torch.device) -> list[Callable[..., Any]]:
    """The reference's class and the fast one, each lacking only its precision."""
    fast, reference = PATHS[model]
    options = {"codebooks": MIMI_CODEBOOKS} if model == "mimi" else {}
    weights = folder / "encoder.jit" if model == "cosmos" else folder
    return [partial(path, weights, device, **options) for path in (reference, fast)]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))
