"""Ask whisper-base which digit each of the files from examples/tts.py says. docs/fine-tuning.md has the whole guide.

python examples/score_digits.py tts/
"""

import argparse
from pathlib import Path

import soundfile
import torch
from torchaudio.functional import resample
from transformers import WhisperForConditionalGeneration, WhisperProcessor

WHISPER, SAMPLE_RATE = "openai/whisper-base", 16_000
WORDS = "zero one two three four five six seven eight nine".split()
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Count the generated digits that Whisper recognizes.")
    parser.add_argument("folder", type=Path, help="with files named said-DIGIT-TAKE.wav")
    if not (files := sorted(parser.parse_args().folder.glob("said-?-*.wav"))):
        parser.error("the folder has no file named said-DIGIT-TAKE.wav")

    processor = WhisperProcessor.from_pretrained(WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    start = torch.tensor([processor.tokenizer.convert_tokens_to_ids(START)])
    spellings = [[f" {word}", f" {word.title()}", f" {digit}"] for digit, word in enumerate(WORDS)]
    # (digits, spellings). Each spelling is one token.
    choices = torch.tensor([processor.tokenizer(each, add_special_tokens=False).input_ids for each in spellings])[
        ..., 0
    ]

    right = 0
    for file in files:
        samples, rate = soundfile.read(file, dtype="float32")
        samples = resample(torch.from_numpy(samples), rate, SAMPLE_RATE).numpy()
        features = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        logits = model(features, decoder_input_ids=start).logits[0, -1]
        heard = int(logits[choices].logsumexp(dim=1).argmax())
        right += heard == int(file.stem.split("-")[1])
        print(f"{file.name}: {WORDS[heard]}")
    print(f"{right} of {len(files)} right")


if __name__ == "__main__":
    main()
