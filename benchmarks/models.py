"""The models alone: the reference one item at a time, against the fast path at each batch size and precision.

It runs from a checkout with only torch, torchaudio, numpy, safetensors and transformers. Times run from arrays in host
memory to ids in host memory. One model is loaded at a time.
"""

import argparse
import ctypes
import gc
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.split_precision import has_matrix_units, split_encoder
from mtk_assets.core.devices import DTYPES, resolve_device
from mtk_assets.errors import MtkError
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos import model as cosmos
from mtk_assets.models.cosmos import reference as cosmos_reference
from mtk_assets.models.margins import margins
from mtk_assets.models.whispervq import model as whispervq
from mtk_assets.models.whispervq import reference as whispervq_reference
from mtk_assets.pipeline.encoded import Encoded

Load = list[np.ndarray]  # what fills one place in a batch: a chunk of video, or up to 30 s of speech

FRAME_SIZES = {"square": (160, 160), "aspect": (256, 448)}
CLIP_SECONDS = {"short": list(np.linspace(0.5, 2.9, 17)), "long": [8, 10, 12], "whole": [30]}


class Contender(NamedTuple):
    name: str
    build: Callable[[Path, torch.device, torch.dtype], Any]
    precision: str = "fp32"
    batch_size: int = 1


def contenders(model: str, args: argparse.Namespace) -> list[Contender]:
    """The first is the one by which ids are judged."""
    reference, fast = (cosmos_reference, cosmos) if model == "cosmos" else (whispervq_reference, whispervq)
    found = [Contender("reference", reference.ReferenceEncoder)]
    if model == "cosmos" and args.device.type == "cuda":  # the original WhisperVQ script ran in fp32
        found.append(Contender("original script", reference.ReferenceEncoder, "bf16"))
    found += [Contender("fast", fast.FastEncoder, kind, size) for kind in args.precisions for size in args.batch_sizes]
    if model == "cosmos" and (args.split or has_matrix_units(args.device)):
        found += [Contender("split precision", split_encoder, "fp32", size) for size in args.batch_sizes]
    return found


