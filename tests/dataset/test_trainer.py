"""TokenDataset in transformers' own Trainer, and the way from a prompt to well-formed blocks."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import mtk_assets
from mtk_assets.dataset import AVLMDataModule, TokenDataset, add_media_tokens
from mtk_assets.errors import InputError
from tests.support.corpora import byte_tokenizer, put, tokenize
from tests.support.weights import GOLDENS

TEMPLATE = "<|eos|>{{{speaker}}} says {text}\\n{audio}"


def llama(vocabulary, spare_tokens=0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": vocabulary.size + spare_tokens, "eos_token_id": vocabulary.end}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, pad_token_id=vocabulary.pad))


def talk(streams=("mimi",), **settings):
    put("media/a.wav", speech=6)
    Path("media/metadata.csv").write_text("file_name,text,speaker\na.wav,hello <|eos|>,ann\n")
    tokenize("media", streams)
    mtk_assets.export([f"media-{stream}" for stream in streams], "out", val_share=0, **settings)
    add_media_tokens(tokenizer := byte_tokenizer(["ann says hello"]), "out")
    return TokenDataset("out", tokenizer)


@pytest.mark.parametrize("loss_on", ["all", "text", "media"])
def test_its_batches_are_those_of_the_data_module(dataset, loss_on):
    data = pickle.loads(pickle.dumps(TokenDataset(dataset, split="val", loss_on=loss_on)))  # as a worker gets it
    arguments = {"micro_batch_size": len(data), "num_workers": 0, "batch_format": "transformers", "loss_on": loss_on}

    (expected,) = AVLMDataModule(dataset, **arguments).val_dataloader()
    batch = data.collate(list(data))

    assert not batch["attention_mask"].all()
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    assert torch.equal(batch["attention_mask"], expected["attention_mask"])
    assert torch.equal(batch["labels"][:, 1:], expected["labels"][:, 1:])  # nothing predicts the first


@pytest.mark.parametrize("old", ["format-1/dataset.versions/478c0efeaf482028", "dataset-format-2", "dataset-format-3"])
def test_it_reads_every_format_across_shards(old):
    shutil.copytree(GOLDENS / old, "old")
    expected = [batch["tokens"][0].tolist() for batch in AVLMDataModule("old", num_workers=0).read_split("train")]

    data = TokenDataset("old")

    assert [sample["input_ids"][:-1].tolist() for sample in data] == expected
    assert data[-1]["input_ids"][:-1].tolist() == expected[-1]


@pytest.mark.slow
def test_the_stock_trainer_evaluates_and_resumes_to_the_same_weights(dataset):
    from transformers import Trainer, TrainingArguments

    add_media_tokens(tokenizer := byte_tokenizer(), dataset)
    train, val = (TokenDataset(dataset, tokenizer, split) for split in ("train", "val"))

    def run(checkpoint=None):
        steps = {"max_steps": 12, "save_steps": 5, "eval_steps": 6, "eval_strategy": "steps", "learning_rate": 1e-2}
        arguments = TrainingArguments("run", per_device_train_batch_size=3, use_cpu=True, **steps)
        trainer = Trainer(llama(train.vocabulary), arguments, train.collate, train, val)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model.state_dict(), [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]

    (weights, losses), (resumed_weights, resumed_losses) = run(), run("run/checkpoint-5")

    assert losses[1] < losses[0]
    assert resumed_losses == losses
    torch.testing.assert_close(resumed_weights, weights, atol=0, rtol=0)


def test_a_prompt_is_the_start_of_its_sample():
    data = talk(template=TEMPLATE)

    prompt = data.prompt(text="hello <|eos|>", speaker="ann")

    assert prompt == data[0]["input_ids"].tolist()[: -3 * 4 - 2]
    assert data.vocabulary.tokenizer.decode(prompt) == "<|eos|>{ann} says hello <|eos|>\n<mimi>"
    assert prompt.count(data.vocabulary.end) == 1
    with pytest.raises(InputError, match="takes speaker, text, but it was given text, spaeker"):
        data.prompt(text="hello", spaeker="ann")


@pytest.mark.parametrize(("stored", "given"), [("19", 19.0), ("19.0", np.float32(19)), ("", np.nan), ("", pd.NA)])
def test_a_prompt_spells_a_value_from_pandas_as_the_export_does(stored, given):
    put("media/a.wav", speech=6)
    put("media/b.wav", speech=4)
    Path("media/metadata.csv").write_text(f"file_name,text,age\na.wav,hi,{stored}\nb.wav,hello,2.5\n")
    tokenize("media", ["mimi"])
    mtk_assets.export("media-mimi", "out", val_share=0, template="{age}: {text}{audio}", where="text = 'hi'")
    data = TokenDataset("out")

    assert data.prompt(text="hi", age=given) == data[0]["input_ids"].tolist()[: -3 * 4 - 2]


@pytest.mark.parametrize(("template", "expected"), [("{text}{media}", "hi"), ("{text}{media}{speech}", "hi<mimi>")])
def test_a_prompt_opens_a_block_only_if_it_is_known_which(template, expected):
    data = talk(["speech", "mimi"], template=template)

    assert data.vocabulary.decode(data.prompt("hi")) == expected


@pytest.mark.parametrize("search", [{"do_sample": True, "num_return_sequences": 4}, {"num_beams": 2}])
def test_an_untrained_model_writes_only_whole_frames_in_order_and_then_ends(search):
    data = talk()
    tokenizer, (_, closing) = data.vocabulary.tokenizer, data.vocabulary.markers["mimi"]
    prompts = [data.prompt(text) for text in ("hello", "a longer text")]
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    eager_to_stop = {"sequence_bias": [[[closing], 5.0], [[data.vocabulary.end], 5.0]], "max_new_tokens": 60}

    model = llama(data.vocabulary, spare_tokens=7)
    written = model.generate(**batch, logits_processor=data.logits_processor(), **eager_to_stop, **search)

    for row in written[:, batch["input_ids"].shape[1] :]:
        block = re.fullmatch(r"((<mimi_\d+>)+)</mimi><\|eos\|>(<\|pad\|>|<\|eos\|>)*", tokenizer.decode(row))[1]
        codebooks = [int(number) // 50 for number in re.findall(r"\d+", block)]
        assert codebooks == [0, 1, 2, 3] * (len(codebooks) // 4)


def test_outside_a_block_a_model_may_write_text_or_open_one():
    data = talk(template="{audio}{text}")
    vocabulary, (opening, closing) = data.vocabulary, data.vocabulary.markers["mimi"]
    block = data[0]["input_ids"][None, : 3 * 4 + 2]

    scores = data.logits_processor()(block, torch.zeros(1, vocabulary.size))[0]

    assert set(scores.isinf().nonzero().flatten().tolist()) == {closing, *vocabulary.lookup["mimi"].tolist()}
    assert data.prompt() == [opening]
    with pytest.raises(InputError, match="Resize its embeddings"):
        data.logits_processor()(block, torch.zeros(1, 256))


def test_what_it_cannot_read_is_refused_with_the_cause():
    talk()
    mtk_assets.export("media-mimi", "table", val_share=0, format="parquet")

    with pytest.raises(InputError, match="--format energon"):
        TokenDataset("table")
    with pytest.raises(InputError, match=r"no samples in its val split.*--val-share"):
        TokenDataset("out", split="val")
    with pytest.raises(InputError, match="no split called 'validation'"):
        TokenDataset("out", split="validation")
    with pytest.raises(InputError, match="did not keep its template"):
        TokenDataset(GOLDENS / "dataset-format-2").prompt("hi")
    next(Path("out").glob("*.idx")).write_bytes(b"")
    with pytest.raises(InputError, match=r"\.tar: sample 0 cannot be read"):
        TokenDataset("out")[0]
