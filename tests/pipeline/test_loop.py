import numpy as np
import pytest

from mtk_assets import CheckFailed, read_rejects, read_table
from mtk_assets.pipeline import loop
from mtk_assets.pipeline.encoded import Pending
from mtk_assets.pipeline.model import LoadedEncoder
from tests.support.rounding import Rounder, Rounding, make_table
from tests.support.tokenizers import content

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


@pytest.mark.parametrize("measure", ["latent_error", "distances"])
def test_a_comparison_that_gives_nan_fails_the_run(measure, monkeypatch):
    owner = Rounding if measure == "latent_error" else Rounder
    monkeypatch.setattr(owner, measure, lambda *_: np.float64("nan"))

    with pytest.raises(CheckFailed, match=r"does not match the reference: .* nan"):
        make_table("out", SOURCES, Rounding())


def test_a_source_is_not_blamed_if_the_reference_is_not_finite_either():
    with pytest.raises(CheckFailed, match=r"^nan\.wav.*in fp32.*not finite"), np.errstate(invalid="ignore"):
        make_table("out", {"a.wav": range(50), "nan.wav": [np.nan]}, Rounding(precision="fp16"))


def test_a_recipe_that_has_given_nothing_finite_publishes_nothing_and_rejects_nothing():
    broken = Rounding(precision="fp16", fault=lambda batch: [data * np.nan for data in batch])
    with pytest.raises(CheckFailed, match=r"not finite.*nothing was published"):
        make_table("out", SOURCES, broken)

    make_table("out", SOURCES, Rounding(precision="fp16"))

    assert read_rejects("out", version=1).empty


def test_one_new_source_that_overflows_is_a_reject():
    make_table("out", {"a.wav": range(50)}, overflowing("fp16"))
    make_table("out", {"loud.wav": [999]}, overflowing("fp16"))

    assert read_rejects("out").source.tolist() == ["loud.wav"]


def test_a_gpu_gets_the_next_batch_before_the_host_waits_for_the_last(monkeypatch):
    make_table("in-step", SOURCES, Rounding())
    events, queue = [], LoadedEncoder.queue

    def watched(encoder, batch):
        if encoder.path == "reference":
            return queue(encoder, batch)
        events.append("queue")
        return Pending(lambda: events.append("wait") or list(queue(encoder, batch)))

    monkeypatch.setattr(LoadedEncoder, "queue", watched)
    monkeypatch.setattr(loop, "QUEUES_WORK", {"cpu"})
    model = Rounding()
    model.gpu = model.gpu.model_copy(update={"batch_size": 1})

    make_table("ahead", SOURCES, model)

    # The first batch is checked before any other starts.
    assert events[:7] == ["queue", "wait", "queue", "queue", "wait", "queue", "wait"]
    assert content("ahead") == content("in-step")
