import dagster as dg

from mtk_assets.engine.backends import tools


class OnnxRuntime(dg.ConfigurableResource, tools.OnnxRuntime):
    """ONNX Runtime, on every core that this process may use."""
