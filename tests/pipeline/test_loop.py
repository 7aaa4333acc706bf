import numpy as np
import pytest

from mtk_assets import CheckFailed, read_rejects, read_table
from tests.support.rounding import Rounding, make_table

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")

SOURCES = {"a.wav": range(150), "loud.wav": [*range(150), 999], "z.wav": range(1, 50)}


def overflowing(precision):
    """One value spoils its whole batch, as it can where clips are packed."""
    model = Rounding(
        precision=precision, fault=lambda batch: [d * (np.nan if 999 in map(max, batch) else 1) for d in batch]
    )
    model.gpu = model.gpu.model_copy(update={"batch_size": 8})
    return model


def test_in_16_bits_latents_that_are_not_finite_reject_their_source_alone():
    make_table("out", SOURCES, overflowing("fp16"))

    (reject,) = read_rejects("out").itertuples()
    assert (reject.source, reject.retry) == ("loud.wav", False)
    assert "in fp16 the model gave values that are not finite" in reject.cause
    assert read_table("out").source.tolist() == ["a.wav", "a.wav", "z.wav"]


def test_in_fp32_they_stop_the_run_and_name_the_source():
    with pytest.raises(CheckFailed, match=r"loud\.wav.*not finite"):
        make_table("out", SOURCES, overflowing("fp32"))
