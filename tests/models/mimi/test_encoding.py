"""On the small Mimi: however a source is cut, packed or retried, it gives the result of one pass."""

import weakref
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtk_assets.errors import OutOfMemory
from mtk_assets.kernels.plain import PLAIN, QUERIES_AT_ONCE
from mtk_assets.models.mimi import model as fast
from mtk_assets.models.mimi import reference
from mtk_assets.models.mimi.config import FRAME_SAMPLES, MimiConfig, Row
from mtk_assets.pipeline.verifier import Verifier
from tests.support.kernels import NATIVE
from tests.support.mimi import DEVICES, joined, rows_of, thrice

SPEECH = thrice()[: 63 * 24_000 + 7]  # as if at 24 kHz: two rows and a part of a third, which ends inside a frame


@pytest.fixture(scope="module")
def verifier(mimi):
    return Verifier(mimi(codebooks=32))


@pytest.fixture(scope="module")
def one_pass(verifier):
    """transformers' result for all the speech in one call."""
    with mock.patch.object(reference, "BLOCK_FRAMES", len(SPEECH)):
        return verifier.expected(Row(SPEECH))


@pytest.fixture(scope="module")
def assert_one_pass(verifier, one_pass):
    def check(results, frames=slice(None)):
        expected = one_pass._make(part[frames] for part in one_pass)
        agreement = verifier.compare(expected, joined(results))
        assert verifier.model.exact_gate.fault(agreement) is None
        assert agreement.latent_error < 1e-4
        assert agreement.equal > 0.98 * agreement.ids

    return check


def test_the_small_mimis_ids_vary_in_every_codebook(one_pass):
    assert one_pass.ids.shape == (788, 32)
    assert min(len(set(column)) for column in one_pass.ids.T) > 100


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", ["fast", "reference"])
def test_rows_joined_are_one_pass(path, device, mimi, assert_one_pass):
    model = mimi(codebooks=32, path=path, device=device)
    encoder, rows = model.encoder(), rows_of(model, SPEECH)

    results = [encoder.encode([row])[0] for row in rows]

    assert [result.ids.shape for result in results] == [(375, 32), (375, 32), (38, 32)]
    assert len(rows[2].context) < 2 * len(rows[0].samples)
    assert_one_pass(results)


@pytest.mark.parametrize(("kernel", "device"), NATIVE)
def test_every_kernel_gives_one_pass(kernel, device, mimi, assert_one_pass):
    model = mimi(codebooks=32, kernel=kernel, device=str(device))

    assert_one_pass(model.encoder().encode([Row(SPEECH[: 150 * FRAME_SAMPLES])]), slice(150))


def test_the_block_sizes_of_a_gpu_give_one_pass(mimi, assert_one_pass, monkeypatch):
    for sizes in (fast.BLOCK_FRAMES, QUERIES_AT_ONCE):
        monkeypatch.setitem(sizes, "cpu", sizes["cuda"])
    model = mimi(codebooks=32)

    assert_one_pass(model.encoder().encode(rows_of(model, SPEECH)))


@settings(max_examples=8)
@given(st.data())
def test_no_cutting_packing_or_block_size_changes_a_result(mimi, assert_one_pass, data):
    sources = []
    for ends in data.draw(st.lists(st.sets(st.integers(1, 160), min_size=1, max_size=4), min_size=1, max_size=4)):
        first, *others = (SPEECH[a * FRAME_SAMPLES : b * FRAME_SAMPLES] for a, b in pairwise([0, *sorted(ends)]))
        sources.append(rows := [Row(first)])
        for samples in others:
            rows.append(rows[-1].followed_by(samples, len(SPEECH)))
    turns = data.draw(st.permutations([number for number, rows in enumerate(sources) for _ in rows]))
    queues = [iter(rows) for rows in sources]
    order, size = [next(queues[number]) for number in turns], data.draw(st.integers(1, 6))
    with mock.patch.dict(fast.BLOCK_FRAMES, cpu=data.draw(st.tuples(st.integers(3, 50), st.integers(10, 400)))):
        encoder = mimi(codebooks=32).encoder()

    results = [result for at in range(0, len(order), size) for result in encoder.encode(order[at : at + size])]

    for rows in sources:
        assert_one_pass([results[order.index(row)] for row in rows], slice(rows[-1].start + rows[-1].frames))


