"""A corpus of short recordings from files to a table, by each way into mtk and by a plain script on ONNX Runtime.

Each contender is a new process on the CPU, timed from its start to its exit, so mtk's times include its check. They
use the published Mimi, with 8 codebooks. The download, the export to ONNX and the first use of mtk are not timed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch

from benchmarks import measure
from mtk_assets import Mimi
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.errors import MtkError
from mtk_assets.models.benchmark import print_header, print_row, spread
from mtk_assets.models.mimi.reference import ReferenceEncoder
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.models.onnx_peers import export_mimi
from mtk_assets.samples import SAMPLES

CPU, CODEBOOKS, PEER = torch.device("cpu"), 8, "a script on ONNX Runtime"

# Each runs in an empty folder, beside `clips` and `mimi.onnx`.
PLAIN_SCRIPT = """
import os
import numpy as np, onnxruntime, pandas as pd, soundfile, torch, torchaudio

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = torch.get_num_threads()
torch.set_num_threads(1)  # or its idle threads would spin on ONNX Runtime's cores
session, rows = onnxruntime.InferenceSession("../mimi.onnx", options), []
for name in sorted(os.listdir("../clips")):
    samples, rate = soundfile.read(f"../clips/{name}", dtype="float32", always_2d=True)
    samples = torchaudio.functional.resample(torch.from_numpy(samples[:, 0]), rate, 24000).numpy()
    ids, _ = session.run(None, {"samples": np.pad(samples, (0, -len(samples) % 1920))})
    rows.append({"source": name, "ids": ids.ravel()})
pd.DataFrame(rows).to_parquet("current")
"""
ENCODE_SCRIPT = """
import os
import pandas as pd, mtk_assets

names = sorted(os.listdir("../clips"))
ids = mtk_assets.Mimi().encode([f"../clips/{name}" for name in names])
pd.DataFrame({"source": names, "ids": [each.ravel() for each in ids]}).to_parquet("current")
"""
PROGRAMS = Path(sys.executable).parent
CONTENDERS = {
    PEER: [sys.executable, "-c", PLAIN_SCRIPT],
    "`mtk mimi tokenize`": [PROGRAMS / "mtk", "mimi", "tokenize", "../clips", "--out", "table"],
    "`mtk_assets.tokenize`": [sys.executable, "-c", "import mtk_assets; mtk_assets.tokenize('../clips', 'table')"],
    "Dagster": [PROGRAMS / "dagster", *"asset materialize -m mtk_assets.definitions --select +mimi_tokens".split()],
    "`Mimi().encode`": [sys.executable, "-c", ENCODE_SCRIPT],
}


def run(command: list, scratch: Path, checkpoint: Path) -> tuple[float, np.ndarray]:
    """Its seconds, and all its ids in the order of the files."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    settings = f'[mimi]\nsources = "../clips"\ncheckpoint = "{checkpoint}"\n[gpu]\ndevice = "cpu"\n'
    (folder / "mtk.toml").write_text(settings)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MTK_", "DAGSTER_"))}
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        raise MtkError(f"{command[0]} failed:\n{done.stderr}")
    rows = pd.read_parquet(next(folder.rglob("current"))).sort_values("source", kind="stable")
    return seconds, np.concatenate(rows.ids.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=SAMPLES / "speech", help="of mono WAV or FLAC files")
    parser.add_argument("--files", type=int, help="take so many, spread over the folder")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    files = sorted(path for path in args.folder.resolve().rglob("*") if path.suffix in (".wav", ".flac"))
    if not files or args.rounds < 1 or (args.files is not None and args.files < 1):
        parser.error("the folder needs WAV or FLAC files, and --files and --rounds must be at least 1")
    files = files[:: max(1, len(files) // (args.files or len(files)))][: args.files]
    length = sum(soundfile.info(path).duration for path in files)
    checkpoint = MIMI.find_checkpoint(MIMI.settings(), HubClient())

    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    ids = {}
    with tempfile.TemporaryDirectory() as folder:
        (clips := Path(folder, "clips")).mkdir()
        for number, path in enumerate(files):
            (clips / f"clip{number:07}{path.suffix}").symlink_to(path)
        export_mimi(ReferenceEncoder(checkpoint.folder, CPU, torch.float32, CODEBOOKS), Path(folder, "mimi.onnx"))
        Mimi(checkpoint.folder, device="cpu").encode([max(files, key=os.path.getsize), files[0]])
        for name, command in [*CONTENDERS.items()] * args.rounds:
            took, ids[name] = run(command, Path(folder), checkpoint.folder)
            seconds[name].append(took)

    print(f"{measure.hardware(CPU)}. {checkpoint.label}. {len(files):,} files, {length:,.0f} s of audio.\n")
    print_header("contender", "seconds", "seconds of audio a second", "against the script", "equal ids")
    for name, times in seconds.items():
        median, equal = statistics.median(times), f"{(ids[name] == ids[PEER]).sum():,} of {len(ids[PEER]):,}"
        print_row(name, f"{median:.1f}", f"{length / median:.1f}", spread(np.divide(seconds[PEER], times)), equal)


if __name__ == "__main__":
    try:
        main()
    except MtkError as error:
        sys.exit(str(error))
