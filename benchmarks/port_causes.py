"""Score the causes that `mtk parity` names for real ports of the published Mimi, which is fetched for it.

    python -m benchmarks.port_causes FOLDER [--cases 100] [--only CAUSE ...]

Each case is a stretch of the WAV and FLAC files under FOLDER, which should not be at 24 kHz. The port is transformers'
MimiModel in one pass, with one thing changed. Its ids are judged by their pattern alone, and then with the audio.
`other` ports spoil the audio in a way that has no name, so any cause is wrong for them. `lossy` compares the audio
with its decode, and 8 codebooks with 4. A draw whose ids are right, but for near-ties, is not counted as a case.
"""

import argparse
import copy
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import soxr
import torch
import torchaudio.functional
from huggingface_hub import snapshot_download
from transformers import MimiModel

from mtk_assets.models.mimi.reference import part_of
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.parity.audio.diagnose import diagnose
from mtk_assets.parity.audio.faults import Judge
from mtk_assets.parity.tokens.report import Sides, report_tokens
from mtk_assets.parity.tokens.source_check import check_audio
from mtk_assets.pipeline.verifier import Verifier
from tests.support.mimi import mimi_model

RATE, HOP, CODEBOOKS = 24000, 1920, 8
SECONDS = {  # the least and the most of a case
    "last_frame": (1, 3),
    "chunked": (3, 5),
    "attention_window": (11.5, 12.5),
    "precision": (1.5, 2),
    "resampler": (1.5, 3),
    "other": (1, 1.5),
    "lossy": (1.5, 3),
}


def draw_recording(rng: np.random.Generator, folders: list[list[Path]], seconds: float) -> tuple[np.ndarray, int]:
    """From one folder, whose short files are joined."""
    files, parts, rate = folders[rng.integers(len(folders))], [], None
    while not rate or sum(map(len, parts)) < seconds * rate:
        samples, own = soundfile.read(files[rng.integers(len(files))], dtype="float32", always_2d=True)
        if own == (rate := rate or own):
            parts.append(samples[:, 0])
    whole, size = np.concatenate(parts), int(seconds * rate)
    return whole[rng.integers(len(whole) - size + 1) :][:size], rate


