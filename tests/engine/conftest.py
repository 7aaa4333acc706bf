import pytest


@pytest.fixture(autouse=True)
def _always(quick_engines):
    pass


@pytest.fixture
def profile(mtk, model, clip):
    return lambda *flags, onnx=model, video=clip: mtk("engine", "profile", onnx, video, "--out", "out", *flags)
