"""For a CPU: ONNX Runtime's matrix products, which are the fastest on some AMD cores. oneDNN does the rest."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from mtk_assets.kernels.packed import kernel_with


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Shared by a model's hundred sessions, which would each start their own. Threads do not survive a fork."""
    return ThreadPoolExecutor(threads)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy")
        constants = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in given.items()]
        product = helper.make_node("Gemm", ["x", *given], ["y"], transB=1)
        graph = helper.make_graph([product], "linear", [x], [y], constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.session._model_bytes = None  # a second copy of the weight, kept in case the provider changes
        self.outputs = len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        y, threads = x.new_empty(*x.shape[:-1], self.outputs), torch.get_num_threads()
        shares = (rows.flatten(0, -2).chunk(threads) for rows in (x.contiguous(), y))
        list(_pool(threads, os.getpid()).map(self._multiply, *shares))
        return y

    def _multiply(self, x: Tensor, y: Tensor) -> None:
        binding = self.session.io_binding()
        binding.bind_cpu_input("x", x.numpy())
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.data_ptr())
        self.session.run_with_iobinding(binding)


KERNEL = kernel_with(Linear)
