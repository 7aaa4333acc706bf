"""CSM from stored ids, against transformers' own processor and its path from waveforms. CSM's weights are seeded."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

import mtk_assets
from mtk_assets.dataset import CsmDataset, accept_audio_codes
from mtk_assets.errors import InputError
from mtk_assets.media.audio import read_audio
from mtk_assets.samples import SAMPLES
from tests.support.corpora import PlannedFrames, byte_tokenizer, put, tokenize
from tests.support.mimi import published_mimi

FRAME = 1920
TINY_MIMI = {"model_type": "mimi", "hidden_size": 8, "num_filters": 2, "num_hidden_layers": 1, "intermediate_size": 8}
TINY_MIMI |= {"upsample_groups": 8, "codebook_dim": 4, "vector_quantization_hidden_dimension": 4, "num_quantizers": 4}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    special = {"bos_token": "<|bos|>", "additional_special_tokens": ["<|AUDIO|>", "<|audio_eos|>"]}
    tokenizer.add_special_tokens(special)
    return tokenizer


def small_config(tokenizer, codebooks=4, codec=TINY_MIMI, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_codebooks": codebooks}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    audio, audio_end = tokenizer.convert_tokens_to_ids(["<|AUDIO|>", "<|audio_eos|>"])
    tokens = {"audio_token_id": audio, "audio_eos_token_id": audio_end, "pad_token_id": audio}
    tokens |= {"bos_token_id": tokenizer.bos_token_id, "text_vocab_size": len(tokenizer)}
    depth = sizes | {"backbone_hidden_size": 16}
    return transformers.CsmConfig(**sizes | tokens | changes, depth_decoder_config=depth, codec_config=dict(codec))


def small_csm(config):
    torch.manual_seed(0)
    return transformers.CsmForConditionalGeneration(config)


def export(rows, header="file_name,text,speaker", mimi=None):
    """Recording N has N + 1 frames of 4 codebooks."""
    for number in range(len(rows)):
        put(f"media/{number}.wav", speech=2 * (number + 1))
    Path("media/metadata.csv").write_text("\n".join([header, *(f"{n}.wav,{row}" for n, row in enumerate(rows))]))
    tokenize("media", ["mimi"], mimi=mimi)
    mtk_assets.export("media-mimi", "out", format="parquet", val_share=0)


def by_length(data):
    return sorted(data, key=lambda sample: len(sample["audio_codes"]))


def loss_and_gradients(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.slow
def test_stored_ids_give_the_loss_and_gradients_of_waveforms_and_train_in_the_stock_trainer(tokenizer):
    speech = np.concatenate([block.samples for block in read_audio(SAMPLES / "speech/austen-0880.wav")])
    clips = [speech[: frames * FRAME] for frames in (7, 12, 20)]  # whole frames: transformers pads in its own way
    texts = ["A text that is the longest.", "Short.", "The third."]
    Path("media").mkdir()
    for number, clip in enumerate(clips):
        soundfile.write(f"media/{number}.wav", clip, 24_000, "FLOAT")
    lines = [f"{number}.wav,{text},{number % 2}" for number, text in enumerate(texts)]
    Path("media/metadata.csv").write_text("\n".join(["file_name,text,speaker", *lines]))
    mtk_assets.tokenize("media", "tokens", checkpoint=str(published_mimi()), codebooks=32)
    mtk_assets.export("tokens", "out", format="parquet", val_share=0)
    model = small_csm(small_config(tokenizer, codebooks=32))
    model.codec_model = transformers.MimiModel.from_pretrained(published_mimi())
    processor = transformers.CsmProcessor(transformers.EncodecFeatureExtractor(sampling_rate=24_000), tokenizer)
    turns = [f"<|bos|>[{number % 2}]{text}<|eos|><|AUDIO|><|audio_eos|>" for number, text in enumerate(texts)]
    waveforms = processor(turns, clips, output_labels=True, return_tensors="pt")
    expected = loss_and_gradients(model, waveforms)

    data = CsmDataset("out", processor, model.config)
    batch = data.collate(by_length(data))
    found = loss_and_gradients(accept_audio_codes(model), batch)

    assert not batch["attention_mask"].all()
    for name in ("input_ids", "labels"):
        assert torch.equal(batch[name][batch["attention_mask"] == 1], waveforms[name][waveforms["attention_mask"] == 1])
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(loss_and_gradients(model, waveforms), expected, atol=0, rtol=0)

    arguments = transformers.TrainingArguments("run", max_steps=3, learning_rate=1e-2, save_strategy="no", use_cpu=True)
    trainer = transformers.Trainer(model, arguments, data.collate, data, data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


def test_frames_are_embedded_and_labelled_as_transformers_does_it(tokenizer):
    export(["one,0", "a longer text,1"])
    model = accept_audio_codes(small_csm(small_config(tokenizer)))
    data = CsmDataset("out", tokenizer, model.config)
    batch = data.collate(by_length(data))
    is_frame = batch["input_ids"] == model.config.audio_token_id
    batch["labels"][1, is_frame[1].nonzero()[0]] = -101
    for codebook in (module for module in model.codec_model.modules() if hasattr(module, "embed_sum")):
        codebook.embed_sum.normal_()
    audio = torch.randn(2, 1, 2 * FRAME)
    for row, frames in enumerate((1, 2)):
        batch["audio_codes"][row, :frames] = model.codec_model.encode(audio[None, row, :, : frames * FRAME])[0][0].T
    waveforms = {"input_values": audio, "input_values_cutoffs": torch.tensor([[FRAME], [2 * FRAME]])}

    expected = loss_and_gradients(model, batch | waveforms | {"audio_codes": None})

    torch.testing.assert_close(loss_and_gradients(model, batch), expected)


@pytest.mark.slow
def test_its_checkpoints_load_without_mtk_and_it_still_generates(tokenizer):
    model = accept_audio_codes(accept_audio_codes(small_csm(small_config(tokenizer))))

    model.save_pretrained("saved")

    assert json.loads(Path("saved/config.json").read_text())["architectures"] == ["CsmForConditionalGeneration"]
    loaded = transformers.CsmForConditionalGeneration.from_pretrained("saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    prompt = tokenizer(["<|bos|>[0]hi<|eos|>"], return_tensors="pt")
    greedy = {"max_new_tokens": 2, "do_sample": False, "depth_decoder_do_sample": False}
    assert torch.equal(model.eval().generate(**prompt, **greedy), loaded.generate(**prompt, **greedy))


def test_a_sample_is_one_turn_with_the_first_codebooks(tokenizer):
    export(["hi,bob", "say <|AUDIO|>,ann"])

    data = CsmDataset("out", tokenizer, small_config(tokenizer, codebooks=3))

    first, second = by_length(data)
    assert tokenizer.decode(first["input_ids"]) == "<|bos|>[1]hi<|eos|><|AUDIO|><|audio_eos|>"
    assert first["labels"].tolist() == [-100] * 7 + first["input_ids"][-2:].tolist()
    assert (second["input_ids"] == data.config.audio_token_id).sum() == 2
    assert second["audio_codes"].tolist() == mtk_assets.read_table("media-mimi").ids[1].reshape(2, 4)[:, :3].tolist()
    assert data.speakers == {"ann": 0, "bob": 1}


@pytest.mark.parametrize(
    ("column", "arguments", "starts"),
    [("speaker_id", {}, ["[7]", "[3]"]), ("voice", {"speaker": "voice"}, ["[7]", "[3]"]), ("voice", {}, ["[0]"] * 2)],
)
def test_speakers_come_from_a_column(tokenizer, column, arguments, starts):
    export(["a,7", "b,3"], header=f"file_name,text,{column}")

    data = CsmDataset("out", tokenizer, small_config(tokenizer), **arguments)

    assert [tokenizer.decode(sample["input_ids"][1:4]) for sample in by_length(data)] == starts


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (["a,0", ",0"], {}, r"1 of 2 train samples with no text, such as '1.wav'.\n.*--where"),
        (["a,0", "b,"], {}, r"1 of 2 train samples with no speaker, such as '1.wav'"),
        (["a,0"], {"codebooks": 8}, r"has 4 codebooks, and CSM needs 8.*--codebooks 8"),
        (["a,0"], {"vocab_size": 20}, r"has codebooks of 50 ids"),
        (["a,0"], {"text_vocab_size": 100}, r"the model's own tokenizer"),
        (["a,0"] * 3, {"max_position_embeddings": 9}, r"1 of 3 .* up to 10 positions.*'2.wav'.\n.*seconds <= 0.1[56]"),
    ],
)
def test_what_csm_would_drop_cut_or_crash_on_is_refused(tokenizer, rows, changes, message):
    export(rows)

    with pytest.raises(InputError, match=message):
        CsmDataset("out", tokenizer, small_config(tokenizer, **changes))


def test_all_faults_are_told_at_once_with_one_filter_that_settles_them(tokenizer):
    export(["a,0", ",0", "b,", "long,0"])

    with pytest.raises(InputError, match=r"(?s)4 codebooks.*no text.*no speaker.*over the model's 11") as raised:
        CsmDataset("out", tokenizer, small_config(tokenizer, codebooks=8, max_position_embeddings=11))

    assert str(raised.value).endswith("""--where "trim(text) <> '' AND speaker IS NOT NULL AND seconds <= 0.24".""")


def test_ids_of_another_checkpoint_are_refused_unless_the_codec_was_replaced(tokenizer):
    class OtherMimi(PlannedFrames):
        recipe = PlannedFrames(50).recipe.model_copy(update={"stand_in": False})

    export(["a,0"], mimi=OtherMimi(50))

    with pytest.raises(InputError, match="another checkpoint than CSM's codec"):
        CsmDataset("out", tokenizer, small_config(tokenizer))
    assert len(CsmDataset("out", tokenizer, small_config(tokenizer), custom_codec=True)) == 1


@pytest.mark.slow
def test_a_model_that_was_not_prepared_is_told_so(tokenizer):
    export(["a,0"])
    data = CsmDataset("out", tokenizer, config := small_config(tokenizer))
    arguments = transformers.TrainingArguments("run", max_steps=1, use_cpu=True)

    with pytest.raises(InputError, match=r"accept_audio_codes\(model\)"):
        transformers.Trainer(small_csm(config), arguments, data.collate, data).train()
