"""The speed and memory of `mtk segment`, and its speed beside a plain loop over the same two models."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks import measure
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.models.benchmark import print_header, print_row
from mtk_assets.segmenting.settings import SegmentSettings
from tests.support.talks import RATE, talk

MTK = [sys.executable, "-c", "import sys; from mtk_assets.cli import main; sys.exit(main())"]

# It is given the language and mtk's pause between sentences, so that it transcribes no more clips than mtk does.
PLAIN_LOOP = """
import json, sys, soundfile, torch
threads = torch.get_num_threads()
from silero_vad import get_speech_timestamps, load_silero_vad
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

logging.set_verbosity_error()
file, folder = sys.argv[1:]
samples, rate = soundfile.read(file, dtype="float32")
options = {"min_silence_duration_ms": 800, "speech_pad_ms": 300, "max_speech_duration_s": 30}
spans = get_speech_timestamps(torch.from_numpy(samples), load_silero_vad(), **options)
torch.set_num_threads(threads)
processor, model = WhisperProcessor.from_pretrained(folder), WhisperForConditionalGeneration.from_pretrained(folder)
texts = []
for span in spans:
    features = processor(samples[span["start"] : span["end"]], sampling_rate=rate, return_tensors="pt").input_features
    texts += processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)
print(json.dumps({"clips": len(texts)}))
"""


def write_recording(path: Path, minutes: float) -> Path:
    """The sample sentences over and over, with noise. A clip gets one to four, and so never the same one twice."""
    samples, _ = talk([1.5, 0.4, 0.3, 0.5, 2, 1.2, 0.4, 1.5, 0.3, 0.4, 3, 0.5])
    soundfile.write(path, np.resize((samples * 32767).astype(np.int16), round(60 * minutes * RATE)), RATE)
    return path


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="to cut. A tenth is cut too, to compare memory.")
    parser.add_argument("--transcribed-minutes", type=float, default=3, help="to cut and transcribe")
    parser.add_argument("--asr", default="openai/whisper-base", help="a hub repo")
    flags = parser.parse_args(arguments)
    model = SegmentSettings(asr=flags.asr).find_asr(HubClient()).folder

    print(f"{measure.hardware(torch.device('cpu'))}, {flags.asr}. Times are of whole commands.\n")
    print_header("job", "minutes", "clips", "seconds", "times real time", "peak GiB")

    def run(job: str, minutes: float, command: list[str | Path]) -> tuple[float, float]:
        output, seconds, memory = measure.run_command(command)
        clips, speed = json.loads(output)["clips"], 60 * minutes / seconds
        print_row(job, f"{minutes:g}", clips, f"{seconds:.1f}", f"{speed:.1f}", f"{memory:.2f}")
        return seconds, memory

    with tempfile.TemporaryDirectory() as folder:

        def segment(job: str, minutes: float, asr: str | Path) -> tuple[float, float]:
            file = write_recording(Path(folder, f"{job}-{minutes}.wav"), minutes)
            options: list[str | Path] = ["--asr", asr, "--language", "en", "--device", "cpu"]
            return run(job, minutes, [*MTK, "segment", file, "--out", file.with_suffix(".jsonl"), *options])

        _, short_memory = segment("cutting alone", flags.minutes / 10, "none")
        cutting, long_memory = segment("cutting alone", flags.minutes, "none")
        own, _ = segment("with transcripts", flags.transcribed_minutes, model)
        file = write_recording(Path(folder, "plain.wav"), flags.transcribed_minutes)
        plain, _ = run("a plain loop", flags.transcribed_minutes, [sys.executable, "-c", PLAIN_LOOP, file, model])

    print(f"\nCutting alone runs at {60 * flags.minutes / cutting:.0f} times real time. The target is 100.")
    print(f"With transcripts, mtk is {plain / own:.2f} times as fast as the plain loop. The target is 1.")
    print(f"Ten times the audio takes {long_memory / short_memory:.2f} times the memory. The limit is 1.2.")


if __name__ == "__main__":
    main()
