"""Time the exact decoder and the alignment against their baselines, and score the diagnosis on planted faults.

    python -m benchmarks.codec [--seconds 60] [--cases 1000] [--only alignment|carried|one-pass|faults]

The decoder has the published size and drawn weights. Each decode runs in a fresh process, so that its peak memory is
its own. The one pass is made of transformers' Qwen3-Omni layers, which are those of Qwen3-TTS. The faults are planted
in the sample recordings, and in the same after the published Mimi, which is fetched for it.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download

from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.models.qwen3.codec import CONFIG, Codec
from mtk_assets.parity.audio.align import MAX_LAG, aligned_snr
from tests.support.codec import open_codec, write_checkpoint
from tests.support.planted import decoded_speech, draw_case, read_speech, score

RATE, HOP = 24000, 1920
FIRST_SEED = 10_000  # the tests, on which the rules were tuned, use lower ones


def one_pass(codec: Codec) -> Callable[[np.ndarray], np.ndarray]:
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni

    own, sizes = codec.decoder, json.loads((codec.checkpoint.folder / CONFIG).read_text())["decoder_config"]
    transformer = omni.Qwen3OmniMoeCode2WavTransformerModel(omni.Qwen3OmniMoeCode2WavConfig(**sizes))
    transformer.load_state_dict(own.pre_transformer.state_dict(), strict=False, assign=True)
    with torch.device("meta"):
        whole = omni.Qwen3OmniMoeCode2Wav(
            omni.Qwen3OmniMoeCode2WavConfig(**sizes | {"hidden_size": sizes["latent_dim"]})
        )
    whole.upsample.load_state_dict(own.upsample.state_dict(), assign=True)
    whole.decoder.load_state_dict(own.decoder.state_dict(), assign=True)
    for module in whole.modules():
        if isinstance(module, omni.Qwen3OmniMoeCausalTransConvNet):
            module.left_pad = 0  # Qwen3-TTS trims only on the right
    vocoder = torch.nn.Sequential(*(layer for pair in whole.upsample for layer in pair.children()), *whole.decoder)

    @torch.inference_mode()
    def decode(codes: np.ndarray) -> np.ndarray:
        x = own.pre_transformer.input_proj(own.pre_conv(own.quantized(torch.from_numpy(codes)), {}))
        x = own.pre_transformer.output_proj(transformer(inputs_embeds=x[None]).last_hidden_state)
        return vocoder(x.transpose(1, 2)).clamp(-1, 1).ravel().numpy()

    return decode


def time_decode(model: Path, way: str, seconds: int) -> tuple[float, float, np.ndarray]:
    """Seconds, peak GiB and the audio."""
    codec = open_codec(model)
    decode = one_pass(codec) if way == "one-pass" else codec.decode
    codes = np.random.default_rng(0).integers(2048, size=(seconds * RATE // HOP, 16))
    decode(codes[:2])
    began = time.perf_counter()
    audio = decode(codes)
    took = time.perf_counter() - began
    # getrusage would report the parent's peak, which a child inherits on Linux.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return took, int(peak_kib) / 2**20, audio


def direct_alignment(ref: np.ndarray, test: np.ndarray) -> tuple[float, float, int]:
    """The original script's method, with the sign of its lag corrected: a dot product for each lag."""
    lag = int(np.correlate(test, ref[MAX_LAG:-MAX_LAG]).argmax()) - MAX_LAG
    ref, test = ref[max(-lag, 0) : len(ref) - max(lag, 0)], test[max(lag, 0) : len(test) - max(-lag, 0)]
    return 10 * np.log10(np.sum(ref**2) / (np.sum((ref - test) ** 2) + 1e-12)), np.corrcoef(ref, test)[0, 1], lag


def time_alignment(seconds: int) -> None:
    rng = np.random.default_rng(0)
    ref = rng.normal(0, 0.1, seconds * RATE)
    test = np.roll(ref, 37) + rng.normal(0, 1e-3, len(ref))
    times: dict[Any, list[float]] = {direct_alignment: [], aligned_snr: []}
    answers = []
    for align in [*times] * 5:
        began = time.perf_counter()
        answers.append(align(ref, test))
        times[align].append(time.perf_counter() - began)
    np.testing.assert_allclose(answers[0], answers[1])
    direct, own = map(statistics.median, times.values())
    print(f"alignment: direct {direct:.3f} s, mtk {own:.3f} s, {direct / own:.1f} times as fast")


def score_faults(cases: int) -> None:
    clips = read_speech() + decoded_speech(snapshot_download("kyutai/mimi", allow_patterns=list(MIMI.layout.files)))
    planted, missed, wrong = Counter(), Counter(), Counter()
    named = misnamed = took = 0
    for seed in range(FIRST_SEED, FIRST_SEED + cases):
        case, began = draw_case(seed, clips), time.process_time()
        found = score(case)
        took += time.process_time() - began
        named, misnamed = named + (not found.missed), misnamed + bool(found.wrong)
        for counter, kinds in ((planted, list(case.planted)), (missed, found.missed), (wrong, found.wrong)):
            counter.update(kinds)
    print(f"faults: all named in {named} of {cases} cases, a wrong cause in {misnamed}; {took / cases:.2f} s a case")
    print("  missed:", ", ".join(f"{kind} {missed[kind]} of {count}" for kind, count in sorted(planted.items())))
    print("  wrongly named:", ", ".join(f"{kind} {count}" for kind, count in wrong.most_common()) or "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=60, help="of audio")
    parser.add_argument("--only", choices=["alignment", "carried", "one-pass", "faults"])
    parser.add_argument("--cases", type=int, default=1000, help="of planted faults")
    args = parser.parse_args()
    if args.only in (None, "faults"):
        score_faults(args.cases)
    if args.only in (None, "alignment"):
        time_alignment(args.seconds)
    if not (ways := [way for way in ("one-pass", "carried") if args.only in (None, way)]):
        return
    results = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder), "full")
        for way in ways:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                took, peak, audio = process.submit(time_decode, model, way, args.seconds).result()
            print(f"{way}: {took:.1f} s, real-time factor {took / args.seconds:.2f}, peak {peak:.2f} GiB", flush=True)
            results.append((took, audio))
    if len(results) == 2:
        (slow, expected), (fast, audio) = results
        print(
            f"decoding: {slow / fast:.2f} times as fast; samples differ by {np.abs(audio - expected).max():.1e} at most"
        )


if __name__ == "__main__":
    main()
