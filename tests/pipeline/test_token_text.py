"""Ids as a language model's text, and the way back from what it really writes."""

import numpy as np
import pytest

from mtk_assets import InputError, Mimi

ONE, TWO = "<mimi_1><mimi_2050>", "<mimi_3><mimi_2052>"


@pytest.mark.parametrize("seed", range(8))
def test_a_text_that_is_cut_anywhere_gives_the_whole_frames_before_the_cut(seed, caplog):
    random = np.random.default_rng(seed)
    ids = random.integers(2048, size=(5, random.integers(1, 33)))
    text = Mimi.to_text(ids)

    np.testing.assert_array_equal(Mimi.from_text(text), ids)
    np.testing.assert_array_equal(Mimi.from_text(text, codebooks=1), ids[:, :1])
    assert not caplog.text
    for cut in random.integers(len(text) // 2, len(text) - 1, size=20):
        whole = (text[:cut].count(">") - 1) // ids.shape[1]
        np.testing.assert_array_equal(Mimi.from_text(text[:cut]), ids[:whole])


@pytest.mark.parametrize(
    ("text", "dropped"),
    [
        (f"<mimi> {ONE}\n{TWO} </mimi>", None),
        (f"<mimi>{ONE}</mimi><mimi>{TWO}</mimi>", None),
        (f"{ONE}{TWO}", None),
        (f"Say it: <mimi>{ONE}{TWO}</mimi><|im_end|>", "other text ('Say it: <|im_end|>')"),
        (f"<mimi>{ONE}{TWO}<mimi_9>", "1 token of a cut-off frame"),
        (f"<mimi>{ONE}<mimi_9></mimi><mimi><mimi_2057>{TWO}", "1 token of a cut-off frame, 1 token out of codebook"),
        (f"<mimi>{ONE}<mimi_9>{TWO}<mimi_999999></mimi>", "2 tokens out of codebook order"),
        (f"{ONE}{TWO}</mimi>{ONE}", "2 tokens outside a block"),
        (f"<mimi_9000><mimi>{ONE}{TWO}\x1b", "1 token outside a block, other text ('\\x1b')"),
    ],
)
def test_whole_frames_are_kept_and_one_warning_names_the_rest(text, dropped, caplog):
    assert Mimi.from_text(text).tolist() == [[1, 2], [3, 4]]

    assert len(caplog.messages) == bool(dropped)
    assert not dropped or f"kept 2 frames of 2 codebooks, and dropped {dropped}" in caplog.text


@pytest.mark.parametrize(
    ("text", "codebooks", "message"),
    [
        ("Hello", None, "holds no block of Mimi tokens"),
        ("<mimi><mimi_1><mimi_4096>", None, "none goes through 3 codebooks"),
        (f"<mimi>{ONE}", None, "may be cut off in its first frame"),
        (f"<mimi><mimi_9>{ONE}<|endoftext|>", None, "may be cut off in its first frame"),
        (ONE, 8, "none goes through 8 codebooks"),
        (ONE, 0, "must be from 1 to 32"),
        ([ONE], None, "is of type list"),
    ],
)
def test_a_text_with_no_frame_gets_one_message(text, codebooks, message):
    with pytest.raises(InputError, match=message):
        Mimi.from_text(text, codebooks)


def test_a_lone_frame_is_whole_if_it_is_closed_or_has_the_codebooks_that_were_given_or_all():
    assert Mimi.from_text(f"<mimi>{ONE}</mimi>").tolist() == Mimi.from_text(ONE, codebooks=2).tolist() == [[1, 2]]
    assert Mimi.from_text(Mimi.to_text([[1] * 32]).removesuffix("</mimi>")).shape == (1, 32)


def test_flat_ids_are_not_spelled_since_their_codebooks_are_unknown():
    with pytest.raises(InputError, match=r"not \(frames, codebooks\)"):
        Mimi.to_text([1, 2])
