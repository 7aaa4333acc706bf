"""Batches in the shapes that Megatron and Transformers take."""

from itertools import islice, pairwise
from pathlib import Path

import pytest
import torch

from mtk_assets.dataset import AVLMDataModule
from mtk_assets.dataset.export import export
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.errors import InputError
from tests.support.corpora import put, refs, tokenize

pytestmark = pytest.mark.filterwarnings("ignore:Samples over seq_length")


def whole_samples(dataset):
    """Each with its end token."""
    batches = AVLMDataModule(dataset, num_workers=0).read_split("train")
    return {b["__keys__"][0]: torch.cat([b["tokens"][0], b["labels"][0, -1:]]) for b in batches}


def tiny_llama(vocab_size):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, initializer_range=0.5, **sizes)).eval()


@pytest.mark.parametrize("arguments", [{"packing_buffer_size": 10}, {"micro_batch_size": 3}])
def test_a_llama_gives_each_sample_the_states_and_loss_that_it_has_alone(dataset, arguments):
    module = AVLMDataModule(dataset, seq_length=200, num_workers=0, batch_format="transformers", **arguments)
    model = tiny_llama(module.vocabulary.size)
    batch = next(module.train_dataloader())

    together = model(**batch, output_hidden_states=True)

    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    tokens, states, losses = batch["input_ids"][real], together.hidden_states[-1][real], []
    ends = ((tokens == module.vocabulary.end).nonzero().flatten() + 1).tolist()
    known = [sample.tolist() for sample in whole_samples(dataset).values()]
    assert len(ends) > 1
    assert ends[-1] == len(tokens)
    for start, stop in pairwise([0, *ends]):
        alone = model(input_ids=tokens[None, start:stop], labels=tokens[None, start:stop], output_hidden_states=True)
        assert tokens[start:stop].tolist() in known
        torch.testing.assert_close(states[start:stop], alone.hidden_states[-1][0], atol=1e-4, rtol=0)
        losses.append(alone.loss * (stop - start - 1))
    torch.testing.assert_close(together.loss, sum(losses) / (len(tokens) - len(ends)))
    assert "__keys__" not in batch


def test_a_batch_with_no_text_to_learn_has_a_loss_of_zero():
    put("media/a.wav", speech=6)
    export(refs(tokenize("media", ["speech"])), "out", TrainingSettings(val_share=0))
    with pytest.raises(InputError, match='has no sample with a text, but loss_on is "text"'):
        AVLMDataModule("out", num_workers=0, loss_on="text")
    put("media/test/b.wav", speech=6)
    Path("media/test/b.txt").write_text("held out")
    export(refs(tokenize("media", ["speech"])), "out", TrainingSettings(val_share=0))

    module = AVLMDataModule("out", num_workers=0, loss_on="text", batch_format="transformers")

    assert tiny_llama(module.vocabulary.size)(**next(module.train_dataloader())).loss == 0


@pytest.mark.parametrize("seq_length", [19, 30])
def test_rows_for_transformers_fit_and_hold_every_token_once(without_text, seq_length):
    module = AVLMDataModule(without_text, seq_length=seq_length, num_workers=0, batch_format="transformers")

    rows = [batch["input_ids"][0] for batch in module.read_split("train")]

    found, expected = torch.cat(rows), torch.cat(list(whole_samples(without_text).values()))
    assert max(map(len, rows)) == seq_length
    assert torch.equal(found[found != module.vocabulary.end], expected[expected != module.vocabulary.end])


def test_packed_rows_for_megatron_are_full_length_with_the_borders_of_their_samples(dataset):
    samples = whole_samples(dataset)
    module = AVLMDataModule(dataset, seq_length=150, packing_buffer_size=10, num_workers=0, batch_format="megatron")

    for batch in module.read_split("train"):
        lengths = [len(samples[key]) - 1 for key in batch["__keys__"]]
        with_padding = [*lengths, *filter(None, [150 - sum(lengths)])]
        assert {batch[name].shape for name in ("tokens", "labels", "loss_mask", "position_ids")} == {(1, 150)}
        assert batch["cu_seqlens"].diff().tolist() == [with_padding]
        assert batch["position_ids"].tolist() == [[place for length in with_padding for place in range(length)]]
        assert (batch["cu_seqlens"].dtype, batch["max_seqlen"].dtype) == (torch.int32, torch.int32)
        assert batch["max_seqlen"].tolist() == [max(with_padding)]
        assert batch["cu_seqlens_argmin"].item() == len(with_padding) + 1
        assert batch["loss_mask"].sum() == sum(lengths)
        assert "attention_mask" not in batch


def test_the_last_batch_of_a_pass_has_megatrons_full_shape(dataset):
    samples = whole_samples(dataset)
    size = len(samples) - 1
    module = AVLMDataModule(dataset, seq_length=100, micro_batch_size=size, num_workers=0, batch_format="megatron")

    _, last = module.read_split("train")

    (key,) = last["__keys__"]
    assert {last[name].shape for name in ("tokens", "labels", "loss_mask", "position_ids")} == {(size, 100)}
    assert last["loss_mask"].sum(1).tolist() == [len(samples[key]) - 1] + [0] * (size - 1)


def test_the_loaders_serve_as_megatrons_external_ones(dataset):
    def module():
        return AVLMDataModule(dataset, seq_length=100, micro_batch_size=2, num_workers=0, batch_format="megatron")

    first, second = module(), module()
    loader, validation = first.train_dataloader(), first.val_dataloader()
    assert [next(loader)["tokens"].shape for _ in range(3)] == [(2, 100)] * 3
    torch.save(loader.save_state(), "state.pt")

    second.load_state_dict(torch.load("state.pt"))

    assert [next(loader)["__keys__"] for _ in range(20)] == [
        b["__keys__"] for b in islice(second.train_dataloader(), 20)
    ]
    one_pass = [batch["__keys__"] for batch in validation]
    assert [next(validation)["__keys__"] for _ in one_pass * 2] == one_pass * 2
