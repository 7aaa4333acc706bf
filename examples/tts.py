"""From a folder of transcribed recordings to generated speech, with a small Llama that is trained from scratch.

python examples/tts.py recordings/ --say "Hello there."
"""

import argparse
import sys
from pathlib import Path

import soundfile
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import mtk_assets
from mtk_assets.dataset import TokenDataset
from mtk_assets.errors import MtkError

CODEBOOKS, FRAMES_PER_SECOND = 8, 12.5


def train(data: TokenDataset, folder: Path, steps: int) -> LlamaForCausalLM:
    """Goes on from the last checkpoint in `folder`, if it has one."""
    vocabulary = data.vocabulary
    tokens = {"vocab_size": vocabulary.size, "pad_token_id": vocabulary.pad, "eos_token_id": vocabulary.end}
    sizes = {"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**tokens, **sizes, tie_word_embeddings=True))
    schedule = {"max_steps": steps, "learning_rate": 3e-3, "warmup_steps": steps // 30, "lr_scheduler_type": "cosine"}
    saving = {"logging_steps": 50, "save_steps": 250, "save_total_limit": 1}
    batches = {"per_device_train_batch_size": 16, "train_sampling_strategy": "group_by_length"}
    arguments = TrainingArguments(str(folder), **batches, **schedule, **saving)
    Trainer(model, arguments, data.collate, data).train(resume_from_checkpoint=get_last_checkpoint(folder))
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small text-to-speech model, and let it speak.")
    parser.add_argument("recordings", help="a folder with NAME.txt beside each recording, or any other corpus")
    parser.add_argument("--say", nargs="+", required=True, help="the texts to speak")
    parser.add_argument("--out", type=Path, default=Path("tts"), help="for the tokens, the model and its speech")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--takes", type=int, default=1, help="how often to speak each text")
    parser.add_argument("--max-seconds", type=float, default=10, help="of each take")
    args = parser.parse_args()

    mtk_assets.tokenize(args.recordings, args.out / "tokens", codebooks=CODEBOOKS)
    exported = mtk_assets.export(args.out / "tokens", args.out / "data", template="{text}{audio}", val_share=0)
    data = TokenDataset(args.out / "data", loss_on="media")
    set_seed(0)
    run = f"model-{exported['digest'][:8]}-{args.steps}"  # other data or another schedule starts afresh
    model = train(data, args.out / run, args.steps)

    mimi = mtk_assets.Mimi(codebooks=CODEBOOKS)
    sampling = {"do_sample": True, "temperature": 0.7, "num_return_sequences": args.takes}
    limit = CODEBOOKS * round(args.max_seconds * FRAMES_PER_SECOND)
    for number, text in enumerate(args.say):
        prompt = torch.tensor([data.prompt(text=text)], device=model.device)
        takes = model.generate(prompt, logits_processor=data.logits_processor(), max_new_tokens=limit, **sampling)
        for take, tokens in enumerate(takes[:, prompt.shape[1] - 1 :]):  # from the opening marker on
            samples = mimi.decode(mimi.from_text(data.vocabulary.decode(tokens), CODEBOOKS))
            soundfile.write(file := args.out / f"said-{number}-{take}.wav", samples, mimi.sample_rate)
            print(f"{file}: {text}")


if __name__ == "__main__":
    try:
        main()
    except MtkError as error:
        sys.exit(str(error))
