import gzip
import random
from types import SimpleNamespace

import numpy as np
import pytest

from mtk_assets.dataset import AVLMDataModule, Vocabulary, add_media_tokens
from mtk_assets.dataset.format import read_info
from mtk_assets.dataset.vocabulary import media_tokens
from mtk_assets.errors import InputError
from tests.support.corpora import byte_tokenizer, stored
from tests.support.weights import GOLDENS


def test_the_built_in_layout():
    vocabulary = Vocabulary()

    assert (vocabulary.text("é"), vocabulary.pad, vocabulary.end) == ([195, 169], 256, 257)
    assert vocabulary.block("video", np.array([0, 63_999])).tolist() == [258, 262, 64_261, 259]
    assert vocabulary.block("speech", np.array([0, 32_767])).tolist() == [260, 64_262, 97_029, 261]
    assert vocabulary.size == 97_030


def test_look_up_gives_what_tokenizing_the_text_does_whatever_the_order_of_ids(dataset):
    tokenizer, tokens = byte_tokenizer(["film number"]), media_tokens(read_info(dataset).spelling)
    tokenizer.add_tokens(random.Random(0).sample(tokens, 500))
    assert add_media_tokens(SimpleNamespace(tokenizer=tokenizer), dataset) == len(tokens) - 500
    assert add_media_tokens(tokenizer, dataset) == 0
    samples, module = stored(dataset), AVLMDataModule(dataset, tokenizer, num_workers=0)

    batches = list(module.read_split("train"))

    assert len(batches) > 10
    for batch in batches:
        expected = tokenizer.encode(gzip.decompress(samples[batch["__keys__"][0]]["txt.gz"]).decode())
        assert batch["tokens"].tolist() == [expected]
        assert module.vocabulary.decode([*expected, tokenizer.pad_token_id]) == tokenizer.decode(expected)
        assert batch["labels"].tolist() == [[*expected[1:], tokenizer.eos_token_id]]


@pytest.mark.parametrize("special", [True, False])
def test_text_that_looks_like_a_token_stays_text(dataset, special):
    tokenizer, spelling = byte_tokenizer(), read_info(dataset).spelling
    ordinary = tokenizer.vocab_size
    tokenizer.add_tokens(media_tokens(spelling), special_tokens=special)
    text = "<cosmos_5></cosmos> and <|audio_7|>, <|eos|> <<cosmos>>"

    ids = Vocabulary(tokenizer, spelling).text(text)

    assert max(ids) < ordinary
    assert tokenizer.decode(ids) == text


def test_missing_tokens_are_an_error_that_names_the_fix(dataset):
    tokenizer = byte_tokenizer()
    size = len(tokenizer)

    with pytest.raises(InputError, match=r"lacks 804 .*add_media_tokens.*resize"):
        AVLMDataModule(dataset, tokenizer)
    assert len(tokenizer) == size


def test_adding_tokens_asks_for_the_dataset():
    tokenizer = byte_tokenizer()
    size = len(tokenizer)

    with pytest.raises(InputError, match="dataset: is missing"):
        add_media_tokens(tokenizer)
    assert len(tokenizer) == size


def test_the_built_in_layout_has_special_tokens_and_spells_a_raw_batch():
    vocabulary = Vocabulary()

    assert vocabulary.special == set(range(256, vocabulary.size))
    assert vocabulary.decode([-200, -300, *b"hi", -100, vocabulary.end]) == "<image><audio>hi"
    tokenizer = byte_tokenizer()
    add_media_tokens(tokenizer, GOLDENS / "dataset-format-2")
    own = Vocabulary(tokenizer, read_info(GOLDENS / "dataset-format-2").spelling)
    assert own.decode([-200, *own.text("hi"), -100]) == "<image>hi"
