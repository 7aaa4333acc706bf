import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.errors import InputError
from mtk_assets.models.cosmos import fsq
from mtk_assets.models.cosmos.ids import from_text, to_text

CHUNKS = st.lists(st.lists(st.integers(0, 63_999), min_size=1), min_size=1)


def lists(chunks):
    return [chunk.tolist() for chunk in chunks]


@given(CHUNKS, st.sampled_from([" ", "", "\r\n"]))
def test_text_gives_its_ids_back(chunks, separator):
    assert lists(from_text(separator.join(map(to_text, chunks)))) == chunks


@pytest.mark.parametrize(
    "text",
    [
        "<cosmos> <cosmos_26200> <cosmos_7> </cosmos>",
        "<cosmos><cosmos_26200><cosmos_7></cosmos>",
        "<cosmos> 26200 7 </cosmos>",
        "<cosmos_26200> <cosmos_7>\n",
        "26200,7",
        "2 cosmos tokens:\r\n26200,7\r\nSaved: take 3.txt\r\n",
    ],
)
def test_every_written_form_is_read(text):
    assert lists(from_text(text)) == [[26200, 7]]
    assert to_text([26200, 7]) == "<cosmos> <cosmos_26200> <cosmos_7> </cosmos>"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no ids"),
        ("1,64000", "holds 64000"),
        ("1,-2", "'-2'"),
        ("1.5", "'1.5'"),
        ("9" * 23, "ids are whole numbers below"),
        ("<cosmos> 1 2", "cut off"),
        ("<cosmos> 1 </cosmos> 2", "'2' out of place"),
        ("<cosmos_1> <cosmos_2", "neither"),
        ("3 cosmos tokens:\n1,2", "announces 3 ids and holds 2"),
    ],
)
def test_faulty_text_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        from_text(text)


@given(CHUNKS, st.data())
def test_any_spelling_gives_its_ids_and_one_stray_word_gets_a_message(chunks, data):
    words = []
    for chunk in chunks:
        spelled = [data.draw(st.sampled_from([f"<cosmos_{value}>", str(value)])) for value in chunk]
        words += ["<cosmos>", *spelled, "</cosmos>"]
    separator = data.draw(st.sampled_from([" ", ",", ", ", "\t", "\r\n"]))

    assert lists(from_text(separator.join(words))) == chunks

    stray = data.draw(st.sampled_from(["<cosmos>", "</cosmos>", "<cosmos_", "<cosmos_64000>", "<", ">", "-1", "٣"]))
    words.insert(data.draw(st.integers(0, len(words))), stray)
    with pytest.raises(InputError):
        from_text(separator.join(words))


@given(st.lists(st.floats(-20, 20, width=32), min_size=6, max_size=6))
def test_an_id_holds_its_rounded_latents(values):
    latents = np.array([values], np.float32)

    ids = fsq.quantize(latents)

    np.testing.assert_array_equal(fsq.codes(ids) * (fsq.LEVELS // 2), fsq.bound(latents).round())
    assert fsq.distances(latents, ids) == 0


def test_distance_tells_a_near_tie_from_a_wrong_digit():
    latents = np.zeros((4, 6), np.float32)
    latents[:, 3] = np.arctanh(0.4999 / 2.002)
    ids = fsq.quantize(latents) + np.array([512, -512, 1024, 64_000])

    np.testing.assert_allclose(fsq.distances(latents, ids), [1e-4, 0.9999, 1.0001, np.inf], atol=1e-6)