def test_a_row_in_order_needs_no_context_even_after_a_batch_that_ran_out_of_memory(mimi, assert_one_pass):
    model = mimi(codebooks=32)
    encoder = model.encoder()
    first, *others = (replace(row, context=row.context * np.nan) for row in rows_of(model, SPEECH))
    results = encoder.encode([first])

    with mock.patch.object(encoder.network, "_quantize", side_effect=MemoryError), pytest.raises(OutOfMemory):
        encoder.encode(others)

    assert_one_pass(results + [encoder.encode([row])[0] for row in others])


def test_a_row_out_of_order_is_encoded_from_its_context_and_the_next_goes_on_from_it(mimi, assert_one_pass):
    model = mimi(codebooks=32)
    encoder, (_, second, third) = model.encoder(), rows_of(model, SPEECH)

    assert_one_pass(encoder.encode([third]), slice(750, None))
    assert_one_pass(encoder.encode([second]) + encoder.encode([third]), slice(375, None))


def test_the_context_is_just_the_receptive_field(mimi):
    model, context = mimi().reference().network.model, mimi().config.context_samples
    samples = torch.tensor(SPEECH[None, None, : context + 3 * FRAME_SAMPLES], requires_grad=True)
    latents = []

    with reference.part_of(model, "downsample").register_forward_hook(lambda _, __, output: latents.append(output)):
        model.encode(samples, None, 1)
    (gradient,) = torch.autograd.grad(latents[0][..., -1].sum(), samples)

    reach = context + 2 * FRAME_SAMPLES - gradient.flatten().nonzero().min()  # back from the last frame's start
    assert context - FRAME_SAMPLES < reach <= context


def test_attention_is_the_same_a_day_into_a_source():
    torch.manual_seed(0)
    qkv, config, results = torch.randn(20, 3, 8, 64), MimiConfig(), []
    for start in (1000, 24 * 45_000):
        past = {"layer": torch.zeros(249, 2, 8, 64)}  # keys that look the same at any position
        attend = fast.WindowedAttention([fast.Stretch(past, start, 10)], config, torch.device("cpu"), PLAIN)
        results.append(attend(qkv.clone(), "layer"))

    torch.testing.assert_close(*results, atol=1e-6, rtol=0)


def test_a_sources_state_is_bounded_and_is_freed_with_its_rows(mimi):
    model = mimi()
    encoder, rows, sizes = model.encoder(), rows_of(model, SPEECH), []
    for row in rows:
        encoder.encode([row])
        *_, past = row.carried[encoder.network]
        sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in past.values()))
    tensors = [weakref.ref(tensor) for tensor in past.values()]

    del rows, row, past

    assert len(set(sizes)) == 1
    assert [tensor() for tensor in tensors] == [None] * len(tensors) != []


@pytest.mark.parametrize("path", ["fast", "reference"])
@pytest.mark.parametrize("codebooks", [1, 2, 8])
def test_fewer_codebooks_are_the_first_columns(codebooks, path, mimi, one_pass):
    (result,) = mimi(codebooks=codebooks, path=path).encoder().encode([Row(SPEECH[: 10 * FRAME_SAMPLES])])

    assert result.ids.dtype == np.int32
    assert result.ids.tolist() == one_pass.ids[:10, :codebooks].tolist()


def test_dropping_the_encoder_frees_its_weights_at_once(mimi):
    network = weakref.ref(mimi().encoder().network)

    assert network() is None
