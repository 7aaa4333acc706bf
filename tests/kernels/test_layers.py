"""Every kernel's layers against torch's own operators in float64."""

import multiprocessing
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mtk_assets.core.devices import exact_inference
from mtk_assets.kernels import plain
from mtk_assets.kernels.probe import load_kernel
from mtk_assets.kernels.winograd import Winograd
from tests.support.kernels import CPU, INTERPRETED, NATIVE

SIZES = st.integers(1, 9)
CHANNELS = st.sampled_from([1, 6, 16, 72, 136])  # below, at and beyond a tile
each_kernel = pytest.mark.parametrize(("name", "device"), [*NATIVE, INTERPRETED])
a_few = settings(max_examples=8)


def drawn(device, *shapes):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(device) for shape in shapes]


def assert_fp32(actual, expected, limit=3e-6):
    """One product in TF32 or float16 would be off by 3e-4."""
    assert (actual.shape, actual.dtype) == (expected.shape, torch.float32)
    assert (actual - expected).abs().max() <= limit * max(1, expected.abs().max())


def conv3d(x, weight, bias, padding, stride=1, mode="constant"):
    padded = F.pad(x.double().permute(0, 4, 1, 2, 3), padding, mode)
    return F.conv3d(padded, weight.double(), bias.double(), (1, stride, stride)).permute(0, 2, 3, 4, 1)


@each_kernel
@a_few
@given(st.sampled_from([1, 7, 300]), CHANNELS, CHANNELS, st.booleans(), st.booleans())
def test_linear(name, device, rows, ins, outs, has_bias, stored_in_bf16):
    x, weight, bias = drawn(device, (2, ins, rows), (ins, outs), (outs,))
    x, weight = x.mT, weight.T.bfloat16().float() if stored_in_bf16 else weight.T

    with exact_inference():
        actual = load_kernel(name).linear(weight, bias if has_bias else None)(x)

    assert_fp32(actual, F.linear(x.double(), weight.double(), bias.double() * has_bias))


@each_kernel
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_weights_may_be_of_any_magnitude(name, device, scale):
    x, weight = drawn(device, (5, 16), (16, 16))

    with exact_inference():
        actual = load_kernel(name).linear(weight * scale, None)(x)

    assert_fp32(actual / scale, F.linear(x.double(), weight.double()))


@each_kernel
@a_few
@given(CHANNELS, CHANNELS, SIZES, SIZES, st.integers(0, 200))
def test_conv1d(name, device, ins, outs, width, stride, extra):
    x, weight, bias = drawn(device, (width + extra, ins), (outs, ins, width), (outs,))

    with exact_inference():
        actual = load_kernel(name).conv1d(weight, bias, stride)(x)

    assert_fp32(actual, F.conv1d(x.double().T, weight.double(), bias.double(), stride).T)


@pytest.mark.parametrize(("name", "device"), NATIVE)
@a_few
@given(st.sampled_from([(2, 1), (8, 4), (10, 5), (3, 1)]), st.integers(0, 40))
def test_conv1d_with_a_large_weight_or_over_phases(name, device, shape, extra):
    width, stride = shape
    x, weight, bias = drawn(device, (width + extra, 200), (180, 200, width), (180,))

    with exact_inference():
        actual = load_kernel(name).conv1d(weight, bias, stride)(x)

    assert_fp32(actual, F.conv1d(x.double().T, weight.double(), bias.double(), stride).T)


@pytest.mark.parametrize(("name", "device"), NATIVE)
def test_one_conv3x3_takes_frames_of_changing_size(name, device):
    x, weight, bias = drawn(device, (1, 2, 40, 40, 72), (72, 72, 3, 3), (72,))
    conv = load_kernel(name).conv3x3(weight, bias)

    for side in (4, 40, 9):
        with exact_inference():
            actual = conv(frames := x[:, :, :side, :side])
        assert_fp32(actual, conv3d(frames, weight[:, :, None], bias, (1, 1, 1, 1)), limit=2e-5)


@each_kernel
def test_near_silence_keeps_its_bits(name, device):
    samples, weight = drawn(device, (50, 1), (16, 1, 7))

    with exact_inference():
        actual = load_kernel(name).conv1d(weight, None, 1)(samples * 2**-16)

    assert_fp32(actual * 2**16, F.conv1d(samples.double().T, weight.double()).T)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_onnx_runtimes_products_work_in_a_forked_process():
    x, weight = drawn(CPU, (64, 16), (16, 16))
    linear = load_kernel("onnxruntime").linear(weight, None)
    expected = linear(x).numpy()

    def as_a_data_loaders_worker():
        torch.set_num_threads(1)
        np.testing.assert_allclose(linear(x).numpy(), expected, atol=1e-5)

    (worker := multiprocessing.get_context("fork").Process(target=as_a_data_loaders_worker)).start()
    worker.join(10)
    worker.kill()

    assert worker.exitcode == 0


