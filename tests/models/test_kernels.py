from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.core.devices import exact_inference
from mtk_assets.models import kernels

SIZES = st.integers(1, 12)


def plain_conv3x3(x, weight, bias):
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)


@given(SIZES, SIZES, SIZES, SIZES, st.integers(1, 400))
def test_conv3x3_is_the_plain_convolution_in_blocks_of_any_size(height, width, ins, outs, pixels_at_once):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, height, width, ins), torch.randn(outs, ins, 3, 3) / ins, torch.randn(outs)
    conv = kernels.Conv3x3(weight, bias)
    conv.PIXELS_AT_ONCE = pixels_at_once

    torch.testing.assert_close(conv(x), plain_conv3x3(x, weight, bias), atol=1e-4, rtol=0)


def test_conv3x3_in_16_bits_loses_only_the_last_rounding():
    torch.manual_seed(0)
    tensors = [torch.randn(shape).bfloat16() for shape in ((2, 8, 8, 4), (5, 4, 3, 3), (5,))]
    x, weight, bias = tensors

    exact = plain_conv3x3(*(tensor.float() for tensor in tensors))

    torch.testing.assert_close(kernels.Conv3x3(weight, bias)(x).float(), exact, atol=0.02, rtol=2**-7)


@pytest.mark.parametrize(
    "operators",
    [
        None,
        SimpleNamespace(),
        SimpleNamespace(_reorder_linear_weight=lambda weight: weight),
        SimpleNamespace(_reorder_linear_weight=lambda weight, rows: weight, _linear_pointwise=lambda x, *rest: x),
    ],
    ids=["installed", "missing", "other arguments", "other result"],
)
def test_linear_is_the_plain_product_whatever_becomes_of_the_private_operators(operators, monkeypatch):
    monkeypatch.setattr(kernels, "can_pack", kernels.can_pack.__wrapped__)
    if operators is not None:
        monkeypatch.setattr(torch.ops, "mkldnn", operators)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 24, 5).transpose(1, 2), torch.randn(24, 7).T, torch.randn(7)

    linear = kernels.Linear(weight, bias)

    assert linear.packed == (operators is None and torch.backends.mkldnn.is_available())
    torch.testing.assert_close(linear(x), F.linear(x, weight, bias))


@pytest.mark.parametrize("packed", [True, False])
@given(SIZES, SIZES, SIZES, SIZES, st.integers(0, 40))
def test_conv1d_is_the_plain_convolution(packed, ins, outs, width, stride, extra):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(width + extra, ins), torch.randn(outs, ins, width), torch.randn(outs)
    with mock.patch.object(kernels, "can_pack", return_value=packed and torch.backends.mkldnn.is_available()):
        conv = kernels.Conv1d(weight, bias, stride)

    torch.testing.assert_close(conv(x), F.conv1d(x.T, weight, bias, stride).T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_elu_is_the_plain_one_at_any_size_and_keeps_nan(dtype):
    sizes = torch.logspace(-10, 30, 400)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.nan, torch.inf])]).to(dtype)

    torch.testing.assert_close(kernels.elu(x, torch.empty_like(x)), F.elu(x), atol=2e-7, rtol=0, equal_nan=True)


def test_tf32_is_off_during_inference_and_restored_after():
    before = torch.backends.cudnn.conv.fp32_precision

    with exact_inference():
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"

    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"
