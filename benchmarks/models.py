"""The models alone: the fast path against the reference, the original scripts' way and ONNX Runtime.

It prints the table of `mtk doctor --benchmark`, with more choices. On a GPU it runs from a checkout with only torch,
torchaudio, numpy, safetensors and transformers. On a CPU it needs onnx and onnxruntime too.
"""

import argparse
import sys
from pathlib import Path

from mtk_assets.core.devices import DTYPES, resolve_device
from mtk_assets.errors import MtkError
from mtk_assets.models.benchmark import CASES, SIZES, USUAL_CASES, Race

MODELS = {case.model for case in CASES.values()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=USUAL_CASES)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[], help="default: 1 on a CPU, 16 on a GPU")
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=["fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every-kernel", "--split", action="store_true", help="and not only the probe's choice")
    parser.add_argument("--size", choices=SIZES, default="full", help="of the models with random weights")
    for model in sorted(MODELS):
        parser.add_argument(f"--{model}", type=Path, metavar="DIR", help="a checkpoint, in place of random weights")
    args = parser.parse_args()
    if min([args.rounds, *args.batch_sizes]) < 1:
        parser.error("--rounds and --batch-sizes must be at least 1")
    checkpoints = {model: folder for model in sorted(MODELS) if (folder := getattr(args, model))}
    device = resolve_device(args.device)
    Race(device, args.rounds, args.batch_sizes, args.precisions, args.every_kernel, args.size, checkpoints).run(
        args.cases
    )


if __name__ == "__main__":
    try:
        main()
    except (MtkError, OSError) as error:
        sys.exit(str(error))