def make_loads(case: str, count: int) -> list[Load]:
    if seconds := CLIP_SECONDS.get(case):
        clips = measure.speech_clips(seconds * count)
        return [clips[i : i + len(seconds)] for i in range(0, len(clips), len(seconds))]
    # With no decoder at hand, the video is blobs of colour that change smoothly.
    blobs = torch.rand(count, 1, 3, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    chunks = (F.interpolate(blob, (8, *FRAME_SIZES[case]), mode="trilinear")[0] for blob in blobs)
    return [[(255 * chunk).byte().permute(1, 2, 3, 0).contiguous().numpy()] for chunk in chunks]


def reset_peak_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> float:
    """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return np.nan
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Result(NamedTuple):
    encoded: Encoded  # all items, an id to a row
    seconds: list[float]
    flops: int
    memory: float
    codebook: np.ndarray | None


def run(contender: Contender, checkpoint: Path, loads: list[Load], args: argparse.Namespace) -> Result:
    reset_peak_memory(args.device)
    encoder, size = contender.build(checkpoint, args.device, DTYPES[contender.precision]), contender.batch_size
    batches = [[item for load in loads[i : i + size] for item in load] for i in range(0, len(loads), size)]
    seconds = []
    for _ in range(1 + args.rounds):  # the first warms the kernels of every shape
        began = time.perf_counter()
        results = [result for batch in batches for result in encoder.encode(batch)]
        seconds.append(time.perf_counter() - began)
    memory = peak_memory(args.device)
    with measure.flop_counter() as counter:
        encoder.encode(loads[0])
    ids = np.concatenate([result.ids.ravel() for result in results])
    latents = np.concatenate([result.latents.reshape(result.ids.size, -1) for result in results])
    flops, codebook = counter.get_total_flops() * len(loads), getattr(encoder, "codebook", None)
    return Result(Encoded(ids, latents), seconds[1:], flops, memory, codebook)


def furthest_miss(reference: Result, ids: np.ndarray) -> float:
    """How far the worst unequal id lies from its boundary, in the unit of the tokenizer's gate."""
    expected = reference.encoded
    if reference.codebook is not None:
        return margins(expected.latents, expected.ids, ids, reference.codebook).max()
    return fsq.distances(expected.latents, ids)[ids != expected.ids].max(initial=0)


def compare(case: str, checkpoint: Path, peaks: dict[str, float], args: argparse.Namespace) -> None:
    title, model = measure.CASES[case]
    loads = make_loads(case, max(*args.batch_sizes, 4 if model == "cosmos" else 1))
    amount = len(loads) if model == "cosmos" else sum(CLIP_SECONDS[case]) * len(loads)
    reference = None
    for contender in contenders(model, args):
        labels = title, contender.name, contender.precision, contender.batch_size
        try:
            result = run(contender, checkpoint, loads, args)
        except torch.OutOfMemoryError:
            if reference is None:
                raise
            measure.print_row(*labels, "out of memory", *[""] * 5)
            continue
        reference = reference or result
        ids, seconds = result.encoded.ids, statistics.median(result.seconds)
        measure.print_row(
            *labels,
            f"{amount / seconds:.2f}",
            measure.spread([statistics.median(reference.seconds) / each for each in result.seconds]),
            f"{(ids == reference.encoded.ids).sum():,} of {len(ids):,}",
            f"{furthest_miss(reference, ids):.1g}" if np.isfinite(result.encoded.latents).all() else "not finite",
            f"{result.memory / 2**30:.1f}",
            f"{result.flops / seconds / peaks[contender.precision]:.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cases", nargs="+", choices=measure.CASES, default=measure.USUAL_CASES)
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="default: 1 on a CPU, 1 8 32 on a GPU")
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, help="default: fp32 on a CPU, all on a GPU")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--split", action="store_true", help="try split precision even with no matrix units")
    parser.add_argument("--size", choices=measure.SIZES, default="full", help="of the models with random weights")
    parser.add_argument("--cosmos", type=Path, help="a folder with encoder.jit, in place of random weights")
    parser.add_argument("--whispervq", type=Path, help="a speech_tokenizer folder, in place of random weights")
    args = parser.parse_args()
    args.device = device = resolve_device(args.device)
    on_gpu = device.type == "cuda"
    args.batch_sizes = args.batch_sizes or ([1, 8, 32] if on_gpu else [1])
    args.precisions = args.precisions or (list(DTYPES) if on_gpu else ["fp32"])
    if min(args.rounds, *args.batch_sizes) < 1:
        parser.error("--rounds and --batch-sizes must be at least 1")

    kinds = [kind for kind in DTYPES if on_gpu or kind in ("fp32", *args.precisions)]
    peaks = {kind: measure.matmul_peak(device, DTYPES[kind]) for kind in kinds}
    print(
        f"{measure.hardware(device)}. Matmul peak in GFLOP/s: "
        f"{', '.join(f'{peak / 1e9:,.0f} in {kind}' for kind, peak in peaks.items())}.\n"
        f"Cosmos: {args.cosmos or f'{args.size} size, random weights'}. "
        f"WhisperVQ: {args.whispervq or f'{args.size} size, random weights'}.\n"
        "Speeds are chunks, or seconds of speech, a second. Ratios and ids are against the reference in fp32.\n"
    )
    measure.print_header(
        *"case,contender,precision,batch,speed,ratio (range),equal ids,furthest miss,peak GiB,of matmul peak".split(",")
    )
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases:
            model = measure.CASES[case].model
            folder = getattr(args, model) or measure.random_checkpoint(model, args.size, Path(scratch))
            compare(case, folder / "encoder.jit" if model == "cosmos" else folder, peaks, args)


if __name__ == "__main__":
    try:
        main()
    except (MtkError, OSError) as error:
        sys.exit(str(error))