@each_kernel
@a_few
@given(SIZES, SIZES, CHANNELS, CHANNELS, st.sampled_from([1, 2]))
def test_conv3x3(name, device, height, width, ins, outs, stride):
    x, weight, bias = drawn(device, (2, 2, height * stride, width * stride, ins), (outs, ins, 3, 3), (outs,))

    with exact_inference():
        actual = load_kernel(name).conv3x3(weight, bias, stride)(x)

    expected = conv3d(x, weight[:, :, None], bias, (1, 1, 1, 1) if stride == 1 else (0, 1, 0, 1), stride)
    assert_fp32(actual, expected, limit=2e-5)  # Winograd's


@each_kernel
@a_few
@given(st.integers(1, 5), SIZES, CHANNELS, CHANNELS)
def test_conv_in_time(name, device, steps, side, ins, outs):
    x, weight, bias = drawn(device, (2, steps, side, 3, ins), (outs, ins, 3), (outs,))

    with exact_inference():
        actual = load_kernel(name).conv_in_time(weight, bias)(x)

    assert_fp32(actual, conv3d(x, weight[..., None, None], bias, (0, 0, 0, 0, 2, 0), mode="replicate"))


@each_kernel
@a_few
@given(SIZES, CHANNELS, st.booleans())
def test_frame_norm(name, device, side, channels, silu):
    x, scale, shift = drawn(device, (2, 3, side, 4, channels), (channels,), (channels,))

    with exact_inference():
        actual = load_kernel(name).frame_norm(x + 1, scale, shift, 0.01, silu)

    expected = F.layer_norm(x.double(), x.shape[2:], eps=0.01) * scale + shift
    assert_fp32(actual, F.silu(expected) if silu else expected)


@each_kernel
@a_few
@given(st.lists(st.tuples(st.sampled_from([1, 2, 70]), SIZES, st.integers(0, 90)), min_size=1, max_size=6), st.data())
def test_attention(name, device, runs, data):
    counts, moves, reaches = np.transpose(runs)
    first = np.repeat(np.cumsum(moves - 1), counts)
    last = np.maximum.accumulate(first + np.repeat(reaches, counts))
    width = data.draw(st.sampled_from([4, 64]))
    q, kv = drawn(device, (len(first), 2, width), (last[-1] + 1, 3, 2, width))

    with exact_inference():
        actual = load_kernel(name).attention(first, last, device)(q, kv[:, 1:])

    key = np.arange(len(kv))
    mask = torch.tensor((first[:, None] <= key) & (key <= last[:, None]), device=device)
    expected = F.scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in (q, kv[:, 1], kv[:, 2])), mask)
    assert_fp32(actual, expected.transpose(0, 1).flatten(1))


def test_short_clips_share_a_call_of_attention_and_a_long_one_needs_no_mask():
    frames = [30] * 6 + [1500]
    ends = np.repeat(np.cumsum(frames), frames)

    blocks = plain.Attention(ends - np.repeat(frames, frames), ends - 1, CPU).blocks

    assert [(keys.stop - keys.start, mask is None) for _, keys, mask in blocks] == [(60, False)] * 3 + [(1500, True)]


@given(SIZES, SIZES, st.integers(1, 400))
def test_winograd_takes_frames_in_blocks_of_any_size(height, width, pixels_at_once):
    x, weight, bias = drawn(CPU, (3, height, width, 4), (5, 4, 3, 3), (5,))

    with mock.patch.object(Winograd, "PIXELS_AT_ONCE", pixels_at_once):
        actual = Winograd(weight, bias, plain.Products)(x[None])[0]

    assert_fp32(actual, conv3d(x[None], weight[:, :, None], bias, (1, 1, 1, 1))[0], limit=2e-5)


def test_conv3x3_in_16_bits_loses_only_the_last_rounding():
    x, weight, bias = (tensor.bfloat16() for tensor in drawn(CPU, (1, 2, 8, 8, 4), (5, 4, 3, 3), (5,)))

    exact = conv3d(x, weight[:, :, None], bias, (1, 1, 1, 1))

    torch.testing.assert_close(plain.conv3x3(weight, bias)(x).double(), exact, atol=0.02, rtol=2**-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_elu_is_the_plain_one_at_any_size_and_keeps_nan(dtype):
    sizes = torch.logspace(-10, 30, 400)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.nan, torch.inf])]).to(dtype)

    torch.testing.assert_close(plain.elu(x, torch.empty_like(x)), F.elu(x), atol=2e-7, rtol=0, equal_nan=True)