def with_ffmpeg(file: Path) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(file) as media:
        frames = [done for frame in [*media.decode(audio=0), None] for done in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def as_matrix_product(conv: Any, x: torch.Tensor) -> torch.Tensor:
    """A convolution on torch's bf16 matrix product. Its bf16 convolution is several times slower on most CPUs."""
    (width,), (stride,), (dilation,) = conv.kernel_size, conv.stride, conv.dilation
    columns = x.unfold(2, (width - 1) * dilation + 1, stride)[..., ::dilation].transpose(1, 2).flatten(2)
    return torch.nn.functional.linear(columns.contiguous(), conv.weight.flatten(1), conv.bias).mT.contiguous()


class Ports:
    def __init__(self, checkpoint: str) -> None:
        self.plain: Any = MimiModel.from_pretrained(checkpoint)
        self.bf16, self.unwindowed = copy.deepcopy(self.plain).bfloat16(), copy.deepcopy(self.plain)
        part_of(self.unwindowed, "encoder_transformer").config.sliding_window = 10**6  # as if it were ignored
        for module in self.bf16.modules():
            if isinstance(module, torch.nn.Conv1d):
                module.forward = partial(as_matrix_product, module)  # type: ignore[method-assign]

    @torch.inference_mode()
    def encode(self, samples: np.ndarray, model: Any = None, whole_frames: bool = True) -> np.ndarray:
        model, padded = model or self.plain, np.pad(samples, (0, -len(samples) % HOP * whole_frames))
        return model.encode(torch.tensor(padded, dtype=model.dtype)[None, None], None, CODEBOOKS)[0][0].T.numpy()

    @torch.inference_mode()
    def decode(self, ids: np.ndarray) -> np.ndarray:
        return self.plain.decode(torch.tensor(ids.T[None]))[0][0, 0].double().numpy()

    def ids(self, cause: str, rng: np.random.Generator, file: Path, samples: np.ndarray) -> tuple[np.ndarray, Any]:
        """From the file, or its `samples` at 24 kHz. Also gives the size of the pieces in seconds, if there are any."""
        match cause:
            case "last_frame":
                return self.encode(samples, whole_frames=False), None
            case "chunked":
                size = int(rng.choice([RATE, 2 * RATE, 10 * HOP, 16 * HOP]))
                pieces = np.split(samples, range(size, len(samples), size))
                return np.concatenate([self.encode(piece, whole_frames=False) for piece in pieces]), size / RATE
            case "attention_window":
                return self.encode(samples, self.unwindowed), None
            case "precision":
                return self.encode(samples, self.bf16), None
            case "resampler" if rng.integers(2):
                return self.encode(soxr.resample(*soundfile.read(file, dtype="float32"), RATE)), None
            case "resampler":
                return self.encode(with_ffmpeg(file)), None
        spoiled = [
            samples * 0.7,
            samples + rng.normal(0, samples.std() / 100, len(samples)),
            np.roll(samples, rng.integers(1, 800)),
            samples * (np.arange(len(samples)) // (4 * HOP) != 1),
        ]
        return self.encode(spoiled[rng.integers(len(spoiled))]), None


def score_ids(
    cause: str, rng: np.random.Generator, file: Path, samples: np.ndarray, ports: Ports, verifier: Verifier
) -> Counter:
    ids, size = ports.ids(cause, rng, file, samples)
    check = check_audio(verifier, file, None, 0, ids.ravel())
    right, port = str(file.with_name("right.npy")), str(file.with_name("port.npy"))
    np.save(right, check.expected[0].ids)
    np.save(port, ids)
    counts = Counter(cases=1)
    for way, source in {"audio": check, "pattern": None}.items():
        report = report_tokens(Sides(right, port, None, None), None, source)
        if report.passed:  # the ids are equal, but for near-ties
            return Counter({"draws with nothing to explain": 1})
        found = [one for one in report.comparison.worst[0].causes if one.cause != "unexplained"]
        named = [one for one in found if one.cause == cause and one.chunk_seconds == size]
        counts[f"named by {way}"] += bool(named)
        counts[f"wrong by {way}"] += found != named or any(side.slip for side in report.against_source.values())
    return counts


def score_audio(samples: np.ndarray, ports: Ports) -> Counter:
    ids, counts = ports.encode(samples), Counter(cases=2)
    decoded = ports.decode(ids)
    for ref, test in ((samples.astype(float), decoded), (decoded, ports.decode(ids[:, :4]))):
        found = {one.fault for one in diagnose(Judge(RATE, HOP, 40, 30), ref, test, RATE)}
        counts["named by audio"] += "lossy" in found
        counts["wrong by audio"] += bool(found - {"lossy", "unexplained"})
    return counts


def score_case(cause: str, number: int, folders: list[list[Path]], ports: Ports, verifier: Verifier) -> Counter:
    rng = np.random.default_rng([list(SECONDS).index(cause), number])
    recording, rate = draw_recording(rng, folders, rng.uniform(*SECONDS[cause]))
    samples = torchaudio.functional.resample(torch.from_numpy(recording), rate, RATE).numpy()
    if cause == "lossy":
        return score_audio(samples, ports)
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(file := Path(folder, "talk.wav"), recording, rate, "FLOAT")
        return score_ids(cause, rng, file, samples, ports, verifier)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of recordings of speech")
    parser.add_argument("--cases", type=int, default=100, help="of each cause")
    parser.add_argument("--only", nargs="+", choices=list(SECONDS), default=list(SECONDS))
    args = parser.parse_args()
    files = sorted(file for file in args.folder.rglob("*") if file.suffix.lower() in (".wav", ".flac"))
    if not files:
        parser.error(f"{args.folder} has no WAV or FLAC files.")
    folders = [[file for file in files if file.parent == parent] for parent in sorted({file.parent for file in files})]
    checkpoint = snapshot_download("kyutai/mimi", allow_patterns=list(MIMI.layout.files))
    ports, verifier = Ports(checkpoint), Verifier(mimi_model(checkpoint=checkpoint, codebooks=CODEBOOKS))
    for cause in args.only:
        counts: Counter = Counter()
        for number in range(10 * args.cases):
            counts.update(score_case(cause, number, folders, ports, verifier))
            if counts["cases"] >= args.cases:
                break
        print(f"{cause}: {', '.join(f'{what} {count}' for what, count in counts.items())}", flush=True)


if __name__ == "__main__":
    main()
