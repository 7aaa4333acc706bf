import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets import kernels
from mtk_assets.devices import exact_inference

SIZES = st.integers(1, 12)


@given(SIZES, SIZES, SIZES, SIZES)
def test_conv3x3_is_the_plain_convolution(height, width, ins, outs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, height, width, ins), torch.randn(outs, ins, 3, 3) / ins, torch.randn(outs)

    plain = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)

    torch.testing.assert_close(kernels.Conv3x3(weight, bias)(x), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("packed", [True, False])
def test_linear_is_the_plain_product_with_or_without_packing(packed, monkeypatch):
    if not packed:
        monkeypatch.setattr(kernels, "can_pack", lambda: False)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 24, 5).transpose(1, 2), torch.randn(24, 7).T, torch.randn(7)

    torch.testing.assert_close(kernels.Linear(weight, bias)(x), F.linear(x, weight, bias))


def test_tf32_is_off_during_inference_and_restored_after():
    before = torch.backends.cudnn.conv.fp32_precision

    with exact_inference():
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"

    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"
