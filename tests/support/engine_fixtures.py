"""The fixtures of the engine group's tests."""

import pytest

from mtk_assets.engine import chain
from mtk_assets.engine.backends import cpu, tools
from tests.support.engine_builders import FakeNvidia, write_clip, write_model


@pytest.fixture
def _no_nvidia_tools(tmp_path, monkeypatch):
    """The same on a machine that has them."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(tools, "DEFAULT_TRTEXEC", str(tmp_path / "bin/trtexec"))
    for name in ("INPUT_NAME", "H", "W", "DS_ERR_LOG", "USE_NEW_NVSTREAMMUX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def _short_measurements(request, monkeypatch):
    if "measuring_memory" not in request.fixturenames:  # that starts a new Python
        monkeypatch.setattr(cpu.CpuBackend, "peak_memory", lambda *_: None)
    monkeypatch.setattr(cpu, "PROBE_SECONDS", (0, 0.01))
    monkeypatch.setattr(cpu, "PIPELINE_SECONDS", (0, 0.02))
    monkeypatch.setattr(cpu, "LONGEST_SECONDS", 0.02)


@pytest.fixture
def _no_drawing(request, monkeypatch):
    """A plot takes longer than a whole fake sweep, so only the tests that look at one draw it."""
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr(chain, "plot", lambda profile: b"")


@pytest.fixture
def drawing():
    pass


@pytest.fixture
def measuring_memory():
    pass


@pytest.fixture
def nvidia(tmp_path):
    return FakeNvidia(tmp_path / "bin")


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4")


@pytest.fixture
def model():
    return write_model("model.onnx")


@pytest.fixture
def quick_engines(_no_nvidia_tools, _short_measurements, _no_drawing):
    """What every test that may measure an engine needs."""
