"""The outside world, as Dagster resources. Each holds settings, and hands out the object that does the work."""

from mtk_assets.core.process import Finished
from mtk_resources.deepstream import DeepStream
from mtk_resources.gpu import Gpu
from mtk_resources.hub import Hub
from mtk_resources.onnx_runtime import OnnxRuntime
from mtk_resources.ray_cluster import Ray
from mtk_resources.storage import Storage
from mtk_resources.tensorrt import TensorRT

__all__ = ["DeepStream", "Finished", "Gpu", "Hub", "OnnxRuntime", "Ray", "Storage", "TensorRT"]
